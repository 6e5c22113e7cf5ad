"""The simplest way in which a wrong gradient relates to the right one, where an oracle knows that in every element."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from ..util.precision import Array, epsilon
from ..util.tensors import from_array, is_dense, is_inexact, to_array
from .discrepancy import Discrepancy

MIN_ELEMENTS = 4  # fewer fit anything
MIN_ODDS = 1000  # against a region's holding exactly the wrong elements by chance
UNEXPLAINED = 1e-4  # the share of the gap that a relation may leave...
ROUNDINGS = 16  # ...or this many times the dtype's epsilon, if that is more


class Relation(NamedTuple):
    kind: Literal["conjugate", "times", "over", "lacks", "flipped", "shifted", "reordered", "slices", "region", "edge"]
    name: str = ""  # of a tensor, a term, a dimension or a condition
    factor: float = 1.0


def find_relation(found: Discrepancy) -> Relation | None:
    if found.upstream is None or np.count_nonzero(found.expected) + np.count_nonzero(found.analytic) < 2 * MIN_ELEMENTS:
        return None
    ours, right = (from_array(values.copy(), found.tensor).numpy() for values in (found.analytic, found.expected))
    tolerance = max(UNEXPLAINED, ROUNDINGS * epsilon(found.function.subject.dtype)) * _size(ours - right)
    named = dict(_tensors(found))
    candidates = _candidates(ours, right, named)
    fitting = next((relation for relation, mended in candidates if _size(mended - right) <= tolerance), None)
    return fitting or _region(from_array(found.wrong * 1.0, found.tensor).numpy() != 0, named)


def _size(values: Array) -> float:
    return float(np.sqrt(np.sum(np.abs(values) ** 2)))


def _tensors(found: Discrepancy) -> Iterator[tuple[str, Array]]:
    """Yield the name and the values of each tensor that can be broadcast to the gradient's shape."""
    function, subject, shape = found.function, found.function.subject, found.tensor.shape
    named = [
        (slot.name, value)
        for slot, value in zip(subject.slots, subject.values, strict=True)
        if is_dense(value) and is_inexact(value)
    ]
    if len(function.outputs) == 1 and found.upstream is not None:
        named += [
            ("the output", function.outputs[0]),
            ("upstream", from_array(found.upstream.copy(), function.outputs[0])),
        ]
    for name, value in named:
        if value.dim() <= len(shape) and all(
            own in (1, full) for own, full in zip(value.shape[::-1], shape[::-1], strict=False)
        ):
            yield name, np.broadcast_to(from_array(to_array(value).copy(), value).numpy(), shape)


def _fit(basis: Array, target: Array) -> float:
    """Return the factor that brings `basis` closest to `target`, by least squares."""
    return float(np.real(np.sum(np.conj(basis) * target)) / (_size(basis) ** 2 or 1.0))


def _candidates(ours: Array, right: Array, named: dict[str, Array]) -> Iterator[tuple[Relation, Array]]:
    """Yield each relation, and what the right gradient would be under it."""
    upstream = named.get("upstream")
    if np.iscomplexobj(ours):
        yield Relation("conjugate"), np.conj(ours)
        if upstream is not None:
            yield Relation("conjugate"), np.conj(ours / upstream) * upstream
    for name, tensor in named.items():
        for relation, changed in ((Relation("over", name), ours * tensor), (Relation("times", name), ours / tensor)):
            yield relation._replace(factor=(factor := _fit(changed, right))), factor * changed
    terms = (
        dict(named)
        if upstream is None
        else {"upstream": upstream}
        | {f"upstream * {name}": upstream * t for name, t in named.items() if name != "upstream"}
    )
    for name, term in terms.items():
        yield Relation("lacks", name, factor := _fit(term, right - ours)), ours + factor * term
    for dim in range(ours.ndim):
        yield Relation("flipped", str(dim)), np.flip(ours, dim)
        yield from ((Relation("shifted", str(dim), way), np.roll(ours, -way, dim)) for way in (1, -1))
    if not np.iscomplexobj(ours):
        yield (
            Relation("reordered"),
            np.sort(ours, axis=None)[np.argsort(np.argsort(right, axis=None))].reshape(right.shape),
        )
    yield from _scaled_slices(ours, right)


def _scaled_slices(ours: Array, right: Array) -> Iterator[tuple[Relation, Array]]:
    """Yield, for each dimension, the gradient with each slice along it scaled by the factor that fits best."""
    if ours.ndim <= 1 or ours.size < MIN_ELEMENTS * max(ours.shape) // 2:
        return
    for dim in range(ours.ndim):
        others = tuple(other for other in range(ours.ndim) if other != dim)
        if np.count_nonzero(right) >= 2 * ours.shape[dim]:
            factors = np.sum(np.conj(ours) * right, others, keepdims=True) / np.sum(
                np.abs(ours) ** 2, others, keepdims=True
            )
            yield Relation("slices", str(dim)), ours * factors


def _region(wrong: Array, named: dict[str, Array]) -> Relation | None:
    """Find a plain condition that holds at exactly the wrong elements."""
    count = int(wrong.sum())
    if not 0 < count < wrong.size or math.comb(wrong.size, min(count, wrong.size - count, 8)) < MIN_ODDS:
        return None
    for dim in range(wrong.ndim):
        hit = np.flatnonzero(np.moveaxis(wrong, dim, 0).reshape(wrong.shape[dim], -1).any(axis=1))
        if hit.tolist() in ([0], [wrong.shape[dim] - 1]) and wrong.shape[dim] > 2:
            return Relation("edge", f"the {'last' if hit[0] else 'first'} index of dimension {dim}")
    for name, tensor in named.items():
        if np.iscomplexobj(tensor):
            continue
        for label, values in ((name, tensor), (f"|{name}|", np.abs(tensor))):
            inside, outside = values[wrong], values[~wrong]
            if inside.min() > outside.max():
                return Relation(
                    "region", f"{label} > 0" if outside.max() <= 0 < inside.min() else f"{label} >= {inside.min():.3g}"
                )
            if inside.max() < outside.min():
                return Relation(
                    "region", f"{label} < 0" if inside.max() < 0 <= outside.min() else f"{label} <= {inside.max():.3g}"
                )
    return None
