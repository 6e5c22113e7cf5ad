"""What each number of a case is to the code: an axis, a size, an option, or something that only backward reads."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from .invariants import tensor_like
from .mutations import Draft, Mutation, setting
from .places import Place
from .resizing import SAME_NUMBER, Rider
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
    """A stand-in for a number. Code that does anything with it but store it raises."""

    def __repr__(self) -> str:
        return "unusable"

    def __bool__(self) -> bool:
        raise TypeError("it is not a number")

    def __eq__(self, other: object) -> bool:
        raise TypeError("it is not a number")

    __hash__ = object.__hash__


def find_ties(runner: VariantRunner) -> Ties:
    """Find what each number and each constant tensor is to the code, by changing them one at a time."""
    ties, example = Ties(), runner.example
    for place in list(filter(_is_worth_probing, example.places))[:MAX_NUMBERS]:
        _classify(runner, place, ties)
    constants = [p for p in example.tensors if not p.is_differentiated and not p.is_kept and p.value.numel()]
    for place in constants[:MAX_CONSTANTS]:
        if runner.ignores(mutation := _stirred(place)) and _moves_gradient(runner, mutation):
            ties.derived.append(place)
    ties.options = [
        p for p in ties.options if not p.is_constant and not any(_are_related(p, other) for other in ties.derived)
    ]
    return ties


def _is_worth_probing(place: Place) -> bool:
    """Tell whether the place holds a finite number. A constant counts only if it could be a size."""
    if type(place.value) not in (int, float) or not math.isfinite(place.value):
        return False
    return not place.is_constant or (type(place.value) is int and place.value > 1)


def _classify(runner: VariantRunner, place: Place, ties: Ties) -> None:
    """Add a number to the lists of `ties` that it belongs in."""
    value, is_int = place.value, isinstance(place.value, int)
    readings = list(_readings(runner, place))
    if place.is_kept:  # it cannot be probed, so it holds every size that it may stand for
        if is_int and value > 1:
            ties.riders += [rider for rider in readings if len(rider.axes) == 1]
        return
    if is_int and _is_dim(runner, place):
        ties.dims.append(place)
        return
    above, _ = _neighbours(place)
    may_be_a_size = is_int and value > 0 and (readings or value - 1 in runner.example.sizes)
    if runner.forward(above) is None and may_be_a_size:
        ties.sizes.append(place)
    elif runner.ignores(above):
        _classify_ignored(runner, place, readings, ties)
    else:
        ties.options.append(place)


def _classify_ignored(runner: VariantRunner, place: Place, readings: list[Rider], ties: Ties) -> None:
    """Add to `ties` a number whose larger neighbour leaves forward's outputs as they were."""
    above, below = _neighbours(place)
    if readings and place.value != 1 and (not runner.ignores(below) or _moves_gradient(runner, below)):
        ties.riders += readings
    elif _is_int_that_forward_reads(runner, place) and not (readings and _moves_gradient(runner, above)):
        ties.options.append(place)
        ties.idle.append(place)
    elif not _moves_gradient(runner, above):
        ties.idle.append(place)
    elif readings:
        ties.riders += readings
    else:
        ties.derived.append(place)


def _neighbours(place: Place) -> tuple[Mutation, Mutation]:
    """Return the mutations that make a number larger and smaller: an int by 1, and a float by a factor of 2."""
    if isinstance(place.value, int):
        return setting(place, place.value + 1), setting(place, place.value - 1)
    return setting(place, place.value * 2 or 0.5), setting(place, place.value / 2)


def _is_int_that_forward_reads(runner: VariantRunner, place: Place) -> bool:
    return isinstance(place.value, int) and runner.forward(setting(place, _Poison())) is None


def _moves_gradient(runner: VariantRunner, mutation: Mutation) -> bool:
    return not runner.alike(runner.gradients(mutation), runner.gradients())


def _is_dim(runner: VariantRunner, place: Place) -> bool:
    """Tell whether an int is a dim.

    A dim means the same when it is counted from the other end, and is refused far beyond both.
    """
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
    """Yield the ways to read a number as a product of axes, or as its root or reciprocal."""
    is_int = isinstance(place.value, int)
    if not is_int and place.value == 1:
        return
    powers = POWERS[:1] if is_int else POWERS
    for tensor in runner.example.tensors:
        shape = tensor.value.shape
        axes = [axis for axis, length in enumerate(shape) if length > 1 or length == place.value]
        for chosen in (c for count in range(1, min(len(axes), 5) + 1) for c in itertools.combinations(axes, count)):
            if not (product := math.prod(shape[axis] for axis in chosen)):
                continue
            for power in powers:
                if math.isclose(product**power, place.value, rel_tol=SAME_NUMBER):
                    yield Rider(place, tensor, chosen, power)


def _stirred(place: Place) -> Mutation:
    """Return the mutation that gives a tensor other values of the same kind, whatever its invariants."""

    def apply(draft: Draft) -> None:
        values = draft.values(place)
        stirred = np.roll(values, 1) if np.ptp(abs(values)) or values.dtype.kind == "i" else values / 2 + 0.25
        draft[place] = tensor_like(place.value, stirred)

    return Mutation("value", place.name, f"{place.name} is stirred", apply)


def _are_related(option: Place, derived: Place) -> bool:
    """Tell whether a derived number is 1 minus the option, or one of its powers."""
    if derived.is_tensor or option.value <= 0 or derived.value == 1:
        return False
    return any(
        math.isclose(derived.value, v, rel_tol=SAME_NUMBER)
        for v in (1 - option.value, *(option.value**p for p in POWERS))
    )
