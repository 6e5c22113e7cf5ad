"""Waivers: `CODE`, or `CODE:NAME` for one case, Function or input. The code `inconclusive` accepts a doubt."""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace

from .records import CheckStatus, Finding, Outcome, Result

INCONCLUSIVE = "inconclusive"
_FLAG = re.compile(r"--(ignore|assume) (\S+?)(?=[.,:;]?(?:\s|$))")


def matches(waiver: str, finding: Finding, case_name: str | None) -> bool:
    code, _, name = waiver.partition(":")
    return code == finding.code and (not name or name == case_name or name in finding.names)


def waive(finding: Finding, waivers: Iterable[str], case_name: str | None) -> Finding:
    waived = any(matches(waiver, finding, case_name) for waiver in waivers)
    return replace(finding, severity="waived") if waived else finding


def accept(check: CheckStatus, waivers: Collection[str], case_name: str | None) -> CheckStatus:
    """Turn an inconclusive check into a skipped one, if the waivers accept its case or every Function in doubt."""
    if check.status != "inconclusive":
        return check
    used = _accepting(waivers, case_name)
    of_functions = [_accepting(waivers, name) for name in check.functions]
    if not used and all(of_functions):
        used = [waiver for some in of_functions for waiver in some]
    if not used:
        return check
    return replace(check, status="skipped", reason=f"accepted as inconclusive: {check.reason}", accepted_by=tuple(used))


def _accepting(waivers: Iterable[str], name: str | None) -> list[str]:
    """Return the waivers that accept a doubt about this name. A custom op may be named without its namespace."""
    names = [name, name.rpartition("::")[2]] if name else []
    forms = {INCONCLUSIVE, *(f"{INCONCLUSIVE}:{one}" for one in names)}
    return [waiver for waiver in waivers if waiver in forms]


def is_used(waiver: str, owner: Outcome | Result, case_name: str | None) -> bool:
    waives = any(matches(waiver, finding, case_name) for finding in owner.findings)
    return waives or any(waiver in check.accepted_by for check in owner.checks)


def as_configured(result: Result) -> Result:
    """Spell each flag in the result's advice as pyproject.toml does. pytest's own `--ignore` takes paths."""

    def spelled(text: str) -> str:
        return _FLAG.sub(r'\1 = ["\2"] under [tool.gradcheck-cli] in pyproject.toml', text)

    findings = tuple(replace(finding, hint=spelled(finding.hint)) for finding in result.findings)
    checks = tuple(replace(check, reason=check.reason and spelled(check.reason)) for check in result.checks)
    return replace(result, findings=findings, checks=checks, reason=result.reason and spelled(result.reason))


def unused_waiver(waiver: str) -> Finding:
    return Finding(
        "unused-waiver",
        f"the waiver {waiver} matches no finding",
        "Remove it, so that it cannot hide a new fault.",
        severity="warning",
        evidence={"waiver": waiver},
    )
