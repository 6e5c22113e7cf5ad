"""Wording what a call does besides returning: it writes to its arguments, keeps state, or depends on strides."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..._model.functions import SECOND_BACKWARD
from ..._model.records import Finding
from ..call.repeatable import Raised
from ..call.targets import Target
from ..call.traced_run import Modification
from ..compat import op_names
from ..numeric.closeness import Difference
from ..trace.facts import Call, Op, site_of
from ..trace.graph import BackwardPass
from ..util import source
from ..util.source import Label
from ..util.tensors import differing, element
from .errors import stack, summary
from .labels import backward_labels, call_labels, forward_labels
from .trials import Trial, confirmed, unless_refuted


def mutation_finding(target: Target, change: Modification) -> Finding:
    changed = differing(change.before, change.after)
    index = changed.nonzero()[0].tolist()
    before, after = (tensor[tuple(index)].item() for tensor in (change.before, change.after))
    evidence = {
        "element": element("upstream" if change.slot is None else change.name, index),
        "before": str(before) if isinstance(before, complex) else before,
        "after": str(after) if isinstance(after, complex) else after,
        "changed": f"{int(changed.sum())} of {changed.numel()}",
    }
    own = backward_labels(target) if change.in_backward else forward_labels(target)[: 2 if target.call else 1]
    places, names = source.locations([_write_label(target, change), *own]), (*target.names, change.name)
    if change.slot is None:
        hint = "Other branches of the graph can share that tensor. Compute into a new one, or clone() it first."
        message = f"the backward of {target.name} overwrites its upstream gradient"
        return Finding("mutates-upstream", message, hint, places, evidence, names=names)
    hidden = not change.announced or change.in_backward or (target.call is not None and change.slot.differentiable)
    actor = target.name
    hint = (
        "Work on a clone(). .data, .numpy(), and a .float() or .to() that converts nothing all share the caller's "
        "memory."
    )
    if change.in_backward:
        actor = f"the backward of {target.name}" if target.call else "backward"
        hint = "Write the gradient into a new buffer, not over a saved tensor."
    elif hidden and target.call:
        hint = "Work on a clone(), or return the tensor and declare the write with ctx.mark_dirty."
    message = f"{actor} overwrites the caller's {change.name}"
    return Finding("mutates-input", message, hint, places, evidence, "error" if hidden else "warning", names=names)


def _write_label(target: Target, change: Modification) -> Label:
    if change.write:
        return change.write.site, "it is written here"
    escapes = (
        op for op in target.run.trace.ops if op.name in op_names.ESCAPES and op.in_backward == change.in_backward
    )
    shares = (op for op in escapes if op.operands and op.operands[0].shape == change.before.shape and op.name != "item")
    return site_of(next(shares, None)), "its memory is shared here"


def second_call_raises(target: Target, error: BaseException) -> Finding:
    hint = "The first call left something behind that the second trips over. Look for a global or a cache."
    places = source.locations(stack(error))
    return Finding("nondeterministic", f"a second call raises {summary(error)}", hint, places, names=target.names)


def unrepeatable(target: Target, difference: Difference, first: Op | None) -> Finding:
    """The finding for two identical calls that differ. `first` is the first op whose results do."""
    message = f"two identical calls give different values for {difference.what}"
    hint = (
        "Look for a buffer that is never cleared, a race, or a generator made without a seed; "
        "pass that generator in as an argument."
    )
    if math.isnan(difference.ours):
        message = f"{difference.what} holds memory that was never written"
        hint = "Make the buffer with zeros, or write every element of it."
    own = forward_labels(target) if difference.role == "output" else backward_labels(target)
    places = source.locations([(site_of(first), "the two calls first differ here"), *own])
    return Finding(
        "nondeterministic", message, hint, places, difference.evidence("second call", "first call"), names=target.names
    )


def second_backward_differs(target: Target, difference: Difference, *, is_used: bool) -> Finding:
    """`is_used` says that the program does run backward twice through such a call."""
    message = f"a second backward of {target.name} through the same graph gives another gradient for {difference.name}"
    hint = (
        "backward overwrites something that forward kept for it, which matters with retain_graph=True. "
        "Compute into a new tensor."
    )
    places, evidence = source.locations(backward_labels(target)), difference.evidence("second", "first")
    finding = Finding("nondeterministic", message, hint, places, evidence, cause=SECOND_BACKWARD, names=target.names)
    return finding if is_used else replace(finding, severity="warning")


def corrupted(target: Target, victim: str, evidence: Mapping[str, Any]) -> Finding:
    message = f"a second forward of {target.name} corrupts the first one's {victim}"
    hint = (
        "Keep each call's state on ctx, with save_for_backward, and not on the class, "
        "in a global or in a reused buffer."
    )
    places = source.locations([backward_labels(target)[0], *forward_labels(target)])
    return Finding("shared-state", message, hint, places, evidence, names=target.names)


def _layout_hint(of_input: bool) -> str:
    if of_input:
        return "Call .contiguous() on the input first, and use reshape for view."
    return (
        "Call .contiguous() on the upstream gradient first, and use reshape for view. "
        "sum() sends an expanded gradient, and cat and transpose a strided one."
    )


def layout_raises(target: Target, given: str, raised: Raised, *, of_input: bool) -> Finding:
    own = backward_labels(target) if raised.in_backward else forward_labels(target)
    places = source.locations([*stack(raised.error)[:2], *own])
    actor = f"the backward of {target.name}" if raised.in_backward else target.name
    message = f"{actor} raises for {given}"
    evidence, severity = {"error": summary(raised.error)}, "warning" if of_input else "error"
    return Finding("layout-dependent", message, _layout_hint(of_input), places, evidence, severity, names=target.names)  # type: ignore[arg-type]


def layout_changes(target: Target, given: str, difference: Difference, *, of_input: bool) -> Finding:
    in_backward = difference.role != "output"
    raw = next((op for op in target.run.trace.raw_reads if op.in_backward == in_backward), None)
    own = backward_labels(target) if in_backward else forward_labels(target)
    places = source.locations([(site_of(raw), "memory is read directly here"), *own])
    message = f"{difference.what} changes when {target.name} gets {given} with the same values"
    evidence = difference.evidence("that layout", "contiguous")
    return Finding("layout-dependent", message, _layout_hint(of_input), places, evidence, names=target.names)


def strided_upstream(call: Call, graph: BackwardPass, error: BaseException) -> Finding:
    """The finding for a backward that raises, and that runs once its upstream gradient is contiguous."""
    user = graph.op(graph.consumers.get(graph.running))
    inside = [
        (site, role)
        for site, role in stack(error)
        if site and site.function == getattr(source.code_of(call.backward), "co_name", None)
    ]
    labels = [*((site, "the upstream gradient is used here") for site, _ in inside[:1]), *stack(error)[:1]]
    if user:
        labels.append((user.site, f"the gradient comes back from {user.label} here"))
    message = f"the backward of {call.name} raises because its upstream gradient is not contiguous"
    evidence = {"strides": list(graph.strided or ()), "error": summary(error)}
    places = source.locations([*labels, *call_labels(call)])
    return Finding("layout-dependent", message, _layout_hint(False), places, evidence, names=call.names)


def after_contiguous(finding: Finding, trial: Trial) -> Finding:
    """Reword the hint after a contiguous upstream gradient was tried."""
    if trial.passes:
        return confirmed(
            finding, trial, "Begin backward with grad = grad.contiguous().", "With a contiguous upstream gradient"
        )
    instead = (
        "Calling .contiguous() on the upstream gradient was tried, and is not enough. "
        "Check that the code honours its storage offset too."
    )
    return unless_refuted(finding, trial, instead)
