"""The records that the engine writes and every report format reads. They hold JSON values only."""

import linecache
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from .flow import Flow

Verdict = Literal["pass", "fail", "inconclusive", "skipped"]
Severity = Literal["error", "warning", "waived"]
Grid = tuple[tuple[float, ...], ...]

MAX_LOCATIONS = 3
MAX_EXCERPT_LINES = 4
# The keys of evidence that hold a unified diff: for a file in the working folder, and for one elsewhere.
PATCH, CHANGE = "patch", "change"


@dataclass(frozen=True)
class Location:
    """A line of the user's code, and the part that it plays in a finding."""

    file: str
    line: int
    role: str
    source: str = ""  # the text from `line` to where its brackets close

    @classmethod
    def at(cls, file: str, line: int, role: str) -> "Location":
        lines: list[str] = []
        for text in linecache.getlines(file)[max(line - 1, 0) :][:MAX_EXCERPT_LINES]:
            lines.append(text.rstrip())
            excerpt = "".join(lines)
            if sum(map(excerpt.count, "([{")) <= sum(map(excerpt.count, ")]}")):
                break
        return cls(os.path.abspath(file) if os.path.isfile(file) else file, line, role, "\n".join(lines))


@dataclass(frozen=True)
class Picture:
    """Where a gradient is wrong: maps of equal shape, at most 32 by 32. NaN marks a cell that was not measured."""

    title: str
    rows: str  # what the rows run over
    columns: str
    analytic: Grid
    numeric: Grid
    wrong: tuple[tuple[bool, ...], ...]  # the cells whose difference is beyond the bound
    curve: tuple[tuple[float, float], ...] = ()  # (step, |analytic - numeric|) at the worst element


@dataclass(frozen=True)
class Finding:
    code: str
    message: str
    hint: str
    locations: tuple[Location, ...] = ()  # the line to edit first
    evidence: Mapping[str, Any] = field(default_factory=dict)  # scalars, strings and flat lists of them
    severity: Severity = "error"
    cause: str | None = None
    names: tuple[str, ...] = ()  # the Functions and inputs that `--ignore CODE:NAME` matches, most telling first
    picture: Picture | None = None
    verified: bool = False  # the hint's remedy was applied, and the check then passed

    @property
    def diff(self) -> str | None:
        """The change that was seen to mend it."""
        return self.evidence.get(PATCH) or self.evidence.get(CHANGE)

    @property
    def key(self) -> "FaultKey":
        line = next(((place.file, place.line) for place in self.locations), None)
        return FaultKey(self.code, next(iter(self.names), None), line)


class FaultKey(NamedTuple):
    """Equal for one fault that is seen twice: in another call, step, variant, rank or process."""

    code: str
    owner: str | None  # the Function, or else the input
    line: tuple[str, int] | None


@dataclass(frozen=True)
class CheckStatus:
    """How one check ended. `reason` says why it was skipped or inconclusive, and what to change."""

    name: str
    status: Verdict
    reason: str | None = None
    dtype: str | None = None  # what a passing check measured in
    sensitivity: float | None = None  # the smallest relative error that it would have noticed
    functions: tuple[str, ...] = ()  # those that are in doubt, if the doubt is about nothing else
    assume: tuple[str, ...] = ()  # the declarations under which an inconclusive check would pass
    accepted_by: tuple[str, ...] = ()  # the waivers that made an inconclusive check a skipped one


@dataclass(frozen=True)
class TensorSummary:
    role: Literal["input", "output", "gradient"]
    name: str
    shape: tuple[int, ...]
    dtype: str
    device: str
    low: float | None  # None when empty; magnitudes when complex
    high: float | None


@dataclass(frozen=True)
class Comparison:
    """How far an output or gradient on the device lies from the CPU's."""

    role: Literal["output", "gradient"]
    name: str
    absolute: float
    relative: float  # to the largest magnitude on the CPU
    index: tuple[int, ...]  # of the largest difference


@dataclass(frozen=True)
class LayerGap:
    """The gradient of one layer's parameters in two runs."""

    name: str
    base: float  # its norm
    changed: float
    gap: float  # the norm of the difference, over the larger of those
    noise: float  # the same for what rounding does
    differs: bool  # for some parameter the gap is more than that explains


@dataclass(frozen=True)
class Outcome:
    """What the engine learnt about one case or script."""

    checks: tuple[CheckStatus, ...] = ()
    findings: tuple[Finding, ...] = ()
    tensors: tuple[TensorSummary, ...] = ()
    comparisons: tuple[Comparison, ...] = ()
    notes: tuple[str, ...] = ()
    calls: int = 0  # of the user's function
    skip: str | None = None
    needs_new_process: bool = False  # a device error: later work in this process would fail
    fatal_check: str | None = None  # the check whose probe, the last of `calls`, made the device fail
    broke_off: bool = False  # a script was stopped or raised, which leaves its other ranks waiting
    searched: tuple[str, ...] = ()  # those of the notes that say what a search covered
    flow: Flow | None = None  # of a training run
    gaps: tuple[LayerGap, ...] = ()  # of a comparison, at the step that its verdict is about


@dataclass(frozen=True)
class Result:
    """The verdict on one case, with its evidence."""

    id: str
    file: str
    name: str | None  # None for a file that could not be imported
    verdict: Verdict
    seconds: float
    checks: tuple[CheckStatus, ...] = ()
    findings: tuple[Finding, ...] = ()
    tensors: tuple[TensorSummary, ...] = ()
    comparisons: tuple[Comparison, ...] = ()
    notes: tuple[str, ...] = ()
    calls: int = 0
    reason: str | None = None  # why it was skipped or is inconclusive
    output: str = ""  # what the case printed; kept for failures only
    searched: tuple[str, ...] = ()  # those of the notes that say what a search covered
    flow: Flow | None = None  # of a training run
    gaps: tuple[LayerGap, ...] = ()  # of a comparison, at the step that its verdict is about


def conclude(outcome: Outcome, *, id: str, file: str, name: str | None, seconds: float, strict: bool) -> Result:
    """Derive the verdict. Nothing else does."""
    failing = {"error", "warning"} if strict else {"error"}
    doubts = [check.reason for check in outcome.checks if check.status == "inconclusive"]
    # A script's Functions are checks of their own, and one that is accepted leaves the verdict to the others.
    accepted = [check.reason for check in outcome.checks if check.accepted_by and check.name not in check.functions]
    verdict: Verdict = "pass"
    reason = None
    if outcome.skip is not None:
        verdict, reason = "skipped", outcome.skip
    elif any(finding.severity in failing for finding in outcome.findings):
        verdict = "fail"
    elif doubts:
        verdict, reason = "inconclusive", doubts[0]
    elif accepted:
        verdict, reason = "skipped", accepted[0]
    details = (outcome.checks, outcome.findings, outcome.tensors, outcome.comparisons, outcome.notes, outcome.calls)
    return Result(id, file, name, verdict, seconds, *details, reason, "", outcome.searched, outcome.flow, outcome.gaps)
