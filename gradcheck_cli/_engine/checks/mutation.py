"""The caller's tensors and the upstream gradients are left as they were."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..call.repeatable import Evaluation, Raised, RepeatableCall
from ..call.targets import Target
from ..call.traced_run import Modification, TracedRun, observe
from ..explain.stores import at_the_overwriting_store
from ..messages.effects import mutation_finding
from ..messages.labels import writer_of
from ..numeric.closeness import compare
from ..numeric.neighbourhood import shifted
from ..trace.recorder import Recorder
from ..util.precision import loose_tolerance
from ..util.tensors import laid_out_like, plain
from .protocol import CheckResult, Context, Fault, Found, Passed


def mutation(target: Target, context: Context) -> CheckResult:
    changes = [change for change in target.run.changes if not _is_meant(target.run, change)]
    if target.call and all(change.slot for change in changes):
        changes += _under_other_strides(target, context)
    # A write that the trace cannot see is in a kernel, and the call of that kernel has answered for it.
    results = [] if target.call else [result for _, result in context.on_calls if isinstance(result, Found)]
    known = {fault.finding.code for result in results for fault in result.faults}
    faults = []
    for change in changes:
        finding = mutation_finding(target, change)
        if finding.code not in known or (change.write and not writer_of(change.write)):
            explain = functools.partial(at_the_overwriting_store, finding, target.run, change, context.rng("store"))
            faults.append(Fault(finding, explain))
    return Found(tuple(faults)) if faults else Passed()


def _under_other_strides(target: Target, context: Context) -> Iterator[Modification]:
    """`contiguous()` copies an upstream gradient of most layouts, and hands one over as it is."""
    run = target.run
    tried = {tuple(tensor.stride() for tensor in run.upstream)}
    like_outputs = [laid_out_like(o, u, u.dtype) for o, u in zip(run.evaluation.outputs, run.upstream, strict=True)]
    for upstream in ([tensor.contiguous() for tensor in run.upstream], like_outputs):
        if (strides := tuple(tensor.stride() for tensor in upstream)) not in tried:
            tried.add(strides)
            again = observe(run.subject, context.rng("mutation"), Recorder(samples=False), upstream)
            if changes := [change for change in again.changes if change.slot is None]:
                yield from changes
                return


def _is_meant(run: TracedRun, change: Modification) -> bool:
    if change.slot is None:
        return False
    if change.returned and change.announced and change.write and change.write.call:  # declared with mark_dirty
        return True
    if change.slot.kind == "parameter":  # the module's own state, unless a hand-written derivative overwrites it
        return not change.in_backward
    if change.slot.differentiable or change.in_backward:
        return False
    try:
        return _is_statistic(run, change)
    except Raised:
        return False


def _is_statistic(run: TracedRun, change: Modification) -> bool:
    """Whether it behaves as a moving average of the inputs, or as a tally that the results do not depend on."""
    subject, before = run.subject, change.before
    index = subject.slots.index(change.slot)  # type: ignore[arg-type]
    if before.dtype == torch.bool or before.is_complex():
        return False

    def after(subject: RepeatableCall, start: Tensor) -> tuple[Tensor, Evaluation]:
        with replace(
            subject, values=(*subject.values[:index], start, *subject.values[index + 1 :])
        ).entered() as invocation:
            outputs = [plain(output).clone() for output in invocation.forward()]
            return plain(invocation.passed[index]).cpu().double(), Evaluation(outputs, [])

    base, results = after(subject, before)
    shift = 1 + 2 * round(float(base.nan_to_num(0, 0, 0).abs().max()))
    up, results_up = after(subject, before + shift)
    kept = (up - base) / shift  # the share of its old value that it keeps
    rng = np.random.default_rng(0)
    follows = not base.equal(after(subject.with_inputs([shifted(value, rng) for value in subject.inputs]), before)[0])
    if (
        follows
        and 0 < kept.min() <= kept.max() < 1
        and kept.max() - kept.min() <= loose_tolerance(run.lowest_precision)
    ):
        return True
    if compare(run, results_up, results, 0.0):
        return False
    accumulates = bool(((kept - 1).abs() <= loose_tolerance(run.lowest_precision)).all())
    return accumulates or (follows and not after(subject, before - shift)[0].equal(up))
