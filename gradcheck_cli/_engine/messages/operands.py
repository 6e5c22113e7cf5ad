"""An op refused its operands: which of their properties is at fault, and where each came from."""

import contextlib
import functools
import traceback
from collections.abc import Callable, Sequence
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
    info = trace.ledger.fact(bad.index)
    noun = "index"
    if bad.code == "mask-shape":
        noun = "mask"
    elif bad.code == "index-rank" and is_inexact(bad.index):
        noun = "tensor"
    used, made = (op.site, f"{op.label} uses it here"), (info.provenance.site, f"the {noun} is made here")
    places = [used, made] if bad.code == "index-range" or noun == "tensor" else [made, used]
    evidence = {"op": op.label, **({"input": info.provenance.name} if info.provenance.name else {}), **bad.evidence}
    locations = source.locations(
        [*(places if info.provenance.site != op.site else [used]), (info.provenance.root, "from values made here")]
    )
    return Finding(bad.code, bad.message, bad.hint, locations, evidence, "warning" if bad.warning else "error")


def _works_with(failure: Failure, change: Callable[[Tensor], Tensor]) -> bool:
    """Whether the op that failed runs on copies of its operands that `change` has made."""
    with contextlib.suppress(Exception), torch.no_grad():
        args, kwargs = map_tensors((failure.args, dict(failure.kwargs)), lambda t: change(t.detach().clone()))
        failure.func(*args, **kwargs)
        return True
    return False


def operand_finding(failure: Failure, trace: Tracer) -> Finding | None:
    """The finding for an op that refused its operands, if one of their properties can be blamed."""
    op, text, code = failure.op, text_of(failure.error), torch_messages.code_of(failure.error)
    operands = tensors_in(failure.args, failure.kwargs)
    made_at = [
        info.provenance.site or source.assigned_at(id(tensor), failure.error)
        for tensor, info in zip(operands, op.operands, strict=False)
    ]
    if found := _refused_layout(failure, operands):
        return found
    if code == "device-mismatch":
        if len({info.device for info in op.operands}) > 1:
            return device_finding(op, made_at, text)
    elif op_names.is_custom_op(op.name):  # its kernel chose the words
        return None
    if (bad := find_bad_index(op.name, failure.args, failure.kwargs)) is not None and not bad.warning:
        return index_finding(bad, op, trace)
    if found := _refused_view(failure, operands) or _refused_dtype(failure, operands, made_at):
        return found
    return shape_finding(op, made_at, text) if code == "shape-mismatch" else None


def _refused_layout(failure: Failure, operands: Sequence[Tensor]) -> Finding | None:
    """The finding for an op that has a nested operand, or a sparse one without which it runs."""
    special = next((tensor for tensor in operands if tensor.is_nested or tensor.layout != torch.strided), None)
    if special is not None and (special.is_nested or _works_with(failure, Tensor.to_dense)):
        return _layout_finding(failure.op, special, text_of(failure.error))
    return None


def _refused_view(failure: Failure, operands: Sequence[Tensor]) -> Finding | None:
    """The finding for a view that works on a contiguous copy of its tensor."""
    if failure.op.name != "view" or not operands or operands[0].is_contiguous():
        return None
    return _view_finding(failure.op, operands[0]) if _works_with(failure, Tensor.contiguous) else None


def _refused_dtype(failure: Failure, operands: Sequence[Tensor], made_at: Sequence[Site | None]) -> Finding | None:
    """The finding for an op that cannot mix its operands' dtypes, or does not take the one that they share."""
    op, text = failure.op, text_of(failure.error)
    torch_says_so = torch_messages.code_of(failure.error) == "dtype-mismatch"
    if len({tensor.dtype for tensor in operands}) > 1:
        floating = [tensor.dtype for tensor in operands if is_inexact(tensor)]
        works_in_one = floating and op.call is None and _works_with(failure, lambda tensor: tensor.to(floating[0]))
        return dtype_finding(op, made_at, text) if works_in_one or torch_says_so else None
    if torch_says_so and (other := _dtype_that_works(failure)):
        return dtype_finding(op, made_at, text, works=other)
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
    code = "backward-error" if op.in_backward else "forward-error"
    places = source.locations([(op.site, f"{op.label} is called here")])
    return Finding(code, f"{op.label} raises for a {kind} operand", hint, places, {"error": error})


