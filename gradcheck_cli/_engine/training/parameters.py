"""Which tensors the optimisers hold, and the bit that stands for each in a lineage."""

import itertools
import weakref

from torch import Tensor
from torch.optim.optimizer import Optimizer

from ..hooks.distributed import is_dtensor

ANY_LEAF = 1  # the bit of everything that requires grad and is in no optimiser


def parameters_of(optimiser: Optimizer) -> tuple[Tensor, ...]:
    return tuple(itertools.chain.from_iterable([group["params"] for group in optimiser.param_groups]))


class Parameters:
    """The tensors that optimisers hold. Each has a bit of its own for as long as it lives."""

    def __init__(self) -> None:
        self.any_optimiser = False  # whether the watched code has built or used one
        self._live: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        self._free: list[int] = []
        self._fresh = (ANY_LEAF << shift for shift in itertools.count(1))

    def __contains__(self, tensor: Tensor) -> bool:
        return id(tensor) in self._live

    def enrol(self, tensor: Tensor) -> int:
        if (key := id(tensor)) not in self._live:
            bit = self._free.pop() if self._free else next(self._fresh)
            self._live[key] = weakref.ref(tensor, lambda _: self._free.append(self._live.pop(key)[1])), bit
        return self.bit(tensor)

    def tensors(self) -> list[Tensor]:
        tensors = (reference() for reference, _ in list(self._live.values()))
        return [tensor for tensor in tensors if tensor is not None]

    def sharded(self) -> list[Tensor]:
        """Return the DTensors. FSDP gives them gradients although its gathered copies are the graph's leaves."""
        return [tensor for tensor in self.tensors() if is_dtensor(tensor)]

    def bit(self, leaf: Tensor) -> int:
        return self._live[id(leaf)][1] if leaf in self else ANY_LEAF

    def any_trainable(self, sources: int) -> bool:
        """Whether one of these bits stands for a tensor that is meant to be trained. With no optimiser, all do."""
        if not self.any_optimiser:
            return bool(sources)
        tensors = (reference() for reference, bit in list(self._live.values()) if bit & sources)
        return any(tensor is not None and tensor.requires_grad for tensor in tensors)
