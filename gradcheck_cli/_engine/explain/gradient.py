"""The costly part of a wrong gradient: its worst element, its map and its cause."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from ..._model.records import Finding
from ..call.remedies import without_tensor_hooks
from ..call.repeatable import Evaluation, RepeatableCall
from ..call.targets import Target
from ..call.traced_run import TracedRun, observe
from ..call.writers import writer_of_element
from ..compat import op_names
from ..messages.gradient import outside_kink, probably_meant, redrawn, reweighting, surrogate, with_figures, worked_out
from ..messages.graph import CANCELLING, at_exact_values, hooked, mostly_cancelling, unexplained
from ..messages.kernels import with_writer
from ..messages.repairs import after_the_other_fault
from ..numeric.causes import Cause, find_cause, find_oracle_cause
from ..numeric.closeness import compare
from ..numeric.decision import Measurement, Wrong
from ..numeric.discrepancy import Discrepancy, from_differences, from_oracle, upstream_scale
from ..numeric.judgements import Mismatch
from ..numeric.kinks import Outside
from ..numeric.locate import locate
from ..numeric.oracle import Disagreement, exact_gradient, find_oracle
from ..numeric.probe import Probe, is_flat
from ..numeric.relations import Relation, find_relation
from ..trace.facts import Call, Cut, Op
from ..trace.recorder import Recorder
from ..util.precision import HARMLESS, TOLERANCE, epsilon, is_floating, loose_tolerance
from ..util.tensors import duplicate
from .advice import CLAMPS, ROUNDINGS, forward_ops, try_autograd, try_without_cuts
from .extent import with_its_extent
from .protocol import Trials
from .repairs import try_edits

SAME_RATIO = 1e-4  # the relative spread within which the elements of two gradients have one ratio
NEXT_TO_THE_POINT = 2.0**-10  # the relative distance at which comparisons are made again


def explained(
    finding: Finding,
    target: Target,
    context: Trials,
    measurement: Measurement,
    wrong: Wrong,
    index: int,
    along_it: Probe | None,
    cuts: Sequence[Cut] = (),
) -> Finding:
    """Return the finding with its worst element, its cause and the advice that fits.

    `along_it` is the probe of a mismatch along the wrong input alone. `cuts` are those that the finding is about.
    """
    if isinstance(wrong, Outside):
        return outside_kink(finding, target, wrong)
    if isinstance(wrong, Disagreement):
        found, cause = from_oracle(wrong), find_oracle_cause(wrong, context.rng("cause"))
        flat = not wrong.expected[wrong.function.spans[index]].any()
    else:
        assert along_it is not None
        found, cause = _by_differences(finding, target, context, measurement, wrong, index, along_it)
        flat = is_flat(along_it)
    finding = with_figures(finding, found)
    if flat and finding.code in ("wrong-gradient", "graph-cut"):
        return surrogate(finding, target, found)
    if finding.code == "wrong-gradient":
        if cause is None and _is_zero_where_wrong(found):
            cause = Cause("zero", wholly=False)
        finding = worked_out(finding, target, found, cause, None if cause else _relation(found), apart=wrong.apart)
        finding = _with_kernel_store(finding, target.run, found.name)
        if not target.call and not finding.names[:-1]:
            return _without_a_backward(finding, target, context, wrong)
        if not wrong.apart and _backward_draws(target.run):
            return redrawn(finding)
        if cause and cause.name in ("sign", "scaled") and _is_identity(target):
            return reweighting(finding, target, cause)
        if target.call:
            finding = with_its_extent(finding, target, context, wrong.function.source, index)
    return _with_a_remedy(finding, target, context, wrong.function.source, index, cuts)


def _with_a_remedy(
    finding: Finding, target: Target, context: Trials, subject: RepeatableCall, index: int, cuts: Sequence[Cut]
) -> Finding:
    """Try one edit of the code, and failing that a way around it. `subject` is what the fault was measured on."""
    lines = [cut.site for cut in cuts if cut.site]
    edited = try_edits(finding, target, context, subject, lines) if target.call or lines else finding
    if not edited.diff and not lines and (whole := _composed(target, context)):
        edited = patched if (patched := try_edits(finding, context.whole, context, whole)).diff else edited
        whole.meter.whole_has_no_patch = not patched.diff
    if edited.diff:
        return edited
    if context.has_drawn(target, "layout-dependent"):
        edited = after_the_other_fault(edited)
    if not target.call:
        return try_without_cuts(finding, target, context, cuts)
    if reason := _why_meant(target, target.call, index):
        return probably_meant(finding, target, reason)
    return try_autograd(edited, target, context, target.call)


def _composed(target: Target, context: Trials) -> RepeatableCall | None:
    """Return the whole case if it has several Functions. They may be right only together, as for Lie groups."""
    run = context.whole.run
    functions = {call.callee.identity for call in run.calls}
    if target is context.whole or len(functions) < 2 or run.subject.meter.whole_has_no_patch:
        return None
    return run.subject.upcast_inputs(torch.float64) if run.subject.has_float64 else run.subject


def _is_zero_where_wrong(found: Discrepancy) -> bool:
    return bool(found.wrong.any() and not found.analytic[found.wrong].any())


def _with_kernel_store(finding: Finding, run: TracedRun, name: str) -> Finding:
    """Add the kernel's store that wrote the worst element of the named input's gradient, if a kernel ran."""
    names = run.subject.names
    if not run.kernel_log.launches or name not in names:
        return finding
    return with_writer(finding, writer_of_element(run, names.index(name), finding.evidence["index"]))


def _is_identity(target: Target) -> bool:
    inputs, outputs = target.run.subject.inputs, target.run.evaluation.outputs
    return len(outputs) == 1 and any(
        value.shape == outputs[0].shape and value.equal(outputs[0].to(value)) for value in inputs
    )


def _relation(found: Discrepancy) -> Relation | None:
    """Find how the wrong gradient relates to the right one, unless it is a constant multiple.

    A multiple that was not confirmed as one would fit any input that has one value throughout.
    """
    used = np.isfinite(found.expected) & (found.expected != 0)
    ratios = found.analytic[used] / found.expected[used]
    is_multiple = ratios.size > 1 and np.allclose(ratios, ratios[0], rtol=SAME_RATIO, atol=0)
    return None if is_multiple else find_relation(found)


def _why_meant(target: Target, call: Call, index: int) -> str | None:
    """Return why the gradient may differ from forward's derivative on purpose, if there is a reason."""
    ops, run = forward_ops(target.run, call) or set(), target.run.evaluation
    if ops & ROUNDINGS:
        return "forward rounds, as a quantiser with a straight-through gradient does"
    if _is_identity(target):
        return "forward returns its input unchanged, as a gradient clipper does"
    gradient = run.gradients[index]
    if ops & CLAMPS and gradient is not None and any(gradient.equal(u.to(gradient)) for u in target.run.upstream):
        return "forward clamps, and backward passes the gradient straight through"
    return None


