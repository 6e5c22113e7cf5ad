"""An optimiser whose parameters get gradients and never change, because it never steps."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import Tensor
from torch.optim.optimizer import Optimizer

from ...checks.protocol import CheckResult, Fault, Found, Passed
from ...messages.untrained import never_steps
from ...sources.modules import parameter_name, parameter_names
from ...util.source import Site
from ..events import AfterBackward, BeforeStep, Event, OptimiserSeen
from ..gradients import sizes
from ..parameters import parameters_of
from ..watcher import Watcher
from .protocol import REPEATS, OptimiserRule

MAX_ACCUMULATED = 16  # passes that may pile up before its first step, while other optimisers do step
MAX_IDLE = 64


@dataclass(eq=False)
class _Idle:
    optimiser: weakref.ref[Optimizer]
    built: Site | None
    passes: int = 0
    clears: int = 0  # the passes that found the gradients empty
    backward: Site | None = None
    values: dict[int, float | None] = field(default_factory=dict)  # the size of each parameter
    names: list[str] = field(default_factory=list)  # once there is enough against it


class IdleOptimisers(OptimiserRule):
    each_round = (BeforeStep,)  # one step in any round clears an optimiser
    needs_end = True

    def __init__(self, watcher: Watcher) -> None:
        super().__init__(watcher)
        self._known: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._idle: list[_Idle] = []

    def on(self, event: Event) -> Iterable[Fault]:
        if isinstance(event, OptimiserSeen) and event.built and event.optimiser not in self._known:
            self._known.add(event.optimiser)
            self._idle = [idle for idle in self._idle if idle.names or idle.optimiser()][-MAX_IDLE:]
            self._idle.append(_Idle(weakref.ref(event.optimiser), event.site))
        elif self._idle and isinstance(event, BeforeStep):
            stepped = set(map(id, event.parameters))
            self._idle = [
                idle
                for idle in self._idle
                if idle.optimiser() is not event.optimiser and stepped.isdisjoint(idle.values)
            ]
        elif isinstance(event, AfterBackward) and event.call.accumulates:
            self._idle = [idle for idle in self._idle if self._is_still_idle(idle, event.site)]
        return ()

    def _is_still_idle(self, idle: _Idle, backward: Site | None) -> bool:
        gradients, optimiser = self.watcher.gradients, idle.optimiser()
        if optimiser is None or (latest := gradients.latest) is None or latest.overflowed:
            return True
        reached = [p for p in parameters_of(optimiser) if (held := gradients.of(p)) and held.deposits[-1] is latest]
        if not reached:
            return True
        values = dict(zip(map(id, reached), sizes(reached), strict=True))
        if any(idle.values.setdefault(key, value) != value for key, value in values.items()):
            return False  # something else updates them
        idle.passes, idle.backward = idle.passes + 1, backward
        idle.clears += all(held.deposits == [latest] for held in gradients.among(reached))
        most = MAX_ACCUMULATED if self.watcher.steps else REPEATS
        if not idle.names and (idle.clears >= REPEATS or idle.passes > most):
            idle.names = _names(reached)
        return True

    def finish(self) -> CheckResult:
        findings = [
            never_steps(idle.names, idle.built, idle.backward, idle.passes) for idle in self._idle if idle.names
        ]
        return Found.of(*findings) if findings else Passed()


def _names(parameters: Iterable[Tensor]) -> list[str]:
    names = parameter_names()
    return [parameter_name(parameter, names) for parameter in parameters]
