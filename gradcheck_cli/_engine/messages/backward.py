"""An error raised by the autograd engine, traced back to the forward line."""

import re
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor
from torch.utils.checkpoint import CheckpointError, CheckpointFunction

from ..._model.records import Finding
from ..._model.wording import count
from ..compat import torch_functions, torch_messages, torch_nodes
from ..compat.torch_messages import says, text_of
from ..devices import shown
from ..trace.calls import callee_of
from ..trace.facts import OPTIMISER_STEP, Call, Op, TensorInfo, site_of
from ..trace.graph import BackwardPass, op_of
from ..trace.tracer import Tracer
from ..util import source
from ..util.signatures import argument_names, signature_of
from ..util.tensors import describe
from .labels import call_labels, labels_of
from .operands import dtype_finding, shape_finding
from .reuse import reused
from .trials import Trial, confirmed

_MATH_ATTENTION = (
    "The fused attention kernels can be differentiated only once. "
    "Make the call inside `with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):`."
)


def after_math_attention(finding: Finding, trial: Trial) -> Finding:
    """Reword the hint for fused attention, after the math kernel was tried in its place."""
    if trial.passes:
        return confirmed(finding, trial, _MATH_ATTENTION, "With the math kernel")
    return finding if trial.helps else replace(finding, hint="Write the attention out with matmul and softmax.")


def backward_finding(error: BaseException, watched: BackwardPass, trace: Tracer) -> Finding | None:
    """The finding for an error that the autograd engine raised, if the running node explains it."""
    node, text = watched.running, text_of(error)
    if says(error, torch_messages.READY_TWICE) and (twice := _ready_twice(trace)):
        return twice
    if node is None:
        return None
    op = watched.op(node)
    if says(error, torch_messages.GRAPH_FREED):
        return reused(watched, node, trace)
    if isinstance(error, CheckpointError):
        return _recomputation(error, op)
    if says(error, torch_messages.SAVED_TENSOR_WRITTEN):
        return _overwritten(text, op, trace)
    if (call := _call_of(node, op)) is not None:
        return _hand_written(error, call, watched, trace)
    if op is None or (source.frames(error) and torch_nodes.function_of(node) is not None):
        return None
    if says(error, torch_messages.NO_DERIVATIVE):
        note = watched.notes.get(node)
        return _no_derivative(error, op, is_second=note is not None and note.is_derivative)
    by_code = {"dtype-mismatch": dtype_finding, "shape-mismatch": shape_finding}
    if maker := by_code.get(torch_messages.code_of(error) or ""):
        return maker(op, [info.provenance.site for info in op.operands], text, in_backward=True)
    return None


def _ready_twice(trace: Tracer) -> Finding | None:
    """The finding for DDP's refusal of a second gradient, if reentrant checkpoints run passes of their own."""
    ops = [
        graph.op(node)
        for graph in trace.passes
        for node in graph.notes
        if torch_nodes.function_of(node) is CheckpointFunction
    ]
    if not ops:
        return None
    message = (
        "DistributedDataParallel gets a parameter's gradient twice in one pass, once inside a reentrant checkpoint"
    )
    hint = "Pass use_reentrant=False. Such a checkpoint sums the gradients of a parameter that is used more than once."
    places = source.locations([(site_of(op), "this checkpoint runs a backward pass of its own") for op in ops])
    return Finding("backward-error", message, hint, places, {"error": "Expected to mark a variable ready only once"})


def _call_of(node: torch_nodes.Node, op: Op | None) -> Call | None:
    """The hand-written call that a node belongs to, even if the trace did not see its forward."""
    if op and op.call and op_of(node) is op:
        return op.call
    cls = torch_nodes.function_of(node)
    if cls is not None and torch_functions.is_hand_written(cls):
        return Call(callee_of(cls), site_of(op), (), torch_functions.user_backward(cls))
    return None


def _no_derivative(error: BaseException, op: Op, *, is_second: bool) -> Finding:
    if is_second:
        message = f"torch has no second derivative for the kernel that {op.label} ran"
        hint = "Write it with ops that torch can differentiate twice."
        if says(error, torch_messages.FUSED_ATTENTION):
            hint = _MATH_ATTENTION
    else:
        message = f"torch has no derivative for {op.label}"
        hint = "Use a differentiable equivalent, or detach the operand if no gradient is meant."
    places = source.locations([(op.site, f"{op.label} is called here")])
    return Finding("backward-missing", message, hint, places, {"error": text_of(error)})


