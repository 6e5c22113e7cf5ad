"""Wording a difference between torch.compile and eager mode."""

from dataclasses import replace
from typing import Any, Literal, NamedTuple

from ..._model.records import Finding
from ..call.repeatable import Raised
from ..call.targets import Target
from ..compat import torch_messages
from ..hooks import compiling
from ..numeric.closeness import Difference
from ..trace.facts import Call
from ..util import source
from ..util.source import Label, Site
from ..util.tensors import element
from .errors import stack, summary
from .labels import call_labels, forward_labels, labels_of

Stage = Literal["python", "autograd", "code"]


class OtherStructure(NamedTuple):
    compiled: str
    eager: str


Divergence = Difference | OtherStructure | Raised


class CompiledCulprit(NamedTuple):
    name: str
    site: Site | None
    call: Call | None  # if it is a Function or a custom op
    is_cured: bool = False  # the two agree once it is left out of the graph


_STAGES = {
    "python": (
        "tracing Python (the eager backend differs too)",
        "The compiler runs Python once, as it traces, and a Function's backward along with its forward: look for a "
        "branch on is_compiling(), a side effect, or a value that is set later.",
    ),
    "autograd": (
        "tracing autograd (aot_eager differs, and the eager backend does not)",
        "Here backward is traced on fake tensors, and writes in place become copies: look for NumPy, .item() or a "
        "branch on a value in a backward, and for a write through .data or a view.",
    ),
    "code": (
        "generating code (aot_eager agrees with eager mode)",
        "Look for code that relies on strides, on the order of a sum or of repeated indices, or on the result of an "
        "overflow or a NaN.",
    ),
}
_TORCHS = "The fault may be torch's own: try another version, or put the op under torch.compiler.disable."
_NO_FAKE = "A custom op has no fake kernel, so it cannot be traced. Give it one with torch.library.register_fake."


def diverges(target: Target, backend: str, found: Divergence) -> Finding:
    evidence: dict[str, Any] = {"backend": backend}
    labels = forward_labels(target)[:1]
    if isinstance(found, Raised):
        message = f"{'backward' if found.in_backward else 'the case'} raises under torch.compile, and not in eager mode"
        evidence["error"], labels = _reason(found.error), [*_error_labels(found.error), *labels]
    elif isinstance(found, OtherStructure):
        message = f"the case returns {found.compiled} under torch.compile, and {found.eager} in eager mode"
    else:
        where = element(found.name, found.index)
        message = (
            f"{where if found.role == 'output' else f'the gradient at {where}'} is {found.ours:.6g} under "
            f"torch.compile and {found.theirs:.6g} in eager mode"
        )
        evidence |= found.evidence("compiled", "eager")
    # A waiver is matched before the culprit is looked for, so it may name any of them.
    names = tuple(dict.fromkeys(name for call in reversed(target.run.calls) for name in call.names))
    return Finding("compile-divergence", message, _TORCHS, source.locations(labels), evidence, names=names)


def _reason(error: BaseException) -> str:
    return summary(compiling.causes(error)[-1]).partition("\n")[0]


def _error_labels(error: BaseException) -> list[Label]:
    raised = next((labels for cause in reversed(compiling.causes(error)) if (labels := stack(cause))), [])
    traced: list[Label] = [(compiling.traced_at(error), "the compiler was tracing this line")]
    return [*raised[:1], *traced] if stack(error)[:1] != raised[:1] else [*traced, *raised[:1]]


def located(
    finding: Finding, target: Target, found: Divergence, stage: Stage, culprit: CompiledCulprit | None
) -> Finding:
    """Add to a finding the first stage of the compiler that differs, and the op that is to blame.

    `found` is the difference at that stage.
    """
    where, hint = _STAGES[stage]
    evidence, labels = {**finding.evidence, "parts in": where}, []
    if isinstance(found, Raised):
        labels = [label for label in _error_labels(found.error) if label[0]]
        if any(torch_messages.says(cause, torch_messages.NO_FAKE) for cause in compiling.causes(found.error)):
            return replace(finding, hint=_NO_FAKE, evidence=evidence)
    if culprit is not None:
        evidence["first op"] = culprit.name
        labels += _culprit_labels(culprit, found)
        if culprit.is_cured:
            hint = f"With the forward of {culprit.name} under torch.compiler.disable, the two agree. {hint}"
    places = source.locations(labels or labels_of(finding))
    return replace(finding, hint=f"{hint} {_TORCHS}", evidence=evidence, locations=places)


def _culprit_labels(culprit: CompiledCulprit, found: Divergence) -> list[Label]:
    here = culprit.site, f"the two first differ at {culprit.name}"
    if (call := culprit.call) is None:
        return [here]
    forward = source.returns_at(call.fn), f"the forward of {call.name} returns here"
    backward = call_labels(call)[:-1]
    in_outputs = isinstance(found, OtherStructure) or (isinstance(found, Difference) and found.role == "output")
    return [forward, here] if in_outputs else [*backward, here, forward]
