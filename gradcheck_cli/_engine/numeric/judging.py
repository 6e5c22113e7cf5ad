"""The verdict of finite differences: choosing between the one in a wide dtype and the one in the case's own."""

import contextlib
import functools
from dataclasses import dataclass, replace

import numpy as np
import torch

from ..base import op_names
from ..base.precision import TOLERANCE, dot, epsilon, is_floating, narrowest
from ..base.tensors import fits
from ..subject.observation import Observation
from ..subject.parts import Part
from ..subject.subject import Raised, Subject
from .closeness import same_shapes
from .survey import Agreement, Doubt, Judgement, Mismatch
from .vector import VectorFunction
from .verify import verify
from .widening import PrecisionGap, find_precision_gap, jittered, same_outputs, widen


@dataclass(frozen=True)
class Judged:
    judgement: Judgement
    subject: Subject  # what was differenced
    coarsest: torch.dtype  # the narrowest dtype that its values passed through
    gap: PrecisionGap | None = None
    working: torch.dtype = torch.float64  # the narrowest that either pass computed from
    floor: float = 0.0  # the relative gap that was tolerated
    solver_gap: float = 0.0  # what an iteration's tolerance adds to that, whatever the oracle


def judge(part: Part, subject: Subject, rng: np.random.Generator, floor: float = 0.0) -> Judged:
    """`subject` is the part's own, perhaps with some values held."""
    seen = part.seen

    def differenced(run: Observation, chosen: Subject, native: Subject | None = None, floor: float = floor) -> Judged:
        resolutions = _resolutions(run, rng)
        try:
            found = verify(
                VectorFunction(chosen, native), rng, resolutions, seen.upstream if part.call else None, floor
            )
        except Raised as raised:
            found = Doubt(
                f"the code raised {type(raised.error).__name__} for a probe; give it inputs well inside its domain"
            )
        return Judged(
            found, chosen, narrowest([run.coarsest, *resolutions]), None, run.working_dtype(backward=True), floor
        )

    if (run := widen(seen, seen.subject)) is None:
        return differenced(seen, subject)
    same = same_outputs(seen, run.subject, run.evaluation, rng)
    widened = functools.partial(Subject.widened, real=run.subject.dtype)
    other_draws = seen.forward.draws and not same
    gap = (
        None
        if other_draws
        else find_precision_gap(seen, widened, rng, alone=part.call is not None, exact=run.evaluation)
    )
    wide = differenced(run, widened(subject))
    if isinstance(wide.judgement, Mismatch) and same and not _shows_natively(wide.judgement, subject):
        # The wide backward takes a branch that the user never runs, so only its forward is kept.
        mixed = differenced(run, wide.subject, subject, max(floor, TOLERANCE[seen.coarsest]))
        if not isinstance(mixed.judgement, Doubt):
            return mixed
        return differenced(seen, subject)
    if isinstance(wide.judgement, Agreement) and not other_draws and (same or not _may_branch(seen, run)):
        return replace(wide, gap=gap)
    if isinstance(wide.judgement, Mismatch) and (other_draws or (same and gap is None)):
        return wide
    # The wide run computes something else, or says nothing.
    native = differenced(seen, subject)
    if isinstance(native.judgement, Doubt) or (gap and getattr(native.judgement, "nearby", False)):
        if isinstance(wide.judgement, Agreement):
            return replace(wide, gap=gap)
        if isinstance(wide.judgement, Doubt) or same:
            return wide
    return native


def _resolutions(run: Observation, rng: np.random.Generator) -> list[torch.dtype]:
    """For each output, the dtype whose rounding it carries."""
    working, outputs = run.working_dtype(backward=False), run.evaluation.outputs
    traced = [narrowest([working, output.dtype]) for output in outputs]
    if all(epsilon(_apparent_dtype(output)) <= epsilon(dtype) for output, dtype in zip(outputs, traced, strict=True)):
        return traced
    # Inside NumPy or a compiled kernel, narrowing shows only in the values, and only if the inputs use all their bits.
    with contextlib.suppress(Raised):
        if same_shapes(generic := jittered(run.subject, rng, 2.0**-7).evaluate(), run.evaluation):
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


def _shows_natively(mismatch: Mismatch, native: Subject) -> bool:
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


def _may_branch(seen: Observation, wide: Observation) -> bool:
    """Whether a wider dtype can make it another function, and not just a more exact one. An overflow is no branch."""
    if seen.trace.overflow:
        return False
    if seen.trace.numbers != wide.trace.numbers:  # as with an epsilon from torch.finfo
        return True
    return any(
        op.name in op_names.DISCRETISING
        or op.name in op_names.ESCAPES
        or op_names.is_custom_op(op.name)
        or (any(is_floating(f.dtype) for f in op.operands) and not all(is_floating(f.dtype) for f in op.results))
        for op in seen.trace.ops
    )
