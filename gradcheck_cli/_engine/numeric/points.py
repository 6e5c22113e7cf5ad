"""The points at which a large call is probed, made in float64 with as little fresh memory as will do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..call.repeatable import RepeatableCall
from ..util.pages import fresh
from ..util.pieces import pieces
from ..util.tensors import duplicate, laid_out_like

Direction = dict[int, Tensor]  # by input. In float32, since it only has to be the same in forward and in the sum


@dataclass(frozen=True)
class Points:
    inputs: Sequence[Tensor]  # in any dtype
    # By input: a copy in float64 that exists anyway. Each point overwrites it, until `give_back`.
    borrowed: Mapping[int, Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, wide: RepeatableCall, narrow: Sequence[Tensor]) -> "Points":
        """Return the points around the inputs of `wide`, which may have been cast from `narrow`."""
        pairs = enumerate(zip(wide.inputs, narrow, strict=False))
        borrowed = {i: value for i, (value, own) in pairs if _is_cast_from(value, own)}
        return cls([narrow[i] if i in borrowed else value for i, value in enumerate(wide.inputs)], borrowed)

    def at(self, direction: Direction, distance: float) -> list[Tensor]:
        """Return inputs that the call may write to. They hold until the next point is made."""
        return [self._moved(i, direction.get(i), distance) for i in range(len(self.inputs))]

    def give_back(self) -> None:
        for i in self.borrowed:
            self._moved(i, None, 0.0)

    def _moved(self, index: int, direction: Tensor | None, distance: float) -> Tensor:
        value = self.inputs[index]
        if direction is None and value.dtype == torch.float64:
            return duplicate(value)
        is_borrowed = index in self.borrowed
        moved = self.borrowed[index].detach() if is_borrowed else fresh(value.shape, torch.float64, value.device)
        if direction is None:
            moved.copy_(value)
        else:
            for piece, own, step in pieces(moved, value, direction):
                piece.copy_(own).add_(step, alpha=distance)
        return moved if value.is_contiguous() else laid_out_like(value, moved, torch.float64)


def _is_cast_from(wide: Tensor, narrow: Tensor) -> bool:
    is_alike = (wide.shape, wide.device) == (narrow.shape, narrow.device) and wide.dtype != narrow.dtype
    is_plain = is_alike and wide.is_contiguous() and narrow.is_contiguous()
    return is_plain and all(piece.equal(own.double()) for piece, own in pieces(wide, narrow))
