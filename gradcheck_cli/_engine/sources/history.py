"""Running the live checks on one call, and what they have shown of a Function or custom op so far."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ..._model.records import CheckStatus, Finding
from ..call.targets import Calls, Target
from ..checks import CHECKS
from ..checks.protocol import Context
from ..checks.runner import CheckReport, run_checks
from ..hooks.distributed import world_size

WAIVED = "its finding is waived"
_CHECKS = tuple(spec for spec in CHECKS if spec.live)


def check_part(target: Target | str, seed: int, order: int, waive: Callable[[Finding], Finding]) -> CheckReport:
    """`part` is an isolated call, or the reason that there is none."""
    if isinstance(target, str):
        return CheckReport([CheckStatus("gradient", "inconclusive", target)])
    tally = run_checks(_CHECKS, Context(target, Calls(target, seed), seed, order), waive)
    # If the program does differentiate a backward that refuses, torch raises by itself.
    return replace(tally, findings=[finding for finding in tally.findings if not _is_refusal(finding)])


def gradient_status(tally: CheckReport) -> CheckStatus:
    return next(status for status in tally.statuses if status.name == "gradient")


def has_other_ranks() -> bool:
    """A collective op that one rank repeats alone would hang the others."""
    return world_size() > 1


@dataclass
class History:
    name: str
    checked: int = 0
    unresolved: int = 0  # the checks that were inconclusive
    best: CheckStatus | None = None  # of the gradient checks so far
    final: CheckStatus | None = None  # set once a further check would say nothing new
    waived: bool = False

    def record(self, latest: CheckStatus, findings: Sequence[Finding]) -> None:
        """One more call was checked, and `latest` is how its gradient stands."""
        severities = {finding.severity for finding in findings}
        self.checked += 1
        self.unresolved += latest.status == "inconclusive"
        self.waived |= "waived" in severities
        if "error" in severities:
            self.final = CheckStatus(self.name, "fail")
        elif latest.status == "skipped":
            self.final = CheckStatus(self.name, "skipped", WAIVED if self.waived else latest.reason)
        else:
            self.best = max(filter(None, (self.best, latest)), key=_weight)

    def status(self) -> CheckStatus | None:
        """None until a call has been checked."""
        if self.final is not None or self.best is None:
            return self.final
        if self.waived and self.best.status == "pass":
            return CheckStatus(self.name, "skipped", WAIVED)
        return replace(self.best, name=self.name, reason=self.best.reason and f"for {self.name}, {self.best.reason}")


def _weight(check: CheckStatus) -> tuple[float, bool]:
    """Of many checks, the least sensitive pass is reported. One that measured nothing does not outweigh a doubt."""
    return check.sensitivity or 0.0, check.status == "inconclusive"


def _is_refusal(finding: Finding) -> bool:
    return finding.code == "wrong-second-order" and "error" in finding.evidence
