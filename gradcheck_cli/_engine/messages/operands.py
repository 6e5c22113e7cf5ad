"""An op refused its operands: which of their properties is at fault, and where each came from."""

import contextlib
import functools
import traceback
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..._model.frames import is_machinery
from ..._model.records import Finding
from .. import devices
from ..compat import op_names, torch_messages
from ..compat.torch_messages import says, text_of
from ..trace.facts import FUNCTION, Call, Failure, Op
from ..trace.indices import BadIndex, find_bad_index
from ..trace.tracer import Tracer
from ..util import source
from ..util.precision import dtype_name, is_floating
from ..util.source import Site
from ..util.tensors import describe, is_inexact
from ..util.trees import map_tensors, tensors_in
from .labels import labels_of
from .trials import Trial, confirmed, unless_refuted

_SCALAR_TYPES = {
    "Long": "int64",
    "Int": "int32",
    "Byte": "uint8",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Float": "float32",
    "Double": "float64",
}


def index_finding(bad: BadIndex, op: Op, trace: Tracer) -> Finding:
    fact = trace.ledger.fact(bad.index)
    noun = (
        "mask"
        if bad.code == "mask-shape"
        else "tensor"
        if is_inexact(bad.index) and bad.code == "index-rank"
        else "index"
    )
    used, made = (op.site, f"{op.label} uses it here"), (fact.provenance.site, f"the {noun} is made here")
    places = [used, made] if bad.code == "index-range" or noun == "tensor" else [made, used]
    evidence = {"op": op.label, **({"input": fact.provenance.name} if fact.provenance.name else {}), **bad.evidence}
    locations = source.locations(
        [*(places if fact.provenance.site != op.site else [used]), (fact.provenance.root, "from values made here")]
    )
    return Finding(bad.code, bad.message, bad.hint, locations, evidence, "warning" if bad.warning else "error")


def _works_with(failure: Failure, change: object) -> bool:
    """Run the op again on changed copies of its operands."""
    with contextlib.suppress(Exception), torch.no_grad():
        args, kwargs = map_tensors((failure.args, dict(failure.kwargs)), lambda t: change(t.detach().clone()))  # type: ignore[operator]
        failure.func(*args, **kwargs)
        return True
    return False


def operand_finding(failure: Failure, trace: Tracer) -> Finding | None:
    op, error = failure.op, failure.error
    operands = tensors_in(failure.args, failure.kwargs)
    births = [
        fact.provenance.site or source.assigned_at(id(t), error) for t, fact in zip(operands, op.operands, strict=False)
    ]
    code = torch_messages.code_of(error)
    special = next((tensor for tensor in operands if tensor.is_nested or tensor.layout != torch.strided), None)
    if special is not None and (special.is_nested or _works_with(failure, Tensor.to_dense)):
        return _layout_finding(op, special, text_of(error))
    if op_names.is_custom_op(op.name) and code != "device-mismatch":  # its kernel chose the words
        return None
    if len({fact.device for fact in op.operands}) > 1 and code == "device-mismatch":
        return device_finding(op, births, text_of(error))
    if (bad := find_bad_index(op.name, failure.args, failure.kwargs)) is not None and not bad.warning:
        return index_finding(bad, op, trace)
    if op.name == "view" and operands and not operands[0].is_contiguous() and _works_with(failure, Tensor.contiguous):
        return _view_finding(op, operands[0])
    floating = [tensor.dtype for tensor in operands if is_inexact(tensor)]
    mixed = len({tensor.dtype for tensor in operands}) > 1
    if mixed and floating and op.call is None and _works_with(failure, lambda t: t.to(floating[0])):
        return dtype_finding(op, births, text_of(error))
    if code == "dtype-mismatch" and mixed:
        return dtype_finding(op, births, text_of(error))
    if code == "dtype-mismatch" and (other := _dtype_that_works(failure)):
        return dtype_finding(op, births, text_of(error), works=other)
    if code == "shape-mismatch":
        return shape_finding(op, births, text_of(error))
    return None


def _dtype_that_works(failure: Failure) -> torch.dtype | None:
    dtypes = (torch.float32, torch.float64, torch.int64, torch.bool, torch.complex64)
    return next((dtype for dtype in dtypes if _works_with(failure, functools.partial(Tensor.to, dtype=dtype))), None)


