"""Forward and backward run without an error."""

import contextlib
import functools
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointError

from ..._model.records import Finding
from ..call.remedies import (
    recording_recomputation,
    with_autocast_in_backward,
    with_contiguous_upstream,
    with_math_attention,
)
from ..call.repeatable import Raised
from ..call.targets import Target
from ..call.traced_run import TracedRun, observe
from ..compat import torch_messages
from ..compat.torch_messages import says
from ..explain.advice import try_autograd, try_without_cuts
from ..explain.repairs import try_edits
from ..messages.backward import after_math_attention, recomputed_otherwise
from ..messages.effects import after_contiguous, strided_upstream
from ..messages.errors import error_finding
from ..messages.operands import after_autocast, index_finding
from ..trace.facts import Call, Op
from ..trace.graph import op_of
from ..trace.recorder import Recorder
from ..util import source
from .kernels import hazards
from .protocol import CheckResult, Context, Fault, Found, Passed


def runs(target: Target, context: Context) -> CheckResult:
    run = target.run
    faults = [Fault(index_finding(bad, op, run.trace)) for bad, op in run.trace.doubtful_indices.values()]
    if run.raised is not None:
        faults += [Fault(stray) for stray in hazards(run.kernel_log) if stray.code == "out-of-bounds"]  # a likely cause
        error, fallback = run.raised.error, source.defined_at(run.subject.fn)
        finding = error_finding(error, run.trace, in_backward=run.raised.in_backward, fallback=fallback)
        faults.append(
            _for_strides(target, context, run.raised)
            or Fault(finding, functools.partial(_explain, finding, target, context, error))
        )
    return Found(tuple(faults)) if faults else Passed()


def _failing_call(run: TracedRun) -> Call | None:
    graph = run.trace.passes[-1] if run.trace.passes else None
    op = op_of(graph.running) if graph else None
    return op.call if op else None


def _for_strides(target: Target, context: Context, raised: Raised) -> Fault | None:
    """Return the fault, if a backward raises only because the rest of the case sends it a strided gradient."""
    run, call = target.run, _failing_call(target.run)
    if call is None or (graph := run.trace.passes[-1]).strided is None:
        return None
    remedy = functools.partial(with_contiguous_upstream, call=call)
    if observe(remedy(run.subject), context.rng("first run"), Recorder(samples=False)).raised:
        return None
    finding = strided_upstream(call, graph, raised.error)
    return Fault(finding, lambda: after_contiguous(finding, context.trial(target, finding, remedy)))


def _explain(finding: Finding, target: Target, context: Context, error: BaseException) -> Finding:
    call = _failing_call(target.run)
    if isinstance(error, CheckpointError):
        return recomputed_otherwise(finding, *_first_change(target.run))
    if says(error, torch_messages.FUSED_ATTENTION):
        return after_math_attention(finding, context.trial(target, finding, with_math_attention))
    if call and call.autocast and finding.code == "dtype-mismatch":
        trial = context.trial(target, finding, functools.partial(with_autocast_in_backward, call=call))
        return after_autocast(finding, trial)
    if finding.code == "graph-cut":
        failure = target.run.trace.failure
        cuts = [cut for fact in failure.op.operands for cut in fact.lineage.cuts] if failure else []
        return (
            try_without_cuts(finding, target, context, cuts[-3:])
            if cuts and says(error, torch_messages.NO_GRAPH)
            else finding
        )
    if call is None or finding.code == "inplace-modified":
        return finding
    subject = target.run.subject
    edited = try_edits(
        finding, target, context, subject.upcast_inputs(torch.float64) if subject.has_float64 else subject
    )
    return edited if edited.diff else try_autograd(finding, target, context, call)


def _first_change(run: TracedRun) -> tuple[Op | None, Op | None]:
    """Return the first op of a checkpoint's recomputation that the forward pass lacks, and its namesake there."""
    again = Recorder(samples=False)
    again.begin()
    with contextlib.suppress(Raised):
        recording_recomputation(run.subject, again).evaluate(run.upstream)

    def key(op: Op) -> tuple[Any, ...]:
        return op.site, op.label, [(fact.shape, fact.dtype) for fact in op.results]

    known = [key(op) for op in run.trace.ops]
    changed = next(
        (op for op in again.ops if op.site and op.results and op.name != "detach" and key(op) not in known), None
    )
    return changed, next((op for op in run.trace.ops if changed and key(op)[:2] == key(changed)[:2]), None)
