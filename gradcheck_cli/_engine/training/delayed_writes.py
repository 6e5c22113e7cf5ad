"""Telling the sampler when the gradients that layers write for themselves are final."""

from torch.optim.optimizer import Optimizer

from ..sources.program.delayed import DelayedGradients
from .events import AfterStep, BeforeRescale, Event, GradientsTaken, GradientWritten, TraceResumed, ZeroGrad
from .parameters import parameters_of
from .watcher import Watcher

MAX_JUDGED = 4  # steps in each stretch of the trace: each costs a derivative of every such call


class DelayedWrites:
    def __init__(self, watcher: Watcher, delayed: DelayedGradients) -> None:
        self.watcher = watcher
        self._delayed, self._judged = delayed, set[int]()
        delayed.enabled = True

    def on(self, event: Event) -> None:
        delayed = self._delayed
        if isinstance(event, TraceResumed) or not self.watcher.pace.is_whole or self.watcher.own_errors.in_hooks:
            delayed.enabled = False  # until a step, after which no call has been missed
            delayed.forget()
            self._judged.clear()
        elif isinstance(event, GradientWritten):
            delayed.written(event.storage, event.site)
        elif isinstance(event, ZeroGrad) and delayed.any_open:
            owner = event.owner
            delayed.forget(parameters_of(owner) if isinstance(owner, Optimizer) else owner.parameters())
        elif isinstance(event, BeforeRescale) and self.watcher.follows_gradients:
            self._judged |= {event.step} if delayed.judge(delayed.stored_in(event.storages)) else set()
        elif isinstance(event, GradientsTaken):
            self._judged |= {event.step} if delayed.judge(event.parameters) else set()
        elif isinstance(event, AfterStep):
            delayed.enabled = len(self._judged) < MAX_JUDGED
            delayed.forget(event.parameters if delayed.enabled else None)
