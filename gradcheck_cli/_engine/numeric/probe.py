"""One comparison of backward with finite differences: `upstream · slopes` against `direction · gradient`."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..util.precision import Array, Differencing, dot, norm, typical
from .stencil import Slopes, merge
from .tolerances import CLOSED, MARGIN
from .vector import VectorFunction

MAX_WEIGHT = 2.0**20  # beside a typical output's
GOOD_ENOUGH = 1e-4  # the loosest target that a search may settle for
WIDE = 2e-3  # a bound, beside the size of a random projection
MAX_EDGES, MAX_BLOCKS, MAX_REDRAWS, MAX_SINGLES = 8, 8, 8, 2
USELESS = 0.05  # an output with a rough bound above this share of its slope counts as not measured
NEGLIGIBLE = 1e-4  # unless the bound is below this share of its tensor's typical value
LOOSE_FOR_COARSER, LOOSE_FOR_FINER = 0.2, 0.02  # the share of outputs with a loose bound that calls for such a step


@dataclass
class StepSizes:
    """The steps that may be tried, and what earlier probes learnt about them."""

    steps: tuple[int, ...]
    best: int
    target: float
    floor: float

    @classmethod
    def of(cls, precision: Differencing) -> "StepSizes":
        return cls(precision.steps, precision.start, precision.target, precision.floor)


@dataclass(frozen=True)
class Probe:
    direction: Array
    upstream: Array
    gradient: Array
    slopes: Slopes
    analytic: float
    numeric: float
    bound: float

    @property
    def gap(self) -> float:
        return abs(self.analytic - self.numeric)

    @property
    def mismatch(self) -> bool:
        return self.gap > MARGIN * self.bound

    @property
    def share(self) -> float:
        """Return the gap, relative to the size of the gradient."""
        return self.gap / (max(abs(self.analytic), abs(self.numeric), norm(self.gradient * self.direction)) or 1.0)

    @property
    def threshold(self) -> float:
        """Return the change of `analytic` beyond which any would be a mismatch."""
        return MARGIN * self.bound + self.gap if math.isfinite(self.gap) else math.inf

    def is_met_by(self, gradient: Array) -> bool:
        """Tell whether another gradient, for the same upstream gradient, gives the slope that was measured."""
        return abs(dot(gradient, self.direction) - self.numeric) <= max(MARGIN * self.bound, CLOSED * self.gap)


def looseness(function: VectorFunction, slopes: Slopes) -> Array:
    """Return each bound, relative to the element's slope or to the usual slope of its tensor."""
    scale = np.abs(slopes.value)
    for span in function.output_spans:
        significant = scale[span] > slopes.bound[span]
        scale[span] = np.maximum(scale[span], typical(scale[span] * significant))
    return np.where(function.live & ~slopes.flat, slopes.bound / scale, 0)


def unmeasured(function: VectorFunction, slopes: Slopes) -> Array:
    """Return a mask of the outputs that sit on a kink, or that no step resolved.

    A noisy constant is not one of them.
    """
    level = np.zeros_like(function.centre)
    for span in function.output_spans:
        level[span] = typical(np.abs(function.centre[span]))
    return np.asarray(slopes.rough & (looseness(function, slopes) > USELESS) & (slopes.bound > NEGLIGIBLE * level))


def measure(function: VectorFunction, direction: Array, sizes: StepSizes) -> Slopes:
    """Measure the slopes along a direction, and note in `sizes` which step did best.

    It tries larger steps and then smaller ones, for as long as loose bounds get tighter.
    """
    slopes = function.slopes(direction, sizes.best)
    start = sizes.steps.index(sizes.best)
    for coarser, steps in ((True, sizes.steps[:start][::-1]), (False, sizes.steps[start + 1 :])):
        for step in steps:
            still = slopes.flat[function.live].all() if coarser else False
            loose = function.live if still else looseness(function, slopes) > sizes.target
            if loose.mean() <= (LOOSE_FOR_COARSER if coarser else LOOSE_FOR_FINER):
                break
            if still and step != steps[min(1, len(steps) - 1)] and step != steps[-min(2, len(steps))]:
                continue  # two longer steps are enough to tell a constant from a staircase
            other = function.slopes(direction, step)
            merged = merge(slopes, other) if coarser else merge(other, slopes)
            if not coarser:  # samples too close to differ are no improvement on a measured slope
                merged = merged.where(other.flat & (np.abs(slopes.value) > slopes.bound), slopes)
            gained = loose & ((merged.bound < slopes.bound / 2) | (slopes.flat & ~merged.flat))
            lost = not coarser and np.isinf(merged.bound[loose]).mean() > 0.5 and step != steps[-1]
            slopes = merged
            if gained.sum() > function.live.sum() / 2:
                sizes.best = step
            if gained.sum() < loose.sum() / 4 and not (still or lost):
                break
    # What this search could not improve, the next one need not try to.
    sizes.target = max(sizes.target, min(4 * typical(looseness(function, slopes), 0.95), GOOD_ENOUGH))
    return slopes


