"""Backward summed along a path, against the change of the output. It resolves what rounding hides from differences.

A difference needs a step so short that the slope stays the same, and over such a step an output in 16 bits hardly
moves. The sum of backward's slopes along a path equals the output's change however long the path is.
"""

import contextlib
import itertools
import math
from dataclasses import dataclass

import numpy as np
import torch

from ..call.repeatable import Raised
from ..util.precision import Array, dot, epsilon, norm, smallest
from .judgements import Mismatch, Unmeasured
from .tolerances import MARGIN
from .vector import VectorFunction, flatten

SHORTEST, GROWTH = 2.0**-3, 4.0  # of a path, in units of the input's own size
LONGEST = 2.0**10  # times that size, or times 1 for a smaller input. Further out, it would be another function
CLEAR_CHANGE = 48.0  # roundings of the output, at which a path is long enough to begin with
MAX_LENGTHS = 3  # that are walked
SEGMENTS = (16, 32, 64, 128)  # each halves those before, and so reuses their points
SIGMAS = 3.0  # that a bound covers
MAX_UPSTREAM = 2.0**12  # well within float16
NO_GRADIENT = 1e-13  # beside the output over the input: what is left of terms that cancel in float64


@dataclass(frozen=True)
class PathFit:
    """The output's change is `ratio` times what backward's slopes add up to, give or take `bound`."""

    ratio: float
    bound: float

    @property
    def sensitivity(self) -> float:
        """The least wrong factor in backward that could not have given this."""
        return MARGIN * self.bound + abs(self.ratio - 1)

    @property
    def disagrees(self) -> bool:
        return abs(self.ratio - 1) > MARGIN * self.bound


def fit_along_a_path(unmeasured: Unmeasured, rng: np.random.Generator) -> PathFit | None:
    """Move the input along its gradient, ever further until the fit is sharp. None if it never is."""
    function, index, dtype, goal, floor = unmeasured
    upstream = function.random_upstream(rng)
    direction = function.direction(rng, [index], along=function.gradient(upstream))
    for length in _lengths(function, index, direction, dtype)[:MAX_LENGTHS]:
        with contextlib.suppress(Raised):
            upstream = _sharpest_upstream(function, direction, length, dtype)
            fit = _Path(function, direction * length, upstream, dtype).fit(goal, floor)
            if fit.disagrees:
                return fit
            if fit.sensitivity <= goal:
                others = _other_directions(function, index, upstream, rng)
                is_whole = all(_Path(function, other * length, upstream, dtype).is_explained(floor) for other in others)
                return fit if is_whole else PathFit(math.inf, fit.bound)
    return None


def _other_directions(function: VectorFunction, index: int, upstream: Array, rng: np.random.Generator) -> list[Array]:
    """Return directions for what a path along backward's own gradient misses: above all, where that is zero."""
    is_zero = function.gradient(upstream) == 0
    rising = function.direction(rng, [index], along=np.ones_like(function.point))
    directions = [function.direction(rng, [index]), rising * is_zero, function.direction(rng, [index]) * is_zero]
    return [function.constrained(direction) for direction in directions if direction.any()]


def closes_along_a_path(mismatch: Mismatch, dtype: torch.dtype) -> bool:
    """Tell whether the gap of a failed probe is mostly gone over a long move in the same direction."""
    failed = mismatch.probe
    with contextlib.suppress(Raised):
        fit = _Path(mismatch.function, failed.direction * SHORTEST, failed.upstream, dtype).fit(math.inf, 0.0)
        return math.isfinite(fit.bound) and abs(fit.ratio - 1) * abs(failed.analytic) < failed.gap / 2
    return False


def is_constant_in(unmeasured: Unmeasured, rng: np.random.Generator) -> bool:
    """Tell whether backward gives this input zero, and long moves of it change no output by more than a rounding."""
    function, index, dtype, *_ = unmeasured
    upstream, reach = function.random_upstream(rng), max(function.usual(index), 1.0)
    span, level = function.spans[index], max(norm(function.centre[function.live]), reach)
    if norm(function.gradient(upstream)[span]) * reach > NO_GRADIENT * level * norm(upstream):
        return False
    for along in (None, function.point, np.ones_like(function.point)):
        direction = function.direction(rng, [index], along=along, least=1.0)
        for length in (-0.5, SHORTEST, 1.0):
            change = function.change(direction, length)[function.live]
            allowed = np.maximum(_roundings(function.centre[function.live], dtype), NO_GRADIENT * level)
            if not (np.abs(change) <= allowed).all():
                return False
    return True


def _roundings(values: Array, dtype: torch.dtype) -> Array:
    """Return the spacing of the dtype's numbers at these values, or up to twice that."""
    return np.asarray(np.maximum(epsilon(dtype) * np.abs(values), smallest(dtype)))


