"""Running a case in a wider dtype, and holding its native results against that."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..call.repeatable import Evaluation, Raised, RepeatableCall
from ..call.traced_run import TracedRun, observe
from ..trace.finite import is_bad
from ..trace.recorder import Recorder
from ..util.precision import Array, epsilon, loose_tolerance, signs
from ..util.tensors import laid_out_like
from .closeness import (
    CANCELLED,
    FLOOR_SHARE,
    Difference,
    TensorPair,
    first_difference,
    gradient_pairs,
    output_pairs,
    rms,
    same_shapes,
)

# A gradient is far worse than its dtype explains at this many times the effect of rounding its inputs once.
EXCESS = 16.0
# Below these relative errors nothing is reported. A whole model gets more room: one ReLU that rounding flips moves
# every gradient behind it.
MIN_GAP_ALONE, MIN_GAP_WHOLE = 2e-4, 0.05
GROSS = 0.25  # of an element and its tensor together
Widening = Callable[[RepeatableCall], RepeatableCall]

SHAKES = 4
LONE_SHARE, LONE_TRIALS = 0.02, 6


@dataclass(frozen=True)
class PrecisionGap:
    """The native gradient is further from the wide one than rounding explains."""

    difference: Difference
    error: float  # relative, over the whole tensor
    explained: float
    wide: RepeatableCall


def widen(run: TracedRun, subject: RepeatableCall) -> TracedRun | None:
    """The subject's run in the widest dtype that it accepts, if that is wider than its own."""
    for real in (torch.float64, torch.float32):
        if epsilon(real) < epsilon(subject.dtype) and (real != torch.float64 or subject.has_float64):
            wide = observe(subject.upcast_inputs(real), np.random.default_rng(0), Recorder(samples=False), run.upstream)
            evaluated = wide.evaluation
            if not wide.raised and same_shapes(evaluated, run.evaluation) and not any(map(is_bad, evaluated.gradients)):
                return replace(wide, subject=subject.upcast_inputs(real))
    return None


def perturbed(
    subject: RepeatableCall, rng: np.random.Generator, distance: float, *, zeros_too: bool = False
) -> RepeatableCall:
    def move(value: Tensor) -> Tensor:
        drawn = distance * rng.uniform(0.5, 1, value.numel()) * signs(rng, value.numel())
        shift = torch.from_numpy(drawn).view(value.shape).to(value.dtype.to_real()).to(value.device)
        return laid_out_like(value, value * (1 + shift) + (shift.abs() * (value == 0) if zeros_too else 0))

    return subject.with_inputs([move(value) for value in subject.inputs])


def shifted(value: Tensor, rng: np.random.Generator) -> Tensor:
    """Each element a tenth or so of its size, or of 1, further from zero."""
    drawn = torch.from_numpy(rng.uniform(0.05, 0.25, value.numel())).view(value.shape).to(value.dtype).to(value.device)
    return laid_out_like(value, value * (1 + drawn) + drawn * (value.abs() < 1e-2))


def relative_error(pair: TensorPair) -> float:
    """A gradient that is truly zero is a sum of large terms that cancel, so it is held to the largest gradient."""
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
    shaken = {pair.name: relative_error(pair) for pair in gradient_pairs(run, rounded, exact)}
    for pair in suspects:
        explained = unit + shaken.get(pair.name, 0.0) / 2
        if relative_error(pair) > EXCESS * explained and (difference := pair.difference(unit)):
            return PrecisionGap(difference, relative_error(pair), explained, wide)
    return None


def _is_gross(pair: TensorPair) -> bool:
    return relative_error(pair) > 1


def _lone_errors(run: TracedRun, native: Evaluation, exact: Evaluation) -> dict[str, Array]:
    """The elements that are wrong outright, which are too few to show in the error of their whole tensor."""
    pairs = (pair for pair in gradient_pairs(run, native, exact) if rms(pair.theirs) > pair.floor / 2)
    return {pair.name: pair.gaps > GROSS * (np.abs(pair.theirs) + pair.scale) for pair in pairs}


