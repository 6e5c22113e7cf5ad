"""One comparison of backward with finite differences: `upstream · slopes` against `direction · gradient`."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from .stencil import Array, Slopes, dot, merge, norm, typical
from .surface import Precision, Surface

MARGIN = 3.0  # a gap is a mismatch at this many bounds
MAX_WEIGHT = 2.0**20  # beside a typical output's
GOOD_ENOUGH = 1e-4  # the loosest target that a search may settle for
WIDE = 2e-3  # a bound, beside the size of a random projection
MAX_EDGES, MAX_REDRAWS = 8, 12
USELESS = 0.05  # an output with a rough bound above this share of its slope counts as not measured


@dataclass
class Ladder:
    """The steps that may be tried, and what earlier probes learnt about them."""

    steps: tuple[int, ...]
    best: int
    target: float
    floor: float

    @classmethod
    def of(cls, precision: Precision) -> "Ladder":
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
    def threshold(self) -> float:
        """Any change of `analytic` beyond this would be a mismatch."""
        return MARGIN * self.bound + self.gap if math.isfinite(self.gap) else math.inf


def looseness(surface: Surface, slopes: Slopes) -> Array:
    """Each bound, relative to the element's slope or to the usual slope of its tensor."""
    scale = np.abs(slopes.value)
    for span in surface.output_spans:
        significant = scale[span] > slopes.bound[span]
        scale[span] = np.maximum(scale[span], typical(scale[span] * significant))
    return np.where(surface.live & ~slopes.flat, slopes.bound / scale, 0)


def unmeasured(surface: Surface, slopes: Slopes) -> Array:
    """The outputs that sit on a kink, or that no step resolved. A noisy constant is not one of them."""
    level = np.zeros_like(surface.centre)
    for span in surface.output_spans:
        level[span] = typical(np.abs(surface.centre[span]))
    return np.asarray(slopes.rough & (looseness(surface, slopes) > USELESS) & (slopes.bound > 1e-4 * level))


def measure(surface: Surface, direction: Array, ladder: Ladder) -> Slopes:
    """Try larger steps and then smaller ones, for as long as loose bounds get tighter."""
    slopes = surface.slopes(direction, ladder.best)
    start = ladder.steps.index(ladder.best)
    for coarser, steps in ((True, ladder.steps[:start][::-1]), (False, ladder.steps[start + 1 :])):
        for step in steps:
            still = slopes.flat[surface.live].all() if coarser else False
            loose = surface.live if still else looseness(surface, slopes) > ladder.target
            if loose.mean() <= (0.2 if coarser else 0.02):
                break
            if still and step != steps[min(1, len(steps) - 1)] and step != steps[-min(2, len(steps))]:
                continue  # two longer steps are enough to tell a constant from a staircase
            other = surface.slopes(direction, step)
            merged = merge(slopes, other) if coarser else merge(other, slopes)
            if not coarser:  # samples too close to differ are no improvement on a measured slope
                merged = merged.where(other.flat & (np.abs(slopes.value) > slopes.bound), slopes)
            gained = loose & ((merged.bound < slopes.bound / 2) | (slopes.flat & ~merged.flat))
            lost = not coarser and np.isinf(merged.bound[loose]).mean() > 0.5 and step != steps[-1]
            slopes = merged
            if gained.sum() > surface.live.sum() / 2:
                ladder.best = step
            if gained.sum() < loose.sum() / 4 and not (still or lost):
                break
    # What this search could not improve, the next one need not try to.
    ladder.target = max(ladder.target, min(4 * typical(looseness(surface, slopes), 0.95), GOOD_ENOUGH))
    return slopes


def weigh(surface: Surface, slopes: Slopes, upstream: Array) -> Array:
    """Weight each output by the inverse of its bound, so that each brings the same error and kinks drop out."""
    usual = typical(slopes.bound) or 1.0
    largest = MAX_WEIGHT if surface.precision.bits > 1 else 16.0
    weights = np.minimum(np.ldexp(1.0, np.frexp(usual / slopes.bound)[1] - 1), largest) * np.isfinite(slopes.bound)
    return surface.rounded(upstream * weights)


def compare(direction: Array, upstream: Array, gradient: Array, slopes: Slopes, floor: float) -> Probe:
    terms = gradient * direction
    analytic = dot(gradient, direction)
    numeric, bound = slopes.project(upstream)
    return Probe(
        direction, upstream, gradient, slopes, analytic, numeric, bound + floor * (abs(analytic) + norm(terms))
    )


def probe(surface: Surface, direction: Array, upstream: Array, ladder: Ladder, *, weighted: bool = False) -> Probe:
    """`weighted` says that `upstream` has its weights from an earlier probe, and is to keep them."""
    slopes = measure(surface, direction, ladder)
    if not weighted:
        return weighed(surface, direction, upstream, slopes, ladder.floor)
    upstream = upstream * np.isfinite(slopes.bound)
    return compare(direction, upstream, surface.gradient(upstream), slopes, ladder.floor)


def weighed(surface: Surface, direction: Array, upstream: Array, slopes: Slopes, floor: float) -> Probe:
    upstream = weigh(surface, slopes, upstream)
    return compare(direction, upstream, surface.gradient(upstream), slopes, floor)


def reweighed(surface: Surface, first: Probe, rng: np.random.Generator, ladder: Ladder) -> Iterator[Probe]:
    """Where the bound is wide, the same slopes under more upstream gradients, at one call each.

    The first few keep only an edge of an output, where a kernel's tail is handled and the rest adds no noise.
    """
    if first.bound <= WIDE * norm(first.gradient * first.direction):
        return
    # An edge has few elements, and random signs could cancel what it lost.
    clear = np.abs(first.slopes.value) > first.slopes.bound
    coherent = np.where(clear, np.copysign(first.upstream, first.slopes.value), first.upstream)
    for mask in itertools.islice(_edges(surface), MAX_EDGES):
        upstream = coherent * mask
        yield compare(first.direction, upstream, surface.gradient(upstream), first.slopes, ladder.floor)
    for _ in range(MAX_REDRAWS if first.upstream.size > 1 else 0):
        yield weighed(surface, first.direction, surface.random_upstream(rng), first.slopes, ladder.floor)


def _edges(surface: Surface) -> Iterator[Array]:
    for output, span in zip(surface.outputs, surface.output_spans, strict=True):
        for end, dim in itertools.product((-1, 0), reversed(range(output.dim()))):
            if 1 < output.shape[dim] < output.numel():
                mask = np.zeros(surface.centre.size, dtype=bool)
                np.moveaxis(mask[span].reshape(*output.shape, -1), dim, 0)[end] = True
                yield mask


def along(surface: Surface, direction: Array, like: Probe, ladder: Ladder) -> Probe:
    """Another direction for the same upstream gradient, at the best step only."""
    return compare(direction, like.upstream, like.gradient, surface.slopes(direction, ladder.best), ladder.floor)
