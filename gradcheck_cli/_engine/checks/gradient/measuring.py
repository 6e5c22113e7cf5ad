"""Finite differences of one part, with allowance for the gaps that are no fault."""

import contextlib
import math
from dataclasses import replace

import numpy as np
import torch

from ...call.constraints import is_symmetric
from ...call.hold import ConstantOp, held
from ...call.repeatable import OutOfCalls, Raised, RepeatableCall
from ...call.rewrites import upcast_ops
from ...call.targets import Target
from ...call.traced_run import TracedRun, observe
from ...numeric.judging import Measurement, judge
from ...numeric.locate import find_input, locate, relative_gap
from ...numeric.probe import StepSizes, probe
from ...numeric.survey import Agreement, Mismatch, Unresolved
from ...numeric.tolerances import MARGIN
from ...numeric.vector import VectorFunction
from ...trace.recorder import Recorder
from ...util.precision import HARMLESS, dtype_name, epsilon
from ...util.tensors import from_array, laid_out_like, to_array
from ..protocol import Context, Passed

HARMLESS_ROUNDINGS = 8  # where backward rounds to a narrow dtype whatever it is given
# An iteration that stops at a tolerance has a slope that is off by some multiple of it, at every step size.
HARMLESS_FOR_SOLVERS = 2e-3
MAX_SOLVER_CALLS = 300  # each runs a whole solve, and its noise would draw the search out for thousands
SENSITIVITY_MARGIN = 1.5  # a mismatch must also show at a nearby point, where the bound is a little different

_LOOSE_SOLVER = Unresolved(
    "the code iterates to a tolerance, and its result is too irregular to difference; "
    "tighten that tolerance for the check, or give a reference"
)
_LONG_STEPS = Unresolved(
    "the output bends sharply within the shortest step that 16 bits can resolve; "
    "let the code compute and return float32, or choose inputs away from poles and kinks"
)


def measure_gradient(target: Target, subject: RepeatableCall, rng: np.random.Generator) -> Measurement:
    """`subject` is the part's own, perhaps with some values held. A mismatch that comes back is a real one."""
    solver = target.run.trace.loops.has_solver
    try:
        with subject.meter.allowing(MAX_SOLVER_CALLS if solver else math.inf):
            judged = _measure(target, subject, rng, solver=solver)
    except OutOfCalls:
        judged = Measurement(Unresolved(""), subject, target.run.lowest_precision, solver_gap=HARMLESS_FOR_SOLVERS)
    return replace(judged, judgement=_LOOSE_SOLVER) if solver and isinstance(judged.judgement, Unresolved) else judged


def _measure(target: Target, subject: RepeatableCall, rng: np.random.Generator, *, solver: bool) -> Measurement:
    solver_gap = HARMLESS_FOR_SOLVERS * solver
    judged = replace(judge(target, subject, rng, floor=solver_gap / 2), solver_gap=solver_gap)
    if not isinstance(mismatch := judged.judgement, Mismatch):
        return judged
    if _steps_are_too_long(mismatch, judged):
        return replace(judged, judgement=_LONG_STEPS)
    if not solver and _rounds_vary(target.run, rng):
        return _measure(target, subject, rng, solver=True)
    if symmetric := _read_as_symmetric(mismatch, rng, solver=solver):
        return _measure(target, replace(subject, symmetric=subject.symmetric | symmetric), rng, solver=solver)
    harmless = max(HARMLESS[target.run.lowest_precision], _rounding(target, judged))
    if harmless <= judged.floor or mismatch.probe.share > 3 * harmless:
        return judged
    culprit = locate(mismatch, *find_input(mismatch))
    if culprit.whole.share > 3 * harmless or relative_gap(mismatch, culprit) > harmless:
        return judged
    if _shows_for_one_output(mismatch, culprit.input, harmless, rng):
        return judged
    return replace(judge(target, subject, rng, floor=harmless), solver_gap=solver_gap)


