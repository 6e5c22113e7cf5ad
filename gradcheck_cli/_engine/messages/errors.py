"""From an exception in the user's code to the most specific finding that the trace supports."""

import os
import re
import traceback
from collections.abc import Iterable
from dataclasses import replace

from torch import Tensor

from ..._model.frames import Owner, owner_of
from ..._model.records import Finding, Location
from ..compat import op_names, torch_messages
from ..compat.torch_messages import is_device_error, is_users_own, says, text_of
from ..compat.torch_messages import is_out_of_memory as is_out_of_memory
from ..devices.kernels import Rejected, Stopped
from ..devices.native.errors import CompileError, failed_check, original
from ..trace.facts import FUNCTION, Call, Cut, Failure, Op, TensorInfo, site_of
from ..trace.finite import is_bad
from ..trace.graph import BackwardPass
from ..trace.tracer import Tracer
from ..util import source
from ..util.source import Label
from ..util.tensors import describe
from ..util.trees import tensors_in
from .backward import backward_finding
from .cuts import cut_finding
from .kernels import hazard_finding, rejected_finding
from .labels import labels_of
from .legacy import legacy_finding
from .native import compile_finding
from .nonfinite import nonfinite_finding
from .operands import kernel_dtype, operand_finding, outside_autocast

_HINTS = {
    "shape-mismatch": "Compare the shapes with what the code expects, and mend the line that made the wrong one.",
    "dtype-mismatch": (
        "Convert the tensor to the dtype that the code expects, or let the code follow its input's dtype."
    ),
    "device-mismatch": "Move the tensor with .to(device), or with .cpu() before it goes to NumPy.",
}


