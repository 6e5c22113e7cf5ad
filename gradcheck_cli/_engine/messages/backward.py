"""An error raised by the autograd engine, traced back to the forward line."""

import inspect
import re
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor
from torch.utils.checkpoint import CheckpointError

from ..._model.records import Finding
from ..compat import torch_messages, torch_private
from ..compat.torch_messages import says, text_of
from ..trace.calls import callee_of
from ..trace.facts import OPTIMISER_STEP, Call, Op, site_of
from ..trace.graph import BackwardPass, op_of
from ..trace.tracer import Tracer
from ..util import source
from ..util.signatures import argument_names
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
    if trial.passes:
        return confirmed(finding, trial, _MATH_ATTENTION, "With the math kernel")
    return finding if trial.helps else replace(finding, hint="Write the attention out with matmul and softmax.")


def backward_finding(error: BaseException, watched: BackwardPass, trace: Tracer) -> Finding | None:
    node, text = watched.running, text_of(error)
    if node is None:
        return None
    op = watched.op(node)
    if says(error, torch_messages.GRAPH_FREED):
        return reused(watched, node, trace)
    if isinstance(error, CheckpointError):
        return _recomputation(error, op)
    if says(error, torch_messages.SAVED_TENSOR_WRITTEN):
        return _overwritten(text, op, trace)
    cls = torch_private.function_of(node)
    call = op.call if op and op_of(node) is op else None
    if cls is not None and call is None and torch_private.is_hand_written(cls):
        call = Call(callee_of(cls), site_of(op), (), torch_private.user_backward(cls))
    if call is not None:
        return _hand_written(error, call, watched, trace)
    if op is None or (source.frames(error) and cls is not None):
        return None
    places = source.locations([(op.site, f"{op.label} is called here")])
    if says(error, torch_messages.NO_DERIVATIVE):
        if (note := watched.notes.get(node)) and note.is_derivative:
            hint = (
                _MATH_ATTENTION
                if says(error, torch_messages.FUSED_ATTENTION)
                else "Write it with ops that torch can differentiate twice."
            )
            message = f"torch has no second derivative for the kernel that {op.label} ran"
            return Finding("backward-missing", message, hint, places, {"error": text})
        hint = "Use a differentiable equivalent, or detach the operand if no gradient is meant."
        return Finding("backward-missing", f"torch has no derivative for {op.label}", hint, places, {"error": text})
    by_code = {"dtype-mismatch": dtype_finding, "shape-mismatch": shape_finding}
    if maker := by_code.get(torch_messages.code_of(error) or ""):
        return maker(op, [fact.provenance.site for fact in op.operands], text, in_backward=True)
    return None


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
    """`changed` is the first op of the recomputation that differs, and `first` that op in the forward pass."""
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


def _overwritten(text: str, op: Op | None, trace: Tracer) -> Finding:
    sizes = re.search(torch_messages.SAVED_TENSOR_SIZES, text)
    shape = sorted(int(size) for size in re.findall(r"\d+", sizes[1])) if sizes else None
    facts = (*op.results, *op.operands) if op else ()
    writes = [
        (fact, write)
        for fact in facts
        if (write := trace.ledger.writes.get(fact.key)) and op and write.serial > op.serial
    ]
    if not writes and op:  # a Function can save any tensor, not only its operands and results
        later = [write for write in trace.ledger.writes.values() if write.serial > op.serial and not write.in_backward]
        writes = [(fact, write) for write in later for fact in write.results if sorted(fact.shape) == shape]
    fact, write = min(writes, key=lambda pair: sorted(pair[0].shape) != shape, default=(None, None))
    saver = op.label if op else "an op"
    writer = write.label if write else "an in-place op"
    if write is not None and write.name == OPTIMISER_STEP:
        hint = "Call every backward before this step, or run forward again after it."
        hint += " If the graph comes from an earlier batch, detach the state that carries it over."
    else:
        hint = "Make a new tensor instead: x = x + y for x += y, inplace=False, or clone() before the write."
    places = [(site_of(write), f"{writer} overwrites it here"), (site_of(op), f"{saver} saved it here")]
    if write and write.caller and op and op.site and write.site and op.site.function != write.site.function:
        places.insert(1, (write.caller, "that step is made from here"))
    evidence = (
        {"tensor": f"{fact.provenance.name or ''} {describe(fact.shape, fact.dtype)}".strip()}
        if fact
        else {"error": text}
    )
    message = f"{writer} overwrites a tensor that the backward of {saver} needs"
    return Finding("inplace-modified", message, hint, source.locations(places), evidence)


def _hand_written(error: BaseException, call: Call, watched: BackwardPass, trace: Tracer) -> Finding | None:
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
        taken = len(inspect.signature(call.backward).parameters) - 1
        message = (
            f"the backward of {call.name} takes {taken} upstream gradient{'s' * (taken != 1)}, not one for each output"
        )
        return finding(
            "grad-count", message, "Give backward ctx and then one parameter for each output of forward.", error=text
        )
    if counts := says(error, torch_messages.GRADIENT_COUNT):
        extra = 1 if "::" in call.name and counts[1] else 0  # torch adds an argument of its own
        wanted, given = int(counts[2]) - extra, int(counts[3]) - extra
        message = (
            f"the backward of {call.name} returns {given} gradient{'s' * (given != 1)} for {wanted} "
            f"argument{'s' * (wanted != 1)}"
        )
        hint = (
            f"Return one value for each of ({', '.join(argument_names(call.fn, wanted))}), "
            "with None for those that need no gradient."
        )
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
    return any(frame.f_code is source.code_of(call.backward) for frame, _ in source.frames(error))


def _misfit(call: Call, returned: Sequence[object], trace: Tracer) -> Finding | None:
    names = argument_names(call.fn, len(call.arguments))
    for name, fact, gradient in zip(names, call.arguments, returned, strict=False):
        if fact is None or not isinstance(gradient, Tensor):
            continue
        made, shape = trace.ledger.fact(gradient), tuple(gradient.shape)
        if gradient.device != fact.device and gradient.dim():
            places = [(made.provenance.root, f"this tensor is on {gradient.device}"), *call_labels(call)]
            message = (
                f"the backward of {call.name} returns the gradient of {name} on {gradient.device}, "
                f"but {name} is on {fact.device}"
            )
            hint = "Make the buffer from the upstream gradient, as in grad.new_zeros(shape)."
            return Finding("device-mismatch", message, hint, source.locations(places), names=(call.name, name))
        # torch sums a gradient over the dimensions that the input would broadcast along.
        if len(shape) < len(fact.shape) or any(
            own not in (1, given) for own, given in zip(fact.shape[::-1], shape[::-1], strict=False)
        ):
            places = [call_labels(call)[0], (made.provenance.site, "the gradient is made here"), *call_labels(call)[1:]]
            message = (
                f"the backward of {call.name} returns a {describe(shape)} gradient for {name}, "
                f"which has shape {describe(fact.shape)}"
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
                {"input": name, "expected": list(fact.shape), "returned": list(shape)},
                names=(call.name, name),
            )
    return None
