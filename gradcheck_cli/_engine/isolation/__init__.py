"""Doing a piece of work in another process, so that nothing which it does reaches the user's program.

On the CPU that is a fork. A process that uses a device cannot fork, so there the work is copied to a helper process.
Others use `run_isolated`, and the two errors that it raises.
"""

from collections.abc import Iterable
from typing import TypeVar

import torch

from ..._model.settings import Monitor
from ..devices import backend_of, in_use
from . import fork, helper
from .gaps import Uncopyable
from .link import Lost, Work

__all__ = ["Lost", "Uncopyable", "can_fork", "run_isolated"]

T = TypeVar("T")


def can_fork(devices: Iterable[torch.device]) -> bool:
    return fork.is_possible() and all(backend_of(device).is_host for device in (*devices, *in_use()))


def run_isolated(work: Work[T], devices: Iterable[torch.device], monitor: Monitor) -> T:
    """Return what the work gives in another process. `devices` are those of the tensors that it uses.

    Raises:
        Lost: that process crashed or hung.
        Uncopyable: it had to be a helper, and the work holds something that cannot be sent to one.
    """
    away = {device for device in devices if not backend_of(device).is_host}
    if can_fork(away):
        try:
            return fork.run(work, monitor)
        except fork.Unusable:
            pass
    return helper.run(work, str(min(away, key=str)) if away else "cpu", monitor)