def _recomputation(error: BaseException, op: Op | None) -> Finding:
    evidence = {"error": text_of(error).partition("\n")[0]}
    if saved := says(error, torch_messages.RECOMPUTED):
        evidence = {"saved in forward": saved[1], "recomputed": saved[2]}
    hint = (
        "A checkpointed function runs twice, and must do the same both times. Keep anything that it changes, "
        "such as a cache, out of it."
    )
    places = source.locations([(site_of(op), "this op needs what is recomputed")])
    return Finding(
        "backward-error", "a checkpoint's recomputation differs from its forward pass", hint, places, evidence
    )


def recomputed_otherwise(finding: Finding, changed: Op | None, first: Op | None) -> Finding:
    """Add to a checkpoint's finding where its recomputation first differs from its forward pass.

    `changed` is that op in the recomputation, and `first` the same op in the forward pass.
    """
    if changed is None:
        return finding
    now, then = (
        describe(op.results[0].shape, op.results[0].dtype) if op and op.results else "nothing"
        for op in (changed, first)
    )
    what = (
        f"{changed.label} gives {now} where it gave {then}" if first else f"{changed.label} runs only the second time"
    )
    places = source.locations([(changed.site, "the two runs first differ here"), *labels_of(finding)])
    return replace(finding, message=f"{finding.message}: {what}", locations=places)


def _overwrite(text: str, op: Op, trace: Tracer) -> tuple[TensorInfo, Op] | None:
    """The tensor that `op` saved and a later op overwrote, and that later op. `text` is torch's error."""
    sizes = re.search(torch_messages.SAVED_TENSOR_SIZES, text)
    shape = sorted(int(size) for size in re.findall(r"\d+", sizes[1])) if sizes else None
    own = []
    for info in (*op.results, *op.operands):
        if (write := trace.ledger.writes.get(info.key)) and write.serial > op.serial:
            own.append((info, write))
    if own:
        return min(own, key=lambda pair: sorted(pair[0].shape) != shape)
    # A Function can save any tensor, not only its operands and results.
    later = [write for write in trace.ledger.writes.values() if write.serial > op.serial and not write.in_backward]
    return next(((info, write) for write in later for info in write.results if sorted(info.shape) == shape), None)


def _overwritten(text: str, op: Op | None, trace: Tracer) -> Finding:
    """The finding for a tensor that was saved for backward and then written to."""
    saver, writer = op.label if op else "an op", "an in-place op"
    hint = "Make a new tensor instead: x = x + y for x += y, inplace=False, or clone() before the write."
    places, evidence = [(site_of(op), f"{saver} saved it here")], {"error": text}
    if op and (found := _overwrite(text, op, trace)):
        info, write = found
        writer = write.label
        evidence = {"tensor": f"{info.provenance.name or ''} {describe(info.shape, info.dtype)}".strip()}
        if write.caller and op.site and write.site and op.site.function != write.site.function:
            places.insert(0, (write.caller, "that step is made from here"))
        places.insert(0, (write.site, f"{writer} overwrites it here"))
        if write.name == OPTIMISER_STEP:
            hint = (
                "Call every backward before this step, or run forward again after it. "
                "If the graph comes from an earlier batch, detach the state that carries it over."
            )
    message = f"{writer} overwrites a tensor that the backward of {saver} needs"
    return Finding("inplace-modified", message, hint, source.locations(places), evidence)