def _layout_finding(op: Op, tensor: Tensor, error: str) -> Finding:
    kind = str(tensor.layout).removeprefix("torch.").replace("strided", "nested")
    hint = (
        "Use an op that takes one, or pad it first with torch.nested.to_padded_tensor."
        if tensor.is_nested
        else "It runs on the same values after .to_dense()."
    )
    code, places = (
        "backward-error" if op.in_backward else "forward-error",
        source.locations([(op.site, f"{op.label} is called here")]),
    )
    return Finding(code, f"{op.label} raises for a {kind} operand", hint, places, {"error": error})


def kernel_dtype(error: BaseException, failure: Failure | None) -> Finding | None:
    """A compiled extension that reads a tensor's memory as another type."""
    types = says(error, torch_messages.SCALAR_TYPE)
    if types is None or (
        failure is not None and failure.op.name != FUNCTION and not op_names.is_custom_op(failure.op.name)
    ):
        return None
    frames = source.frames(error)
    if not frames or (failure is None and is_machinery(traceback.extract_tb(error.__traceback__)[-1].filename)):
        return None
    wanted, given = (_SCALAR_TYPES.get(name, name) for name in types.groups())
    hint = f"Have the kernel dispatch on the tensor's type, as AT_DISPATCH_FLOATING_TYPES does, or pass it {wanted}."
    if "int" in wanted and "float" in given:
        hint = (
            "An integer kernel cannot serve a differentiable input, and converting that would truncate it. "
            "Have the kernel dispatch on the input's type, "
            "with AT_DISPATCH_FLOATING_TYPES and data_ptr<scalar_t>(). "
            f"Only an index should be converted to {wanted}."
        )
    message = f"the compiled kernel reads a {given} tensor as {wanted}"
    return Finding(
        "dtype-mismatch",
        message,
        hint,
        source.locations([(frames[0][1], "the kernel is called here")]),
        {"error": text_of(error)},
    )


def outside_autocast(finding: Finding, call: Call) -> Finding:
    assert call.autocast is not None
    device, dtype = call.autocast
    message = (
        f"{finding.message}: the forward of {call.name} ran under autocast to {dtype_name(dtype)}, "
        "and its backward does not"
    )
    hint = (
        f'Decorate forward with @torch.amp.custom_fwd(device_type="{device}") and backward with '
        f'@torch.amp.custom_bwd(device_type="{device}"), below @staticmethod.'
    )
    labels = [
        *labels_of(finding)[:1],
        (source.defined_at(call.backward), "backward runs outside autocast"),
        (call.site, f"{call.name} is called here, under autocast"),
    ]
    return replace(finding, message=message, hint=hint, locations=source.locations(labels))


def after_autocast(finding: Finding, trial: Trial) -> Finding:
    if trial.passes:
        return confirmed(finding, trial, finding.hint, "With backward under the forward's autocast")
    instead = "Convert the operands to one dtype in backward. Running it under autocast was tried, and is not enough."
    return unless_refuted(finding, trial, instead)


def _view_finding(op: Op, tensor: Tensor) -> Finding:
    places = [(op.site, "view is called here"), (op.operands[0].provenance.site, "the tensor is made here")]
    message = "view cannot give this shape, because the tensor is not contiguous"
    evidence = {"shape": list(tensor.shape), "strides": list(tensor.stride())}
    return Finding(
        "layout-dependent", message, "Use reshape, which copies where it must.", source.locations(places), evidence
    )


def _evidence(op: Op, error: str, *, devices: bool = False) -> dict[str, str]:
    shown = {
        f.label(i): describe(f.shape, f.dtype) + (f" on {f.device}" if devices else "")
        for i, f in enumerate(op.operands[:4])
    }
    return {**shown, "error": error}


