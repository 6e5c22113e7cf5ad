"""A wrong gradient beside the right one, element by element, whichever oracle found it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..call.repeatable import OutOfTime
from ..util.precision import Array, dot, norm, typical
from ..util.tensors import position
from .judgements import Mismatch
from .locate import Culprit, unit_direction
from .oracle import Disagreement
from .probe import central
from .tolerances import MARGIN
from .vector import VectorFunction

MAX_SIDE = 32  # of a map whose values an oracle gives
MAX_MAPPED = 25  # elements to difference one by one, at two calls for each
COSTLY_ELEMENTS, MAX_MAPPED_COSTLY = 100_000, 16


class Worst(NamedTuple):
    offset: int
    elements: int  # how many from there on the figures are summed over
    analytic: float
    expected: float
    bound: float


@dataclass(frozen=True)
class Discrepancy:
    function: VectorFunction
    input: int
    analytic: Array  # of that input
    expected: Array  # NaN where it is not known well enough to say right or wrong
    wrong: Array
    worst: Worst
    window: tuple[int | slice, ...]  # the part of the input to draw
    upstream: Array | None  # given only if `expected` is autograd's derivative of forward, and so known everywhere
    curve: tuple[tuple[float, float], ...] = ()  # the gap at the worst element against the step

    @property
    def name(self) -> str:
        return self.function.subject.names[self.input]

    @property
    def tensor(self) -> Tensor:
        return self.function.inputs[self.input]

    @property
    def drawn(self) -> Array:
        """Return the offsets of the elements in the window."""
        return _offsets(self.tensor, self.worst.offset, self.window)


def _offsets(tensor: Tensor, offset: int, window: tuple[int | slice, ...]) -> Array:
    """Return the offsets in the window: of the real parts, or of the imaginary ones if `offset` is one."""
    offsets = np.atleast_2d(np.arange(tensor.numel()).reshape(tuple(tensor.shape))[window])
    return 2 * offsets + offset % 2 if tensor.is_complex() else offsets


def _window(tensor: Tensor, offset: int, cells: int) -> tuple[int | slice, ...]:
    """Return an index for at most that many cells around an element, in the last two dimensions."""
    centre, shape = position(offset, tensor), tuple(tensor.shape)[-2:]
    rows = min(shape[0], max(math.isqrt(cells), cells // shape[-1]), MAX_SIDE) if len(shape) == 2 else 1
    sides = (rows, min(cells // rows, MAX_SIDE))[2 - len(shape) :]
    starts = [
        max(min(at - side // 2, size - side), 0) for at, size, side in zip(centre[-2:], shape, sides, strict=True)
    ]
    return (
        *centre[:-2],
        *(slice(start, min(start + side, size)) for start, size, side in zip(starts, shape, sides, strict=True)),
    )


def from_oracle(found: Disagreement) -> Discrepancy:
    span = found.function.spans[found.input]
    scale = float(found.upstream[0]) if found.upstream.size == 1 else 1.0
    analytic, expected, limit = (values[span] / scale for values in (found.gradient, found.expected, found.limit))
    offset = int(np.argmax(np.abs(analytic - expected) * found.wrong[span]))
    worst = Worst(offset, 1, analytic[offset], expected[offset], abs(limit[offset]))
    window = _window(found.function.inputs[found.input], offset, MAX_SIDE**2)
    return Discrepancy(
        found.function, found.input, analytic, expected, found.wrong[span], worst, window, found.upstream / scale
    )


def upstream_scale(culprit: Culprit) -> float:
    """Return what to divide by for display: a single output's upstream gradient, or else the weight it was given."""
    worst = culprit.worst
    if worst.upstream.size == 1:
        return float(worst.upstream[0]) or 1.0
    terms = np.abs(worst.upstream * worst.slopes.value)
    weight = abs(worst.upstream[np.argmax(terms)]) if terms.any() else 1.0
    return 2.0 ** round(math.log2(weight or 1.0))


