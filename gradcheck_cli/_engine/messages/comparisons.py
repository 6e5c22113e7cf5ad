"""Wording a difference from the reference, or from the CPU."""

from collections.abc import Sequence

from torch import Tensor

from ..._model.records import Finding
from ..call.targets import Target
from ..numeric.closeness import Difference
from ..trace.facts import Call, Op, site_of
from ..util import source
from ..util.tensors import describe, element
from .errors import stack, summary
from .labels import backward_labels, call_labels, forward_labels, writer_of

GIVEN_THE_VALUES = "the reference has parameters of its own, and was given the values of the model's"
MAX_NAMED = 4


def reference_raises(error: BaseException) -> Finding:
    hint = "Mend the reference: it gets the same arguments as the function."
    return Finding("load-error", f"the reference raised {summary(error)}", hint, source.locations(stack(error)))


def _behind(target: Target, output: str | None = None) -> tuple[str, ...]:
    """The names of the Functions that an output was computed through."""
    facts = {one.fact for one in target.run.forward.outputs if one.name == output}
    names: list[str] = []
    for op in reversed(target.run.trace.ops):
        if not facts or not facts.isdisjoint(op.results):
            facts.update(op.operands if facts else ())
            names += op.call.names if op.call else ()
    return tuple(dict.fromkeys(names))


def other_structure(target: Target, ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> Finding:
    kinds = [", ".join(describe(t.shape, t.dtype) for t in tensors) or "no tensor" for tensors in (ours, theirs)]
    message = f"the function returns {kinds[0]}, and the reference {kinds[1]}"
    hint = "Look for unintended broadcasting, or a reduction over the wrong dimension."
    return Finding("wrong-output", message, hint, source.locations(forward_labels(target)), names=_behind(target))


def other_output(target: Target, difference: Difference, *, reordered: bool) -> Finding:
    message = (
        f"{element(difference.name, difference.index)} is {difference.ours:.6g}, "
        f"and the reference gives {difference.theirs:.6g}"
    )
    hint = "Compare this code with the reference's."
    if reordered:
        hint = "The values are right but in another order: look for a reshape where a permute is needed."
    elif difference.count < difference.size:
        hint = "Only some elements differ: work that one out by hand, and compare the bounds and initial values."
    places, evidence = source.locations(forward_labels(target)), difference.evidence("ours", "reference")
    return Finding("wrong-output", message, hint, places, evidence, names=_behind(target, difference.name))


def other_gradient(target: Target, difference: Difference, call: Call | None) -> Finding:
    """`call` is the Function that makes the difference, if one does."""
    message = (
        f"the gradient at {element(difference.name, difference.index)} is {difference.ours:.6g}, "
        f"and the reference's is {difference.theirs:.6g}"
    )
    hint = "Finite differences found no fault in this gradient, so it may be the reference's that is wrong."
    evidence = {
        "input": difference.name,
        "index": difference.index,
        "analytic": difference.ours,
        "reference": difference.theirs,
        "differing": f"{difference.count} of {difference.size}",
    }
    labels = call_labels(call) if call else [*forward_labels(target)[:1], *backward_labels(target)]
    names = (*(call.names if call else ()), difference.name)
    return Finding("wrong-gradient", message, hint, source.locations(labels), evidence, names=names)


def other_tie(target: Target, first: str, second: str, is_tied_here: bool) -> Finding:
    one, two = ("this model", "the reference") if is_tied_here else ("the reference", "this model")
    message = f"{first} and {second} are one weight in {one} and two in {two}, so they get other gradients"
    hint = "Tie weights by assigning the Parameter itself. A copy has the same values only until the first step."
    places = source.locations(forward_labels(target)[:1])
    return Finding("wrong-gradient", message, hint, places, {"input": first}, names=(first, second))


def frozen_here(target: Target, names: Sequence[str]) -> Finding:
    message = f"{_some(names)} does not require grad in this model, and the reference trains it"
    hint = "Look for requires_grad_(False), or a parameter that has become a buffer."
    places = source.locations(forward_labels(target)[:1])
    return Finding("graph-cut", message, hint, places, {"input": names[0]}, names=tuple(names))


def not_paired(names: Sequence[str]) -> str:
    return f"{_some(names)} could not be paired between the case and its reference, and so was not compared"


def _some(names: Sequence[str]) -> str:
    more = len(names) - MAX_NAMED
    return ", ".join(names[:MAX_NAMED]) + (f" and {more} more" if more > 0 else "")


def diverges(target: Target, device: str, difference: Difference, first: Op | None) -> Finding:
    """`first` is the first op whose results differ."""
    where = element(difference.name, difference.index)
    message = (
        f"{where if difference.role == 'output' else f'the gradient at {where}'} is {difference.ours:.6g} on "
        f"{device} and {difference.theirs:.6g} on the CPU"
    )
    evidence = difference.evidence(device, "cpu") | ({"first op": first.label} if first else {})
    own = forward_labels(target) if difference.role == "output" else backward_labels(target)
    places = source.locations([(site_of(first), "the two runs first differ here"), *own[: 1 if first else 3]])
    # With no op to show for it, the difference arose in a kernel.
    calls = [writer_of(first)] if first else target.run.calls
    names = tuple(dict.fromkeys(name for call in calls if call for name in call.names))
    hint = "Compare the branch or kernel that this device takes with the CPU's."
    return Finding("device-divergence", message, hint, places, evidence, names=names)
