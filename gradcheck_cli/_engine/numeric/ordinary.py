"""An ordinary point near a given one. Zeros, ones, equal tensors and unit lengths all make wrong formulas right."""

from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from ..call.repeatable import RepeatableCall
from ..call.structure import has_repeats
from ..trace.symmetry import is_symmetric
from ..util.pages import fresh
from ..util.pieces import is_large, pieces
from ..util.precision import Array, epsilon
from ..util.tensors import from_array, is_finite, laid_out_like, to_array

# The share of its way to another value in its tensor's range that an element moves. An error that the given point
# hides is about this large at the ordinary one, so it has to be many times what the dtype lets a check see.
MOVE, MOVE_IN_ROUNDINGS = 2.0**-4, 32
NEARLY_ZERO = 2.0**-6  # a constant below this is a gate that starts shut, and hides what is behind it as zero does
GOALS_OF_ZERO = 1.0, 3.0  # far enough for an error of the fourth order to show, as that of x for tanh(x) is


def move_for(dtype: torch.dtype) -> float:
    return max(MOVE, MOVE_IN_ROUNDINGS * epsilon(dtype))


def ordinary_point(
    subject: RepeatableCall,
    rng: np.random.Generator,
    share: float,
    staying: Collection[int],
    symmetric: Collection[int],
) -> RepeatableCall:
    """Move each input but those `staying`. Its frozen elements stay too, and the `symmetric` ones remain so."""
    inputs = []
    for index, value in enumerate(subject.inputs):
        own_rng = np.random.default_rng(rng.integers(2**32))  # so that an input moves alike whichever others stay
        if index in staying or not value.numel():
            inputs.append(value)
            continue
        moved = _moved(value, own_rng, share, subject.frozen.get(index))
        inputs.append(laid_out_like(value, (moved + moved.mH) / 2 if index in symmetric else moved))
    return subject.with_inputs(inputs)


def _moved(value: Tensor, rng: np.random.Generator, share: float, frozen: Array | None) -> Tensor:
    """Move a tensor within its own range, which keeps a probability below 1 and a variance above 0.

    Distinct elements all move towards one value, and so keep their order. Equal ones have to part.
    """
    if frozen is None and is_large([value]) and not value.is_complex() and is_finite(value):
        return _moved_in_pieces(value, rng, share)
    numbers = to_array(value)
    movable = np.isfinite(numbers) if frozen is None else np.isfinite(numbers) & ~frozen
    if not movable.any():
        return value
    low, high = numbers[movable].min(), numbers[movable].max()
    must_part = low == high or is_symmetric(value) or has_repeats(torch.from_numpy(numbers))
    least, most = _range_of_goals(low, high)
    goals = rng.uniform(least, most, numbers.size if must_part else 1)
    return from_array(np.where(movable, numbers + share * (goals - numbers), numbers), value).to(value)


def _moved_in_pieces(value: Tensor, rng: np.random.Generator, share: float) -> Tensor:
    low, high = _range_of_goals(*map(float, value.aminmax()))
    must_part, goal = is_symmetric(value) or has_repeats(value), rng.uniform(low, high)
    moved = fresh(value.shape, value.dtype, value.device)
    for piece, own in pieces(moved, value):
        goals = torch.from_numpy(rng.uniform(low, high, len(own))).to(own) if must_part else own.new_full((), goal)
        piece.copy_(own.lerp(goals, share))
    return moved


def _range_of_goals(low: float, high: float) -> Sequence[float]:
    if low < high:
        return low, high
    return sorted((0.0, 0.75 * high) if abs(high) > NEARLY_ZERO else np.copysign(GOALS_OF_ZERO, high))
