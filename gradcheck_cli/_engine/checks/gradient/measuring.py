"""Finite differences of one part, with allowance for the gaps that are no fault."""

import contextlib
import math
from dataclasses import replace

import numpy as np
import torch

from ...base.precision import HARMLESS, dtype_name, epsilon
from ...base.tensors import from_array, laid_out_like, to_array
from ...numeric.judging import Judged, judge
from ...numeric.locate import find_input, locate, relative_gap
from ...numeric.probe import MARGIN, StepSizes, probe
from ...numeric.survey import Agreement, Doubt, Mismatch
from ...numeric.vector import VectorFunction
from ...subject.constraints import is_symmetric
from ...subject.hold import HeldOp, held
from ...subject.observation import Observation, observe
from ...subject.parts import Part
from ...subject.rewrites import promoted
from ...subject.subject import OutOfCalls, Raised, Subject
from ...trace.recorder import Recorder
from ..protocol import Context, Passed

HARMLESS_ROUNDINGS = 8  # where backward rounds to a narrow dtype whatever it is given
# An iteration that stops at a tolerance has a slope that is off by some multiple of it, at every step size.
HARMLESS_FOR_SOLVERS = 2e-3
MAX_SOLVER_CALLS = 300  # each runs a whole solve, and its noise would draw the search out for thousands
SENSITIVITY_MARGIN = 1.5  # a mismatch must also show at a nearby point, where the bound is a little different

_LOOSE_SOLVER = Doubt(
    "the code iterates to a tolerance, and its result is too irregular to difference; "
    "tighten that tolerance for the check, or give a reference"
)
_LONG_STEPS = Doubt(
    "the output bends sharply within the shortest step that 16 bits can resolve; "
    "let the code compute and return float32, or choose inputs away from poles and kinks"
)


def measure_gradient(part: Part, subject: Subject, rng: np.random.Generator) -> Judged:
    """`subject` is the part's own, perhaps with some values held. A mismatch that comes back is a real one."""
    solver = part.seen.trace.loops.has_solver
    try:
        with subject.meter.allowing(MAX_SOLVER_CALLS if solver else math.inf):
            judged = _measure(part, subject, rng, solver=solver)
    except OutOfCalls:
        judged = Judged(Doubt(""), subject, part.seen.coarsest, solver_gap=HARMLESS_FOR_SOLVERS)
    return replace(judged, judgement=_LOOSE_SOLVER) if solver and isinstance(judged.judgement, Doubt) else judged


def _measure(part: Part, subject: Subject, rng: np.random.Generator, *, solver: bool) -> Judged:
    solver_gap = HARMLESS_FOR_SOLVERS * solver
    judged = replace(judge(part, subject, rng, floor=solver_gap / 2), solver_gap=solver_gap)
    if not isinstance(mismatch := judged.judgement, Mismatch):
        return judged
    if _steps_are_too_long(mismatch, judged):
        return replace(judged, judgement=_LONG_STEPS)
    if not solver and _rounds_vary(part.seen, rng):
        return _measure(part, subject, rng, solver=True)
    if symmetric := _read_as_symmetric(mismatch, rng, solver=solver):
        return _measure(part, replace(subject, symmetric=subject.symmetric | symmetric), rng, solver=solver)
    harmless = max(HARMLESS[part.seen.coarsest], _rounding(part, judged))
    if harmless <= judged.floor or mismatch.probe.share > 3 * harmless:
        return judged
    culprit = locate(mismatch, *find_input(mismatch))
    if culprit.whole.share > 3 * harmless or relative_gap(mismatch, culprit) > harmless:
        return judged
    if _shows_for_one_output(mismatch, culprit.input, harmless, rng):
        return judged
    return replace(judge(part, subject, rng, floor=harmless), solver_gap=solver_gap)


def _shows_for_one_output(mismatch: Mismatch, index: int, harmless: float, rng: np.random.Generator) -> bool:
    """A gap can look harmless only because the other outputs add to the same gradient."""
    for alone in mismatch.function.outputs_apart():
        with contextlib.suppress(Raised):
            upstream = alone.random_upstream(rng)
            direction = alone.direction(rng, [index], along=alone.gradient(upstream))
            if probe(alone, direction, upstream, replace(mismatch.sizes, floor=harmless)).mismatch:
                return True
    return False


def _steps_are_too_long(mismatch: Mismatch, judged: Judged) -> bool:
    """Whether the same formulas without their rounding have another slope, which their backward gives."""
    if epsilon(judged.coarsest) <= epsilon(torch.float32) or mismatch.only_here:
        return False
    failed = mismatch.probe
    try:
        fine = VectorFunction(promoted(mismatch.function.source).widened(torch.float64))
        if fine.centre.size != failed.upstream.size:
            return False
        result = probe(fine, failed.direction, failed.upstream, StepSizes.of(fine.precision), weighted=True)
    except Raised:
        return False
    agrees = not result.mismatch and result.bound < failed.bound
    return agrees and abs(result.numeric - failed.numeric) > max(MARGIN * failed.bound, failed.gap / 2)


def _rounding(part: Part, judged: Judged) -> float:
    """The gap of a case in 16 bits whose code keeps to them, whatever it is given."""
    keeps = epsilon(judged.working) > max(epsilon(judged.subject.dtype), epsilon(torch.float32))
    return (
        HARMLESS_ROUNDINGS * epsilon(judged.working)
        if keeps and epsilon(part.seen.coarsest) > epsilon(torch.float32)
        else 0.0
    )


def held_whole(context: Context) -> Subject:
    seen = context.whole.seen
    return held(seen.subject, context.holds | {HeldOp.of_cut(cut) for cut in seen.trace.cuts if cut.manner.by_design})


def _rounds_vary(seen: Observation, rng: np.random.Generator) -> bool:
    """Whether the values decide how often a line tests them, as with a step size that is controlled in Python."""
    counts = seen.trace.loops.counts
    for factor in (2.0**-6, 3.0) if counts and not seen.subject.transform else ():
        scaled = seen.subject.with_inputs([laid_out_like(value, value * factor) for value in seen.subject.inputs])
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


def passed(judged: Judged, part: Part) -> Passed:
    assert isinstance(judged.judgement, Agreement)
    sensitivity, notes = judged.judgement.sensitivity, judged.judgement.notes
    if sensitivity is None:
        return Passed(dtype_name(judged.subject.dtype), None, notes)
    # Rounded up to two digits, and never below what would be waved through as harmless.
    harmless = max(HARMLESS[part.seen.coarsest], judged.solver_gap)
    value = max(SENSITIVITY_MARGIN * sensitivity, (MARGIN + 2) * harmless)
    if not judged.judgement.by_autograd:
        value = max(value, 2.5 * _rounding(part, judged))
    unit = 10.0 ** np.floor(np.log10(value) - 1)
    return Passed(dtype_name(judged.subject.dtype), float(f"{np.ceil(value / unit - 1e-9) * unit:.2g}"), notes)
