"""The one judge of a derivative, and the one table that decides between its measurements.

Finite differences speak first. Each row of `OVERRULINGS` may then put a better measurement in their place. In order:

1. The call is run as given. The differences are taken in float64 if the code accepts it and computes the same function.
   The gradient in its own dtype may then differ by 16 times what rounding the inputs explains, and a fault that shows
   only in float64 does not count.
2. All inputs move at once, each element by a step that suits its size. A polynomial of degree four is fitted to nine
   samples of each output: its linear term is the slope, and what it fails to fit is the error bound. Other step sizes
   are tried while they tighten the bound. `large` tries two samples first.
3. Backward gets a random upstream gradient that favours the outputs which were measured best, so kinks drop out.
4. There are two random directions, and one along the gradient's signs. An input that contributed too little is measured
   alone, and so is each output, or each of 16 groups. Under a wide bound, elements, edges and blocks are compared too.
5. Outside float64 a step may be lost in rounding, so a zero passes only if the bound is small beside a long move.
6. Where that was not sharp, autograd differentiates forward as plain code in float64, if nothing cuts its graph. The
   differences must not contradict a fault that it finds. Its agreement overrules differences in a narrower dtype.
7. Where neither was sharp, backward's slopes along a path must add up to the change of the output. That can pass a
   gradient and never fails one. It also decides where a solver's slope is off by under 3%.
8. A mismatch must persist at other step sizes and at nearby points. On a kink, the value must lie between the slopes
   on both sides, or be torch's.
9. What passes is judged again with each input moved a sixteenth of the way to other values in its range, or a quarter
   in bfloat16. A fault must show at two such points. In a running program only leaves move.
"""

import contextlib
import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from ..._model.records import Verdict
from ..call.native import uses_native_code
from ..call.repeatable import OutOfCalls, Raised, RepeatableCall
from ..call.rewrites import upcast_ops
from ..call.targets import Target
from ..call.traced_run import observe
from ..trace.recorder import Recorder
from ..util.precision import HARMLESS, SIXTEEN_BITS, epsilon
from ..util.tensors import laid_out_like
from .differences import Differences, take_differences
from .glance import glance
from .judgements import Agreement, Caveat, Mismatch, Obstacle, Unmeasured, Unresolved
from .kinks import Outside, outside_the_slopes
from .locate import find_input, locate, relative_gap
from .oracle import Disagreement, Oracle, consult, find_oracle, is_unbroken
from .paths import closes_along_a_path, fit_along_a_path, is_constant_in
from .probe import StepSizes, probe
from .tolerances import HARMLESS_FOR_SOLVERS, HARMLESS_ROUNDINGS, MARGIN, SENSITIVITY_MARGIN
from .vector import VectorFunction
from .verify import combined, lies_in_flat_outputs
from .widening import find_precision_gap

MAX_SOLVER_CALLS = 300  # each runs a whole solve, and its noise would draw the search out for thousands
# An adaptive solver's steps shift with its inputs, which has made its slope differ by 1% at a tolerance of 1e-5.
SOLVER_SLOPE_ERROR = 0.03
MAX_PATHS = 12  # each takes about a hundred calls
OTHER_SCALES = (2.0**-6, 3.0)  # of the inputs, at which a loop that its data controls runs for another number of rounds
# A gap in one direction scatters around the relative error of the gradient, by up to this factor.
SCATTER = 3.0

Wrong = Mismatch | Disagreement | Outside


class Budget(enum.Enum):
    FULL = enum.auto()
    QUICK = enum.auto()  # for the many variants of a search. What it cannot pass, it leaves undecided


@dataclass(frozen=True)
class Measurement:
    """The verdict on a derivative, and what it rests on."""

    judgement: Agreement | Unresolved | Wrong
    differences: Differences
    solver_gap: float = 0.0  # the relative gap that an iteration's tolerance explains, whatever the oracle

    @property
    def verdict(self) -> Verdict:
        if isinstance(self.judgement, Agreement):
            return "pass"
        return "inconclusive" if isinstance(self.judgement, Unresolved) else "fail"


@dataclass(frozen=True)
class _Question:
    target: Target
    subject: RepeatableCall  # the target's own, perhaps with some values held
    rng: np.random.Generator
    oracle_rng: np.random.Generator  # apart, since the oracle's sensitivity must not depend on how the differences went
    floor: float