def _backward_draws(run: TracedRun) -> bool:
    """Tell whether backward draws random numbers.

    Under fork_rng it leaves the generators as they were, and shows only in that its result follows their state.
    """
    if run.backward.draws or not run.forward.draws:
        return run.backward.draws
    with run.subject.entered() as invocation:
        outputs = invocation.forward()
        run.subject.random.restore()
        again = Evaluation(run.evaluation.outputs, invocation.backward(outputs, list(map(duplicate, run.upstream))))
    return compare(run, again, run.evaluation, loose_tolerance(run.lowest_precision)) is not None


def _without_a_backward(finding: Finding, target: Target, context: Trials, wrong: Mismatch | Disagreement) -> Finding:
    """Explain a wrong gradient in code that has no hand-written backward, where advice about one is of no use."""
    run = target.run
    if CANCELLING in finding.evidence:
        return mostly_cancelling(finding)
    if (
        any(op.name == "register_hook" for op in run.trace.ops)
        and (trial := context.trial(target, finding, without_tensor_hooks)).passes
    ):
        return hooked(finding, trial)
    if isinstance(wrong, Mismatch) and wrong.only_here:
        return at_exact_values(
            finding, _flipping_tests(run, wrong, context), [op for op in run.trace.ops if op.name in op_names.KINKED]
        )
    return unexplained(finding, target)


def _flipping_tests(run: TracedRun, mismatch: Mismatch, context: Trials) -> list[Op]:
    """Return the comparisons that come out otherwise right next to the point."""
    function, rng = mismatch.function, context.rng("guards")
    if (nearby := function.perturbed(rng, NEXT_TO_THE_POINT, mismatch.probe.direction)) is None:
        return []
    here, there = (observe(f.source, rng, Recorder(keep_values=True, samples=False)).trace for f in (function, nearby))
    found = []
    for op, twin in zip(here.ops, there.ops, strict=False):
        ours, theirs = here.values.get(op.serial), there.values.get(twin.serial)
        compares = (
            ours is not None and ours.dtype == torch.bool and any(is_floating(fact.dtype) for fact in op.operands)
        )
        if compares and op.site == twin.site and theirs is not None and not torch.equal(ours, theirs):  # type: ignore[arg-type]
            found.append(op)
    return found


def _by_differences(
    finding: Finding,
    target: Target,
    context: Trials,
    measurement: Measurement,
    mismatch: Mismatch,
    index: int,
    along_it: Probe,
) -> tuple[Discrepancy, Cause | None]:
    """Locate a mismatch that finite differences found, and return its figures and its cause."""
    oracle = find_oracle(target, measurement.differences, measurement.solver_gap) if target.call else None
    exact = exact_gradient(oracle, replace(mismatch, probe=along_it)) if oracle else None
    culprit, cause = locate(mismatch, index, along_it, exact), None
    if finding.code == "wrong-gradient":
        trace = target.run.trace
        escapes = any(op.in_backward and op.name in op_names.ESCAPES for op in trace.ops)
        unseen = target.call is not None and (target.call.backward is None or escapes)
        cause = find_cause(mismatch, culprit, exact, context.rng("cause"), assigns=bool(trace.overwrites) or unseen)
    scale = 1.0 if cause and cause.name == "ignores-upstream" else upstream_scale(culprit)
    tolerance = max(8 * mismatch.sizes.floor, HARMLESS[target.run.lowest_precision])
    if exact is not None and epsilon(measurement.differences.lowest_precision) > epsilon(torch.float64):
        tolerance = max(tolerance, min(TOLERANCE[measurement.differences.lowest_precision], along_it.share / 4))
    return from_differences(mismatch, culprit, scale, exact, tolerance), cause
