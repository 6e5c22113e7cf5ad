"""Measuring each gradient as it arrives at its parameter, before a hook of the program can clear or unscale it."""

import contextlib
import functools
import math

from torch import Tensor

from ..compat import torch_modes
from .emitter import EventEmitter
from .gradients import RunningPass, sizes


class Arrivals:
    """Fills `RunningPass.arrived`.

    That waits for the device at each parameter, so it is done only once a hook has been seen to step, clear or clip.
    """

    def __init__(self, watcher: EventEmitter) -> None:
        self._watcher = watcher
        self._hooks = contextlib.ExitStack()

    def start(self, running: RunningPass) -> None:
        if running.deposit is None or not self._watcher.gradients.is_used_in_hooks:
            return
        for parameter in self._watcher.parameters.tensors():
            if parameter.requires_grad:
                hook = self._watcher.own_errors.guarded(functools.partial(_arrived, running, id(parameter)))
                self._hooks.enter_context(parameter.register_hook(hook))

    def stop(self) -> None:
        self._hooks.close()


def _arrived(running: RunningPass, parameter: int, gradient: Tensor | None) -> None:
    with torch_modes.untraced():
        (size,) = sizes([gradient])
    if size and math.isfinite(size):
        running.arrived[parameter] = size