def judge(
    target: Target,
    subject: RepeatableCall,
    rng: Callable[[str], np.random.Generator],
    budget: Budget = Budget.FULL,
    floor: float = 0.0,
) -> Measurement:
    """Judge the backward of `subject`, which is the target's own call, perhaps with some values held.

    `floor` is a relative gap that the caller knows to be harmless.
    """
    run, question = target.run, _Question(target, subject, rng("gradient"), rng("oracle"), floor)
    solver_gap = HARMLESS_FOR_SOLVERS if run.trace.loops.has_solver or run.trace.loops.follows_values else 0.0
    if budget is Budget.QUICK:
        judgement = glance(run, subject, question.rng, max(floor, solver_gap))
        return Measurement(judgement, Differences(judgement, subject, run.lowest_precision), solver_gap)
    measurement = _differenced(question, solver_gap, solver_gap / 2)
    for overrule in OVERRULINGS:
        measurement = overrule(question, measurement) or measurement
    return measurement


def _differenced(question: _Question, solver_gap: float, floor: float) -> Measurement:
    target, subject = question.target, question.subject
    loose = Unresolved(Obstacle.LOOSE_SOLVER)
    try:
        with subject.meter.allowing(MAX_SOLVER_CALLS if solver_gap else math.inf):
            differences = take_differences(target, subject, question.rng, max(floor, question.floor))
    except OutOfCalls:
        differences = Differences(loose, subject, target.run.lowest_precision)
    is_loose = solver_gap and isinstance(differences.judgement, Unresolved)
    return Measurement(loose if is_loose else differences.judgement, differences, solver_gap)


def _a_solver_has_a_tolerance(question: _Question, measurement: Measurement) -> Measurement | None:
    """Measure a mismatch again with room for a solver's tolerance, if the values decide how often a loop runs."""
    run = question.target.run
    if not isinstance(measurement.judgement, Mismatch) or measurement.solver_gap or run.subject.transform:
        return None
    if not (counts := run.trace.loops.counts):
        return None
    for factor in OTHER_SCALES:
        scaled = run.subject.with_inputs([laid_out_like(value, value * factor) for value in run.subject.inputs])
        other = observe(scaled, question.rng, Recorder(samples=False))
        if not other.raised and any(counts.get(site, n) != n > 0 for site, n in other.trace.loops.counts.items()):
            run.trace.loops.follows_values = True
            return _differenced(question, HARMLESS_FOR_SOLVERS, HARMLESS_FOR_SOLVERS / 2)
    return None


def _a_solver_is_right_only_on_the_whole(question: _Question, measurement: Measurement) -> Measurement | None:
    """Sum backward along paths if a solver is a little off. Its tolerance bounds its values, and not their slope."""
    mismatch = measurement.judgement
    if not isinstance(mismatch, Mismatch) or not measurement.solver_gap or mismatch.probe.share > SOLVER_SLOPE_ERROR:
        return None
    function, dtype = mismatch.function, measurement.differences.lowest_precision
    culprit, _ = find_input(mismatch)
    inputs = [culprit, *(i for i in function.movable if i != culprit)]
    unmeasured = [Unmeasured(function, i, dtype, SOLVER_SLOPE_ERROR, measurement.solver_gap) for i in inputs]
    first = _along_paths(unmeasured[:1], question.rng)
    if not isinstance(first, Agreement):
        return None
    can_afford = len(inputs) <= MAX_PATHS and len(function.outputs) == 1
    rest = _along_paths(unmeasured[1:], question.rng) if can_afford and closes_along_a_path(mismatch, dtype) else None
    judgement = combined([first, rest]) if isinstance(rest, Agreement) else rest or Unresolved(Obstacle.LOOSE_SOLVER)
    return replace(measurement, judgement=judgement)


