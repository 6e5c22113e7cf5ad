"""Wording a cut of the graph."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..._model.frames import Owner, owner_of
from ..._model.records import Finding
from ..compat import op_names
from ..compat.op_names import STRAIGHT_THROUGH, spelled
from ..trace.facts import FUNCTION, Cut
from ..util import source
from ..util.source import Site
from .trials import Trial, confirmed

_MEANT = " If the cut is meant, "
_NUMPY = ("NumPy", "Compute it with torch ops, or wrap the NumPy code in an autograd.Function with a backward.")
_NUMBER = "Keep the value as a tensor: use torch.stack for a list, and torch functions for those of math."
_WORDING = {
    "detach": ("detach()", "Remove the detach()."),
    "data": (".data", "Use the tensor itself instead of its .data."),
    "set_data": ("assigning to .data", "Use the new tensor directly, for example through torch.nn.functional."),
    "Parameter": ("nn.Parameter(...)", "Use the tensor as it is: wrapping it makes a new leaf."),
    "Variable": ("Variable(...)", "Use the tensor as it is: wrapping it makes a new leaf."),
    "tensor": ("torch.tensor(...)", "Use torch.stack for a list of tensors, and clone() or .to() for one."),
    "item": (".item()", _NUMBER),
    "tolist": (".tolist()", _NUMBER),
    "__float__": ("conversion to a Python float", _NUMBER),
    "requires_grad_": ("requires_grad_(False)", "Switch it on again before the forward that needs the gradient."),
    "__deepcopy__": ("deepcopy", "Use the original, or clone()."),
    "grad": (
        "torch.autograd.grad",
        "Pass create_graph=True, so that the gradient can be differentiated in turn.",
    ),
    "_values": ("_values()", "Use values() on the coalesced tensor."),
    "normal": ("torch.normal", "Write mean + std * torch.randn_like(mean), which keeps the sample in the graph."),
    "_make_subclass": ("_make_subclass", "Use tensor.as_subclass(cls), which keeps the tensor in the graph."),
    "numpy": _NUMPY,
    "__array__": _NUMPY,
}

BY_ENTRY_POINT = {
    "sample": "Use rsample(), which keeps the sample in the graph.",
    "load_state_dict": (
        "It copies values only, so call the module with torch.func.functional_call(module, tensors, args) instead."
    ),
    "vector_to_parameters": (
        "It copies values only, so call the module with torch.func.functional_call(module, tensors, args) instead."
    ),
    "state_dict": "Its tensors are detached, so use parameters() or named_parameters().",
}


def wording(cut: Cut) -> tuple[str, str]:
    """What to call a cut, and how to mend it."""
    if cut.cause.function:
        return cut.cause.function.name, _for_function(cut)
    if cut.cause.via == "sample" and not cut.cause.has_rsample:
        return "sample()", "This distribution has no rsample(): weight log_prob() of the sample, or use a relaxed one."
    if cut.cause.via in BY_ENTRY_POINT:
        return f"{cut.cause.via}()", BY_ENTRY_POINT[cut.cause.via]
    if cut.cause.discrete and cut.op in ("argmax", "max"):
        return (
            cut.op,
            "Its result is discrete, so give the loss the scores that it chooses from: "
            "cross_entropy takes raw logits and int64 labels.",
        )
    if cut.cause.discrete:
        return (
            spelled(cut.op),
            "Its result is discrete, so use the values that it is computed from, "
            "or a smooth stand-in such as a sigmoid.",
        )
    if cut.op in STRAIGHT_THROUGH and not cut.cause.no_grad:
        return cut.op, "It is a straight-through estimator, whose gradient is not that of its output."
    if cut.cause.no_grad:
        return (
            "no_grad",
            "Compute it outside torch.no_grad() or inference_mode, which may also be a decorator on the function.",
        )
    what, hint = _WORDING.get(
        cut.op, (f"{cut.op}(...)", "Build it from the tensors with differentiable ops, such as torch.stack.")
    )
    if cut.usage.escape in op_names.TO_NUMPY:
        return what, f"The value then leaves torch: {_NUMPY[1][0].lower()}{_NUMPY[1][1:]}"
    return what, _NUMBER if cut.usage.escape else hint


def _for_function(cut: Cut) -> str:
    if cut.op != FUNCTION:
        return (
            "None of its arguments requires grad, so its backward never runs: for a checkpoint, "
            "pass use_reentrant=False."
        )
    how = (
        "inside a list, tuple or dict"
        if cut.cause.in_container
        else "that forward reaches through a closure or an object"
    )
    return (
        "A Function is connected only to the tensors that are arguments of apply themselves, "
        f"and not to those {how}: pass each as an argument of its own, and return a gradient for each."
    )


def cut_finding(
    cuts: Sequence[Cut],
    victim: str,
    evidence: Mapping[str, Any],
    *,
    after: Site | None = None,
    names: Sequence[str] = (),
    most: int = 2,
) -> Finding:
    """The finding for `cuts` that keep `victim` from the graph. It shows the lines of the first `most`."""
    (what, hint), first = wording(cuts[0]), cuts[0]
    made = [(cut.site, f"{wording(cut)[0]} cuts the graph here") for cut in cuts[:most]]
    if first.cause.switch and first.cause.via not in BY_ENTRY_POINT and owner_of(first.cause.switch.file) is Owner.USER:
        made = [(first.cause.switch, "gradients are switched off here"), *made]
    labels = [*made, (first.cause.in_library, "the library makes the cut here"), (after, "the value is used here")]
    flag = f"--ignore graph-cut:{names[0]}" if names else "--ignore graph-cut"
    message, hint = f"{what} cuts {victim} from the graph", f"{hint}{_MEANT}waive it with {flag}."
    return Finding("graph-cut", message, hint, source.locations(labels), evidence, names=tuple(names))


def after_removing(finding: Finding, trial: Trial) -> Finding:
    """Reword the hint after the case was tried without its cut. The sentence on waiving stays last."""
    hint, lead, waiver = finding.hint.partition(_MEANT)
    if trial.passes:
        finding = confirmed(finding, trial, hint, "With the cut removed")
    elif trial.helps:
        return finding
    else:
        finding = replace(
            finding,
            hint=(
                "The value has to be computed with differentiable ops, and it is not enough to remove this cut: "
                "that was tried."
            ),
        )
    return replace(finding, hint=finding.hint + lead + waiver)
