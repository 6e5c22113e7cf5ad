"""At a kink backward may give any value between the slopes of its two sides, and no other."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..call.repeatable import RepeatableCall
from ..util.precision import Array, dot, epsilon, norm, signs
from .closeness import rms
from .probe import StepSizes
from .tolerances import MARGIN
from .vector import VectorFunction
from .verify import move_distance

NEIGHBOURS = 3  # pairs of opposite points
MAX_SUSPECTS = 3
MAX_POOLED = 4  # inputs
SAME_AS_TORCH = 0.02  # the relative gap within which backward gives autograd's own gradient
MIN_SLACK = 0.02  # how far backward may lie outside the slopes, beside their size
MIN_SUSPICIOUS = 0.01  # how far a suspect's gradient lies outside those at nearby points, beside their size


@dataclass(frozen=True)
class Outside:
    """A value of backward's that no side of the kink has."""

    function: VectorFunction
    input: int
    offset: int | None  # of the element; None if all of them move together
    analytic: float
    low: float
    high: float
    tied: int | None = None  # another input, whose equal element moves along


def outside_the_slopes(
    function: VectorFunction, sizes: StepSizes, rng: np.random.Generator, exact: RepeatableCall | None
) -> Outside | None:
    """Find a value of backward's that does not lie between the one-sided slopes.

    `exact` is autograd's derivative of the same code. What torch itself gives at a kink is never a fault.
    """
    upstream = function.rounded(np.abs(function.random_upstream(rng)))
    gradient = function.gradient(upstream)
    own = None if exact is None else function.gradient(upstream, exact)
    if own is not None and np.allclose(gradient, own, rtol=SAME_AS_TORCH, atol=SAME_AS_TORCH * rms(own)):
        return None
    for index, offset, tied in (
        *((i, offset, None) for i, offset in _suspects(function, upstream, gradient, sizes, rng)),
        *((i, None, None) for i in function.movable[:MAX_POOLED]),
        *_ties(function),
    ):
        direction, unit = _direction(function, index, offset, tied)
        analytic, (low, high, bound) = dot(gradient, direction), _slopes(function, direction, upstream, sizes)
        slack = MARGIN * bound + max(MIN_SLACK, 4 * sizes.floor) * max(norm(gradient * direction), abs(low), abs(high))
        torchs = own is not None and abs(dot(own, direction) - analytic) <= slack
        if not torchs and (analytic < low - slack or analytic > high + slack):
            weights = upstream[sum(np.abs(function.change(direction, way * 2.0**-sizes.best)) for way in (-1, 1)) > 0]
            scale = unit * (weights[0] if weights.size == 1 and weights[0] else 1.0)
            return Outside(function, index, offset, analytic / scale, low / scale, high / scale, tied)
    return None


def _direction(function: VectorFunction, index: int, offset: int | None, tied: int | None) -> tuple[Array, float]:
    """Return the direction that moves one element of an input or all of them, and how far it moves each."""
    span, direction = function.spans[index], np.zeros_like(function.point)
    size = function.usual(index) if offset is None else abs(function.point[span][offset]) or function.usual(index)
    unit = 2.0 ** np.frexp(size)[1] / 2
    elements = slice(None) if offset is None else offset
    direction[span][elements] = unit
    if tied is not None:
        direction[function.spans[tied]][elements] = unit
    return function.constrained(direction), unit


def _ties(function: VectorFunction) -> Iterator[tuple[int, int, int]]:
    """Yield an element that two inputs have in common, for each such pair.

    Each alone may get all of the gradient or none, but not both.
    """
    for first, second in itertools.combinations(function.movable[:MAX_POOLED], 2):
        ours, theirs = (function.point[function.spans[i]] for i in (first, second))
        if ours.size == theirs.size:
            yield from ((first, int(offset), second) for offset in np.flatnonzero((ours == theirs) & (ours != 0))[:1])


def _suspects(
    function: VectorFunction, upstream: Array, gradient: Array, sizes: StepSizes, rng: np.random.Generator
) -> list[tuple[int, int]]:
    """Return the elements whose gradient lies furthest from all that it is at nearby points."""
    around = []
    for _ in range(NEIGHBOURS):
        side = signs(rng, gradient.size)
        for nearby in (function.perturbed(rng, move_distance(sizes), side=way) for way in (side, -side)):
            if nearby is not None and nearby.centre.size == upstream.size:
                around.append(nearby.gradient(upstream))
    if not around:
        return []
    low, high = np.min(around, axis=0), np.max(around, axis=0)
    beyond = np.nan_to_num(
        np.maximum(low - gradient, gradient - high) / (np.abs(gradient) + np.abs(low) + np.abs(high))
    )
    chosen = [int(flat) for flat in np.argsort(-beyond * function.free)[:MAX_SUSPECTS] if beyond[flat] > MIN_SUSPICIOUS]
    return [
        (i, flat - span.start)
        for flat in chosen
        for i, span in enumerate(function.spans)
        if span.start <= flat < span.stop
    ]


def _slopes(
    function: VectorFunction, direction: Array, upstream: Array, sizes: StepSizes
) -> tuple[float, float, float]:
    """Return the range that the one-sided slopes allow, and its error. A jump or the domain's edge allows anything."""
    step = 2.0**-sizes.best
    near, far = (
        np.array([function.change(direction, way * length) / (way * length) for way in (-1, 1)])
        for length in (step, 2 * step)
    )
    near, far = (np.where(upstream == 0, 0, slopes) * upstream for slopes in (near, far))
    if not (np.isfinite(near).all() and np.isfinite(far).all()):
        return 0.0, 0.0, np.inf
    unit = max(epsilon(output.dtype) for output in function.outputs)
    rounding = unit * norm(np.where(upstream == 0, 0, function.centre) * upstream) / step
    bound = 2 * float(np.abs(near - far).max(axis=0).sum()) + rounding
    return float(near.min(axis=0).sum()), float(near.max(axis=0).sum()), bound