def device_finding(op: Op, births: Sequence[Site | None], error: str) -> Finding:
    facts = list(zip(op.operands, births, strict=False))
    on_cpu = [(fact, provenance) for fact, provenance in facts if fact.device.type == "cpu"]
    stray, provenance = max(on_cpu or facts, key=lambda pair: (pair[0].dtype.is_floating_point, len(pair[0].shape)))
    here = devices.shown(stray.device)
    other = next((devices.shown(fact.device) for fact, _ in facts if fact.device != stray.device), "another device")
    if stray.provenance.name:
        hint = (
            f"If {stray.provenance.name} belongs to a module, register it with register_buffer so that it moves too. "
            "Otherwise move it with .to(x.device)."
        )
    else:
        hint = "Make it on the device of the input: pass device=x.device, or use x.new_zeros and its relatives."
    places = [
        (stray.provenance.root or provenance, f"this tensor is on {here}"),
        (op.site, f"it meets one on {other} here"),
    ]
    message = f"{op.label} is given {stray.provenance.name or 'a tensor'} on {here} and another on {other}"
    return Finding("device-mismatch", message, hint, source.locations(places), _evidence(op, error, devices=True))


def dtype_finding(
    op: Op, births: Sequence[Site | None], error: str, *, in_backward: bool = False, works: torch.dtype | None = None
) -> Finding:
    kinds = list(dict.fromkeys(dtype_name(fact.dtype) for fact in op.operands))
    # The odd one out is most likely the operand that does not come from the inputs.
    order = sorted(range(len(op.operands)), key=lambda i: bool(op.operands[i].lineage.sources))
    made = [
        (op.operands[i].provenance.root or births[i], f"the {dtype_name(op.operands[i].dtype)} operand is made here")
        for i in order
    ]
    who = f"the backward of {op.label}" if in_backward else op.label
    if len(kinds) > 1:
        message = f"{who} cannot combine {' and '.join(kinds)}"
        odd, usual = op.operands[order[0]].dtype, op.operands[order[-1]].dtype
        hint = f"Give both one dtype: make the {dtype_name(odd)} one with the other's, as in .to(x.dtype)."
        hint += " NumPy arrays are float64 by default." if torch.float64 in (odd, usual) else ""
    else:
        message = f"{who} does not take {kinds[0] if kinds else 'this dtype'}"
        hint = (
            f"It runs in {dtype_name(works)}: convert the operand to that." if works else "Compute it in another dtype."
        )
        if works and not is_floating(works) and any(fact.lineage.sources for fact in op.operands):
            hint = (
                f"It takes only dtypes such as {dtype_name(works)}, which have no gradient. "
                "Use a differentiable op instead."
            )
    places = [(op.site, f"{op.label} is called here"), *made]
    return Finding("dtype-mismatch", message, hint, source.locations(places), _evidence(op, error))


def _shape_hint(op: Op) -> str:
    shapes = [fact.shape for fact in op.operands]
    if any(0 in shape for shape in shapes):
        return "An operand is empty. Handle that case, or find the slice or mask that left nothing."
    if op.name in ("view", "reshape", "unflatten"):
        return "Take the sizes from the tensor's own shape, instead of fixing them."
    if len(shapes) > 1 and len(shapes[0]) != len(shapes[1]):
        return (
            "The operands differ in their number of dimensions: look for a squeeze without a dim, "
            "or a missing or extra keepdim."
        )
    if len(shapes) > 1 and shapes[0] != shapes[1] and sorted(shapes[0]) == sorted(shapes[1]):
        return "The sizes are the same but in another order: transpose or permute one operand."
    return "Compare the shapes with what the op expects, and mend the line that made the wrong one."


def shape_finding(op: Op, births: Sequence[Site | None], error: str, *, in_backward: bool = False) -> Finding:
    made = [
        (provenance, f"the {describe(fact.shape)} operand is made here")
        for fact, provenance in sorted(
            zip(op.operands, births, strict=False), key=lambda pair: bool(pair[0].provenance.name)
        )
    ]
    shapes = " and ".join(describe(fact.shape) for fact in op.operands[:3])
    who = f"the backward of {op.label}" if in_backward else op.label
    message = (
        f"{who} cannot take {'shapes' if len(op.operands) > 1 else 'shape'} {shapes}"
        if shapes
        else f"{who} is given impossible sizes"
    )
    if op.name == "__setitem__" and len(op.operands) > 1:
        message = (
            f"a {describe(op.operands[-1].shape)} value does not fit the part of the "
            f"{describe(op.operands[0].shape)} tensor that it is assigned to"
        )
    places = [(op.site, f"{op.label} is called here"), *made]
    return Finding("shape-mismatch", message, _shape_hint(op), source.locations(places), _evidence(op, error))