def _long_steps_prove_nothing(question: _Question, measurement: Measurement) -> Measurement | None:
    """Give up on a mismatch in 16 bits, if the same formulas in float64 have another slope and backward gives that."""
    mismatch = measurement.judgement
    if not isinstance(mismatch, Mismatch) or mismatch.only_here:
        return None
    if measurement.differences.lowest_precision not in SIXTEEN_BITS or uses_native_code(question.target.run):
        return None
    failed = mismatch.probe
    try:
        fine = VectorFunction(upcast_ops(mismatch.function.source).upcast_inputs(torch.float64))
        if fine.centre.size != failed.upstream.size:
            return None
        result = probe(fine, failed.direction, failed.upstream, StepSizes.of(fine.precision), weighted=True)
    except Raised:
        return None
    agrees = not result.mismatch and result.bound < failed.bound
    if agrees and abs(result.numeric - failed.numeric) > max(MARGIN * failed.bound, failed.gap / 2):
        return replace(measurement, judgement=Unresolved(Obstacle.LONG_STEPS))
    return None


def _own_dtype_cannot_hold_the_gap(question: _Question, measurement: Measurement) -> Measurement | None:
    """Measure again, tolerating a gap that float64 can see but that is below the rounding of the call's own dtype."""
    mismatch, differences = measurement.judgement, measurement.differences
    harmless = max(HARMLESS[question.target.run.lowest_precision], _kept_rounding(question.target, differences))
    if not isinstance(mismatch, Mismatch) or harmless <= differences.floor or mismatch.probe.share > SCATTER * harmless:
        return None
    culprit = locate(mismatch, *find_input(mismatch))
    if culprit.whole.share > SCATTER * harmless or relative_gap(mismatch, culprit) > harmless:
        return None
    if _shows_for_one_output(mismatch, culprit.input, harmless, question.rng):
        return None
    return _differenced(question, measurement.solver_gap, harmless)


def _autograd_in_float64_overrules(question: _Question, measurement: Measurement) -> Measurement | None:
    """Drop a mismatch that rounding may have made, if the oracle agrees with backward in every element.

    A narrow dtype can round a kink out of sight, and adding a large number can round a change away.
    """
    mismatch, differences = measurement.judgement, measurement.differences
    if not isinstance(mismatch, Mismatch) or question.target.call is None:
        return None
    is_flat = lies_in_flat_outputs(mismatch)
    is_narrow = differences.subject.dtype != torch.float64 and not mismatch.only_here
    if not is_flat and not is_narrow:
        return None
    oracle = find_oracle(question.target, differences, measurement.solver_gap)
    if oracle is None or not (is_flat or oracle.is_promoted):
        return None
    second = consult(oracle, differences, question.oracle_rng)
    return _sharper(question, measurement, second) if isinstance(second, Agreement) and not second.nearby else None


def _autograd_sees_more(question: _Question, measurement: Measurement) -> Measurement | None:
    """Ask the oracle wherever the differences left room for a fault, and at a kink hold backward to its two sides."""
    target, differences = question.target, measurement.differences
    first = differences.judgement
    if target.call is None or measurement.verdict == "fail" or _is_settled(measurement):
        return None
    oracle = find_oracle(target, differences, measurement.solver_gap)
    second = consult(oracle, differences, question.oracle_rng) if oracle else None
    if isinstance(second, Disagreement):
        return replace(measurement, judgement=second)
    if oracle and second:
        measurement = _sharper(question, _with_rounding(question, measurement, oracle), second)
    if isinstance(first, Agreement) and first.nearby and first.sizes and (second is None or second.nearby):
        function, exact = VectorFunction(differences.subject), oracle.native if oracle else None
        if outside := outside_the_slopes(function, first.sizes, question.oracle_rng, exact):
            return replace(measurement, judgement=outside)
    return measurement


def _a_path_sees_through_rounding(question: _Question, measurement: Measurement) -> Measurement | None:
    """Sum backward along a path for each input that rounding hid, if nothing else stands in the way of a pass."""
    doubt, target = measurement.judgement, question.target
    if not isinstance(doubt, Unresolved) or doubt.rest is None or len(doubt.unmeasured) > MAX_PATHS:
        return None
    if target.call is None and is_unbroken(target.run):  # its calls are judged alone, and the rest is torch's
        return None
    judgement = _along_paths(doubt.unmeasured, question.rng)
    if isinstance(judgement, Agreement):
        judgement = combined([doubt.rest, judgement])
    return replace(measurement, judgement=judgement) if judgement else None