def _hand_written(error: BaseException, call: Call, watched: BackwardPass, trace: Tracer) -> Finding | None:
    """The finding for a backward that is missing, or takes or returns the wrong things."""
    text, places = text_of(error), call_labels(call)

    def finding(code: str, message: str, hint: str, **evidence: object) -> Finding:
        return Finding(code, message, hint, source.locations(places), evidence, names=(call.name,))

    if call.backward is None and says(error, torch_messages.NO_BACKWARD):
        places.insert(0, (source.defined_at(call.fn), f"{call.name} is defined here"))
        hint = (
            f'Register one with torch.library.register_autograd("{call.name}", backward, setup_context=...).'
            if "::" in call.name
            else "Add a @staticmethod backward(ctx, grad)."
        )
        return finding("backward-missing", f"{call.name} has no backward", hint)
    if (
        isinstance(error, TypeError)
        and says(error, torch_messages.ARGUMENT_COUNT)
        and call.backward
        and not _entered(error, call)
    ):
        places.insert(0, (source.defined_at(call.backward), "backward is defined here"))
        taken = len(signature_of(call.backward).parameters) - 1
        message = f"the backward of {call.name} takes {count(taken, 'upstream gradient')}, not one for each output"
        return finding(
            "grad-count", message, "Give backward ctx and then one parameter for each output of forward.", error=text
        )
    if counts := says(error, torch_messages.GRADIENT_COUNT):
        extra = 1 if "::" in call.name and counts[1] else 0  # torch adds an argument of its own
        wanted, given = int(counts[2]) - extra, int(counts[3]) - extra
        message = f"the backward of {call.name} returns {count(given, 'gradient')} for {count(wanted, 'argument')}"
        hint = (
            f"Return one value for each of ({', '.join(argument_names(call.fn, wanted))}), "
            "with None for those that need no gradient."
        )
        if source.lacks_return(call.backward):
            message = f"the backward of {call.name} has no return statement"
            places[0] = (places[0][0], "it ends here")
        return finding("grad-count", message, hint, expected=wanted, returned=given)
    if position := says(error, torch_messages.GRADIENT_OF_NON_TENSOR):
        name = argument_names(call.fn, int(position[1]))[-1]
        message = f"the backward of {call.name} returns a gradient for {name}, which is not a tensor"
        return finding(
            "grad-count", message, "Return the gradients in the order of forward's arguments, with None for that one."
        )
    if watched.returned is not None and (found := _misfit(call, watched.returned, trace)):
        return found
    if says(error, torch_messages.GRADIENT_SHAPE):
        return finding(
            "grad-shape",
            f"the backward of {call.name} returns a gradient of the wrong shape",
            "Give each gradient the shape of its input.",
            error=text,
        )
    if watched.returned is not None:
        return finding(
            "backward-error",
            f"torch refuses what the backward of {call.name} returns",
            "Return a tensor or None for each argument of forward.",
            error=text,
        )
    return None


def _entered(error: BaseException, call: Call) -> bool:
    """Whether the error came from inside the call's backward, and not from calling it."""
    return any(frame.f_code is source.code_of(call.backward) for frame, _ in source.frames(error))


def _misfit(call: Call, returned: Sequence[object], trace: Tracer) -> Finding | None:
    """The finding for the first returned gradient whose device or shape does not fit its argument."""
    names = argument_names(call.fn, len(call.arguments))
    for name, info, gradient in zip(names, call.arguments, returned, strict=False):
        if info is None or not isinstance(gradient, Tensor):
            continue
        made, shape = trace.ledger.fact(gradient), tuple(gradient.shape)
        if gradient.device != info.device and gradient.dim():
            places = [(made.provenance.root, f"this tensor is on {shown(gradient.device)}"), *call_labels(call)]
            message = (
                f"the backward of {call.name} returns the gradient of {name} on {shown(gradient.device)}, "
                f"but {name} is on {shown(info.device)}"
            )
            hint = "Make the buffer from the upstream gradient, as in grad.new_zeros(shape)."
            return Finding("device-mismatch", message, hint, source.locations(places), names=(call.name, name))
        # torch sums a gradient over the dimensions that the input would broadcast along.
        if len(shape) < len(info.shape) or any(
            own not in (1, given) for own, given in zip(info.shape[::-1], shape[::-1], strict=False)
        ):
            places = [call_labels(call)[0], (made.provenance.site, "the gradient is made here"), *call_labels(call)[1:]]
            message = (
                f"the backward of {call.name} returns a {describe(shape)} gradient for {name}, "
                f"which has shape {describe(info.shape)}"
            )
            twin = next((n for n, f in zip(names, call.arguments, strict=True) if f and f.shape == shape), None)
            hint = (
                f"That is the shape of {twin}: return the gradients in the order of forward's arguments."
                if twin
                else f"Keep the shape of {name} on ctx, and build the gradient with it."
            )
            return Finding(
                "grad-shape",
                message,
                hint,
                source.locations(places),
                {"input": name, "expected": list(info.shape), "returned": list(shape)},
                names=(call.name, name),
            )
    return None
