"""Asking whether tensors are finite without making a device stop for each answer."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..compat import torch_modes, torch_transforms
from ..devices import backend_of
from ..hooks.distributed import local_shard
from ..util.tensors import is_dense, is_inexact

BATCH = 64  # tensors, which stay in memory until their answers are read

Then = Callable[[bool], None]


class AsyncFiniteCheck:
    """Checks tensors for NaN and Inf, in batches if they are on a device. Answers keep their order."""

    def __init__(self, is_bad: Callable[[Tensor], bool]) -> None:
        self.enabled = False
        self._is_bad = is_bad
        self._waiting: list[tuple[Tensor, Tensor | None, Then]] = []

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting)

    def would_wait(self, tensor: Tensor) -> bool:
        """Whether reading this tensor now would make its device stop."""
        return self.enabled and not backend_of(tensor.device).is_host and is_dense(tensor) and is_inexact(tensor)

    def ask(self, tensor: Tensor, then: Then) -> None:
        """Call `then` with whether the tensor has a NaN or an Inf, now or when its batch is read."""
        waits = self.would_wait(tensor) and tensor.element_size() > 1 and not torch_transforms.is_transformed(tensor)
        if not waits and not self._waiting:
            then(self._is_bad(tensor))
            return
        self._waiting.append((tensor, local_shard(tensor).detach().isfinite().all() if waits else None, then))
        if len(self._waiting) >= BATCH:
            self.settle()

    def settle(self) -> None:
        """Read every answer that is still waiting, with one transfer from the device."""
        if not self._waiting:
            return
        waiting, self._waiting = self._waiting, []
        flags = [flag for _, flag, _ in waiting if flag is not None]
        with torch_modes.untraced():
            finite = iter(torch.stack([flag.to(flags[0].device) for flag in flags]).tolist() if flags else ())
            for tensor, flag, then in waiting:
                # A write in place may have mended it since, and then there is nothing left to show.
                then((flag is None or not next(finite)) and self._is_bad(tensor))
