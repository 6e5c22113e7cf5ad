"""The pattern behind a wrong gradient. A cause is named only when measurements bear it out."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ..call.repeatable import OutOfTime, Raised
from ..util.precision import Array, dot, norm
from ..util.tensors import from_array, to_array
from .closeness import rms
from .judgements import Mismatch
from .locate import Culprit
from .oracle import Disagreement
from .probe import Probe, StepSizes, along, probe
from .tolerances import MARGIN
from .vector import VectorFunction

UNEXPLAINED = 0.02  # the share of a gap that a cause may leave in a measurement that it was not fitted to
UNEXPLAINED_WHERE_FITTED = 1e-3  # the same, in the measurements by which the cause is chosen
UNMOVED = 1e-6  # the relative change below which a gradient does not follow the upstream gradient at all
ELSEWHERE = 0.25  # the relative distance to a second point, at which a constant factor has to hold too


@dataclass(frozen=True)
class Cause:
    name: str
    factor: float = 1.0  # scaled: analytic over numeric
    other: str = ""  # swapped: the input whose gradient it is; transposed: the dimensions
    place: int = 0  # swapped: that input's index
    wholly: bool = True  # zero: not only in the elements that are wrong; ignores-upstream: not only in one term


def find_cause(
    mismatch: Mismatch, culprit: Culprit, exact: Array | None, rng: np.random.Generator, *, assigns: bool
) -> Cause | None:
    """Find the pattern behind a mismatch with finite differences.

    `exact` is the right gradient, if known. `assigns` says that backward may write into a buffer without adding.
    """
    function, whole, index = mismatch.function, culprit.whole, culprit.input
    span = function.spans[index]
    try:
        if cause := _degenerate(function, index, whole.gradient, rng):
            return cause
        if exact is not None and np.count_nonzero(exact[span]) > 1:
            limit = max(8 * mismatch.sizes.floor, UNEXPLAINED_WHERE_FITTED * min(whole.share, 1)) * (
                np.abs(exact) + rms(exact[span])
            )
            cause = _by_elements(function, index, whole.gradient, exact, limit)
        else:
            cause = _by_probes(mismatch, culprit, rng)
        if cause and not _holds_afresh(cause, function, index, mismatch.sizes, rng):
            cause = None
    except (OutOfTime, Raised):
        return None
    return cause or (Cause("overwrites") if assigns and _lost_terms(culprit.worst) else None)


def find_oracle_cause(found: Disagreement, rng: np.random.Generator) -> Cause | None:
    function, index = found.function, found.input
    try:
        if cause := _degenerate(function, index, found.gradient, rng):
            return cause
        cause = _by_elements(function, index, found.gradient, found.expected, found.limit)
        if cause and _may_be_chance(cause, function):
            return cause if _holds_afresh(cause, function, index, StepSizes.of(function.precision), rng) else None
    except (OutOfTime, Raised):
        return None
    return cause


def _may_be_chance(cause: Cause, function: VectorFunction) -> bool:
    """Tell whether a constant factor may be a coincidence.

    Where an input has one value throughout, any function of it looks like one.
    """
    values = (function.point[span] for span in function.spans)
    return cause.name in ("sign", "scaled") and any(one.size and (one == one[0]).all() for one in values)


def _holds_afresh(
    cause: Cause, function: VectorFunction, index: int, sizes: StepSizes, rng: np.random.Generator
) -> bool:
    """Tell whether the cause also explains a fresh measurement, with another upstream gradient.

    The one that exposed the fault may be zero at most outputs, and then says nothing about those.
    """
    if _may_be_chance(cause, function):
        function = function.perturbed(rng, ELSEWHERE, side=np.ones_like(function.point)) or function
    upstream, span = function.random_upstream(rng), function.spans[index]
    # With the gradient's own signs, the elements cannot cancel each other.
    direction = function.direction(rng, [index], along=function.gradient(upstream))
    result = probe(function, direction, upstream, replace(sizes))
    for other, candidate in _candidates(function, index, result.gradient, cause.factor):
        size = min(result.gap, max(abs(result.numeric), norm(candidate * direction[span])))
        left = abs(dot(candidate, direction[span]) - result.numeric)
        if other == cause and left <= max(MARGIN * result.bound, UNEXPLAINED * size):
            return True
    return False


def _degenerate(function: VectorFunction, index: int, gradient: Array, rng: np.random.Generator) -> Cause | None:
    """Return the cause if the gradient is zero, or if it is not zero for an upstream gradient of zero."""
    span = function.spans[index]
    if not gradient[span].any():
        return Cause("zero", wholly=not function.gradient(function.random_upstream(rng))[span].any())
    unmoved = function.gradient(np.zeros_like(function.centre))[span]
    if norm(unmoved) > 0:
        return Cause("ignores-upstream", wholly=norm(gradient[span] - unmoved) <= UNMOVED * norm(unmoved))
    return None


def _by_elements(function: VectorFunction, index: int, gradient: Array, exact: Array, limit: Array) -> Cause | None:
    span = function.spans[index]
    right = exact[span]
    # One number is always some multiple of another.
    factor = dot(gradient[span], right) / dot(right, right) if np.count_nonzero(right) > 1 else 0.0
    candidates = _candidates(function, index, gradient, factor)
    for cause, candidate in candidates:
        # A swap must mend the other input too.
        back = (
            cause.name != "swapped"
            or (np.abs(gradient[span] - exact[function.spans[cause.place]]) <= limit[function.spans[cause.place]]).all()
        )
        if back and (np.abs(candidate - right) <= limit[span]).all():
            return cause
    return None


def _by_probes(mismatch: Mismatch, culprit: Culprit, rng: np.random.Generator) -> Cause | None:
    function, whole, span = mismatch.function, culprit.whole, mismatch.function.spans[culprit.input]
    is_aligned = bool((whole.gradient * whole.direction >= 0).all())
    direction = function.direction(rng, [culprit.input], along=None if is_aligned else whole.gradient)
    other = along(function, direction, whole, mismatch.sizes)
    aligned = whole if is_aligned else other
    factor = aligned.analytic / aligned.numeric if abs(aligned.numeric) > MARGIN * aligned.bound else 0.0
    if (
        factor
        and np.count_nonzero(whole.gradient[span]) == 1
        and not _same_factor_elsewhere(mismatch, aligned, factor, rng)
    ):
        factor = 0.0
    probes, candidates = (
        [other, whole, culprit.worst],
        _candidates(function, culprit.input, whole.gradient, factor),
    )
    for cause, candidate in candidates:
        if _fits(candidate, span, probes) and (
            cause.name != "swapped" or _is_wrong_too(mismatch, cause.place, whole, rng)
        ):
            return cause
    return None


def _is_wrong_too(mismatch: Mismatch, index: int, like: Probe, rng: np.random.Generator) -> bool:
    direction = mismatch.function.direction(rng, [index])
    return along(mismatch.function, direction, like, mismatch.sizes).mismatch


def _candidates(function: VectorFunction, index: int, gradient: Array, factor: float) -> Iterator[tuple[Cause, Array]]:
    """Yield each cause, and what the right gradient would be under it.

    `factor` is the one to try for "scaled", or 0.
    """
    tensor, analytic = function.inputs[index], gradient[function.spans[index]]
    yield Cause("sign"), -analytic
    for other, (name, span) in enumerate(zip(function.subject.names, function.spans, strict=True)):
        if other != index and span.stop - span.start == analytic.size:
            yield Cause("swapped", other=name, place=other), gradient[span]
    shaped = from_array(analytic, tensor)
    for i, j in itertools.combinations(range(tensor.dim()), 2):
        shape = list(tensor.shape)
        shape[i], shape[j] = shape[j], shape[i]
        for candidate in (shaped.reshape(shape).transpose(i, j), shaped.transpose(i, j)):
            yield Cause("transposed", other=f"{i} and {j}"), to_array(candidate)
    if factor:
        yield Cause("scaled", factor=factor), analytic / factor


def _fits(candidate: Array, span: slice, probes: list[Probe]) -> bool:
    """Tell whether the candidate closes nearly all of the gap, along every direction measured."""
    gaps = [p.gap / max(norm(p.direction[span]), 1e-300) for p in probes if np.isfinite(p.bound)]
    return bool(gaps) and all(
        abs(dot(candidate, p.direction[span]) - p.numeric)
        <= max(2 * p.bound, UNEXPLAINED_WHERE_FITTED * min(p.gap, max(gaps) * norm(p.direction[span])))
        for p in probes
    )


def _same_factor_elsewhere(mismatch: Mismatch, aligned: Probe, factor: float, rng: np.random.Generator) -> bool:
    """Tell whether the factor holds at a second point.

    A single element needs one, since one number is always some multiple of another.
    """
    other = mismatch.function.perturbed(rng, ELSEWHERE)
    if other is None:
        return False
    result = probe(other, aligned.direction, other.random_upstream(rng), replace(mismatch.sizes))
    return abs(result.analytic / factor - result.numeric) <= 2 * result.bound


def _lost_terms(worst: Probe) -> bool:
    """Tell whether several outputs depend on the element, and backward gives it the shares of only some."""
    slopes = worst.slopes
    terms = (slopes.value * worst.upstream)[np.abs(slopes.value) > slopes.bound]
    slack = MARGIN * worst.bound
    if terms.size > 1 and np.abs(terms - worst.analytic).min() <= slack:
        return True
    ordered = np.concatenate([np.cumsum(terms)[:-1], np.cumsum(terms[::-1])[:-1]])
    return bool(ordered.size and terms.size <= 32 and np.abs(ordered - worst.analytic).min() <= slack)
