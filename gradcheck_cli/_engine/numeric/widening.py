"""Running a case in a wider dtype, and holding its native results against that."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch

from ..call.repeatable import Evaluation, Raised, RepeatableCall
from ..call.traced_run import TracedRun, observe
from ..trace.finite import is_bad
from ..trace.recorder import Recorder
from ..util.precision import Array, epsilon, loose_tolerance
from ..util.tensors import real_size
from .closeness import (
    CANCELLED,
    FLOOR_SHARE,
    Difference,
    TensorPair,
    are_large_and_close,
    compare,
    gradient_pairs,
    output_pairs,
    rms,
    same_shapes,
)
from .neighbourhood import FEW_POINTS, SOME_POINTS, around_call, perturbed
from .noise import shaken
from .tolerances import FAR, MOSTLY_CLOSED
from .vector import spans_of

# A gradient is far worse than its dtype explains at this many times the effect of rounding its inputs once.
EXCESS = 16.0
# Below these relative errors nothing is reported. A whole model gets more room: one ReLU that rounding flips moves
# every gradient behind it.
MIN_GAP_ALONE, MIN_GAP_WHOLE = 2e-4, 0.05
GROSS = 0.25  # of an element and its tensor together
Widening = Callable[[RepeatableCall], RepeatableCall]

LONE_SHARE = 0.02  # of a tensor; more wrong elements than that show in its overall error


@dataclass(frozen=True)
class PrecisionGap:
    """The native gradient is further from the wide one than rounding explains."""

    difference: Difference
    error: float  # relative, over the whole tensor
    explained: float
    wide: RepeatableCall


def widen(run: TracedRun, subject: RepeatableCall) -> TracedRun | None:
    """Run the call in the widest dtype that it accepts, if that is wider than its own."""
    for real in (torch.float64, torch.float32):
        if epsilon(real) < epsilon(subject.dtype) and (real != torch.float64 or subject.has_float64):
            widened = subject.upcast_inputs(real)
            wide = observe(widened, np.random.default_rng(0), Recorder(samples=False), run.upstream)
            evaluated = wide.evaluation
            if not wide.raised and same_shapes(evaluated, run.evaluation) and not any(map(is_bad, evaluated.gradients)):
                return replace(wide, subject=widened)
    return None


def relative_error(pair: TensorPair) -> float:
    """Return the error of a whole tensor beside its size.

    A gradient that is truly zero is a sum of large terms that cancel, so it is held to the largest gradient.
    """
    scale = pair.floor / FLOOR_SHARE if rms(pair.theirs) < FLOOR_SHARE * pair.floor else pair.scale
    return (rms(pair.gaps) if np.isfinite(pair.gaps).all() else np.inf) / (scale or 1.0)


def _gap_at(
    run: TracedRun, native: Evaluation, wide: RepeatableCall, exact: Evaluation, rng: np.random.Generator, alone: bool
) -> PrecisionGap | None:
    unit, least = epsilon(run.lowest_precision) / 2, MIN_GAP_ALONE if alone else MIN_GAP_WHOLE
    suspects = [pair for pair in gradient_pairs(run, native, exact) if relative_error(pair) > max(EXCESS * unit, least)]
    # Where the true gradient is zero, a relative error means nothing.
    suspects = [
        pair for pair in suspects if rms(pair.theirs) > CANCELLED * rms(pair.ours) or (alone and _is_gross(pair))
    ]
    if not suspects or not same_shapes(native, exact):
        return None
    rounded = perturbed(wide, rng, 2 * unit).evaluate(run.upstream)
    effects = {pair.name: relative_error(pair) for pair in gradient_pairs(run, rounded, exact)}
    for pair in suspects:
        explained = unit + effects.get(pair.name, 0.0) / 2
        if relative_error(pair) > EXCESS * explained and (difference := pair.difference(unit)):
            return PrecisionGap(difference, relative_error(pair), explained, wide)
    return None


def _is_gross(pair: TensorPair) -> bool:
    return relative_error(pair) > 1


def _lone_errors(run: TracedRun, native: Evaluation, exact: Evaluation) -> Array:
    """Mark the elements of all gradients that are wrong outright. Too few do not show in their tensor's error."""
    marks = {
        pair.name: pair.gaps > GROSS * (np.abs(pair.theirs) + pair.scale)
        for pair in gradient_pairs(run, native, exact)
        if rms(pair.theirs) > pair.floor / 2
    }
    inputs = zip(run.subject.names, run.subject.inputs, strict=True)
    return np.concatenate([marks.get(name, np.zeros(real_size(value), dtype=bool)) for name, value in inputs])