def _shows_for_one_output(mismatch: Mismatch, index: int, harmless: float, rng: np.random.Generator) -> bool:
    """A gap can look harmless only because the other outputs add to the same gradient."""
    for alone in mismatch.function.outputs_apart():
        with contextlib.suppress(Raised):
            upstream = alone.random_upstream(rng)
            direction = alone.direction(rng, [index], along=alone.gradient(upstream))
            if probe(alone, direction, upstream, replace(mismatch.sizes, floor=harmless)).mismatch:
                return True
    return False


def _steps_are_too_long(mismatch: Mismatch, judged: Measurement) -> bool:
    """Whether the same formulas without their rounding have another slope, which their backward gives."""
    if epsilon(judged.lowest_precision) <= epsilon(torch.float32) or mismatch.only_here:
        return False
    failed = mismatch.probe
    try:
        fine = VectorFunction(upcast_ops(mismatch.function.source).upcast_inputs(torch.float64))
        if fine.centre.size != failed.upstream.size:
            return False
        result = probe(fine, failed.direction, failed.upstream, StepSizes.of(fine.precision), weighted=True)
    except Raised:
        return False
    agrees = not result.mismatch and result.bound < failed.bound
    return agrees and abs(result.numeric - failed.numeric) > max(MARGIN * failed.bound, failed.gap / 2)


def _rounding(target: Target, judged: Measurement) -> float:
    """The gap of a case in 16 bits whose code keeps to them, whatever it is given."""
    keeps = epsilon(judged.working) > max(epsilon(judged.subject.dtype), epsilon(torch.float32))
    return (
        HARMLESS_ROUNDINGS * epsilon(judged.working)
        if keeps and epsilon(target.run.lowest_precision) > epsilon(torch.float32)
        else 0.0
    )


def held_whole(context: Context) -> RepeatableCall:
    run = context.whole.run
    return held(run.subject, context.holds | {ConstantOp.of_cut(cut) for cut in run.trace.cuts if cut.cause.by_design})


def _rounds_vary(run: TracedRun, rng: np.random.Generator) -> bool:
    """Whether the values decide how often a line tests them, as with a step size that is controlled in Python."""
    counts = run.trace.loops.counts
    for factor in (2.0**-6, 3.0) if counts and not run.subject.transform else ():
        scaled = run.subject.with_inputs([laid_out_like(value, value * factor) for value in run.subject.inputs])
        other = observe(scaled, rng, Recorder(samples=False))
        if not other.raised and any(counts.get(site, n) != n > 0 for site, n in other.trace.loops.counts.items()):
            return True
    return False


def _read_as_symmetric(mismatch: Mismatch, rng: np.random.Generator, *, solver: bool) -> frozenset[int]:
    """The symmetric inputs that forward relies on being so: it reads one triangle only, or iterates on them."""
    function, found = mismatch.function, set()
    for i, (value, span) in enumerate(zip(function.inputs, function.spans, strict=True)):
        if i in function.subject.symmetric or not is_symmetric(value):
            continue
        direction = function.direction(rng, [i])
        matrix, moves = from_array(direction[span].copy(), value), []
        for triangle in (matrix.triu(1), matrix.tril(-1)):
            direction[span] = to_array(triangle)
            moves.append(bool(function.change(direction, 2.0**-8).any()))
        if moves[0] != moves[1] or solver:
            found.add(i)
    return frozenset(found)


def passed(judged: Measurement, target: Target) -> Passed:
    assert isinstance(judged.judgement, Agreement)
    sensitivity, notes = judged.judgement.sensitivity, judged.judgement.notes
    if sensitivity is None:
        return Passed(dtype_name(judged.subject.dtype), None, notes)
    # Rounded up to two digits, and never below what would be waved through as harmless.
    harmless = max(HARMLESS[target.run.lowest_precision], judged.solver_gap)
    value = max(SENSITIVITY_MARGIN * sensitivity, (MARGIN + 2) * harmless)
    if not judged.judgement.by_autograd:
        value = max(value, 2.5 * _rounding(target, judged))
    unit = 10.0 ** np.floor(np.log10(value) - 1)
    return Passed(dtype_name(judged.subject.dtype), float(f"{np.ceil(value / unit - 1e-9) * unit:.2g}"), notes)
