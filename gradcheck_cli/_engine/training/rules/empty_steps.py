"""An optimiser whose gradients are always cleared before its step: by a hook, or while another one does step."""

import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from torch import Tensor
from torch.optim.optimizer import Optimizer

from ...._model.records import Finding
from ...checks.protocol import CheckResult, Fault, Found, Passed
from ...messages.steps import cleared_before_step
from ...sources.modules import parameter_name
from ...util.source import Site
from ..events import AfterBackward, Event, GradientsTaken, TraceResumed
from ..gradients import Accumulation, are_empty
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
        self._discarded: Mapping[int, Site | None] = {}  # those whose gradients its hooks cleared, and where
        self._steps: weakref.WeakKeyDictionary[Optimizer, _EmptySteps] = weakref.WeakKeyDictionary()
        self._findings: dict[_EmptySteps, Finding] = {}

    def on(self, event: Event) -> Iterable[Fault]:
        if isinstance(event, TraceResumed):
            self._reached, self._discarded = set(), {}
        elif isinstance(event, AfterBackward) and event.call.accumulates:
            self._reached = set(map(id, filter(self.watcher.gradients.of, event.call.graph.all_leaves())))
            self._discarded = event.discarded
        elif isinstance(event, GradientsTaken):
            self._step(event, self._steps.setdefault(event.optimiser, _EmptySteps()))
        return ()

    def _step(self, event: GradientsTaken, steps: _EmptySteps) -> None:
        steps.any_useful = steps.any_useful or not are_empty(event.parameters)
        latest = self.watcher.gradients.latest
        if steps.any_useful:
            self._findings.pop(steps, None)
        elif latest and not latest.overflowed and (cleared := self._first_cleared(event, latest)):
            steps.empty += 1
            if steps.empty == REPEATS:
                parameter, site = cleared
                self._findings[steps] = cleared_before_step(parameter_name(parameter), latest.site, site, event.site)

    def _first_cleared(self, event: GradientsTaken, latest: Accumulation) -> tuple[Tensor, Site | None] | None:
        """Return a parameter of an empty step that did get a gradient, and the line that cleared it, if known."""
        running = self.watcher.hooked_pass
        is_partly_used = latest.stepped or latest.holders  # a pass that is lost as a whole has a rule of its own
        for parameter in event.parameters:
            key = id(parameter)
            if running and (key in running.arrived or key in self._reached):
                return parameter, running.zeroed.get(key)
            if key in self._discarded:
                return parameter, self._discarded[key]
            if is_partly_used and key in self._reached:
                return parameter, latest.cleared_at
        return None

    def finish(self) -> CheckResult:
        return Found.of(*self._findings.values()) if self._findings else Passed()
