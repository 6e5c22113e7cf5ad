"""Wording a forward-mode rule or a batching rule that is wrong."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..._model.records import Finding
from ..call.repeatable import Raised
from ..call.targets import Target
from ..numeric.closeness import Difference
from ..numeric.tangents import WrongTangent
from ..numeric.tolerances import MARGIN
from ..numeric.vector import VectorFunction
from ..util import source
from ..util.precision import Array, dot, dtype_name, norm
from ..util.source import Label, Site
from ..util.tensors import describe, element, position
from .errors import stack, summary
from .labels import forward_labels

FIT = 1e-3  # of the slopes, that a named cause may leave unexplained


def _jvp_labels(target: Target) -> list[Label]:
    assert target.call is not None
    returns = source.returns_at(target.call.callee.cls.jvp)
    return [(returns, f"the jvp of {target.name} returns here"), (target.call.site, f"{target.name} is called here")]


def _jvp_finding(target: Target, moved: Sequence[str], message: str, hint: str, evidence: dict[str, Any]) -> Finding:
    evidence = {"function": target.name, "tangent for": ", ".join(moved), **evidence}
    places = source.locations(_jvp_labels(target))
    return Finding("wrong-jvp", message, hint, places, evidence, names=(*target.names, *moved))


def _output_element(target: Target, function: VectorFunction, offset: int) -> str:
    i, span = next((i, span) for i, span in enumerate(function.output_spans) if offset < span.stop)
    name = target.run.forward.outputs[function.kept[i]].name
    return element(name, position(offset - span.start, function.outputs[i]))


def jvp_raises(target: Target, moved: Sequence[str], error: BaseException) -> Finding:
    hint = (
        "jvp gets one tangent for each argument of forward and returns one for each output. It sees only the tensors "
        "of ctx.save_for_forward, and after set_materialize_grads(False) an absent tangent is None."
    )
    message = f"the jvp of {target.name} fails for a tangent of {', '.join(moved)}"
    places = source.locations([*stack(error)[:1], *_jvp_labels(target)])
    return Finding("wrong-jvp", message, hint, places, {"error": summary(error)}, names=(*target.names, *moved))


def jvp_not_finite(target: Target, function: VectorFunction, moved: Sequence[int], tangent: Array) -> Finding:
    offset = int(np.argmin(np.isfinite(tangent)))
    where, names = _output_element(target, function, offset), [function.subject.names[i] for i in moved]
    message = f"the jvp of {target.name} gives {tangent[offset]} for {where}, although forward and backward are finite"
    hint = "Guard its divisions and exponentials as backward does."
    return _jvp_finding(target, names, message, hint, {"output": where})


def jvp_unresolved(target: Target) -> str:
    return (
        f"finite differences cannot resolve the jvp of {target.name}; "
        "let it compute and return float64, or choose inputs away from kinks"
    )


def wrong_jvp(target: Target, found: WrongTangent) -> Finding:
    function, slopes = found.function, found.slopes
    names = [function.subject.names[i] for i in found.moved]
    lead = f"for a tangent of {', '.join(names)}, the jvp of {target.name}"
    hint = "Return the sum, over the inputs, of each tangent times the derivative by that input."
    if slopes is None:
        return _jvp_finding(target, names, f"{lead} is not the transpose of its backward", hint, {})
    offset = int(np.argmax(np.where(found.wrong, np.nan_to_num(np.abs(found.tangent - slopes.value), nan=np.inf), -1)))
    evidence = {
        "output": _output_element(target, function, offset),
        "analytic": float(found.tangent[offset]),
        "numeric": float(slopes.value[offset]),
        "bound": MARGIN * float(slopes.bound[offset]),
        "measured in": dtype_name(function.subject.dtype),
    }
    known = function.live & np.isfinite(slopes.bound)
    what, hint = _pattern(found.tangent[known], slopes.value[known]) or ("disagrees with forward", hint)
    if any(value.is_complex() for value in function.inputs):
        hint += " Unlike backward, jvp does not conjugate the derivative."
    return _jvp_finding(target, names, f"{lead} {what}", hint, evidence)


def _pattern(tangent: Array, slopes: Array) -> tuple[str, str] | None:
    if not tangent.any():
        return "gives zero", "Add the term of that input."
    if not slopes.any():
        return "is not zero, although forward is flat", "If it is a surrogate, make it the transpose of backward."
    factor = dot(tangent, slopes) / dot(slopes, slopes)
    if np.count_nonzero(slopes) < 2 or not norm(tangent - factor * slopes) <= FIT * norm(tangent) * abs(1 - 1 / factor):
        return None
    if abs(factor + 1) < FIT:
        return "has the wrong sign", "Negate the term of that input."
    return f"is {factor:.5g} times what it should be", "Look for a constant of forward's, or the count of a mean."


class Mapped(NamedTuple):
    """One call under vmap."""

    target: Target
    how: str  # which arguments were mapped, and along what
    left: Site | None  # the line by which the rule was left

    @property
    def is_generated(self) -> bool:
        return bool(self.target.call and getattr(self.target.call.callee.cls, "generate_vmap_rule", False))

    @property
    def labels(self) -> list[Label]:
        assert self.target.call is not None
        called = self.target.call.site, f"{self.target.name} is called here"
        if self.is_generated:
            return forward_labels(self.target)
        return [(self.left, f"the vmap rule of {self.target.name} returns here"), called]

    @property
    def hint(self) -> str:
        if self.is_generated:
            return (
                "generate_vmap_rule needs forward and backward to be plain torch ops, with no branch on a value, "
                ".item(), NumPy or write to an unbatched tensor. Otherwise write a vmap staticmethod."
            )
        return (
            "Each entry of in_dims is None or any dimension. Move that to the front, expand the arguments that are not "
            "mapped, shift any dim argument, and return the dimension that holds the samples in each output."
        )

    def finding(self, what: str, evidence: dict[str, Any], first: Sequence[Label] = (), **more: Any) -> Finding:
        message = f"under vmap of {self.how}, {self.target.name} {what}"
        places = source.locations([*first, *self.labels])
        evidence = {"function": self.target.name, "mapped": self.how, **evidence}
        return Finding("wrong-vmap", message, self.hint, places, evidence, names=self.target.names, **more)


def vmap_raises(mapped: Mapped, raised: Raised, *, is_usual: bool) -> Finding:
    what, severity = "raises in backward" if raised.in_backward else "raises", "error" if is_usual else "warning"
    return mapped.finding(what, {"error": summary(raised.error)}, stack(raised.error)[:1], severity=severity)


def vmap_reshapes(mapped: Mapped, ours: Sequence[tuple[str, Tensor]], theirs: Sequence[tuple[str, Tensor]]) -> Finding:
    kinds = [", ".join(describe(t.shape, t.dtype) for _, t in run) or "no tensor" for run in (ours, theirs)]
    return mapped.finding(f"returns {kinds[0]}, and a loop {kinds[1]}", {"vmap": kinds[0], "loop": kinds[1]})


def vmap_differs(mapped: Mapped, difference: Difference) -> Finding:
    where = element(difference.name, difference.index)
    where = where if difference.role == "output" else f"the gradient at {where}"
    what = f"gives {difference.ours:.6g} for {where}, and a loop {difference.theirs:.6g}"
    return mapped.finding(what, difference.evidence("vmap", "loop"))
