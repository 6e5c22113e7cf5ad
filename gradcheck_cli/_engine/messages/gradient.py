"""Wording a gradient that disagrees with an oracle."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..._model.frames import Owner, owner_of
from ..._model.records import Finding, Picture
from ..call.targets import Target
from ..compat import torch_nodes
from ..numeric.causes import Cause
from ..numeric.discrepancy import Discrepancy
from ..numeric.kinks import Outside
from ..numeric.relations import Relation
from ..util import source
from ..util.precision import dtype_name
from ..util.signatures import argument_names
from ..util.source import Label
from ..util.tensors import element, position
from .labels import backward_labels, call_labels, labels_of
from .trials import waiver_hint, without_waiver


def disagrees(name: str, labels: Sequence[Label], owners: Sequence[str]) -> Finding:
    message = f"the gradient of {name}{f' from {owners[0]}' if owners else ''} disagrees with forward"
    evidence = {"input": name} | ({"function": owners[0]} if owners else {})
    hint = waiver_hint("wrong-gradient", owners).strip()
    return Finding("wrong-gradient", message, hint, source.locations(labels), evidence, names=(*owners, name))


def gives_none(name: str, labels: Sequence[Label], owners: Sequence[str]) -> Finding:
    message = f"the backward of {owners[0]} gives no gradient for {name}, although the output depends on it"
    hint = f"Return the gradient of {name} in place of None.{waiver_hint('backward-missing', owners)}"
    return Finding("backward-missing", message, hint, source.locations(labels), {"input": name}, names=(*owners, name))


def wrong_gradient(target: Target, name: str) -> Finding:
    return disagrees(name, backward_labels(target), target.names)


def no_gradient(target: Target, name: str) -> Finding:
    graph, call = target.run.backward.graph, target.call
    if call and graph and call.backward is None and any(map(torch_nodes.lacks_autograd_kernel, graph.notes)):
        message = f"{call.name} has no backward, so torch warns and sends no gradient to {name}"
        hint = f'Register one with torch.library.register_autograd("{call.name}", backward, setup_context=...).'
        return Finding(
            "backward-missing", message, hint, source.locations(call_labels(call)), names=(*target.names, name)
        )
    return gives_none(name, backward_labels(target), target.names)


def hidden_at_the_given_point(finding: Finding) -> Finding:
    when = {"shows": "once the inputs have moved a little; the given values hide it"}
    return replace(finding, evidence={**finding.evidence, **when})


def with_figures(finding: Finding, found: Discrepancy) -> Finding:
    worst = found.worst
    evidence: dict[str, Any] = {"input": found.name, "index": position(worst.offset, found.tensor)}
    if worst.elements > 1:
        evidence["summed over"] = f"{worst.elements} elements from that index on"
    elif found.tensor.is_complex():
        evidence["part"] = "imaginary" if worst.offset % 2 else "real"
    evidence |= {"analytic": float(worst.analytic), "numeric": float(worst.expected), "bound": float(worst.bound)}
    evidence["measured in"] = dtype_name(found.function.subject.dtype)
    picture = _picture(found) if finding.code.startswith("wrong-") else None
    return replace(finding, evidence={**evidence, **finding.evidence}, picture=picture)


def _picture(found: Discrepancy) -> Picture:
    parts = ", ".join(f"{part.start}:{part.stop}" if isinstance(part, slice) else str(part) for part in found.window)
    analytic, numeric, wrong = (
        tuple(map(tuple, values[found.drawn].tolist())) for values in (found.analytic, found.expected, found.wrong)
    )
    dims = found.tensor.dim()
    title = f"gradient of {found.name}[{parts}]" if parts else f"gradient of {found.name}"
    rows, columns = f"dimension {dims - 2}" if dims > 1 else "", f"dimension {dims - 1}" if dims else ""
    return Picture(title, rows, columns, analytic, numeric, wrong, found.curve)


def _by_cause(cause: Cause, name: str) -> tuple[str, str]:
    """What is wrong with the gradient, and the next step."""
    if cause.name == "scaled":
        factor = max(abs(cause.factor), 1 / abs(cause.factor))
        digits, way = 4 if factor > 1.01 else 7, "multiplied" if abs(cause.factor) < 1 else "divided"
        hint = (
            f"At these inputs it has to be {way} by {math.copysign(factor, cause.factor):.{digits}g}: look for a "
            "constant of forward's, or the count of a mean."
        )
        return f"is {cause.factor:.{digits}g} times what it should be", hint
    if cause.name == "ignores-upstream" and not cause.wholly:
        hint = (
            "It is not zero when the upstream gradient is. Look for a term that lacks that factor, or for padding "
            "that gets into a sum, such as the other= of a masked load."
        )
        return "has a part that does not scale with the upstream gradient", hint
    return {
        "sign": (
            "has the wrong sign",
            "Negate it: look for a missing minus sign, or a subtraction the wrong way round.",
        ),
        "zero": (
            "is zero, although the output depends on it"
            if cause.wholly
            else "is zero at elements that the output depends on",
            f"Compute the gradient of {name}."
            if cause.wholly
            else "Look for a loop bound, slice or mask that skips those elements.",
        ),
        "swapped": (f"is really that of {cause.other}", "Return the gradients in the order of forward's arguments."),
        "transposed": (f"is transposed in dimensions {cause.other}", "Look for a missing or an extra transpose."),
        "ignores-upstream": (
            "does not scale with the upstream gradient",
            "Multiply the local derivative by the upstream gradient.",
        ),
        "overwrites": (
            "keeps one contribution where several must add up",
            "Add to what is there, with += for a slice. For a tensor of indices that may repeat, += keeps only one "
            "too, so use index_add_, scatter_add_ or index_put_(accumulate=True).",
        ),
    }[cause.name]


def _by_relation(relation: Relation) -> str:
    name, factor = relation.name, "" if abs(relation.factor - 1) < 1e-3 else f" and by {relation.factor:.4g}"
    term = name if abs(abs(relation.factor) - 1) < 1e-3 else f"{abs(relation.factor):.4g} * {name}"
    return {
        "conjugate": "It lacks a conjugate. Backward must use the conjugate of the derivative, as with .conj() or .mH.",
        "over": f"Multiplied by {name}{factor}, it is right.",
        "times": f"Divided by {name}{factor and f' and multiplied by {relation.factor:.4g}'}, it is right.",
        "lacks": f"With {term} {'added' if relation.factor > 0 else 'subtracted'}, it is right.",
        "flipped": f"Flipped along dimension {name}, it is right.",
        "shifted": (
            f"It is the right gradient, one place {'late' if relation.factor > 0 else 'early'} along dimension {name}."
        ),
        "reordered": "It has the right values in another order: look for a reshape, a permutation or an index.",
        "slices": f"It is off by one factor for each index of dimension {name}: look for a norm, a count or a weight.",
        "region": f"It is wrong exactly where {name}: compare that branch or mask with forward's.",
        "edge": f"It is wrong only at {name}: compare the bounds with forward's.",
    }[relation.kind]


def _by_facts(found: Discrepancy) -> str:
    if found.tensor.is_complex():
        return "For complex tensors, check that backward uses the conjugate of the derivative."
    resolved, wrong = int(np.isfinite(found.expected).sum()), int(found.wrong.sum())
    among = (
        f"its {resolved} elements" if resolved == found.expected.size else f"the {resolved} elements that were measured"
    )
    return f"It is wrong in {wrong} of {among}." if resolved > 1 else ""


def _returned_place(target: Target, name: str) -> int | None:
    """Which of backward's returned values is the gradient of that input, counting from 1, if it returns several."""
    if target.call is None or len(target.call.arguments) < 2:
        return None
    names = argument_names(target.call.fn, len(target.call.arguments))
    if any(op.call is target.call for op in target.run.trace.ops):  # it is the whole case, whose names are the caller's
        names = [str(fact and fact.provenance.name) for fact in target.call.arguments]
    return names.index(name) + 1 if name in names else None