def worst_of(mismatch: Mismatch, culprit: Culprit, scale: float) -> Worst:
    probe, offset = culprit.worst, int(culprit.elements[0])
    step = float(probe.direction[mismatch.function.spans[culprit.input]][offset]) if culprit.elements.size == 1 else 0.0
    unit = (step or culprit.unit) * scale
    figures = probe.analytic / unit + 0.0, probe.numeric / unit + 0.0, MARGIN * probe.bound / abs(unit)
    return Worst(offset, culprit.elements.size, *figures)


def from_differences(
    mismatch: Mismatch, culprit: Culprit, scale: float, exact: Array | None, tolerance: float
) -> Discrepancy:
    """Build the discrepancy for a mismatch with finite differences.

    Values are divided by `scale`. `tolerance` is the relative gap that is no fault.
    """
    function, worst = mismatch.function, worst_of(mismatch, culprit, scale)
    span, tensor = function.spans[culprit.input], function.inputs[culprit.input]
    analytic = culprit.whole.gradient[span]
    costly = function.point.size + function.centre.size > COSTLY_ELEMENTS
    window = _window(
        tensor, worst.offset, MAX_SIDE**2 if exact is not None else MAX_MAPPED_COSTLY if costly else MAX_MAPPED
    )
    if exact is None:
        expected, noise = _differences(mismatch, culprit, _offsets(tensor, worst.offset, window).ravel())
    else:
        expected, noise = exact[span].copy(), np.full(analytic.size, tolerance * typical(np.abs(exact[span])))
    size = np.maximum(np.abs(analytic), np.abs(expected))
    wrong = (np.abs(expected - analytic) > noise + tolerance * size) & function.free[span]
    if exact is None:
        # An element counts as right only if it was measured as finely as a pass must be.
        expected[~wrong & (noise > function.precision.loosest * size)] = np.nan
        if worst.elements == 1 and culprit.input not in function.subject.symmetric:
            expected[worst.offset] = worst.expected * scale
    wrong[worst.offset] |= worst.elements == 1
    curve = _curve(mismatch, culprit, abs(scale))
    return Discrepancy(
        function,
        culprit.input,
        analytic / scale,
        expected / scale,
        wrong,
        worst,
        window,
        None if exact is None else culprit.whole.upstream / scale,
        curve,
    )


def _differences(mismatch: Mismatch, culprit: Culprit, offsets: Array) -> tuple[Array, Array]:
    """Return a central difference for each element, and what rounding and a kink may have done to it."""
    function, whole, step = mismatch.function, culprit.whole, 2.0**-mismatch.sizes.best
    span, used = function.spans[culprit.input], whole.upstream != 0
    numeric, noise = np.full(span.stop - span.start, np.nan), np.zeros(span.stop - span.start)
    upstream, bound = whole.upstream[used], np.nan_to_num(whole.slopes.bound[used], posinf=0)
    try:
        for offset in offsets:
            direction = unit_direction(mismatch, whole, flat := span.start + offset)
            if not direction[flat]:
                continue
            right, left = (function.change(direction, way * step)[used] / (way * step) for way in (1, -1))
            mirrored = dot(direction, whole.gradient) - direction[flat] * whole.gradient[flat]
            numeric[offset] = (dot(right + left, upstream) / 2 - mirrored) / direction[flat]
            moved = (right != 0) | (left != 0)
            # Outputs that did not move at all say that the slope is zero, unless backward's is too small to move them.
            rounding = norm(bound * upstream * (moved if moved.any() or not whole.gradient[flat] else 1))
            noise[offset] = (MARGIN * rounding + abs(dot(right - left, upstream))) / direction[flat]
    except OutOfTime:
        pass
    return numeric, noise


def _curve(mismatch: Mismatch, culprit: Culprit, scale: float) -> tuple[tuple[float, float], ...]:
    """Return the gap at each of several steps. A right gradient gives a V, and a wrong one a level line."""
    worst, points = culprit.worst, []
    try:
        for exponent in mismatch.function.precision.steps[:7:2]:
            gap = abs(central(mismatch.function, worst.direction, worst.upstream, 2.0**-exponent) - worst.analytic)
            if math.isfinite(gap):
                points.append((2.0**-exponent * culprit.unit, gap / culprit.unit / scale))
    except OutOfTime:
        pass
    return tuple(reversed(points))
