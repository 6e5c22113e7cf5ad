"""The second oracle: autograd's own derivative of a hand-written call's forward. It is exact in every element."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
import torch

from ..call.native import uses_native_code
from ..call.repeatable import Evaluation, Raised, RepeatableCall
from ..call.rewrites import inlined, upcast_ops
from ..call.targets import Target
from ..call.traced_run import TracedRun, observe
from ..compat import op_names
from ..trace.facts import Cut, is_foreign
from ..trace.finite import is_bad
from ..trace.recorder import Recorder
from ..util.precision import (
    DIFFERENCING,
    HARMLESS,
    SIXTEEN_BITS,
    TOLERANCE,
    Array,
    dot,
    epsilon,
    loose_tolerance,
    norm,
    smallest,
)
from ..util.tensors import from_array, to_array
from .closeness import output_pairs, rms, same_shapes
from .differences import Differences
from .judgements import Agreement, Mismatch
from .neighbourhood import FEW_POINTS, SOME_POINTS, around_function
from .probe import StepSizes, probe
from .tolerances import MARGIN, MOSTLY_CLOSED, OWN_ERROR, tie_distance
from .vector import VectorFunction

PROMOTED_ROUNDING = 1e-12  # of a long formula in float64


def is_unbroken(run: TracedRun, meant: Collection[Cut] = ()) -> bool:
    """Tell whether autograd saw all that the outputs were computed from, and has torch's own derivative for it."""
    trace = run.trace
    if run.raised or run.unseen_functions or any(not cut.cause.by_design and cut not in meant for cut in trace.cuts):
        return False
    if any(op_names.is_custom_op(op.name) and op.call is None and op.is_recorded for op in trace.ops):
        return False
    if any(not launch.in_backward for launch in run.kernel_log.launches.values()):
        return False
    # What a compiled kernel returns comes from no traced op, and what it fills is still marked as never written.
    facts = (
        *(fact for op in trace.ops if op.is_recorded for fact in op.operands),
        *(o.fact for o in run.forward.outputs),
    )
    return not any(map(is_foreign, facts))


@dataclass(frozen=True)
class Oracle:
    exact: RepeatableCall  # forward inlined, and in float64 if it allows that
    native: RepeatableCall  # forward inlined, as it is
    under_test: RepeatableCall  # the hand-written backward, in float64 if it allows that
    tolerance: float  # relative to an element's size plus its tensor's
    is_promoted: bool  # both are in float64
    lowest_precision: torch.dtype


@dataclass(frozen=True)
class Disagreement:
    """Backward and the oracle differ in one input, here and at nearby points."""

    function: VectorFunction
    input: int
    upstream: Array
    gradient: Array  # of every input
    expected: Array
    limit: Array  # how far each element may be off
    apart: bool = False

    @property
    def wrong(self) -> Array:
        return np.asarray((np.abs(self.gradient - self.expected) > self.limit) & self.function.free)

    @property
    def errors(self) -> Array:
        """Each element's gap, relative to the oracle's value."""
        return np.asarray(np.abs(self.gradient / self.expected - 1))

    @property
    def share(self) -> float:
        span = self.function.spans[self.input]
        return norm((self.gradient - self.expected)[span]) / max(norm(self.gradient[span]), norm(self.expected[span]))


def find_oracle(target: Target, differences: Differences, solver_gap: float) -> Oracle | None:
    """Return the oracle, if the trace shows an unbroken graph through forward that gives the call's own outputs."""
    run, subject = target.run, differences.subject
    native = inlined(subject, target.identity)
    evaluated = observe(native, np.random.default_rng(0), Recorder(samples=False), run.upstream)
    if (
        not is_unbroken(evaluated)
        or any(op.call for op in evaluated.trace.ops)
        or evaluated.subject.left_out - subject.left_out
    ):
        return None
    if not evaluated.is_differentiable or any(map(is_bad, evaluated.evaluation.gradients)):
        return None
    if not _computes(run, evaluated.evaluation, subject.evaluate()):
        return None
    exact = None if run.draws_by_dtype else _if_it_runs(run, inlined(upcast_ops(subject), target.identity))
    under_test = None if exact is None or uses_native_code(run) else _if_it_runs(run, upcast_ops(subject))
    is_promoted = exact is not None and under_test is not None
    # Even a promoted gradient is rounded once, to its input's dtype.
    own = 2 * epsilon(subject.dtype) if is_promoted else TOLERANCE[differences.lowest_precision]
    tolerance = max(own, TOLERANCE[torch.float64], HARMLESS[run.lowest_precision], solver_gap)
    return Oracle(
        exact or native,
        native,
        under_test if is_promoted and under_test else subject,
        tolerance,
        is_promoted,
        differences.lowest_precision,
    )


def _computes(run: TracedRun, evaluated: Evaluation, real: Evaluation) -> bool:
    if not same_shapes(evaluated, real):
        return False
    pairs = output_pairs(run, evaluated, real)
    return all(rms(pair.gaps) <= 4 * loose_tolerance(run.lowest_precision) * pair.scale for pair in pairs)


def _if_it_runs(run: TracedRun, subject: RepeatableCall) -> RepeatableCall | None:
    try:
        evaluated = subject.evaluate(run.upstream)
    except Raised:
        return None
    return subject if same_shapes(evaluated, run.evaluation) and not any(map(is_bad, evaluated.gradients)) else None


