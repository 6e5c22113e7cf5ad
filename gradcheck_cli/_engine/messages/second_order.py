"""Wording a fault in the derivative of backward."""

from ..._model.records import Finding
from ..call.targets import Target
from ..util import source
from .errors import summary
from .labels import backward_labels

_SECOND_ORDER = (
    "Build backward from differentiable ops on the inputs and outputs. "
    "An intermediate saved by forward has no history: compute it again."
)


def wrong_second_order(target: Target, name: str) -> Finding:
    message = f"the derivative of the backward of {target.name} with respect to {name} is wrong"
    return Finding(
        "wrong-second-order",
        message,
        _SECOND_ORDER,
        source.locations(backward_labels(target)),
        names=(*target.names, name),
    )


def not_twice_differentiable(target: Target, error: BaseException) -> Finding:
    hint = "Write backward with torch ops and without @once_differentiable, or give it a Function of its own."
    message, places = (
        f"the backward of {target.name} cannot be differentiated",
        source.locations(backward_labels(target)),
    )
    return Finding("wrong-second-order", message, hint, places, {"error": summary(error)}, names=target.names)


def infinite_curvature(target: Target, name: str) -> Finding:
    hint = "Some op has a finite slope but no finite curvature here, as x**1.5 has at 0. Keep its operand away."
    return Finding(
        "non-finite", f"the second derivative for {name} is not finite", hint, source.locations(backward_labels(target))
    )
