"""The part of the watcher that its hooks use: the trace, the parameters and gradients, and the emitting of events."""

import threading
from collections.abc import Callable

from torch import Tensor

from ..._model.settings import Monitor
from ..compat import torch_modes, torch_private
from ..trace.live import LiveTracer
from ..util import source
from . import events
from .gradients import GradTracker, RunningPass
from .own_errors import OwnErrors
from .parameters import Parameters


class EventEmitter(LiveTracer):
    """A trace of a training loop that passes events to `on_event`. Whoever completes a step calls `on_step`."""

    def __init__(self, monitor: Monitor, on_event: Callable[[events.Event], None], on_step: Callable[[], None]) -> None:
        super().__init__(monitor)
        self.own_errors = OwnErrors(lambda: self.steps)
        self.parameters = Parameters()
        self.gradients = GradTracker(self.parameters)  # kept only while the pace is whole
        self.current_pass: RunningPass | None = None  # the script's own call of `backward` or `grad`
        self.on_step, self._on_event = on_step, on_event
        self._thread = threading.get_ident()

    def in_own_thread(self) -> bool:
        """Whether this is the watched thread, or one in which autograd runs that thread's pass on a device."""
        return threading.get_ident() == self._thread or (bool(self.current_pass) and torch_private.in_autograd_engine())

    @property
    def follows_gradients(self) -> bool:
        """Whether `gradients` is up to date here. It is not in a skimmed round, another thread or a backward pass."""
        return self.pace.is_whole and self.in_own_thread() and self.current_pass is None

    @property
    def hooked_pass(self) -> RunningPass | None:
        """The traced pass, adding to the gradients, from whose hook this is called."""
        running = self.current_pass
        return running if running and running.deposit and self.in_own_thread() else None

    def emit(self, kind: Callable[..., events.Event], *fields: object) -> None:
        """Send an event of that class, with the current step and the user's line in front of its own fields."""
        site = source.nearest_line() if self.pace.skims and kind in events.EACH_ROUND else source.here()
        with torch_modes.untraced():
            self._on_event(kind(self.steps, site, *fields))

    def bit_for(self, leaf: Tensor) -> int:
        return self.parameters.bit(leaf)
