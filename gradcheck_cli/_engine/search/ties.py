"""What each number of a case is to the code: an axis, a size, an option, or something that only backward reads."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from .invariants import tensor_like
from .mutations import Draft, Mutation, setting
from .places import Place
from .resizing import Rider
from .variants import VariantRunner

POWERS = (1, -1, 0.5, -0.5)
MAX_NUMBERS = 24  # that are looked into
MAX_CONSTANTS = 8  # tensors that are not differentiated


@dataclass
class Ties:
    dims: list[Place] = field(default_factory=list)
    options: list[Place] = field(default_factory=list)  # free to vary
    sizes: list[Place] = field(default_factory=list)  # equal to an axis, and refused without it
    riders: list[Rider] = field(default_factory=list)
    idle: list[Place] = field(default_factory=list)  # forward does not depend on them here
    derived: list[Place] = field(default_factory=list)  # only backward does, so they may follow from the other inputs


class _Poison:
    """Code that does anything with this but store it raises."""

    def __repr__(self) -> str:
        return "unusable"

    def __bool__(self) -> bool:
        raise TypeError("it is not a number")

    def __eq__(self, other: object) -> bool:
        raise TypeError("it is not a number")

    __hash__ = object.__hash__


def find_ties(runner: VariantRunner) -> Ties:
    ties, example = Ties(), runner.example
    numbers = [p for p in example.places if type(p.value) in (int, float) and math.isfinite(p.value)]
    numbers = [p for p in numbers if not p.is_constant or (type(p.value) is int and p.value > 1)]
    for place in numbers[:MAX_NUMBERS]:
        _sort(runner, place, ties)
    constants = [p for p in example.tensors if not p.is_differentiated and not p.is_kept and p.value.numel()]
    for place in constants[:MAX_CONSTANTS]:
        if runner.ignores(mutation := _stirred(place)) and _moves_gradient(runner, mutation):
            ties.derived.append(place)
    ties.options = [
        p for p in ties.options if not p.is_constant and not any(_are_related(p, other) for other in ties.derived)
    ]
    return ties


def _sort(runner: VariantRunner, place: Place, ties: Ties) -> None:
    value, is_int = place.value, isinstance(place.value, int)
    readings = list(_readings(runner, place))
    if place.is_kept:  # it cannot be probed, so it holds every size that it may stand for
        ties.riders += [rider for rider in readings if is_int and len(rider.axes) == 1 and value > 1]
        return
    if is_int and _is_dim(runner, place):
        ties.dims.append(place)
        return
    above, below = (setting(place, v) for v in ((value + 1, value - 1) if is_int else (value * 2 or 0.5, value / 2)))
    if runner.forward(above) is None and is_int and value > 0 and (readings or value - 1 in runner.example.sizes):
        ties.sizes.append(place)
    elif not runner.ignores(above):
        ties.options.append(place)
    elif readings and value != 1 and (not runner.ignores(below) or _moves_gradient(runner, below)):
        ties.riders += readings
    elif (
        is_int
        and runner.forward(setting(place, _Poison())) is None
        and not (readings and _moves_gradient(runner, above))
    ):
        ties.options.append(place)
        ties.idle.append(place)
    elif not _moves_gradient(runner, above):
        ties.idle.append(place)
    elif readings:
        ties.riders += readings
    else:
        ties.derived.append(place)


def _moves_gradient(runner: VariantRunner, mutation: Mutation) -> bool:
    return not runner.alike(runner.gradients(mutation), runner.gradients())


def _is_dim(runner: VariantRunner, place: Place) -> bool:
    """A dim means the same when it is counted from the other end, and is refused far beyond both."""
    ranks = sorted({len(t.shape) for t in (*(p.value for p in runner.example.tensors), *runner.outputs)})
    if (
        not ranks
        or not -ranks[-1] <= place.value < ranks[-1]
        or runner.forward(setting(place, ranks[-1] + 7)) is not None
    ):
        return False
    mirrored = (place.value + (rank if place.value < 0 else -rank) for rank in ranks if -rank <= place.value < rank)
    return place.value < 0 or any(runner.alike(runner.forward(setting(place, dim)), runner.outputs) for dim in mirrored)


def _readings(runner: VariantRunner, place: Place) -> Iterator[Rider]:
    """The ways to read a number as a product of axes, or as its root or reciprocal."""
    is_int = isinstance(place.value, int)
    for tensor in runner.example.tensors if is_int or place.value != 1 else ():
        shape = tensor.value.shape
        axes = [axis for axis, length in enumerate(shape) if length > 1 or length == place.value]
        for chosen in (c for count in range(1, min(len(axes), 5) + 1) for c in itertools.combinations(axes, count)):
            product = math.prod(shape[axis] for axis in chosen)
            for power in POWERS[: 1 if is_int else None] if product else ():
                if math.isclose(product**power, place.value, rel_tol=1e-6):
                    yield Rider(place, tensor, chosen, power)


def _stirred(place: Place) -> Mutation:
    """Other values of the same kind, whatever the invariants."""

    def apply(draft: Draft) -> None:
        values = draft.values(place)
        stirred = np.roll(values, 1) if np.ptp(abs(values)) or values.dtype.kind == "i" else values / 2 + 0.25
        draft[place] = tensor_like(place.value, stirred)

    return Mutation("value", place.name, f"{place.name} is stirred", apply)


def _are_related(option: Place, derived: Place) -> bool:
    if derived.is_tensor or option.value <= 0 or derived.value == 1:
        return False
    return any(
        math.isclose(derived.value, v, rel_tol=1e-6) for v in (1 - option.value, *(option.value**p for p in POWERS))
    )
