"""What the values of an example show. Code may count on any of it, so a variant has to keep it all."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..util.tensors import is_inexact, plain

Values = NDArray[Any]
MAX_FACTORED = 512  # rows of a matrix
ROUNDINGS = 8  # times the dtype's epsilon: how closely an invariant has to hold, between the two limits below
MIN_TOLERANCE = 1e-5  # values that were worked out in float32 and then widened keep its rounding
MAX_TOLERANCE = 0.02


class Invariant(NamedTuple):
    holds: Callable[[Values], Any]
    repair: Callable[[Values], Values] = lambda values: values
    axis: int | None = None  # the one that it runs along, counted from the end


def values_of(tensor: Tensor) -> Values:
    wide = torch.complex128 if tensor.is_complex() else torch.float64 if is_inexact(tensor) else torch.int64
    return plain(tensor).cpu().to(wide).resolve_conj().resolve_neg().numpy().copy()


def tensor_like(template: Tensor, values: Values) -> Tensor:
    tensor = torch.from_numpy(np.array(values, order="C")).to(template.dtype).to(template.device)
    return tensor.requires_grad_(template.requires_grad)


def is_mask(values: Values) -> bool:
    return bool(values.size and ((values == 0) | (values == 1)).all())


def hold(invariants: list[Invariant], values: Values) -> bool:
    """Tell whether the values keep all of the invariants."""
    try:
        return not values.size or all(np.all(invariant.holds(values)) for invariant in invariants)
    except (
        ValueError,
        IndexError,
    ):  # the invariant is about an axis that is gone, or a matrix that is no longer square
        return False


def repaired(invariants: list[Invariant], values: Values) -> Values | None:
    """Return the values with the invariants restored. None if they cannot all be."""
    for invariant in invariants:
        if not hold([invariant], values):
            try:
                values = invariant.repair(values)
            except (ValueError, IndexError):
                return None
    return values if hold(invariants, values) else None


def invariants_of(tensor: Tensor) -> list[Invariant]:
    """Return the invariants that the tensor's values keep, in the order in which to repair them."""
    values = values_of(tensor)
    tolerance = 0.0
    if is_inexact(tensor):
        tolerance = min(max(ROUNDINGS * torch.finfo(tensor.dtype).eps, MIN_TOLERANCE), MAX_TOLERANCE)
    candidates = [
        *_matrix_invariants(values, tolerance),
        *_line_invariants(values, tolerance),
        *_range_invariants(values),
    ]
    return [invariant for invariant in candidates if values.size and hold([invariant], values)]


def _range_invariants(example: Values) -> Iterator[Invariant]:
    if example.dtype.kind == "i":
        yield Invariant(lambda v: v >= 0)
        if not is_mask(example):  # a label of 0 is no sign that 0 is barred, but a length of 0 may be
            yield Invariant(lambda v: v > 0)
        return
    if example.dtype.kind == "f":
        yield Invariant(lambda v: v > 0)
        yield Invariant(lambda v: v >= 0)
        yield Invariant(lambda v: v < 0)
        yield Invariant(lambda v: v <= 0)
        yield Invariant(lambda v: v >= 1)
        yield Invariant(lambda v: abs(v) < 1, lambda v: v * 0.99 / abs(v).max())
    yield Invariant(lambda v: abs(v) <= 1)


def _line_invariants(example: Values, tolerance: float) -> Iterator[Invariant]:
    """Yield what may hold along the axes: the order of a box's corners, each axis's own patterns, and totals of 1."""
    if example.ndim and example.shape[-1] in (2, 4) and example.size > 2 and example.dtype.kind != "c":
        yield Invariant(lambda v: np.less(*np.split(v, 2, -1)), _corners_in_order, -1)
    for axis in range(-1, -example.ndim - 1, -1):
        if example.shape[axis] > 1:
            yield from _axis_invariants(example, axis, tolerance)
    yield from _total_invariants(example, tolerance)


