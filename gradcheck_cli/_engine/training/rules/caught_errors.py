"""A forward pass, a backward pass or a step that keeps raising, while the script catches the error and goes on."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from ...._model.records import Finding
from ...checks.protocol import CheckResult, Fault, Found, Inconclusive, Passed
from ...compat.bugs import has_earlier_cause
from ...messages.errors import error_finding, summary
from ...messages.training import caught_error, caught_error_note
from ...util import source
from ...util.source import Site
from ..events import AfterBackward, AfterStep, Event, Raised
from ..watcher import Watcher
from .protocol import REPEATS, Rule

MAX_IN_A_ROW = 64  # errors with no step between them, after which `--steps` would never end the run
MAX_LINES = 64


@dataclass
class _Line:
    """The calls from one line, since the first of them that raised."""

    what: str
    error: str
    finding: Finding | None = None  # None while every error was the machine's, such as a lack of memory
    raised: int = 0
    finished: int = 0
    in_a_row: int = 0  # the latest calls that raised
    relapses: int = 0  # the errors that came after it had recovered


class CaughtErrors(Rule):
    """A script may try a call and fall back, or skip a batch now and then. It may not lose most of its calls."""

    name = "backward"
    each_round = (AfterBackward, AfterStep)
    halts = needs_end = True  # an error that ends the script is reported as that

    def __init__(self, watcher: Watcher) -> None:
        super().__init__(watcher)
        self._lines: dict[tuple[str, Site | None], _Line] = {}
        self._finished: Counter[str] = Counter()  # the calls of each kind that did not raise
        self._since_step = 0, 0  # a step, and the errors since it

    def on(self, event: Event) -> Iterator[Fault]:
        if isinstance(event, Raised):
            yield from self._raised(event)
        elif isinstance(event, AfterBackward):
            self._finished_call("backward" if event.call.accumulates else "grad")
            # The script got to a backward pass, so it has dealt with the errors of forward.
            self._lines = {key: line for key, line in self._lines.items() if line.what != "forward"}
        elif isinstance(event, AfterStep):
            self._finished_call("step")

    def _finished_call(self, what: str) -> None:
        self._finished[what] += 1
        # In a skimmed round, the event's own site may be a library's line.
        if self._lines and (line := self._lines.get((what, source.here()))):
            line.finished, line.in_a_row = line.finished + 1, 0

    def _raised(self, event: Raised) -> Iterator[Fault]:
        if (key := (event.what, event.site)) not in self._lines and len(self._lines) >= MAX_LINES:
            return
        line = self._lines.setdefault(key, _Line(event.what, summary(event.error)))
        line.raised, line.in_a_row = line.raised + 1, line.in_a_row + 1
        if has_earlier_cause(event.error) or (line.what == "forward" and not self._is_broken(line)):
            return
        line.relapses += bool(line.finished)
        if line.finding is None:  # now, while the trace still knows the pass
            with source.with_callers(event.error):
                line.finding = error_finding(event.error, self.watcher, in_backward=False, fallback=event.site)
        step, errors = self._since_step
        errors = errors + 1 if step == event.step else 1
        self._since_step = event.step, errors
        if min(line.in_a_row, errors) >= MAX_IN_A_ROW:
            yield Fault(caught_error(line.finding, line.what, line.raised, event.site))

    def _is_broken(self, line: _Line) -> bool:
        """Whether the script has lost this call for good, or loses it at least every other time."""
        if line.what == "forward":  # a few errors after the training may be tries, as of a jitter for `cholesky`
            is_most = line.raised >= REPEATS and line.raised > max(self._finished.values(), default=0)
            return is_most and self.watcher.parameters.any_optimiser
        if line.what == "grad":  # to ask for a gradient is also a way to test whether there is one
            return not line.finished and (line.raised >= REPEATS or not self._finished)
        if line.in_a_row >= REPEATS or not self._finished[line.what]:
            return True
        return line.relapses >= REPEATS - 1 and line.raised >= line.finished

    def finish(self) -> CheckResult:
        faults, notes, lost = [], [], None
        for (_, site), line in self._lines.items():
            is_broken = self._is_broken(line)
            recurs = line.what != "grad" and line.relapses >= REPEATS - 1
            if line.finding and (is_broken or recurs):
                faults.append(Fault(caught_error(line.finding, line.what, line.raised, site, is_rare=not is_broken)))
            elif is_broken:
                lost = caught_error_note(line.error, line.what, line.raised, site)
            elif line.what != "forward" or line.raised >= REPEATS:
                notes.append(caught_error_note(line.error, line.what, line.raised, site))
        if lost and not any(fault.finding.severity == "error" for fault in faults):
            return Inconclusive(f"{lost}; too little was left to check")
        passed = Passed(notes=tuple(notes))
        return Found(tuple(faults), passed) if faults else passed