def limits(oracle: Oracle, function: VectorFunction, upstream: Array, expected: Array) -> Array:
    """Return how far each element of backward's gradient may lie from the oracle's."""
    noise = (
        np.zeros_like(expected) if oracle.is_promoted else np.abs(function.gradient(upstream, oracle.native) - expected)
    )
    unit = PROMOTED_ROUNDING if oracle.is_promoted else epsilon(oracle.lowest_precision)
    limit = np.empty_like(expected)
    for i, (span, value) in enumerate(zip(function.spans, function.inputs, strict=True)):
        size = rms(expected[span])
        # A true gradient of zero is a sum of terms that cancel. They are about as large as the outputs over the inputs.
        terms = max(rms(function.centre), function.usual(i)) * rms(upstream) / function.usual(i)
        cancelled = (
            unit * terms * np.sqrt(max(upstream.size / max(expected[span].size, 1), 1)) if size < unit * terms else 0
        )
        underflow = smallest(value.dtype)
        own = OWN_ERROR * max(float(noise[span].max(initial=0)), cancelled)
        limit[span] = oracle.tolerance * (np.abs(expected[span]) + size) + own + underflow
    return limit


def _compare(oracle: Oracle, function: VectorFunction, upstream: Array) -> Disagreement:
    gradient, expected = (
        _projected(function, function.gradient(upstream, s)) for s in (oracle.under_test, oracle.exact)
    )
    return Disagreement(function, 0, upstream, gradient, expected, limits(oracle, function, upstream, expected))


def _projected(function: VectorFunction, gradient: Array) -> Array:
    """Keep the symmetric part of a symmetric input's gradient, since only that means anything."""
    for i in function.subject.symmetric:
        matrix = from_array(gradient[function.spans[i]], function.inputs[i])
        gradient[function.spans[i]] = to_array((matrix + matrix.mH) / 2)
    return gradient


def consult(oracle: Oracle, differences: Differences, rng: np.random.Generator) -> Agreement | Disagreement | None:
    """Compare backward with the oracle, for all outputs together and then each alone.

    Returns None if the oracle cannot be trusted here.
    """
    sizes = getattr(differences.judgement, "sizes", None)
    sensitivities, nearby = [], False
    try:
        whole = VectorFunction(differences.subject)
        for function, upstream in [(one, one.random_upstream(rng)) for one in (whole, *whole.outputs_apart())]:
            found = _compare(oracle, function, upstream)
            if (lasting := _lasting(oracle, found, rng)) is not None:
                return (
                    None
                    if _is_contradicted(oracle, lasting, sizes, rng)
                    else replace(lasting, apart=function is not whole)
                )
            nearby = nearby or bool(found.wrong.any())
            sensitivities += _sensitivities(found)
    except Raised:
        return None
    sensitivity = max(sensitivities, default=None)
    return (
        None
        if sensitivity and sensitivity > 2 * DIFFERENCING[oracle.lowest_precision].loosest
        else Agreement(sensitivity, nearby=nearby, by_autograd=True)
    )


def _sensitivities(found: Disagreement) -> list[float]:
    """Return, for each input with a gradient, the least wrong factor that would take some element past its limit."""
    spans = (found.function.spans[i] for i in found.function.movable)
    reach = (found.limit + np.abs(found.gradient - found.expected)) / np.abs(found.expected)
    least = (float(np.nan_to_num(reach[span], nan=np.inf, posinf=np.inf).min()) for span in spans)
    return [value for value in least if value < 1]


def _lasting(oracle: Oracle, found: Disagreement, rng: np.random.Generator) -> Disagreement | None:
    """Keep a disagreement that stays at its element when the point moves. At a tie or a kink both are right."""
    function, dtype = found.function, oracle.lowest_precision
    nearby = around_function(function, rng, tie_distance(dtype), SOME_POINTS if dtype in SIXTEEN_BITS else FEW_POINTS)

    def still_wrong(point: VectorFunction) -> Array:
        there = _compare(oracle, point, found.upstream)
        # An element that has shrunk beside the others is within its limit, but as far off for its size as before.
        is_as_far_off = (np.abs(there.errors / found.errors - 1) < MOSTLY_CLOSED) & (found.errors < MOSTLY_CLOSED)
        return np.asarray(there.wrong | (is_as_far_off & oracle.is_promoted))

    wrong = nearby.lasting(found.wrong, still_wrong)
    index = next((i for i, span in enumerate(function.spans) if wrong[span].any()), None)
    return None if index is None else replace(found, input=index)


def _is_contradicted(oracle: Oracle, found: Disagreement, sizes: StepSizes | None, rng: np.random.Generator) -> bool:
    """Tell whether the differences side with backward, along the very direction in which it and the oracle differ."""
    function = found.function
    direction = function.direction(rng, [found.input], along=found.expected - found.gradient)
    direction = function.constrained(direction * found.wrong)
    result = probe(function, direction, found.upstream, replace(sizes or StepSizes.of(function.precision)))
    expected = dot(function.gradient(result.upstream, oracle.exact), direction)
    return abs(expected - result.numeric) > max(MARGIN * result.bound, result.gap)


def exact_gradient(oracle: Oracle, mismatch: Mismatch) -> Array | None:
    """Return the right gradient for the upstream gradient of a failed probe, if the oracle gives the measured slope."""
    failed = mismatch.probe
    try:
        expected = mismatch.function.gradient(failed.upstream, oracle.exact)
    except Raised:
        return None
    return expected if failed.is_met_by(expected) and not mismatch.function.subject.symmetric else None