def _along_paths(inputs: Sequence[Unmeasured], rng: np.random.Generator) -> Agreement | Unresolved | None:
    """Judge each of these inputs along a path. None if that too is not sharp enough."""
    agreements = [Agreement(None)]
    for one in inputs:
        name = one.function.subject.names[one.input]
        try:
            if is_constant_in(one, rng):
                continue
            fit = fit_along_a_path(one, rng)
        except Raised:
            return None
        if fit is not None and fit.disagrees:
            return Unresolved(Obstacle.OFF_ALONG_A_PATH, name)
        if fit is None:
            return None
        agreements.append(Agreement(fit.sensitivity, (Caveat("along a path"),)))
    return combined(agreements)


OVERRULINGS = (
    _a_solver_has_a_tolerance,
    _a_solver_is_right_only_on_the_whole,
    _long_steps_prove_nothing,
    _own_dtype_cannot_hold_the_gap,
    _autograd_in_float64_overrules,
    _autograd_sees_more,
    _a_path_sees_through_rounding,
)


def _is_settled(measurement: Measurement) -> bool:
    """Tell whether the oracle has spoken already, or float64 differences at the very point left nothing to add."""
    agreement = measurement.judgement
    if not isinstance(agreement, Agreement):
        return False
    is_exact = agreement.exact and not agreement.nearby and measurement.differences.working == torch.float64
    return is_exact or agreement.by_autograd


def _sharper(question: _Question, measurement: Measurement, second: Agreement) -> Measurement:
    """Return the measurement with the oracle's agreement, where that says more than the differences did."""
    first = measurement.judgement
    if not isinstance(first, Agreement):
        return replace(measurement, judgement=replace(second, caveats=(Caveat("by autograd", question.target.name),)))
    if second.sensitivity is None:
        return measurement
    if first.sensitivity is None or measurement.differences.floor or second.sensitivity < first.sensitivity:
        return replace(measurement, judgement=replace(first, sensitivity=second.sensitivity, by_autograd=True))
    return measurement


def _with_rounding(question: _Question, measurement: Measurement, oracle: Oracle) -> Measurement:
    """Add what rounding does to code that refuses float64, of which an oracle in float64 judges only the formula."""
    run, differences = question.target.run, measurement.differences
    if not oracle.is_promoted or not differences.subject.dtype == run.subject.dtype != torch.float64:
        return measurement
    gap = find_precision_gap(run, upcast_ops, question.oracle_rng, alone=True)
    return replace(measurement, differences=replace(differences, gap=gap))


def _shows_for_one_output(mismatch: Mismatch, index: int, harmless: float, rng: np.random.Generator) -> bool:
    """Tell whether the gap looks harmless only because the other outputs add to the same gradient."""
    for alone in mismatch.function.outputs_apart():
        with contextlib.suppress(Raised):
            upstream = alone.random_upstream(rng)
            direction = alone.direction(rng, [index], along=alone.gradient(upstream))
            if probe(alone, direction, upstream, replace(mismatch.sizes, floor=harmless)).mismatch:
                return True
    return False


def _kept_rounding(target: Target, differences: Differences) -> float:
    """Return the gap that is harmless in a call in 16 bits whose code keeps to them, whatever it is given."""
    keeps = epsilon(differences.working) > max(epsilon(differences.subject.dtype), epsilon(torch.float32))
    is_narrow = target.run.lowest_precision in SIXTEEN_BITS
    return HARMLESS_ROUNDINGS * epsilon(differences.working) if keeps and is_narrow else 0.0


def stated_sensitivity(target: Target, measurement: Measurement) -> float | None:
    """Return the relative error that a pass rules out: rounded up, and never one that would be taken for harmless."""
    agreement = measurement.judgement
    if not isinstance(agreement, Agreement) or agreement.sensitivity is None:
        return None
    # A tolerated gap widens the bound, and backward may lie at the far edge of that on either side.
    harmless = max(HARMLESS[target.run.lowest_precision], measurement.solver_gap)
    value = max(SENSITIVITY_MARGIN * agreement.sensitivity, (MARGIN + 2) * harmless)
    if not agreement.by_autograd:
        value = max(value, (MARGIN + 2) / 2 * _kept_rounding(target, measurement.differences))
    unit = 10.0 ** np.floor(np.log10(value) - 1)
    return float(f"{np.ceil(value / unit - 1e-9) * unit:.2g}")
