"""Finite differences of one call: choosing between those in a wide dtype and those in the call's own."""

import contextlib
import functools
from dataclasses import dataclass, replace

import numpy as np
import torch

from ..call.repeatable import Evaluation, Raised, RepeatableCall
from ..call.targets import Target
from ..call.traced_run import TracedRun
from ..compat import op_names
from ..util.pieces import pieces
from ..util.precision import TOLERANCE, dot, epsilon, is_floating, narrowest
from ..util.tensors import fits
from . import large
from .closeness import same_shapes
from .judgements import Agreement, Judgement, Mismatch, Obstacle, Unresolved
from .neighbourhood import perturbed
from .vector import VectorFunction, has_room
from .verify import verify
from .widening import PrecisionGap, find_precision_gap, same_outputs, widen

GENERIC_MOVE = 2.0**-7  # makes round inputs use all their bits, even in bfloat16
# Upstream gradients to try a narrow backward on, which its rounding treats differently.
NATIVE_SCALES = (1.0, 0.875, 0.75, 0.625)


@dataclass(frozen=True)
class Differences:
    """How finite differences judged a call, and under what conditions."""

    judgement: Judgement
    subject: RepeatableCall  # what was differenced
    lowest_precision: torch.dtype  # the narrowest dtype that its values passed through
    working: torch.dtype = torch.float64  # the narrowest that either pass computed from
    floor: float = 0.0  # the relative gap that was tolerated
    gap: PrecisionGap | None = None


def take_differences(target: Target, subject: RepeatableCall, rng: np.random.Generator, floor: float) -> Differences:
    """Difference the call in the widest dtype in which it is still the same function.

    `subject` is the target's own, perhaps with some values held. `floor` is a relative gap to tolerate.
    """
    run, differencer = target.run, _Differencer(target, rng, floor)
    if (wide_run := widen(run, run.subject)) is None:
        return differencer.of(run, subject)
    is_same = same_outputs(run, wide_run.subject, wide_run.evaluation, rng)
    upcast = functools.partial(RepeatableCall.upcast_inputs, real=wide_run.subject.dtype)
    if run.draws_by_dtype and not is_same:  # each dtype has its own random numbers, so the two cannot be compared
        wide = differencer.of(wide_run, upcast(subject))
        return wide if isinstance(wide.judgement, Mismatch) else _better(wide, differencer.of(run, subject), is_same)
    gap = find_precision_gap(run, upcast, rng, alone=target.call is not None, exact=wide_run.evaluation)
    wide_run = replace(wide_run, evaluation=Evaluation(wide_run.evaluation.outputs, []))  # to free its gradients
    widened = subject.with_inputs(wide_run.subject.inputs) if subject.values is run.subject.values else subject
    wide = differencer.of(wide_run, upcast(widened))
    if isinstance(wide.judgement, Agreement):
        wide = replace(wide, gap=gap)
        if is_same or not _may_branch(run, wide_run):
            return wide
    elif isinstance(wide.judgement, Mismatch) and is_same:
        if not _shows_natively(wide.judgement, subject):
            return differencer.of_native_backward(wide_run, wide.subject, subject)
        if gap is None:
            return wide
    return _better(wide, differencer.of(run, subject), is_same, has_gap=gap is not None)


def _better(wide: Differences, native: Differences, is_same: bool, *, has_gap: bool = False) -> Differences:
    """Prefer the call's own dtype, where the wide run computes something else or says nothing, unless it is blunt."""
    has_left_the_point = isinstance(native.judgement, Agreement) and native.judgement.nearby
    is_blunt = isinstance(native.judgement, Unresolved) or (has_gap and has_left_the_point)
    return wide if is_blunt and (is_same or not isinstance(wide.judgement, Mismatch)) else native