def _lengths(function: VectorFunction, index: int, direction: Array, dtype: torch.dtype) -> list[float]:
    """Return the signed lengths to try: those that move the output clearly, shortest first, and else the best."""
    longest, changes = LONGEST / min(function.usual(index), 1.0), {}
    for way in (1, -1):
        length, clear = SHORTEST, 0
        while length <= longest and clear < MAX_LENGTHS:
            change = function.change(direction, way * length)[function.live]
            if not np.isfinite(change).all():
                break
            centre = function.centre[function.live]
            changes[way * length] = norm(change / _roundings(np.maximum(abs(centre), abs(centre + change)), dtype))
            clear += changes[way * length] >= CLEAR_CHANGE
            length *= GROWTH
    enough = min(CLEAR_CHANGE, max(changes.values(), default=0.0) / 2)
    return sorted((length for length, change in changes.items() if change >= enough > 0), key=abs)


def _sharpest_upstream(function: VectorFunction, direction: Array, length: float, dtype: torch.dtype) -> Array:
    """Weight each output by how far it moves beside its own rounding, and lift the gradient clear of underflow."""
    change = np.where(function.live, function.change(direction, length), 0)
    centre = np.where(function.live, function.centre, 1)
    weights = change / _roundings(np.maximum(abs(centre), abs(centre + change)), dtype) ** 2
    weights /= np.abs(weights).max()
    largest = np.abs(function.gradient(function.rounded(weights))[direction != 0]).max()
    return function.rounded(weights * 2.0 ** -np.frexp(np.clip(largest, 1 / MAX_UPSTREAM, 1))[1])


class _Path:
    """A straight path from the function's point. Its points are rounded to the inputs' dtypes, and used as they are."""

    def __init__(self, function: VectorFunction, step: Array, upstream: Array, dtype: torch.dtype) -> None:
        self._function, self._step, self._upstream, self._dtype = function, step, upstream, dtype
        self._visited: dict[float, tuple[Array, Array, Array]] = {}

    def fit(self, goal: float, floor: float) -> PathFit:
        """Take ever more points, until the fit is sharp enough or more of them could not make it so."""
        for segments in SEGMENTS:
            fit = self._fit(segments, floor)
            if fit.sensitivity <= goal / 2 or MARGIN * fit.bound > goal * SEGMENTS[-1] / segments:
                break
        return fit

    def is_explained(self, floor: float) -> bool:
        """Tell whether backward's slopes add up to the change of the output, which may well be none."""
        try:
            visits = [self._visit(k / SEGMENTS[0]) for k in range(SEGMENTS[0] + 1)]
        except Raised:
            return True
        values, sums = self._values(visits), _summed(visits)
        if not np.isfinite([*values, *sums]).all():  # it has left the domain
            return True
        jitter = float(np.diff(values - sums).std())
        summing = np.abs(sums[::2] - _summed(visits[::2])).max() + self._function.underflow(self._step)
        own = max(floor, epsilon(self._dtype)) * norm(visits[0][2] * self._step) * len(visits) ** 0.5
        limit = MARGIN * (2 * max(self._rounding(visits), jitter) + summing + own)
        return bool(np.abs(values - sums).max() <= limit)

    def _values(self, visits: list[tuple[Array, Array, Array]]) -> Array:
        return np.array([dot(outputs - visits[0][1], self._upstream) for _, outputs, _ in visits])

    def _rounding(self, visits: list[tuple[Array, Array, Array]]) -> float:
        """Return the standard deviation of the rounding in one value."""
        return max(norm(self._upstream * _roundings(outputs, self._dtype)) for _, outputs, _ in visits) / math.sqrt(12)

    def _visit(self, share: float) -> tuple[Array, Array, Array]:
        """Return the point that far along, the outputs there, and the gradient."""
        if share not in self._visited:
            function = self._function
            there = function.at(function.point + share * self._step)
            if there.centre.size != function.centre.size:
                raise Raised(ValueError("the outputs have other shapes there"), in_backward=False)
            moved = np.where(self._step != 0, flatten(there.inputs), 0)
            self._visited[share] = moved, np.where(function.live, there.centre, 0), there.gradient(self._upstream)
        return self._visited[share]

    def _fit(self, segments: int, floor: float) -> PathFit:
        visits = [self._visit(k / segments) for k in range(segments + 1)]
        values, sums, coarse = self._values(visits), _summed(visits), _summed(visits[::2])
        if not np.isfinite([*values, *sums]).all() or not (spread := float(sums.std())):
            return PathFit(1.0, math.inf)
        ratio = float(np.polyfit(sums / spread, values / spread, 1)[0])
        rounding = self._rounding(visits)
        # Points between which the output does not move by a rounding share their error.
        independent = np.clip(np.ptp(sums) / (12**0.5 * rounding), 1, segments)
        jitter = float(np.diff(values - ratio * sums).std()) / 2**0.5
        noise = SIGMAS * max(rounding, jitter) / (spread * independent**0.5)
        # With half the segments, the sum of slopes is off at least twice as much, so this gap covers its error.
        summing = float((sums[::2] - coarse).std()) / spread
        own = max(floor, self._function.precision.floor) + self._function.underflow(self._step) / np.ptp(sums)
        return PathFit(ratio, float(noise + summing + own))


def _summed(visits: list[tuple[Array, Array, Array]]) -> Array:
    """Add up the slopes from point to point by the trapezoidal rule."""
    pairs = itertools.pairwise(visits)
    return np.cumsum([0.0, *(dot(first[2] + second[2], second[0] - first[0]) / 2 for first, second in pairs)])