def summary(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"sys.exit({error.code!r}) was called"
    text = text_of(error)
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def stack(error: BaseException) -> list[Label]:
    labels: list[Label] = [
        (site, "called from here" if i else "raised here") for i, (_, site) in enumerate(source.frames(error))
    ]
    if check := failed_check(error):
        labels.insert(1, (check, "this check fails"))
    return labels


def error_finding(
    error: BaseException, trace: Tracer, *, in_backward: bool, fallback: source.Site | None = None
) -> Finding:
    """The finding for an exception from the user's code. `fallback` is its line if it has no other."""
    if finding := _from_compiled_code(error):
        return finding
    if is_out_of_memory(error):
        hint = "Use smaller inputs, or look for a tensor that grows with the square of their size."
        return Finding("out-of-memory", summary(error), hint, source.locations(stack(error)))
    failure = trace.failure if trace.failure and trace.failure.error is error else None
    if failure is not None and (failure.op.name == "backward" or failure.op.in_backward):
        in_backward = True
    watched = trace.passes[-1] if trace.passes and in_backward else None
    finding = _most_specific(error, failure, watched, trace, in_backward)
    op = watched.op(watched.running) if watched else None
    more = [(site_of(op), "the backward of this op raises")]
    if not finding.locations:
        more.append((fallback, "in this function"))
    if watched and op and op.call:
        finding = _in_hand_written_backward(finding, op.call, watched)
    return replace(finding, locations=source.locations([*labels_of(finding), *more]))


def _from_compiled_code(error: BaseException) -> Finding | None:
    known = original(error)
    if isinstance(known, Rejected):
        return rejected_finding(known.launch, known.rejection)
    if isinstance(known, Stopped):
        return hazard_finding(known.launch, known.hazard)
    return compile_finding(known) if isinstance(known, CompileError) else None


def _most_specific(
    error: BaseException, failure: Failure | None, watched: BackwardPass | None, trace: Tracer, in_backward: bool
) -> Finding:
    """The first explanation that fits an error. `failure` is the op that raised it, and `watched` the pass."""
    return (
        _kernel_failure(error, failure, in_backward)
        or legacy_finding(error)
        or (failure and _graph_refusal(failure, trace))
        or _after_nan(error, trace)
        or kernel_dtype(error, failure)
        or (watched and backward_finding(error, watched, trace))
        or (failure and _refused_operands(failure, trace))
        or _plain(error, failure, in_backward)
    )


def _in_hand_written_backward(finding: Finding, call: Call, watched: BackwardPass) -> Finding:
    """Add what is known of the call whose backward raised: its name, its autocast and its upstream strides."""
    if call.autocast and finding.code == "dtype-mismatch":
        finding = outside_autocast(finding, call)
    if watched.strided and finding.code in ("backward-error", "layout-dependent"):
        evidence = {**finding.evidence, "strides of the upstream gradient": list(watched.strided)}
        finding = replace(finding, evidence=evidence)
    return replace(finding, names=finding.names or (call.name,))


def _refused_operands(failure: Failure, trace: Tracer) -> Finding | None:
    if failure.op.name == "backward" or _raised_inside(failure):
        return None
    return operand_finding(failure, trace)


def _kernel_failure(error: BaseException, failure: Failure | None, in_backward: bool) -> Finding | None:
    """The finding for a kernel that failed on a device. It comes first, since nothing there can be read any more."""
    if not is_device_error(error):
        return None
    hint = (
        "A kernel launched at or shortly before this line failed, "
        "most often on an index or a probability out of range. "
        "Run the case on the CPU, which names the value, or set CUDA_LAUNCH_BLOCKING=1."
    )
    return replace(_plain(error, failure, in_backward), hint=hint)


def _after_nan(error: BaseException, trace: Tracer) -> Finding | None:
    """The finding for the NaN that a validation, an assert or a guard tripped over. The error is only its symptom."""
    guard = isinstance(error, AssertionError | FloatingPointError | SystemExit) and not torch_messages.code_of(error)
    if not guard and not is_users_own(error) and not says(error, torch_messages.ABOUT_VALUES):
        return None
    walked = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for frame in [*walked[::-1][:3], *(frame for frame, _ in source.frames(error)[:1])]:
        for tensor in tensors_in(list(frame.f_locals.values())):
            origin = trace.ledger.taints.of(tensor)
            if origin is not None and origin.kind in ("computed", "input") and is_bad(tensor):
                finding = nonfinite_finding(origin, "a line that refuses it")
                places = (*finding.locations, *source.locations(stack(error)[:1]))
                return replace(finding, locations=places, evidence={**finding.evidence, "error": summary(error)[:200]})
    return None


def _raised_inside(failure: Failure) -> bool:
    """Whether the error came from the user's own lines inside a Function or custom op."""
    site = source.raised_at(failure.error)
    return site is not None and failure.op.site is not None and site != failure.op.site


def _graph_refusal(failure: Failure, trace: Tracer) -> Finding | None:
    """The finding for an op that autograd forbids on these tensors, such as a write to a leaf."""
    text, op = text_of(failure.error), failure.op
    here = source.locations([(op.site, f"{op.label} is called here")])
    if says(failure.error, torch_messages.NO_GRAPH):
        return _without_graph(op, text)
    if says(failure.error, torch_messages.INFERENCE_TENSOR):
        if cuts := [cut for info in op.operands for cut in info.lineage.cuts]:
            return cut_finding(cuts[-3:], f"an operand of {op.label}", {"error": text}, after=op.site)
        return next((_from_inference(op, info, text) for info in op.operands if info.provenance.inference), None)
    if says(failure.error, torch_messages.NUMPY_OF_GRAPH):
        hint = (
            "Use torch ops, or put the NumPy code in an autograd.Function with a backward. "
            "Add .detach() only if no gradient is meant."
        )
        return Finding(
            "graph-cut",
            "a tensor that requires grad is given to NumPy, which cannot differentiate it",
            hint,
            here,
            {"error": text},
        )
    if says(failure.error, torch_messages.VIEW_WRITTEN):
        hint = "Make a new tensor instead of writing in place, as with x = x + y, or clone() the view first."
        labels = [(op.site, f"{op.label} is called here"), (op.operands[0].provenance.site, "the view is made here")]
        message = f"{op.label} writes to a view that autograd cannot follow a write through"
        return Finding("inplace-modified", message, hint, source.locations(labels), {"error": text})
    if says(failure.error, torch_messages.LEAF_WRITTEN):
        hint = "Make a new tensor instead of writing in place. To update a parameter, write under torch.no_grad()."
        return Finding(
            "inplace-modified", f"{op.label} writes to a leaf that requires grad", hint, here, {"error": text}
        )
    return None


def _without_graph(op: Op, text: str) -> Finding:
    """The finding for a call of backward on a tensor that does not require grad."""
    cuts: list[Cut] = []
    for lineage in (info.lineage for info in op.operands):
        if lineage.cuts:
            cuts += lineage.cuts
        elif lineage.ended:
            cuts.append(lineage.ended)
    if cuts:
        return cut_finding(cuts[-3:], "the tensor given to backward", {"error": text}, after=op.site)
    message = "the tensor given to backward is not connected to what is differentiated"
    hint = "Make sure that it is computed from tensors that require grad, with differentiable ops and outside no_grad."
    made = op.operands[0].provenance.site if op.operands else None
    places = source.locations([(made, "it is made here"), (op.site, "backward is called here")])
    return Finding("graph-cut", message, hint, places, {"error": text})


def _from_inference(op: Op, info: TensorInfo, text: str) -> Finding:
    stored = info.provenance.attribute
    what = f"the attribute {stored.name}" if stored else f"a {describe(info.shape)} tensor"
    labels = [
        (info.provenance.inference, "it is made here, under inference_mode"),
        (stored.site if stored else None, "it is kept here"),
        (op.site, f"{op.label} must save it here"),
    ]
    hint = (
        "Use torch.no_grad() in place of inference_mode around the code that makes it, or make it again for training."
    )
    message = f"{op.label} cannot save {what} for backward, since it was made under inference_mode"
    return Finding("forward-error", message, hint, source.locations(labels), {"error": text.partition(".")[0]})


def _plain(error: BaseException, failure: Failure | None, in_backward: bool) -> Finding:
    """The finding for an error that nothing explains better, with the tensors that its line names."""
    line, tensors = _raising_line(error)
    evidence = {}
    if failure is not None and failure.op.name != "backward":
        evidence["op"] = failure.op.label
    for name, tensor in tensors.items():
        if not tensor.is_nested and re.search(rf"\b{re.escape(name)}\b", line):
            evidence[name] = describe(tensor.shape, tensor.dtype)
    code = None
    if _is_torchs(error, failure) and not says(error, torch_messages.SCALAR_LOSS_NEEDED):
        code = torch_messages.code_of(error)
    code = code or ("backward-error" if in_backward else "forward-error")
    hint = _plain_hint(error, code, line, tensors.values())
    return Finding(code, summary(error), hint, source.locations(stack(error)), evidence)


def _raising_line(error: BaseException) -> tuple[str, dict[str, Tensor]]:
    """The text of the user's innermost line in a traceback, and the tensors among its local variables."""
    if not (frames := source.frames(error)):
        return "", {}
    tensors = {name: value for name, value in frames[0][0].f_locals.items() if isinstance(value, Tensor)}
    return source.locations(stack(error))[0].source, tensors


def _plain_hint(error: BaseException, code: str, line: str, tensors: Iterable[Tensor]) -> str:
    if isinstance(error, EOFError):
        return "There is no terminal to read from during a check. Remove the prompt or the breakpoint."
    if says(error, torch_messages.NOT_LAUNCHED) or _misses_launcher_variable(error):
        return "It expects to be started by torchrun. Use diagnose --ranks 2, or put RANKS = 2 in a case file."
    if re.search(r"\bis_cuda\b|\.type\b.*cuda", line) and {tensor.device.type for tensor in tensors} == {"cpu"}:
        return "If this code needs CUDA tensors, run it with --device cuda, or with --device sim, which needs no GPU."
    if says(error, torch_messages.SCALAR_LOSS_NEEDED):
        return "backward() needs a single number. Reduce the loss first, with .mean() or .sum()."
    return _HINTS.get(code, "")


def _misses_launcher_variable(error: BaseException) -> bool:
    """Whether the error is `os.environ`'s, for a variable that torchrun sets."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not isinstance(error, KeyError) or not frames or frames[-1].f_globals is not vars(os):
        return False
    return error.args[0] in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


def _is_torchs(error: BaseException, failure: Failure | None) -> bool:
    """Whether one of torch's own checks raised it. A compiled extension chooses its own words."""
    if says(error, f"{torch_messages.HOST_POINTER}|{torch_messages.NO_BACKEND}"):
        return True
    if failure is not None and failure.op.name != FUNCTION:
        return not op_names.is_custom_op(failure.op.name) and not any(
            t.is_nested for t in tensors_in(failure.args, failure.kwargs)
        )
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    return bool(files) and (owner_of(files[-1]) is Owner.FRAMEWORK or bool(says(error, torch_messages.TO_NUMPY)))


def load_failure(error: BaseException, file: str) -> Finding:
    """The finding for a file that could not be imported, or a case function that raised."""
    if known := _from_compiled_code(error) or legacy_finding(error):
        return known
    places = source.locations(stack(error))
    hint = "Mend that line; nothing could be checked."
    if isinstance(error, SyntaxError) and error.lineno:
        places = (Location.at(error.filename or file, error.lineno, "the syntax error is here"), *places[:2])
        return Finding("load-error", f"{type(error).__name__}: {error.msg}", hint, places)
    if isinstance(error, ModuleNotFoundError):
        hint = f"Install {error.name} where gradcheck-cli runs, or put it beside the file."
    if isinstance(error, SystemExit):
        hint = 'Move the code that runs the program under if __name__ == "__main__":.'
    if not places and file:
        lines = [n for frame, n in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == file]
        places = (Location.at(file, lines[-1] if lines else 1, "while loading this file"),)
    return Finding("out-of-memory" if is_out_of_memory(error) else "load-error", summary(error), hint, places)