def _axis_invariants(example: Values, axis: int, tolerance: float) -> Iterator[Invariant]:
    """Yield what may hold along one axis that is longer than 1."""
    length, real_part_varies = example.shape[axis], np.ptp(example.real, axis).any()
    if np.ptp(abs(example), axis).any() or real_part_varies:
        yield from _order_invariants(example, axis)
    yield from _sum_invariants(example, axis, tolerance)
    if tolerance and real_part_varies and not is_mask(example):
        if length > 2:
            yield _palindrome(axis, tolerance)
        if length > 3:
            yield from (_paired(axis, sign, halves=halves) for halves in (True, False) for sign in (1, -1))
    if example.ndim == 2 and length == 2 < example.shape[axis + 1] and example.dtype.kind == "i":
        yield _undirected(axis)


def _total_invariants(example: Values, tolerance: float) -> Iterator[Invariant]:
    """Yield the invariants that the whole tensor, or each of its matrices, sums to 1."""
    if example.ndim > 1 and example.size > 1:
        yield Invariant(lambda v: abs(v.sum() - 1) <= tolerance, lambda v: v / v.sum() if tolerance else v)
    if example.ndim > 2 and tolerance and example.shape[-1] * example.shape[-2] > 1:
        yield Invariant(lambda v: abs(v.sum((-2, -1)) - 1) <= tolerance, lambda v: v / v.sum((-2, -1), keepdims=True))


def _palindrome(axis: int, tolerance: float) -> Invariant:
    return Invariant(
        lambda v: abs(v - np.flip(v, axis)) <= tolerance * abs(v).max(), lambda v: (v + np.flip(v, axis)) / 2, axis
    )


def _paired(axis: int, sign: int, *, halves: bool) -> Invariant:
    """Return the invariant that each value comes twice, in the two halves or side by side.

    The tables of a rotary embedding are like that.
    """

    def pairs(values: Values) -> Values:
        """Reshape the values so that the two of a pair lie along the last axis. It raises for an odd length."""
        lines = np.moveaxis(values, axis, -1)
        return (
            lines.reshape(*lines.shape[:-1], 2, -1).swapaxes(-1, -2)
            if halves
            else lines.reshape(*lines.shape[:-1], -1, 2)
        )

    def repair(values: Values) -> Values:
        both = pairs(values)[..., :1] * np.array([1, sign])
        lines = both.swapaxes(-1, -2) if halves else both
        return np.asarray(np.moveaxis(lines.reshape(*lines.shape[:-2], -1), -1, axis))

    return Invariant(lambda v: pairs(v)[..., 1] == sign * pairs(v)[..., 0], repair, axis)


def _undirected(axis: int) -> Invariant:
    """Return the invariant that a list of edges holds each in both directions."""

    def holds(values: Values) -> bool:
        edges = list(map(tuple, np.moveaxis(values, axis, -1).tolist()))
        return sorted(edges) == sorted(edge[::-1] for edge in edges)

    return Invariant(holds, axis=axis)


def _corners_in_order(values: Values) -> Values:
    low, high = np.split(values, 2, -1)
    return np.concatenate([np.minimum(low, high), np.maximum(low, high)], -1)


def _order_invariants(example: Values, axis: int) -> Iterator[Invariant]:
    is_integer = example.dtype.kind == "i"
    if is_integer and not (is_mask(example) and example.ndim > 1):
        yield Invariant(
            lambda v: np.moveaxis(np.sort(v, axis), axis, -1) == np.arange(v.shape[axis]),
            lambda v: v.argsort(axis, kind="stable").argsort(axis),
            axis,
        )
    if example.dtype.kind == "c" or (example.size < 3 and not is_integer):
        return
    for sign in (1, -1):
        yield _sorted(axis, sign)
        if sign > 0 or not is_integer:  # lengths that fall may be equal
            yield _strictly_sorted(axis, sign)


def _sorted(axis: int, sign: int) -> Invariant:
    return Invariant(lambda v: sign * np.diff(v, axis=axis) >= 0, lambda v: sign * np.sort(sign * v, axis), axis)


def _strictly_sorted(axis: int, sign: int) -> Invariant:
    def spread(line: Values) -> Values:
        return resampled(sign * np.unique(sign * line), len(line))

    return Invariant(lambda v: sign * np.diff(v, axis=axis) > 0, lambda v: np.apply_along_axis(spread, axis, v), axis)


