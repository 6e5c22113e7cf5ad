"""A device against the CPU, with both measured against float64."""

import math
from dataclasses import replace

import numpy as np
import torch

from ..._model.records import Comparison
from ..call.pointers import without_pointers
from ..call.repeatable import Evaluation, Raised, RepeatableCall
from ..call.targets import Target
from ..call.traced_run import TracedRun, observe
from ..messages.comparisons import diverges
from ..numeric.closeness import (
    Difference,
    TensorPair,
    all_pairs,
    compare,
    finite,
    rms,
    same_shapes,
)
from ..numeric.first_op import first_differing_op
from ..numeric.neighbourhood import SOME_POINTS, around_call
from ..numeric.noise import in_float64
from ..numeric.widening import widen
from ..trace.recorder import Recorder
from ..util.precision import SIXTEEN_BITS, epsilon, loose_tolerance
from ..util.tensors import position
from .models import with_account
from .protocol import CheckResult, Context, Fault, Found, Passed, Skipped

ROUNDINGS = 16.0  # of a long sum, that two devices may be apart. In 16 bits it is a quarter, as sums are carried wider


def device(target: Target, context: Context) -> CheckResult:
    run = target.run
    assert context.on_cpu is not None
    on_cpu = replace(context.on_cpu, clones_arguments=run.subject.clones_arguments, left_out=run.subject.left_out)
    if raw := {op.site for op in run.trace.ops if op.name == "data_ptr"}:
        on_cpu = without_pointers(on_cpu, raw)
    try:
        cpu = on_cpu.evaluate(run.upstream)
    except Raised:
        return Skipped("the code does not run on the CPU, so it was checked on the device alone")
    difference = _divergence(run, run.evaluation, on_cpu, cpu)
    if difference is not None and run.forward.draws:
        return Skipped("the code draws random numbers, and the two devices have different streams")
    pairs = list(all_pairs(run, run.evaluation, cpu)) if same_shapes(run.evaluation, cpu) else []
    table = Passed(comparisons=tuple(_row(pair) for pair in pairs if pair.ours.size))
    if difference is None:
        return table
    if not _persists(run, on_cpu, context.rng("device")):
        return replace(table, notes=("the device and the CPU settle a tie differently, and agree at nearby points",))
    traces = (
        observe(s, context.rng("device"), Recorder(keep_values=True), run.upstream).trace for s in (run.subject, on_cpu)
    )
    op = first_differing_op(next(traces), next(traces), ROUNDINGS * _rounding(run))
    found = Found((Fault(diverges(target, context.device, difference, op)),), table)
    return with_account(found, run, on_cpu, has_its_line=op is not None)


def _row(pair: TensorPair) -> Comparison:
    worst = int(np.argmax(pair.gaps))
    gap, largest = float(pair.gaps[worst]), float(np.abs(finite(pair.theirs)).max())
    role = "output" if pair.role == "output" else "gradient"
    return Comparison(role, pair.name, gap, gap / largest if largest else gap, tuple(position(worst, pair.shaped)))  # type: ignore[arg-type]


def _rounding(run: TracedRun) -> float:
    """Return the relative error of the longest sum in the run.

    Adding n terms one by one, as atomics do, costs about √n roundings. 16-bit sums are carried in float32.
    """
    longest = max((math.prod(fact.shape) for op in run.trace.ops for fact in op.operands), default=1)
    carried = min(epsilon(run.lowest_precision), epsilon(torch.float32))
    return max(epsilon(run.lowest_precision), carried * math.sqrt(longest) / 4, 1e-9) / 2


def _divergence(run: TracedRun, ours: Evaluation, on_cpu: RepeatableCall, cpu: Evaluation) -> Difference | None:
    if same_shapes(ours, cpu) and _narrowest(run) > epsilon(run.subject.dtype):
        return _beyond_its_casts(run, ours, on_cpu, cpu)
    tolerance = ROUNDINGS * _rounding(run) / (4 if run.lowest_precision in SIXTEEN_BITS else 1)
    return compare(run, ours, cpu, tolerance, in_float64(run, on_cpu, run.upstream, cpu))


def _narrowest(run: TracedRun) -> float:
    """The coarsest rounding among the results of the device's ops."""
    dtypes = {fact.dtype for op in run.trace.ops for fact in op.results if fact.dtype in SIXTEEN_BITS}
    return max(map(epsilon, dtypes), default=0.0)


def _beyond_its_casts(run: TracedRun, ours: Evaluation, on_cpu: RepeatableCall, cpu: Evaluation) -> Difference | None:
    """Compare code that drops to 16 bits on the device alone, as under autocast.

    That flips a few ReLUs, so only a gross gap counts. Autocast leaves float64 alone, where both must agree closely.
    """
    unit = _narrowest(run)
    for pair in all_pairs(run, ours, cpu):
        if pair.ours.size and rms(finite(pair.gaps)) > max(ROUNDINGS * unit, 2 * math.sqrt(unit)) * pair.scale:
            return pair.difference(unit)
    if (wide := widen(run, on_cpu)) is None or (there := widen(run, run.subject)) is None:
        return None
    narrow = _narrowest(observe(there.subject, np.random.default_rng(0), Recorder(samples=False), run.upstream))
    return None if narrow else compare(run, there.evaluation, wide.evaluation, loose_tolerance(torch.float32))


def _persists(run: TracedRun, on_cpu: RepeatableCall, rng: np.random.Generator) -> bool:
    """Tell whether the two diverge at nearby points too. Which of two equal values wins is not specified."""

    def diverges_at(point: RepeatableCall) -> bool:
        inputs = zip(point.inputs, run.subject.inputs, strict=True)
        there = run.subject.with_inputs([value.to(own.device) for value, own in inputs])
        return _divergence(run, there.evaluate(run.upstream), point, point.evaluate(run.upstream)) is not None

    return around_call(on_cpu, rng, run.lowest_precision, SOME_POINTS).everywhere(diverges_at) is not False
