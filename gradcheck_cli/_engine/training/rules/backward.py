"""A run earns a pass only if the trace saw it train."""

from collections.abc import Iterable

from ...checks.protocol import CheckResult, Fault, Inconclusive, Passed
from ..events import BeforeBackward, Event, StepInOtherThread
from .protocol import Rule


class BackwardSeen(Rule):
    name = "backward"
    _seen = _elsewhere = False

    def on(self, event: Event) -> Iterable[Fault]:
        if isinstance(event, BeforeBackward):
            self._seen = True
        elif isinstance(event, StepInOtherThread):
            self._elsewhere = True
        return ()

    def finish(self) -> CheckResult:
        if self._elsewhere:
            return Inconclusive("the script trains in another thread, which is not traced")
        if not self._seen:
            return Inconclusive("the script never called backward, so there was no gradient to check")
        return Passed()
