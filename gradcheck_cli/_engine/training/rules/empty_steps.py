"""An optimiser whose gradients are always cleared before its step, while another one does step on the same pass."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass

from torch.optim.optimizer import Optimizer

from ...._model.records import Finding
from ...checks.protocol import CheckResult, Fault, Found, Passed
from ...messages.steps import cleared_before_step
from ...sources.modules import parameter_name
from ..events import AfterBackward, Event, GradientsTaken, TraceResumed
from ..gradients import are_empty
from ..watcher import Watcher
from .protocol import REPEATS, OptimiserRule


@dataclass(eq=False)
class _EmptySteps:
    empty: int = 0  # although the pass before had reached its parameters
    any_useful: bool = False


class EmptySteps(OptimiserRule):
    def __init__(self, watcher: Watcher) -> None:
        super().__init__(watcher)
        self._reached: set[int] = set()  # the leaves that the latest pass gave a gradient
        self._steps: weakref.WeakKeyDictionary[Optimizer, _EmptySteps] = weakref.WeakKeyDictionary()
        self._findings: dict[_EmptySteps, Finding] = {}

    def on(self, event: Event) -> Iterable[Fault]:
        if isinstance(event, TraceResumed):
            self._reached.clear()
        elif isinstance(event, AfterBackward) and event.call.accumulates:
            self._reached = set(map(id, filter(self.watcher.gradients.of, event.call.graph.all_leaves())))
        elif isinstance(event, GradientsTaken):
            self._step(event, self._steps.setdefault(event.optimiser, _EmptySteps()))
        return ()

    def _step(self, event: GradientsTaken, steps: _EmptySteps) -> None:
        steps.any_useful = steps.any_useful or not are_empty(event.parameters)
        latest = self.watcher.gradients.latest
        if steps.any_useful:
            self._findings.pop(steps, None)
        elif latest and not latest.overflowed and (latest.stepped or latest.holders):  # or the whole pass was discarded
            reached = [parameter for parameter in event.parameters if id(parameter) in self._reached]
            steps.empty += bool(reached)
            if reached and steps.empty == REPEATS:
                name = parameter_name(reached[0])
                self._findings[steps] = cleared_before_step(name, latest.site, latest.cleared_at, event.site)

    def finish(self) -> CheckResult:
        return Found.of(*self._findings.values()) if self._findings else Passed()
