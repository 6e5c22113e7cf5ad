"""Known ways to get SiamMask's mask selection wrong.

Every case fails or warns on purpose, but `case_accumulator_on_the_cpu` does so only on another device.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from gradcheck_cli import Case

from . import _references as references
from ._inputs import positives

SIZE = 5


def _resize(vectors: Tensor) -> Tensor:
    side = math.isqrt(vectors.shape[1])
    return F.interpolate(vectors.reshape(-1, 1, side, side), SIZE, mode="bilinear", align_corners=True)[:, 0]


def _case(select: Callable[[Tensor, Tensor], Tensor], *samples: list[tuple[int, int]]) -> Case:
    """Both sides of a pair are selected alike, so one side shows each fault."""

    def reference(mask: Tensor, weight: Tensor) -> Tensor:
        return references.select_mask_pairs(mask, weight, mask, weight, SIZE)[0]

    mask = torch.randn(len(samples), 9, 4, 4, requires_grad=True)
    return Case(select, (mask, positives(4, 4, *samples)), reference=reference)


def case_nonzero_as_an_index() -> Case:
    """`nonzero()` returns one row for each hit, even for a vector."""

    def select(mask: Tensor, weight: Tensor) -> Tensor:
        vectors = mask.permute(0, 2, 3, 1).flatten(0, 2)
        kept = (weight.flatten() == 1).nonzero()
        return _resize(vectors.index_select(0, kept))

    return _case(select, [(0, 1), (2, 2), (3, 0)])


def case_squeezed_index() -> Case:
    """With one position kept, `squeeze()` leaves no dimension at all. Old torch raised for that in backward."""

    def select(mask: Tensor, weight: Tensor) -> Tensor:
        vectors = mask.permute(0, 2, 3, 1).flatten(0, 2)
        kept = (weight.flatten() == 1).nonzero().squeeze()
        return _resize(vectors.index_select(0, kept))

    return _case(select, [(2, 1)])


def case_map_size_hard_coded() -> Case:
    """The score map is 25×25 for one search size only."""

    def select(mask: Tensor, weight: Tensor) -> Tensor:
        vectors = mask.view(len(mask), -1, 25 * 25).transpose(1, 2)
        return _resize(vectors[weight.flatten(1) == 1])

    return _case(select, [(0, 1), (2, 2)])


def case_accumulator_on_the_cpu() -> Case:
    """Right on the CPU. On any other device the accumulator stays behind."""

    def select(mask: Tensor, weight: Tensor) -> Tensor:
        selected = torch.zeros(0, SIZE, SIZE, dtype=mask.dtype)
        for sample in range(len(mask)):
            vectors = mask[sample].flatten(1).T[weight[sample].flatten() == 1]
            selected = torch.cat((selected, _resize(vectors)))
        return selected

    return _case(select, [(0, 1), (2, 2)], [(3, 3)])