def _helper(target: Target) -> list[Label]:
    """The last line of backward's work, if that is in another function of the user's."""
    code = source.code_of(target.call.backward) if target.call and target.call.backward else None
    last = next((op.site for op in reversed(target.run.trace.ops) if op.in_backward and op.results), None)
    if code is None or last is None or last.function == code.co_name or owner_of(last.file) is not Owner.USER:
        return []
    return [(last, f"backward's last op is here, in {last.function}")]


def worked_out(
    finding: Finding, target: Target, found: Discrepancy, cause: Cause | None, relation: Relation | None, *, apart: bool
) -> Finding:
    """The finding has its figures already."""
    owners, where = finding.names[:-1], element(found.name, finding.evidence["index"])
    problem = f"is {found.worst.analytic:.6g} at {where}, and should be {found.worst.expected:.6g}"
    if found.worst.elements > 1:
        problem = (
            f"is off by {abs(found.worst.analytic - found.worst.expected):.3g} along {found.worst.elements} "
            f"elements from {where} on"
        )
    hint = _by_relation(relation) if relation else _by_facts(found)
    if cause is not None:
        problem, hint = _by_cause(cause, found.name)
    if apart:
        used = [o.name for i, o in enumerate(target.run.forward.outputs) if i not in found.function.subject.left_out]
        problem += f", when only {', '.join(used)} is used"
        hint = (
            "An unused output's upstream gradient is None or zeros. "
            "Add the share of each output whatever the others get."
        )
    overwrites = target.run.trace.overwrites[-1:] if cause and cause.name == "overwrites" else []
    labels = labels_of(finding)
    if (place := _returned_place(target, found.name)) and target.call and target.call.backward:
        labels[0] = labels[0][0], f"the backward of {target.name} returns it here, as value {place}"
    labels[1:1] = _helper(target)
    return replace(
        finding,
        message=f"the gradient of {found.name}{f' from {owners[0]}' if owners else ''} {problem}",
        hint=(hint + waiver_hint("wrong-gradient", owners)).strip(),
        locations=source.locations([*((op.site, "this assigns") for op in overwrites), *labels]),
        cause=cause.name if cause else None,
    )