def _stubborn_element(
    run: TracedRun, widened: Widening, exact: Evaluation, rng: np.random.Generator
) -> PrecisionGap | None:
    """Rounding tips a few kinks at every point, but not the same ones."""
    wrong = _lone_errors(run, run.evaluation, exact)
    for _ in range(LONE_TRIALS):
        if not any(mask.any() for mask in wrong.values()):
            return None
        nearby = perturbed(run.subject, rng, max(8 * epsilon(run.lowest_precision), 2**-12), zeros_too=True)
        runs = (subject.evaluate(run.upstream) for subject in (nearby, widened(nearby)))
        wrong = {name: mask & wrong[name] for name, mask in _lone_errors(run, *runs).items() if name in wrong}
    for pair in gradient_pairs(run, run.evaluation, exact):
        if pair.name in wrong and 0 < wrong[pair.name].mean() < LONE_SHARE:
            only = replace(pair, ours=np.where(wrong[pair.name], pair.ours, pair.theirs))
            if difference := only.difference(GROSS):
                error = abs(difference.ours - difference.theirs) / max(abs(difference.theirs), pair.scale)
                return PrecisionGap(difference, error, epsilon(run.lowest_precision) / 2, widened(run.subject))
    return None


def find_precision_gap(
    run: TracedRun, widened: Widening, rng: np.random.Generator, *, alone: bool, exact: Evaluation | None = None
) -> PrecisionGap | None:
    """It must show at two nearby points too, or it is a kink or a tie that rounding tipped the other way."""
    try:
        exact = exact or widened(run.subject).evaluate(run.upstream)
        if (gap := _gap_at(run, run.evaluation, widened(run.subject), exact, rng, alone)) is None:
            return _stubborn_element(run, widened, exact, rng) if alone else None
        for _ in range(2):
            wider = widened(nearby := perturbed(run.subject, rng, max(16 * epsilon(run.lowest_precision), 2**-12)))
            if not _gap_at(run, nearby.evaluate(run.upstream), wider, wider.evaluate(run.upstream), rng, alone):
                return None
    except Raised:
        return None
    return gap


def outputs_part(run: TracedRun, gap: PrecisionGap) -> bool:
    """Whether forward's results are already about as far apart in the two dtypes as the gradients are."""
    try:
        exact = gap.wide.evaluate()
    except Raised:
        return False
    pairs = output_pairs(run, run.evaluation, exact) if same_shapes(run.evaluation, exact) else ()
    return any(rms(pair.gaps) > min(gap.error, 1) / 4 * pair.scale for pair in pairs)


def same_outputs(run: TracedRun, wide: RepeatableCall, exact: Evaluation, rng: np.random.Generator) -> bool:
    """Whether the two dtypes compute one function, as far as its conditioning lets that show."""
    tolerance = 4 * loose_tolerance(run.lowest_precision)
    suspects = [pair for pair in output_pairs(run, run.evaluation, exact) if pair.difference(tolerance)]
    if not suspects:
        return True
    try:
        shaken = perturbed(wide, rng, epsilon(run.lowest_precision)).evaluate()
    except Raised:
        return False
    effect = (
        {p.name: float(p.gaps.max(initial=0)) for p in output_pairs(run, shaken, exact)}
        if same_shapes(shaken, exact)
        else {}
    )
    return not any(
        pair.difference(tolerance, min(EXCESS * effect.get(pair.name, 0), pair.scale / 4)) for pair in suspects
    )


def beyond_rounding(
    run: TracedRun, subject: RepeatableCall, upstream: Sequence[Tensor], ours: Evaluation, theirs: Evaluation
) -> Difference | None:
    """A gross difference from `theirs`, which `subject` gave, that summing in another order could not have made."""
    tolerance, rng = loose_tolerance(run.lowest_precision), np.random.default_rng(0)
    if (first := first_difference(run, ours, theirs, tolerance)) is None or not same_shapes(ours, theirs):
        return first
    try:
        shaken = [perturbed(subject, rng, 2 * epsilon(subject.dtype)).evaluate(upstream) for _ in range(SHAKES)]
    except Raised:
        return first
    for pairs_of in (output_pairs, gradient_pairs):
        effects = [
            {p.name: p.gaps for p in pairs_of(run, evaluated, theirs)}
            for evaluated in shaken
            if same_shapes(evaluated, theirs)
        ]
        for pair in pairs_of(run, ours, theirs):
            effect = np.max([found.get(pair.name, 0 * pair.gaps) for found in effects] or [0 * pair.gaps], axis=0)
            gaps = pair.gaps
            gross = (
                not np.isfinite(gaps).all()
                or rms(gaps) > 4 * rms(effect)
                or gaps.max(initial=0) > 4 * effect.max(initial=0)
            )
            if gross and (difference := pair.difference(tolerance)):
                return difference
    return None
