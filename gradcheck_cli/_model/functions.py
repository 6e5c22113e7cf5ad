"""What a running program or a test session has shown of each Function and custom op."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Final

from .records import CheckStatus, Finding, Outcome
from .statuses import Among, merge
from .wording import count

WAIVED = CheckStatus("gradient", "skipped", "its finding is waived")
SECOND_BACKWARD: Final = "second-backward"  # the cause of a warning that is an error where backward does run twice


@dataclass(frozen=True)
class OutputUse:
    """The gradients that the program's backward passes have sent to the outputs of a Function."""

    mode: str  # its booleans and strings, since another mode may use other outputs
    sent: tuple[int, ...] = ()  # the outputs that got one
    nonzero: tuple[int, ...] = ()  # those that got one which was not all zeros


@dataclass(frozen=True)
class Excused:
    """A fault that does not count for as long as the program sends some outputs no gradient."""

    mode: str
    outputs: tuple[int, ...]
    declarations: tuple[str, ...]  # that say so
    is_declared: bool
    finding: Finding

    def verdict(self, uses: Iterable[OutputUse]) -> CheckStatus:
        """Decide it by what the program has done so far."""
        own = [use for use in uses if use.mode == self.mode]
        if any(output in use.nonzero for use in own for output in self.outputs):
            return CheckStatus("gradient", "fail") if self.finding.severity == "error" else WAIVED
        if self.is_declared or (own and not any(output in use.sent for use in own for output in self.outputs)):
            return CheckStatus("gradient", "pass")
        shown = "that output got only zeros" if own else "no backward pass was seen to show that"
        flags = " and ".join(f"--assume {text}" for text in self.declarations)
        reason = f"its backward is wrong unless an output gets no gradient, and {shown}; declare it with {flags}"
        return CheckStatus("gradient", "inconclusive", reason, assume=self.declarations)


@dataclass(frozen=True)
class FunctionRecord:
    name: str
    file: str  # empty for an op that is not written in Python
    line: int
    status: CheckStatus | None = None  # of the calls that were checked, if any was
    findings: tuple[Finding, ...] = ()
    notes: tuple[str, ...] = ()
    excused: tuple[Excused, ...] = ()
    uses: tuple[OutputUse, ...] = ()
    is_run_twice: bool = False  # the program has run its backward twice for one forward
    obstacle: str | None = None  # what last kept a call from being checked
    test: str | None = None  # the first that called it with gradients on
    calls: int = 0  # by the program, with gradients on
    checked: int = 0  # of those
    unresolved: int = 0  # of the checked ones
    repeats: int = 0  # our own calls of it
    seconds: float = 0.0

    def settled(self) -> "FunctionRecord":
        """Return the record with its excused faults decided, once there will be no more backward passes."""
        statuses, findings = [self.status] if self.status else [], list(self.findings)
        for excused in self.excused:
            statuses.append(verdict := excused.verdict(self.uses))
            if verdict.status in ("fail", "skipped"):
                findings.append(excused.finding)
        for index, finding in enumerate(findings):
            if self.is_run_twice and (finding.cause, finding.severity) == (SECOND_BACKWARD, "warning"):
                findings[index] = replace(finding, severity="error")
                statuses.append(CheckStatus("gradient", "fail"))
        if not statuses and self.obstacle:
            statuses.append(CheckStatus("gradient", "inconclusive", self.obstacle))
        status = merge(statuses, Among.REPEATS) if statuses else None
        if status and status.status == "inconclusive":
            status = replace(status, functions=(self.name,))
        return replace(self, status=status, findings=_once_each(findings), excused=())

    @property
    def outcome(self) -> Outcome:
        record = self.settled()
        if record.status is None:
            return Outcome(skip="no test reached it eagerly with gradients on")
        summary = f"{self.checked:,} of {count(self.calls, 'call')} checked"
        if self.unresolved and record.status.status == "pass":
            summary += f" ({self.unresolved:,} inconclusive)"
        notes = (f"{summary}; first reached by {self.test}", *(self.notes if record.status.status != "fail" else ()))
        return Outcome((record.status,), record.findings, notes=notes, calls=self.repeats)


def merged(records: Iterable[FunctionRecord]) -> list[FunctionRecord]:
    """Return one record for each Function, from those of several processes."""
    by_place: dict[tuple[str, int, str], FunctionRecord] = {}
    for record in records:
        place = record.file, record.line, record.name
        by_place[place] = combined(by_place[place], record) if place in by_place else record
    return [by_place[place] for place in sorted(by_place)]


def combined(first: FunctionRecord, second: FunctionRecord) -> FunctionRecord:
    """Return what two records of one Function show together."""
    statuses = [record.status for record in (first, second) if record.status]
    counts = ("calls", "checked", "unresolved", "repeats", "seconds")
    return replace(
        first,
        status=merge(statuses, Among.REPEATS) if statuses else None,
        findings=_once_each((*first.findings, *second.findings)),
        notes=tuple(dict.fromkeys((*first.notes, *second.notes))),
        excused=(*first.excused, *second.excused),
        uses=(*first.uses, *second.uses),
        is_run_twice=first.is_run_twice or second.is_run_twice,
        obstacle=second.obstacle or first.obstacle,
        test=first.test or second.test,
        **{name: getattr(first, name) + getattr(second, name) for name in counts},
    )


def _once_each(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    first: dict[object, Finding] = {}
    for finding in findings:
        first.setdefault((finding.key, finding.severity), finding)
    return tuple(first.values())
