"""What a test session has shown of each Function and custom op."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from .records import CheckStatus, Finding, Outcome
from .wording import count

_PRECEDENCE = (None, "inconclusive", "pass", "skipped", "fail")  # a check is skipped only for a waiver


@dataclass(frozen=True)
class FunctionRecord:
    name: str
    file: str  # empty for an op that is not written in Python
    line: int
    status: CheckStatus | None  # None if it was never called with gradients on
    findings: tuple[Finding, ...]
    notes: tuple[str, ...]
    test: str | None  # the first that did call it so
    calls: int  # by the tests, with gradients on
    checked: int  # of those
    unresolved: int  # of the checked ones
    repeats: int  # our own calls of it
    seconds: float

    @property
    def outcome(self) -> Outcome:
        if self.status is None:
            return Outcome(skip="no test reached it eagerly with gradients on")
        summary = f"{self.checked:,} of {count(self.calls, 'call')} checked"
        if self.unresolved and self.status.status == "pass":
            summary += f" ({self.unresolved:,} inconclusive)"
        notes = (f"{summary}; first reached by {self.test}", *self.notes)
        return Outcome((self.status,), self.findings, notes=notes, calls=self.repeats)


def merged(records: Iterable[FunctionRecord]) -> list[FunctionRecord]:
    """One record for each Function, from those of several processes."""
    by_place: dict[tuple[str, int, str], FunctionRecord] = {}
    for record in records:
        place = record.file, record.line, record.name
        by_place[place] = _sum(by_place[place], record) if place in by_place else record
    return [by_place[place] for place in sorted(by_place)]


def _sum(*records: FunctionRecord) -> FunctionRecord:
    minor, major = sorted(records, key=_weight)
    findings = {(finding.code, finding.severity): finding for finding in (*minor.findings, *major.findings)}
    counts = ("calls", "checked", "unresolved", "repeats", "seconds")
    return replace(
        major,
        findings=tuple(findings.values()),
        notes=tuple(dict.fromkeys((*major.notes, *minor.notes))),
        **{name: getattr(major, name) + getattr(minor, name) for name in counts},
    )


def _weight(record: FunctionRecord) -> tuple[int, float]:
    """Of two passes, the less sensitive one is reported."""
    status = record.status
    return _PRECEDENCE.index(status and status.status), (status and status.sensitivity) or 0.0
