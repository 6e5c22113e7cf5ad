"""A size of a case: the axes and numbers that move together, and the values that a new size gives them."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .invariants import Values, is_mask, resampled
from .mutations import Draft, Invalid, Mutation
from .places import Place

SAME_NUMBER = 1e-6  # the relative gap within which a number of the case equals one that is worked out here


class Member(NamedTuple):
    """An axis of a tensor, or an int, that is `factor * size + offset`."""

    place: Place
    axis: int | None
    factor: int = 1
    offset: int = 0

    def at(self, size: int) -> int:
        return self.factor * size + self.offset


class Rider(NamedTuple):
    """A number that forward ignores, and that is a power of the product of some axes of a tensor, as 1/n is."""

    place: Place
    tensor: Place
    axes: tuple[int, ...]
    power: float

    def at(self, shape: Sequence[int]) -> float:
        product = math.prod(shape[axis] for axis in self.axes)
        if product == 0 and self.power < 0:
            raise Invalid
        return type(self.place.value)(product**self.power)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Size:
    name: str
    value: int  # in the example
    members: tuple[Member, ...]
    riders: tuple[Rider, ...] = ()
    step: int = 1  # forward takes only sizes that are a multiple of this away from the example's
    doubles: bool = False  # or only those that are a power of two times it
    twin: str = ""  # a size that equals it in the example, and is free of it

    def allows(self, size: int) -> bool:
        if self.doubles:
            return size > 0 and math.log2(size / self.value).is_integer()
        return size >= 0 and (size - self.value) % self.step == 0

    def at_least(self, size: int) -> int:
        return next(allowed for allowed in range(size, 2 * (size + self.value + self.step)) if self.allows(allowed))

    def to(self, size: int) -> Mutation:
        """Return the mutation that sets this size."""
        # A batch is empty now and then, and an image's height never.
        is_batch = any(member.axis == 0 and member.place.role == "argument" for member in self.members)
        apply, text = functools.partial(self._apply, size=size), f"{self.name} is {size}"
        return Mutation("size", self.name, text, apply, size=size, may_crash=size == 0 and not is_batch)

    def _apply(self, draft: Draft, size: int) -> None:
        shapes = self._move_members(draft, size)
        draft.reserve(sum(math.prod(shape) - place.value.numel() for place, shape in shapes.items()))
        self._resize_tensors(draft, shapes, size)
        self._move_riders(draft, shapes)

    def _move_members(self, draft: Draft, size: int) -> dict[Place, list[int]]:
        """Set the members that are ints, and return the new shapes of the tensors that have the others as axes."""
        lengths: dict[Place, dict[int, int]] = defaultdict(dict)
        for member in self.members:
            if member.at(size) < 0 or (member.axis is None and member.place in draft.changed):
                raise Invalid
            if member.axis is None:
                draft[member.place] = member.at(size)
            elif draft[member.place] is not None:
                lengths[member.place][member.axis] = member.at(size)
        if not lengths and all(member.axis is not None for member in self.members):
            raise Invalid  # it is the size of tensors that are left out
        return {p: [new.get(axis, n) for axis, n in enumerate(p.value.shape)] for p, new in lengths.items()}

    def _resize_tensors(self, draft: Draft, shapes: dict[Place, list[int]], size: int) -> None:
        """Give the tensors their new shapes, and fit every tensor of integers to the new size."""
        for place in draft.tensors:
            values = before = draft.example.values(place)
            if before.dtype.kind == "i" and before.size:
                values = _integers(draft, place, shapes.get(place, before.shape), self.value, size)
            elif place in shapes:
                rng = draft.example.rng(place.name) if place.value.requires_grad else None
                values = resized(before, shapes[place], rng)
            if place in shapes or not np.array_equal(values, before, equal_nan=True):
                draft.put(place, values, repairs=True)

    def _move_riders(self, draft: Draft, shapes: dict[Place, list[int]]) -> None:
        """Work out each rider from the new shapes. All the ways to read it have to agree."""
        for place in dict.fromkeys(rider.place for rider in self.riders):
            readings = {r.at(shapes.get(r.tensor, r.tensor.value.shape)) for r in self.riders if r.place is place}
            if len(readings) > 1:
                raise Invalid
            if not math.isclose(value := readings.pop(), place.value, rel_tol=SAME_NUMBER):
                draft[place] = value


def resized(values: Values, shape: Sequence[int], rng: np.random.Generator | None) -> Values:
    """Return the values in another shape.

    Rows are taken in a cycle, so that linked tensors stay in step. With `rng`, the repeats are then told apart.
    """
    if not values.size and all(shape):
        raise Invalid
    rows = np.ix_(*(np.arange(new) % max(old, 1) for old, new in zip(values.shape, shape, strict=True)))
    taken = np.array(values[rows])
    if rng is None:
        return taken
    fresh = jittered(taken, values, rng)
    first = tuple(slice(old) for old in values.shape)
    fresh[first] = taken[first]
    return fresh


def jittered(values: Values, pool: Values, rng: np.random.Generator) -> Values:
    """Move each element part of the way to one of the pool's with its sign, so that it stays in the pool's range."""
    ordered = np.sort(pool[np.isfinite(pool) & (pool.real != 0)])
    if not ordered.size:
        return values.copy()
    negatives, drawn = np.searchsorted(ordered.real, 0), rng.random(values.shape)
    picks = np.where(values.real < 0, drawn * negatives, negatives + drawn * (len(ordered) - negatives)).astype(int)
    partners = ordered[picks.clip(max=len(ordered) - 1)]
    if abs(ordered).min() < 1:  # a pool of one value, such as a gain of 0.5 throughout, would tell nothing apart
        partners = partners * (0.9 + drawn / 10)
    share = rng.uniform(0.1, 0.6, values.shape)
    return np.where(np.isfinite(values) & (values.real != 0), values + share * (partners - values), values)


def partition(values: Values, sizes: set[int]) -> Values | None:
    """Return the offsets of the segments, if these are offsets or counts that span an axis of the example."""
    if values.dtype.kind != "i" or values.ndim != 1 or len(values) < 2 or values.min() < 0 or is_mask(values):
        return None
    is_offsets = values[0] == 0 and (np.diff(values) >= 0).all()
    offsets = values if is_offsets else np.concatenate([[0], values.cumsum()])
    return offsets if offsets[-1] in sizes and (is_offsets or values.min() > 0) else None


def _integers(draft: Draft, place: Place, shape: Sequence[int], old: int, new: int) -> Values:
    """Return the values of a tensor of integers, for a size that goes from `old` to `new`.

    Nothing says which axis an integer counts along, so one that fits the old size is made to fit the new.
    """
    values = draft.example.values(place)
    if (offsets := partition(values, draft.example.sizes)) is not None:
        if not shape[0]:
            raise Invalid
        if offsets[-1] == old and tuple(shape) == values.shape:
            offsets = (offsets * new / old).round().astype(values.dtype)
        is_offsets = len(offsets) == len(values)
        spread = resampled(offsets, shape[0] + (not is_offsets))
        return spread if is_offsets else np.diff(spread)
    taken, top = resized(values, shape, None), int(values.max())
    if place.is_kept or top > old or (is_mask(values) and (values.ndim > 1 or place.value.dtype.itemsize == 1)):
        return taken
    if new < old:
        return np.asarray(taken.clip(-max(new, 1) if values.min() >= -old else None, max(new - (top < old), 0)))
    # Lengths that are sorted longest first may have to begin with the whole axis.
    is_longest_first = values.ndim == 1 and top == old and values.min() > 0 and (np.diff(values) <= 0).all()
    return np.where(taken == old, new, taken) if is_longest_first and taken.shape == values.shape else taken