def kernel_dtype(error: BaseException, failure: Failure | None) -> Finding | None:
    """The finding for a compiled extension that reads a tensor's memory as another type."""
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
    """Reword a dtype error in a backward whose forward ran under autocast."""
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
    """Reword the hint after backward was tried under the forward's autocast."""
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


def _evidence(op: Op, error: str, *, with_devices: bool = False) -> dict[str, str]:
    shown = {
        f.label(i): describe(f.shape, f.dtype) + (f" on {devices.shown(f.device)}" if with_devices else "")
        for i, f in enumerate(op.operands[:4])
    }
    return {**shown, "error": error}


def device_finding(op: Op, made_at: Sequence[Site | None], error: str) -> Finding:
    infos = list(zip(op.operands, made_at, strict=False))
    on_cpu = [(info, site) for info, site in infos if info.device.type == "cpu"]
    stray, site = max(on_cpu or infos, key=lambda pair: (pair[0].dtype.is_floating_point, len(pair[0].shape)))
    here = devices.shown(stray.device)
    other = next((devices.shown(info.device) for info, _ in infos if info.device != stray.device), "another device")
    if stray.provenance.name:
        hint = (
            f"If {stray.provenance.name} belongs to a module, register it with register_buffer so that it moves too. "
            "Otherwise move it with .to(x.device)."
        )
    else:
        hint = "Make it on the device of the input: pass device=x.device, or use x.new_zeros and its relatives."
    places = [
        (stray.provenance.root or site, f"this tensor is on {here}"),
        (op.site, f"it meets one on {other} here"),
    ]
    message = f"{op.label} is given {stray.provenance.name or 'a tensor'} on {here} and another tensor on {other}"
    return Finding("device-mismatch", message, hint, source.locations(places), _evidence(op, error, with_devices=True))


def dtype_finding(
    op: Op, made_at: Sequence[Site | None], error: str, *, in_backward: bool = False, works: torch.dtype | None = None
) -> Finding:
    kinds = list(dict.fromkeys(dtype_name(info.dtype) for info in op.operands))
    # The odd one out is most likely the operand that does not come from the inputs.
    order = sorted(range(len(op.operands)), key=lambda i: bool(op.operands[i].lineage.sources))
    made = [
        (op.operands[i].provenance.root or made_at[i], f"the {dtype_name(op.operands[i].dtype)} operand is made here")
        for i in order
    ]
    who = f"the backward of {op.label}" if in_backward else op.label
    if len(kinds) > 1:
        message = f"{who} cannot combine {' and '.join(kinds)}"
        odd, usual = op.operands[order[0]].dtype, op.operands[order[-1]].dtype
        hint = f"Give both one dtype: make the {dtype_name(odd)} one with the other's, as in .to(x.dtype)."
        if torch.float64 in (odd, usual):
            hint += " NumPy arrays are float64 by default."
    else:
        message = f"{who} does not take {kinds[0] if kinds else 'this dtype'}"
        hint = (
            f"It runs in {dtype_name(works)}: convert the operand to that." if works else "Compute it in another dtype."
        )
        if works and not is_floating(works) and any(info.lineage.sources for info in op.operands):
            hint = (
                f"It takes only dtypes such as {dtype_name(works)}, which have no gradient. "
                "Use a differentiable op instead."
            )
    places = [(op.site, f"{op.label} is called here"), *made]
    return Finding("dtype-mismatch", message, hint, source.locations(places), _evidence(op, error))


def _shape_hint(op: Op) -> str:
    shapes = [info.shape for info in op.operands]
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


def shape_finding(op: Op, made_at: Sequence[Site | None], error: str, *, in_backward: bool = False) -> Finding:
    made = [
        (site, f"the {describe(info.shape)} operand is made here")
        for info, site in sorted(
            zip(op.operands, made_at, strict=False), key=lambda pair: bool(pair[0].provenance.name)
        )
    ]
    shapes = " and ".join(describe(info.shape) for info in op.operands[:3])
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