def _flag(finding: Finding, target: Target) -> str:
    return f"--ignore {finding.code}:{(target.names or finding.names[:1])[-1]}"


def surrogate(finding: Finding, target: Target, found: Discrepancy) -> Finding:
    """Forward is flat, and backward is not."""
    owner = f"the forward of {target.name}" if target.call else "forward"
    message = f"{owner} is flat in {found.name} at these inputs, but its gradient is not zero"
    hint = (
        f"If that is a surrogate or straight-through gradient, waive it with {_flag(finding, target)}, "
        "and the rest is still checked. Otherwise the true gradient here is zero."
    )
    return replace(finding, message=message, hint=hint)


def reweighting(finding: Finding, target: Target, cause: Cause) -> Finding:
    """Forward changes nothing, and backward scales the gradient."""
    factor = -1 if cause.name == "sign" else cause.factor
    hint = (
        f"Forward returns its input unchanged, and backward multiplies by {factor:.4g}. If that is meant, "
        f"as in gradient reversal, waive it with {_flag(finding, target)}. "
        "Otherwise return the upstream gradient as it is."
    )
    return replace(finding, hint=hint)


def probably_meant(finding: Finding, target: Target, reason: str) -> Finding:
    """`reason` says what makes this a Function that is written for the sake of its backward."""
    advice = without_waiver(finding, target.names)
    hint = f"If this backward is meant to differ from the derivative, waive it with {_flag(finding, target)}: {reason}."
    return replace(finding, hint=f"{hint} If not: {advice}" if advice else hint)


def redrawn(finding: Finding) -> Finding:
    hint = "backward draws random numbers. Save forward's random state or mask on ctx, and reuse it."
    return replace(finding, hint=hint + waiver_hint(finding.code, finding.names[:-1]))


def outside_kink(finding: Finding, target: Target, found: Outside) -> Finding:
    name, tensor = found.function.subject.names[found.input], found.function.inputs[found.input]
    index = None if found.offset is None else position(found.offset, tensor)
    where = "summed over its elements" if index is None else f"at {element(name, index)}"
    if found.tied is not None:
        where += f" and the equal element of {found.function.subject.names[found.tied]} together"
    low, high = f"{found.low:.4g}", f"{found.high:.4g}"
    sides = f"where the slope is {low}" if low == high else f"on a kink whose sides have slopes of {low} and {high}"
    message = f"the gradient of {name} from {target.name} is {found.analytic:.4g} {where}, {sides}"
    hint = (
        "At a kink or a tie, give the slope of one side or a value between. "
        "Tied elements must share the gradient, or one must get it all."
    )
    evidence = {
        **finding.evidence,
        **({} if index is None else {"index": index}),
        "analytic": found.analytic,
        "slopes": [found.low, found.high],
    }
    return replace(finding, message=message, hint=hint + waiver_hint(finding.code, target.names), evidence=evidence)
