"""Special values: zeros and extremes in what is differentiated, repeats in indices, and the corners of masks."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from .invariants import Values, hold, is_mask, repaired, tensor_like, values_of
from .mutations import Dimension, Draft, Example, Invalid, Mutation, MutationKind, Variant, drafted, setting
from .places import Place
from .resizing import partition
from .ties import Ties
from .variants import VariantRunner

EXTREME = 100.3  # exp overflows float32 at 89, and a round number would lie on the edge of some grid
MAX_TENSORS = 6  # of each kind
MAX_LEVELS = 3  # in labels that are used as masks: positive, negative and ignored
_REPEATS = "repeats a value"
_BEYOND = "that is far beyond the example's values"
_DEGENERATE = "code often leaves such a degenerate point out of its domain"

ValueChange = Callable[[Values, int], object]  # writes to the values, at or near a position along their first axes


def value_dimensions(runner: VariantRunner, ties: Ties) -> Iterator[Dimension]:
    tensors = [place for place in runner.example.tensors if not place.is_kept and place.value.numel()]
    for place in [place for place in tensors if place.is_differentiated][:MAX_TENSORS]:
        yield Dimension(f"the values of {place.name}", list(_floats(place)))
    for place in [p for p in tensors if not p.is_differentiated and p.role == "argument"][:MAX_TENSORS]:
        if mutations := list(_masks_and_indices(place, runner, ties)):
            yield Dimension(f"the values of {place.name}", mutations)


def _masks_and_indices(place: Place, runner: VariantRunner, ties: Ties) -> Iterator[Mutation]:
    """Yield the special values of a mask, of labels or of indices. Offsets and counts are left as they are."""
    values = runner.example.values(place)
    if partition(values, runner.example.sizes) is not None:
        return
    if is_mask(values):
        yield from _masks(place, [1, 0])
        return
    levels = np.unique(values)
    if set(levels) <= {-1, 0, 1} and values.size > MAX_LEVELS:
        yield from _masks(place, [int(level) for level in levels[::-1]])
    if values.dtype.kind == "i":
        yield from _markers(place, runner, ties)
        yield from _indices(place)


def _mutation(kind: MutationKind, place: Place, text: str, change: ValueChange, doubt: str = "") -> Mutation:
    """Return the mutation that makes the change at the first position where it keeps the invariants."""

    def apply(draft: Draft) -> None:
        if not (before := draft.values(place)).size:
            raise Invalid
        invariants = draft.example.invariants(place)
        for position in (-1, 0, 1):
            values = before.reshape(before.shape or 1).copy()
            change(values, position if len(values) > 1 else 0)
            values = values.reshape(before.shape)
            kept = values if hold(invariants, values) else repaired(invariants, values) if kind == "mask" else None
            if kept is not None and kept.sum() == values.sum() and not np.array_equal(kept, before):
                return draft.put(place, kept)
        raise Invalid

    return Mutation(kind, f"the values of {place.name}", f"{place.name} {text}", apply, doubt=doubt)


def _element(value: float) -> ValueChange:
    return lambda values, position: values.reshape(-1).__setitem__(position % values.size, value)


def _rows(values: Values) -> Values:
    return values.reshape(-1, values.shape[-1])


def _row(value: Callable[[Values], object]) -> ValueChange:
    def change(values: Values, position: int) -> None:
        rows = _rows(values)
        rows[position % len(rows)] = value(rows[position % len(rows)])

    return change


def _floats(place: Place) -> Iterator[Mutation]:
    yield _mutation("value", place, "holds a zero", _element(0))
    for value in (EXTREME, -EXTREME):
        yield _mutation("extreme", place, f"holds {value:g}", _element(value), _BEYOND)
    yield _mutation("value", place, "is negated", lambda values, _: np.negative(values, out=values))
    if place.value.dim() and place.role == "argument":
        yield _mutation("value", place, "has a row of zeros", _row(lambda row: 0), _DEGENERATE)
        yield _mutation("value", place, "has a row of equal values", _row(lambda row: row[0]), _DEGENERATE)


def _masks(place: Place, levels: list[int]) -> Iterator[Mutation]:
    def shown(level: int) -> str:
        return (
            str(bool(level)) if not place.value.is_floating_point() and place.value.dtype.itemsize == 1 else str(level)
        )

    def alone(level: int) -> ValueChange:
        def change(values: Values, position: int) -> None:
            values[values == level] = next(other for other in (0, 1) if other != level)
            _element(level)(values, position)

        return change

    if place.value.dim() > 1:
        yield _mutation("mask", place, f"has a row that is all {shown(0)}", _row(lambda row: 0))
    for level in levels:
        yield _mutation("mask", place, f"holds exactly one {shown(level)}", alone(level))
    if place.value.dim() > 1:
        yield _mutation("mask", place, f"has a row that is all {shown(1)}", _row(lambda row: 1))
    for level in levels[::-1]:
        yield _mutation("mask", place, f"is all {shown(level)}", lambda values, _, level=level: values.fill(level))  # type: ignore[misc]


def _indices(place: Place) -> Iterator[Mutation]:
    def repeat(values: Values, position: int) -> None:
        row = _rows(values)[0]
        row[position % len(row)] = row[(position - 1 if position else 1) % len(row)]

    yield _mutation("index", place, _REPEATS, repeat)
    yield _mutation("index", place, "holds one value throughout", lambda values, _: values.fill(values.max()))


def new_repeats(example: Example, variant: Variant) -> Iterator[str]:
    """Yield a clause for each tensor of indices that has come to repeat a value by growing."""
    known = {mutation.text for mutation in variant}
    for place, tensor in drafted(example, variant).changed.items():
        if not place.is_tensor or tensor is None or (text := f"{place.name} {_REPEATS}") in known:
            continue
        before, after = example.values(place), values_of(tensor)
        if before.dtype.kind == "i" and before.ndim == after.ndim and place.value.dtype.itemsize > 1:
            grown = (axis for axis in range(before.ndim) if after.shape[axis] > before.shape[axis])
            if any(_has_repeats(after, axis) and not _has_repeats(before, axis) for axis in grown):
                yield text


def _has_repeats(values: Values, axis: int) -> bool:
    return bool((np.diff(np.sort(values, axis), axis=axis) == 0).any())


def _markers(place: Place, runner: VariantRunner, ties: Ties) -> Iterator[Mutation]:
    """Yield the mutations that plant a marker among the indices.

    A marker is an int that forward ignores until it turns up there, as `ignore_index` is.
    """
    for marker in (p for p in ties.idle if isinstance(p.value, int)):
        one, every = (_planted(place, marker, everywhere) for everywhere in (False, True))
        if (outputs := runner.forward(one)) is None:
            continue
        if not runner.alike(runner.forward(one, setting(marker, marker.value + 1)), outputs):
            yield from (one, replace(every, doubt=_DEGENERATE))


def _planted(place: Place, marker: Place, everywhere: bool) -> Mutation:
    def apply(draft: Draft) -> None:
        values = draft.values(place)
        values.reshape(-1)[0 if everywhere else -1 :] = marker.value
        draft[place] = tensor_like(place.value, values)

    text = f"{place.name} {'is all' if everywhere else 'holds'} {marker.name} ({marker.value})"
    return Mutation("index", f"the values of {place.name}", text, apply, pins=marker.name)
