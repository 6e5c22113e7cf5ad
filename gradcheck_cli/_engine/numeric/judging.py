"""The verdict of finite differences: choosing between the one in a wide dtype and the one in the case's own."""

import contextlib
import functools
from dataclasses import dataclass, replace

import numpy as np
import torch

from ..call.repeatable import Raised, RepeatableCall
from ..call.targets import Target
from ..call.traced_run import TracedRun
from ..compat import op_names
from ..util.precision import TOLERANCE, dot, epsilon, is_floating, narrowest
from ..util.tensors import fits
from .closeness import same_shapes
from .neighbourhood import perturbed
from .survey import Agreement, Judgement, Mismatch, Unresolved
from .vector import VectorFunction
from .verify import verify
from .widening import PrecisionGap, find_precision_gap, same_outputs, widen


@dataclass(frozen=True)
class Measurement:
    judgement: Judgement
    subject: RepeatableCall  # what was differenced
    lowest_precision: torch.dtype  # the narrowest dtype that its values passed through
    gap: PrecisionGap | None = None
    working: torch.dtype = torch.float64  # the narrowest that either pass computed from
    floor: float = 0.0  # the relative gap that was tolerated
    solver_gap: float = 0.0  # what an iteration's tolerance adds to that, whatever the oracle


def judge(target: Target, subject: RepeatableCall, rng: np.random.Generator, floor: float = 0.0) -> Measurement:
    """`subject` is the part's own, perhaps with some values held."""
    run = target.run

    def differenced(
        evaluated: TracedRun, chosen: RepeatableCall, native: RepeatableCall | None = None, floor: float = floor
    ) -> Measurement:
        resolutions = _resolutions(evaluated, rng)
        try:
            found = verify(
                VectorFunction(chosen, native), rng, resolutions, run.upstream if target.call else None, floor
            )
        except Raised as raised:
            found = Unresolved(
                f"the code raised {type(raised.error).__name__} for a probe; give it inputs well inside its domain"
            )
        return Measurement(
            found,
            chosen,
            narrowest([evaluated.lowest_precision, *resolutions]),
            None,
            evaluated.working_dtype(backward=True),
            floor,
        )

    if (evaluated := widen(run, run.subject)) is None:
        return differenced(run, subject)
    same = same_outputs(run, evaluated.subject, evaluated.evaluation, rng)
    widened = functools.partial(RepeatableCall.upcast_inputs, real=evaluated.subject.dtype)
    other_draws = run.forward.draws and not same
    gap = (
        None
        if other_draws
        else find_precision_gap(run, widened, rng, alone=target.call is not None, exact=evaluated.evaluation)
    )
    wide = differenced(evaluated, widened(subject))
    if isinstance(wide.judgement, Mismatch) and same and not _shows_natively(wide.judgement, subject):
        # The wide backward takes a branch that the user never runs, so only its forward is kept.
        mixed = differenced(evaluated, wide.subject, subject, max(floor, TOLERANCE[run.lowest_precision]))
        if not isinstance(mixed.judgement, Unresolved):
            return mixed
        return differenced(run, subject)
    if isinstance(wide.judgement, Agreement) and not other_draws and (same or not _may_branch(run, evaluated)):
        return replace(wide, gap=gap)
    if isinstance(wide.judgement, Mismatch) and (other_draws or (same and gap is None)):
        return wide
    # The wide run computes something else, or says nothing.
    native = differenced(run, subject)
    if isinstance(native.judgement, Unresolved) or (gap and getattr(native.judgement, "nearby", False)):
        if isinstance(wide.judgement, Agreement):
            return replace(wide, gap=gap)
        if isinstance(wide.judgement, Unresolved) or same:
            return wide
    return native


def _resolutions(run: TracedRun, rng: np.random.Generator) -> list[torch.dtype]:
    """For each output, the dtype whose rounding it carries."""
    working, outputs = run.working_dtype(backward=False), run.evaluation.outputs
    traced = [narrowest([working, output.dtype]) for output in outputs]
    if all(epsilon(_apparent_dtype(output)) <= epsilon(dtype) for output, dtype in zip(outputs, traced, strict=True)):
        return traced
    # Inside NumPy or a compiled kernel, narrowing shows only in the values, and only if the inputs use all their bits.
    with contextlib.suppress(Raised):
        if same_shapes(generic := perturbed(run.subject, rng, 2.0**-7).evaluate(), run.evaluation):
            return [
                narrowest([dtype, _apparent_dtype(output)])
                for output, dtype in zip(generic.outputs, traced, strict=True)
            ]
    return traced


def _apparent_dtype(output: torch.Tensor) -> torch.dtype:
    """Round numbers fit any dtype, and so does what is left when terms cancel."""
    if output.is_complex() or not bool(((output * 4).frac().abs() > 1e-9).any()):
        return torch.float64
    return next(
        (dtype for dtype in (torch.bfloat16, torch.float16, torch.float32) if fits(output, dtype)), torch.float64
    )


def _shows_natively(mismatch: Mismatch, native: RepeatableCall) -> bool:
    """A gap no wider than the narrow dtype's rounding can close by chance, but not for every upstream gradient."""
    failed = mismatch.probe
    # The weights of the outputs can lie beyond the range of a narrow dtype.
    unit = 2.0 ** -np.frexp(np.abs(failed.upstream).max())[1]
    try:
        slopes = (
            dot(mismatch.function.gradient(failed.upstream * scale, native), failed.direction) / scale
            for scale in (unit, unit * 0.875, unit * 0.75, unit * 0.625)
        )
        return not all(abs(slope - failed.numeric) < failed.gap / 2 for slope in slopes)
    except Raised:
        return True


def _may_branch(run: TracedRun, wide: TracedRun) -> bool:
    """Whether a wider dtype can make it another function, and not just a more exact one. An overflow is no branch."""
    if run.trace.overflow:
        return False
    if run.trace.numbers != wide.trace.numbers:  # as with an epsilon from torch.finfo
        return True
    return any(
        op.name in op_names.DISCRETISING
        or op.name in op_names.ESCAPES
        or op_names.is_custom_op(op.name)
        or (any(is_floating(f.dtype) for f in op.operands) and not all(is_floating(f.dtype) for f in op.results))
        for op in run.trace.ops
    )