def _stubborn_element(
    run: TracedRun, widened: Widening, exact: Evaluation, rng: np.random.Generator
) -> PrecisionGap | None:
    """Find an element that is far off at every nearby point. Rounding tips a few kinks at each, but not the same."""
    wrong = around_call(run.subject, rng, run.lowest_precision, SOME_POINTS).lasting(
        _lone_errors(run, run.evaluation, exact),
        lambda point: _lone_errors(run, point.evaluate(run.upstream), widened(point).evaluate(run.upstream)),
    )
    if not wrong.any():
        return None
    spans = dict(zip(run.subject.names, spans_of(run.subject.inputs), strict=True))
    for pair in gradient_pairs(run, run.evaluation, exact):
        marked = wrong[spans[pair.name]]
        only = replace(pair, ours=np.where(marked, pair.ours, pair.theirs))
        if (difference := only.difference(GROSS)) and marked.mean() < LONE_SHARE:
            error = abs(difference.ours - difference.theirs) / max(abs(difference.theirs), pair.scale)
            return PrecisionGap(difference, error, epsilon(run.lowest_precision) / 2, widened(run.subject))
    return None


def find_precision_gap(
    run: TracedRun, widened: Widening, rng: np.random.Generator, *, alone: bool, exact: Evaluation | None = None
) -> PrecisionGap | None:
    """Find a gradient that is far from the wide one, here and nearby. `alone` says that the run is of one call."""

    def shows_at(point: RepeatableCall) -> bool:
        wide = widened(point)
        return _gap_at(run, point.evaluate(run.upstream), wide, wide.evaluate(run.upstream), rng, alone) is not None

    try:
        exact = exact or widened(run.subject).evaluate(run.upstream)
        if are_large_and_close(
            Evaluation([], run.evaluation.gradients), Evaluation([], exact.gradients), MIN_GAP_ALONE / 2
        ):
            return None
        gap = _gap_at(run, run.evaluation, widened(run.subject), exact, rng, alone)
    except Raised:
        return None
    if gap is None:
        return _stubborn_element(run, widened, exact, rng) if alone else None
    nearby = around_call(run.subject, rng, run.lowest_precision, FEW_POINTS, zeros_too=False)
    return gap if nearby.everywhere(shows_at) else None


def outputs_part(run: TracedRun, gap: PrecisionGap) -> bool:
    """Tell whether forward's results are already about as far apart in the two dtypes as the gradients are."""
    try:
        exact = gap.wide.evaluate()
    except Raised:
        return False
    pairs = output_pairs(run, run.evaluation, exact) if same_shapes(run.evaluation, exact) else ()
    return any(rms(pair.gaps) > min(gap.error, 1) * MOSTLY_CLOSED * pair.scale for pair in pairs)


def same_outputs(run: TracedRun, wide: RepeatableCall, exact: Evaluation, rng: np.random.Generator) -> bool:
    """Tell whether the two dtypes compute one function, as far as its conditioning lets that show."""
    native, tolerance = Evaluation(run.evaluation.outputs, []), FAR * loose_tolerance(run.lowest_precision)
    return compare(run, native, exact, tolerance, shaken(run, wide, None, rng), ceiling=GROSS / 2) is None