@dataclass(frozen=True)
class _Differencer:
    target: Target
    rng: np.random.Generator
    floor: float

    def of(self, run: TracedRun, subject: RepeatableCall, native: RepeatableCall | None = None) -> Differences:
        """Difference `subject`, whose trace is `run`. With `native`, backward runs in the dtypes of that call."""
        resolutions = _resolutions(run, self.rng)
        upstream = self.target.run.upstream if self.target.call else None
        try:
            judgement = None if native else self._at_first_look(run, subject, resolutions)
            if judgement is None and not has_room(subject.inputs, run.evaluation.outputs):
                judgement = Unresolved(Obstacle.NO_MEMORY)
            if judgement is None:
                judgement = verify(VectorFunction(subject, native), self.rng, resolutions, upstream, self.floor)
        except Raised as raised:
            judgement = Unresolved(Obstacle.PROBE_RAISED, type(raised.error).__name__)
        lowest_precision = narrowest([run.lowest_precision, *resolutions])
        return Differences(judgement, subject, lowest_precision, run.working_dtype(backward=True), self.floor)

    def _at_first_look(
        self, run: TracedRun, subject: RepeatableCall, resolutions: list[torch.dtype]
    ) -> Judgement | None:
        if {subject.dtype, *resolutions} != {torch.float64} or not large.suits(run, subject):
            return None
        return large.agreement(self.target.run, subject, run.evaluation.outputs, self.rng, self.floor)

    def of_native_backward(self, wide_run: TracedRun, wide: RepeatableCall, native: RepeatableCall) -> Differences:
        """Keep only the wide forward, for a backward that takes a branch there which the user never runs."""
        floor = max(self.floor, TOLERANCE[self.target.run.lowest_precision])
        mixed = replace(self, floor=floor).of(wide_run, wide, native)
        return self.of(self.target.run, native) if isinstance(mixed.judgement, Unresolved) else mixed


def _resolutions(run: TracedRun, rng: np.random.Generator) -> list[torch.dtype]:
    """Return, for each output, the dtype whose rounding it carries."""
    working, outputs = run.working_dtype(backward=False), run.evaluation.outputs
    traced = [narrowest([working, output.dtype]) for output in outputs]
    if all(epsilon(_apparent_dtype(output)) <= epsilon(dtype) for output, dtype in zip(outputs, traced, strict=True)):
        return traced
    # Inside NumPy or a compiled kernel, narrowing shows only in the values, and only if the inputs use all their bits.
    with contextlib.suppress(Raised):
        if same_shapes(generic := perturbed(run.subject, rng, GENERIC_MOVE).evaluate(), run.evaluation):
            return [
                narrowest([dtype, _apparent_dtype(output)])
                for output, dtype in zip(generic.outputs, traced, strict=True)
            ]
    return traced


def _apparent_dtype(output: torch.Tensor) -> torch.dtype:
    """Return the narrowest dtype that holds its values, unless they are round numbers or what cancelling leaves."""
    if output.is_complex() or not any(((piece * 4).frac().abs() > 1e-9).any() for (piece,) in pieces(output)):
        return torch.float64
    return next(
        (dtype for dtype in (torch.bfloat16, torch.float16, torch.float32) if fits(output, dtype)), torch.float64
    )


def _shows_natively(mismatch: Mismatch, native: RepeatableCall) -> bool:
    """Tell whether backward has the gap in its own dtype too, where rounding may close it for one upstream gradient."""
    failed = mismatch.probe
    # The weights of the outputs can lie beyond the range of a narrow dtype.
    unit = 2.0 ** -np.frexp(np.abs(failed.upstream).max())[1]
    try:
        slopes = (
            dot(mismatch.function.gradient(failed.upstream * scale, native), failed.direction) / scale
            for scale in unit * np.array(NATIVE_SCALES)
        )
        return not all(abs(slope - failed.numeric) < failed.gap / 2 for slope in slopes)
    except Raised:
        return True


def _may_branch(run: TracedRun, wide: TracedRun) -> bool:
    """Tell whether a wider dtype makes it another function and not just a more exact one. An overflow does not."""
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
