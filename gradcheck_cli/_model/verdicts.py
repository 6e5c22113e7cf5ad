"""Turning the outcome of the engine, or of a lost worker, into the result that is reported."""

from dataclasses import replace

from .options import Options
from .paths import shown
from .records import CheckStatus, Outcome, Result, conclude
from .waivers import INCONCLUSIVE, accept, waive

UNFINISHED = ("crash", "timeout", "out-of-memory", "load-error")  # waiving one of these cannot make a pass


def make_result(outcome: Outcome, options: Options, *, id: str, file: str, name: str | None, seconds: float) -> Result:
    """Waive what the engine did not see, and give every path as the user knows it."""
    findings = tuple(
        replace(
            waive(finding, options.ignore, name),
            locations=tuple(replace(place, file=shown(place.file)) for place in finding.locations),
        )
        for finding in outcome.findings
    )
    doubts = tuple(
        CheckStatus("gradient", "inconclusive", f"a waived {finding.code} leaves the gradient unchecked")
        for finding in findings
        if finding.severity == "waived" and finding.code in UNFINISHED
    )
    checks = tuple(_with_acceptance(accept(check, options.ignore, name)) for check in outcome.checks + doubts)
    outcome = replace(outcome, findings=findings, checks=checks)
    return conclude(outcome, id=id, file=shown(file), name=name, seconds=round(seconds, 6), strict=options.strict)


def _with_acceptance(check: CheckStatus) -> CheckStatus:
    """Add the flags that would accept the Functions which are still in doubt."""
    if check.status != "inconclusive" or not check.functions:
        return check
    flags = " and ".join(f"--ignore {INCONCLUSIVE}:{name}" for name in check.functions)
    return replace(check, reason=f"{check.reason}. To accept that it is not judged, add {flags}")
