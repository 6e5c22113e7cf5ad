"""Wording which gradients of a call are right and which are wrong."""

from dataclasses import dataclass, field, replace

from ..._model.records import Finding
from ..._model.wording import listed
from ..call.targets import Target
from .trials import waiver_hint

_ORDINALS = ("first", "second", "third", "fourth", "fifth", "sixth")


@dataclass
class Extent:
    wrong: list[str]  # inputs
    right: list[str]
    # The outputs through which the finding's own input gets a wrong gradient, by their places, and a right one.
    wrong_through: dict[int, str] = field(default_factory=dict)
    right_through: list[str] = field(default_factory=list)
    is_ignored: bool = False  # no input gets any gradient through the last of the former


def with_extent(finding: Finding, target: Target, extent: Extent) -> Finding:
    message, hint, evidence = finding.message, finding.hint, dict(finding.evidence)
    if extent.wrong_through and extent.right_through:
        evidence |= {"wrong through": list(extent.wrong_through.values()), "right through": extent.right_through}
        (number, name), *others = extent.wrong_through.items()
        if extent.is_ignored and not others:
            output = f"its {_ORDINALS[number]} output" if number < len(_ORDINALS) else name
            message = f"the backward of {target.name} ignores the gradient of {output}"
            message += f", so that of {evidence['input']} is wrong"
            hint = "Add what comes through that output, or mark it with ctx.mark_non_differentiable."
            hint += waiver_hint(finding.code, target.names)
    if len(extent.wrong) > 1:
        evidence["wrong for"] = extent.wrong
    if extent.right:
        evidence["right for"] = extent.right
        several = len(extent.right) > 1
        message += f"; {'those' if several else 'that'} of {listed(extent.right)} {'are' if several else 'is'} right"
    return replace(finding, message=message, hint=hint, evidence=evidence)