def weigh(function: VectorFunction, slopes: Slopes, upstream: Array) -> Array:
    """Weight each output by the inverse of its bound, so that each brings the same error and kinks drop out."""
    usual = typical(slopes.bound) or 1.0
    largest = MAX_WEIGHT if function.precision.bits > 1 else 16.0
    weights = np.minimum(np.ldexp(1.0, np.frexp(usual / slopes.bound)[1] - 1), largest) * np.isfinite(slopes.bound)
    return function.rounded(upstream * weights)


def probe_with(
    function: VectorFunction, direction: Array, upstream: Array, gradient: Array, slopes: Slopes, floor: float
) -> Probe:
    analytic, (numeric, bound) = dot(gradient, direction), slopes.project(upstream)
    bound += floor * (abs(analytic) + norm(gradient * direction)) + function.underflow(direction)
    return Probe(direction, upstream, gradient, slopes, analytic, numeric, bound)


def probe(
    function: VectorFunction, direction: Array, upstream: Array, sizes: StepSizes, *, weighted: bool = False
) -> Probe:
    """Compare backward with finite differences along one direction.

    `weighted` says that `upstream` has its weights from an earlier probe, and is to keep them.
    """
    slopes = measure(function, direction, sizes)
    if not weighted:
        return weighed(function, direction, upstream, slopes, sizes.floor)
    upstream = upstream * np.isfinite(slopes.bound)
    return probe_with(function, direction, upstream, function.gradient(upstream), slopes, sizes.floor)


def weighed(function: VectorFunction, direction: Array, upstream: Array, slopes: Slopes, floor: float) -> Probe:
    upstream = weigh(function, slopes, upstream)
    return probe_with(function, direction, upstream, function.gradient(upstream), slopes, floor)


def reweighed(function: VectorFunction, first: Probe, rng: np.random.Generator, sizes: StepSizes) -> Iterator[Probe]:
    """Yield probes of the same slopes under more upstream gradients, at one call each, if the bound is wide.

    Most keep only a few outputs, so that the rest add no noise: a suspect one, an edge where a kernel's tail is
    handled, or a block.
    """
    if first.bound <= WIDE * norm(first.gradient * first.direction):
        return
    # An edge has few elements, and random signs could cancel what it lost.
    clear = np.abs(first.slopes.value) > first.slopes.bound
    coherent = np.where(clear, np.copysign(first.upstream, first.slopes.value), first.upstream)
    edges = itertools.islice(_edges(function), MAX_EDGES)
    for mask in itertools.chain(_suspects(function, first), edges, _blocks(first.upstream.size)):
        upstream = coherent * mask
        yield probe_with(function, first.direction, upstream, function.gradient(upstream), first.slopes, sizes.floor)
    if first.upstream.size > 1:
        for _ in range(MAX_REDRAWS):
            yield weighed(function, first.direction, function.random_upstream(rng), first.slopes, sizes.floor)


def _suspects(function: VectorFunction, first: Probe) -> Iterator[Array]:
    """Yield a mask for each of the outputs that would be off the most, were the function elementwise.

    One backward would then give the slope of every output.
    """
    terms, slopes = first.gradient * first.direction, first.slopes
    alike = [terms[span] for span in function.spans if span.stop - span.start == first.upstream.size > 1]
    if not alike:
        return
    off = np.nan_to_num(np.abs(np.sum(alike, axis=0) / first.upstream - slopes.value) / slopes.bound, posinf=0.0)
    if np.median(off) >= MARGIN:  # it is not elementwise
        return
    for output in np.argsort(-off)[:MAX_SINGLES]:
        if off[output] > MARGIN:
            yield np.arange(off.size) == output


def _blocks(size: int) -> Iterator[Array]:
    if size >= MAX_BLOCKS**2:
        yield from (np.arange(size) * MAX_BLOCKS // size == block for block in range(MAX_BLOCKS))


def _edges(function: VectorFunction) -> Iterator[Array]:
    for output, span in zip(function.outputs, function.output_spans, strict=True):
        for end, dim in itertools.product((-1, 0), reversed(range(output.dim()))):
            if 1 < output.shape[dim] < output.numel():
                mask = np.zeros(function.centre.size, dtype=bool)
                np.moveaxis(mask[span].reshape(*output.shape, -1), dim, 0)[end] = True
                yield mask


def along(function: VectorFunction, direction: Array, like: Probe, sizes: StepSizes) -> Probe:
    """Probe another direction with the same upstream gradient, at the best step only."""
    return probe_with(
        function, direction, like.upstream, like.gradient, function.slopes(direction, sizes.best), sizes.floor
    )


def central(function: VectorFunction, direction: Array, upstream: Array, step: float) -> float:
    """Return a plain central difference, which takes two calls and has no bound."""
    change = function.change(direction, step) - function.change(direction, -step)
    return dot(np.where(upstream == 0, 0, change), upstream) / (2 * step)


def is_flat(along_it: Probe) -> bool:
    """Tell whether no output moved, apart from the few that jumped."""
    moved = ~along_it.slopes.flat & (np.abs(along_it.slopes.value) > along_it.slopes.bound)
    return bool(along_it.slopes.flat.mean() > 0.5 and not moved.any())
