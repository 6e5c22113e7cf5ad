"""Whether something that shows at a point shows around it too. A tie or a kink moves away, and a fault stays."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..call.repeatable import Raised, RepeatableCall
from ..util.precision import Array, signs
from ..util.tensors import laid_out_like
from .tolerances import tie_distance
from .vector import VectorFunction

Point = TypeVar("Point")

# To confirm a gap that rounding could have tipped over a kink. Each point halves that chance, at least.
FEW_POINTS = 2
# To confirm single elements in 16 bits, where one tie in eight survives a move: one in 250,000 survives them all.
SOME_POINTS = 6
# To rule out a tie. All of them pick the same side of a three-way tie once in 500,000 times.
MANY_POINTS = 12


@dataclass(frozen=True)
class Neighbourhood(Generic[Point]):
    draw: Callable[[], Point | None]  # gives another nearby point each time, or None if it finds none in the domain
    size: int

    def everywhere(self, holds: Callable[[Point], bool]) -> bool | None:
        """Tell whether it holds at every nearby point. None if the code could not be run at one of them."""
        for point in self._points():
            try:
                if point is None:
                    return None
                if not holds(point):
                    return False
            except Raised:
                return None
        return True

    def lasting(self, here: Array, marked: Callable[[Point], Array]) -> Array:
        """Return those of the elements marked in `here` that are marked at every nearby point too."""
        left = here.copy()

        def some_are_left(point: Point) -> bool:
            np.logical_and(left, marked(point), out=left)
            return bool(left.any())

        return left if left.any() and self.everywhere(some_are_left) else np.zeros_like(here)

    def _points(self) -> Iterator[Point | None]:
        return (self.draw() for _ in range(self.size))


def around_call(
    subject: RepeatableCall, rng: np.random.Generator, dtype: torch.dtype, size: int, *, zeros_too: bool = True
) -> Neighbourhood[RepeatableCall]:
    """Return the same call with its inputs moved off their ties. `dtype` is the narrowest that it computes in."""
    return Neighbourhood(lambda: perturbed(subject, rng, tie_distance(dtype), zeros_too=zeros_too), size)


def around_function(
    function: VectorFunction, rng: np.random.Generator, distance: float, size: int, along: Array | None = None
) -> Neighbourhood[VectorFunction]:
    """Return the function at points in its domain where it has the same outputs. `along` says which inputs move."""

    def draw() -> VectorFunction | None:
        nearby = function.perturbed(rng, distance, along)
        return nearby if nearby is not None and nearby.centre.size == function.centre.size else None

    return Neighbourhood(draw, size)


def perturbed(
    subject: RepeatableCall, rng: np.random.Generator, distance: float, *, zeros_too: bool = False
) -> RepeatableCall:
    """Move each element of each input by half of `distance` to all of it, relative to its size."""

    def move(value: Tensor) -> Tensor:
        drawn = distance * rng.uniform(0.5, 1, value.numel()) * signs(rng, value.numel())
        shift = torch.from_numpy(drawn).view(value.shape).to(value.dtype.to_real()).to(value.device)
        return laid_out_like(value, value * (1 + shift) + (shift.abs() * (value == 0) if zeros_too else 0))

    return subject.with_inputs([move(value) for value in subject.inputs])


def shifted(value: Tensor, rng: np.random.Generator) -> Tensor:
    """Move each element a tenth or so of its size, or of 1, further from zero."""
    drawn = torch.from_numpy(rng.uniform(0.05, 0.25, value.numel())).view(value.shape).to(value.dtype).to(value.device)
    return laid_out_like(value, value * (1 + drawn) + drawn * (value.abs() < 1e-2))