def resampled(line: Values, count: int) -> Values:
    """Interpolate `count` values along the line, from its first to its last."""
    values = np.interp(np.linspace(0, len(line) - 1, count), np.arange(len(line)), line)
    return values.round().astype(line.dtype) if line.dtype.kind == "i" else values


def _sum_invariants(example: Values, axis: int, tolerance: float) -> Iterator[Invariant]:
    def total(values: Values) -> Values:
        return np.asarray(values.sum(axis, keepdims=True))

    def one_hot(values: Values) -> Values:
        return np.asarray((values.cumsum(axis) == 1) & (values == 1), values.dtype)

    yield Invariant(
        lambda v: abs(total(v) - 1) <= tolerance, one_hot if is_mask(example) else lambda v: v / total(v), axis
    )
    if not tolerance or is_mask(example):
        return
    yield Invariant(lambda v: abs(total(v)) <= tolerance * total(abs(v)), lambda v: v - total(v) / v.shape[axis], axis)
    yield Invariant(lambda v: abs(total(np.exp(v)) - 1) <= tolerance, lambda v: v - np.log(total(np.exp(v))), axis)
    yield Invariant(lambda v: abs(total(abs(v) ** 2) - 1) <= tolerance, lambda v: v / total(abs(v) ** 2) ** 0.5, axis)


def _matrix_invariants(example: Values, tolerance: float) -> Iterator[Invariant]:
    if example.ndim < 2 or min(example.shape[-2:]) < 2 or not example.size or (example == example.flat[0]).all():
        return
    parts = [invariant for side in (np.less, np.equal, np.greater) for invariant in _constant_part(example, side)]
    if not is_mask(example) or hold(parts, example):  # a part of a mask is often constant by chance
        yield from parts
    if example.shape[-1] == example.shape[-2]:
        yield from (_mirrored(sign, conjugates, tolerance) for sign in (1, -1) for conjugates in (False, True))
    if tolerance and max(example.shape[-2:]) <= MAX_FACTORED and np.isfinite(example).all():
        yield Invariant(lambda v: abs(np.linalg.svd(v, compute_uv=False) - 1) <= 4 * tolerance, _orthogonal)
        if hold([_mirrored(1, True, tolerance)], example):
            yield _definite(float(np.linalg.eigvalsh(example).min()), float(abs(example).max()) * tolerance)


def _constant_part(example: Values, side: np.ufunc) -> Iterator[Invariant]:
    """Yield the invariant that the diagonal, or all that lies to one side of it, is constant."""

    def part(values: Values) -> Any:
        return side.outer(*map(np.arange, values.shape[-2:]))

    chosen = example[..., part(example)]
    if (constant := chosen.flat[0]) == 0 or chosen.size > 1:
        yield Invariant(lambda v: v[..., part(v)] == constant, lambda v: np.where(part(v), constant, v))


def _mirrored(sign: int, conjugates: bool, tolerance: float) -> Invariant:
    def mirror(values: Values) -> Values:
        return sign * (values.conj() if conjugates else values).swapaxes(-1, -2)

    return Invariant(
        lambda v: v.shape[-1] == v.shape[-2] and np.allclose(v, mirror(v), 0, tolerance * abs(v[np.isfinite(v)]).max()),
        lambda v: (v + mirror(v)) / 2 if tolerance else np.triu(v) + mirror(np.triu(v, 1)),
    )


def _orthogonal(values: Values) -> Values:
    left, _, right = np.linalg.svd(values, full_matrices=False)
    return np.asarray(left @ right)


def _definite(lowest: float, rounding: float) -> Invariant:
    """Return the invariant that no eigenvalue falls far below the example's lowest, if that is not negative."""

    def lifted(values: Values) -> Values:
        lack = max(lowest, rounding) - np.linalg.eigvalsh(values)[..., :1, None]
        return np.asarray(values + lack.clip(0) * np.eye(values.shape[-1]))

    floor = lowest / 2 if lowest > rounding else -rounding
    return Invariant(lambda v: np.linalg.eigvalsh(v) >= floor, lifted)
