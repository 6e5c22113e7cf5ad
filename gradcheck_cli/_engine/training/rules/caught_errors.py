"""A backward pass or a step that raises again and again, while the script catches the error and goes on."""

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
    halts = needs_end = True  # an error that ends the script is reported as that

    def __init__(self, watcher: Watcher) -> None:
        super().__init__(watcher)
        self._lines: dict[tuple[str, Site | None], _Line] = {}
        self._finished: set[str] = set()  # the kinds of call of which one has finished
        self._since_step = 0, 0  # a step, and the errors since it

    def on(self, event: Event) -> Iterator[Fault]:
        if isinstance(event, Raised):
            yield from self._raised(event)
        elif isinstance(event, AfterBackward):
            self._finished_call("backward" if event.call.accumulates else "grad")
        elif isinstance(event, AfterStep):
            self._finished_call("step")

    def _finished_call(self, what: str) -> None:
        self._finished.add(what)
        # In a skimmed round, the event's own site may be a library's line.
        if self._lines and (line := self._lines.get((what, source.here()))):
            line.finished, line.in_a_row = line.finished + 1, 0

    def _raised(self, event: Raised) -> Iterator[Fault]:
        if (key := (event.what, event.site)) not in self._lines and len(self._lines) >= MAX_LINES:
            return
        line = self._lines.setdefault(key, _Line(event.what, summary(event.error)))
        line.raised, line.in_a_row = line.raised + 1, line.in_a_row + 1
        if has_earlier_cause(event.error):
            return
        line.relapses += bool(line.finished)
        if line.finding is None:  # now, while the trace still knows the pass
            with source.with_callers(event.error):
                line.finding = error_finding(event.error, self.watcher, in_backward=False, fallback=event.site)
        step, errors = self._since_step
        self._since_step = event.step, errors + 1 if step == event.step else 1
        if min(line.in_a_row, self._since_step[1]) >= MAX_IN_A_ROW:
            yield Fault(caught_error(line.finding, line.what, line.raised, event.site))

    def _is_broken(self, line: _Line) -> bool:
        """Whether the script has lost this call for good, or loses it at least every other time."""
        if line.in_a_row >= REPEATS or (line.relapses >= REPEATS - 1 and line.raised >= line.finished):
            return True
        return line.what not in self._finished and (line.what != "grad" or not self._finished)

    def finish(self) -> CheckResult:
        faults, notes, lost = [], [], None
        for (_, site), line in self._lines.items():
            if line.what == "grad" and line.finished:  # to ask for a gradient is a way to test whether there is one
                notes.append(caught_error_note(line.error, line.what, line.raised, site))
                continue
            is_broken = self._is_broken(line)
            if line.finding and (is_broken or line.relapses >= REPEATS - 1):
                faults.append(Fault(caught_error(line.finding, line.what, line.raised, site, is_rare=not is_broken)))
            elif is_broken:
                lost = caught_error_note(line.error, line.what, line.raised, site)
            else:
                notes.append(caught_error_note(line.error, line.what, line.raised, site))
        if lost and not any(fault.finding.severity == "error" for fault in faults):
            return Inconclusive(f"{lost}; too little was left to check")
        passed = Passed(notes=tuple(notes))
        return Found(tuple(faults), passed) if faults else passed
