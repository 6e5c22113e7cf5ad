"""Wording a loss of precision."""

from dataclasses import replace

import torch

from ..._model.records import Finding
from ..call.targets import Target
from ..numeric.rounding import LOSS_SCALE, Loss
from ..numeric.widening import PrecisionGap
from ..trace.facts import Op, TensorInfo
from ..util import source
from ..util.precision import dtype_name
from .labels import backward_labels, forward_labels, labels_of
from .trials import Trial, confirmed

_FOLLOW = (
    "Follow the input's dtype, with x.new_zeros or dtype=x.dtype. If it is meant, "
    "waive it with --ignore precision-loss."
)


def narrows(op: Op, wider: TensorInfo, narrow: TensorInfo, given: torch.dtype) -> Finding:
    made = narrow.provenance.root if narrow.provenance.root != op.site else None
    places = source.locations(
        [(made, f"the {dtype_name(narrow.dtype)} tensor is made here"), (op.site, "the values are narrowed here")]
    )
    message = f"{op.label} narrows {dtype_name(wider.dtype)} values to {dtype_name(narrow.dtype)}"
    evidence = {"inputs": dtype_name(given), "computed in": dtype_name(narrow.dtype)}
    names = op.phase.owner.names if op.phase.owner else ()
    return Finding("precision-loss", message, _FOLLOW, places, evidence, "warning", names=names)


def holds_only_float32(target: Target, role: str) -> Finding:
    message = f"the {role} of {target.name} is float64, but holds only float32 values"
    places = source.locations(forward_labels(target) if role == "output" else backward_labels(target))
    evidence = {"inputs": "float64", "computed in": "float32"}
    return Finding("precision-loss", message, _FOLLOW, places, evidence, "warning", names=target.names)


def imprecise(target: Target, gap: PrecisionGap) -> Finding:
    native, wide = dtype_name(target.run.lowest_precision), gap.wide.default_dtype or gap.wide.dtype
    message = (
        f"{gap.difference.what}{f' from {target.name}' if target.call else ''} is right in {dtype_name(wide)}, "
        f"but off by {gap.error:.2%} in {native}, where rounding explains {100 * gap.explained:.2g}%"
    )
    hint = "Carry long sums in a wider dtype, and compare any branch for this dtype with the others."
    places = source.locations(backward_labels(target) if target.call else forward_labels(target))
    evidence = gap.difference.evidence(native, dtype_name(wide))
    return Finding("precision-loss", message, hint, places, evidence, names=(*target.names, gap.difference.name))


def already_in_forward(finding: Finding, target: Target) -> Finding:
    """Point a finding about precision at forward, since the outputs differ between the dtypes too."""
    hint = (
        "The outputs differ between the two dtypes too, so look at forward. It may lose precision, "
        "or make a free choice, such as the sign of an eigenvector, differently in each."
    )
    return replace(finding, hint=hint, locations=source.locations([forward_labels(target)[0], *labels_of(finding)]))


def with_loss(finding: Finding, target: Target, loss: Loss | None) -> Finding:
    """Add to a finding the op that loses the precision, and how it does."""
    if loss is None:
        return finding
    native = dtype_name(target.run.lowest_precision)
    problem, hint = {
        "overflow": (f"{loss.op} overflows", f"Compute that op in a wider dtype than {native}."),
        "underflow": (
            f"{loss.op} underflows",
            f"Compute that op in a wider dtype than {native}, or scale its operands up.",
        ),
        "cancellation": (
            f"nearly equal terms cancel in {loss.op}",
            "Rearrange the formula to avoid that cancellation, "
            f"or compute it and its operands in a wider dtype than {native}.",
        ),
        "gradient underflow": (
            "the gradients underflow in backward",
            "Scale the loss up, as torch.amp.GradScaler does: "
            f"{LOSS_SCALE:.0f} times the upstream gradient removes most of the error.",
        ),
    }[loss.kind]
    places = source.locations([(loss.site, problem), *labels_of(finding)])
    evidence = {**finding.evidence, "lost to": loss.kind.removeprefix("gradient ")}
    return replace(finding, message=f"{finding.message}: {problem}", hint=hint, locations=places, evidence=evidence)


def after_float32(finding: Finding, label: str, trial: Trial) -> Finding:
    """Reword the hint after the op `label` was tried in float32."""
    if trial.passes:
        return confirmed(finding, trial, f"Convert the operands of {label} with .float().", "With that op in float32")
    if trial.helps or finding.code != "precision-loss":
        return finding
    return replace(
        finding,
        hint=f"It is not enough to compute {label} alone in float32, so its operands have lost too much already.",
    )
