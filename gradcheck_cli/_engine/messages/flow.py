"""Wording layers that cannot learn: their gradient vanishes or explodes, or their units or their updates are lost."""

import enum
import math
from collections.abc import Sequence
from dataclasses import replace

from ..._model.records import Finding
from ..trace.layers import Layer, Route, Stage, Units, Update
from ..util import source
from ..util.precision import dtype_name
from ..util.source import Label, Site
from .training import MAX_NAMES_SHOWN


class Loss(enum.Enum):
    """Why the steps leave a layer as it was."""

    NO_RATE = "zero-rate"
    TINY_RATE = "tiny-rate"
    ROUNDED = "rounding"


def _warning(code: str, message: str, hint: str, labels: Sequence[Label], layers: Sequence[str] = ()) -> Finding:
    evidence = {"layers": list(layers[:MAX_NAMES_SHOWN])} if len(layers) > 1 else {}
    hint = f"{hint} If this is meant, waive it with --ignore {code}."
    return Finding(code, message, hint, source.locations(labels), evidence, "warning", names=tuple(layers))


def _layers(names: Sequence[str]) -> str:
    return f"layer {names[0]}" + (f" (with {len(names) - 1} more)" if len(names) > 1 else "")


def _stage_labels(stage: Stage, role: str) -> list[Label]:
    return [(stage.made_at, role), (stage.site, "it is called here" if stage.made_at else role)]


def _along(route: Route) -> str:
    each = route.stage_gain ** (1 / route.calls)
    calls = f"each of {route.calls} calls of {route.steepest.op}" if route.calls > 1 else route.steepest.op
    return f"{calls} multiplies it by {each:.2g}"


def vanishing(names: Sequence[str], gradient: float, update: float, route: Route | None, made: Site | None) -> Finding:
    moves = f"moves {update:.1g} times as much as the others" if update else "does not move"
    message = f"{_layers(names)} gets {gradient:.1g} times the largest gradient, and {moves}"
    if route is None:
        hint = "The gradient does reach it, so look at the size of its input and at what multiplies its output."
        return _warning("vanishing-gradient", message, hint, [(made, "this is the layer")], names)
    hint = "Use an activation that does not saturate, normalisation, residual connections or larger initial weights."
    if route.calls == 1 and route.stage_gain**2 < route.gain:
        hint = "Look at the scale of this op's operands."
    labels = _stage_labels(route.steepest, "the gradient shrinks most here")
    return _warning("vanishing-gradient", f"{message}: {_along(route)}", hint, labels, names)


def underflowing(stage: Stage, element: float) -> Finding:
    message = (
        f"the float16 gradient at the result of {stage.op} underflows: its elements are about {element:.1g}, "
        "and float16 has nothing between 0 and 6e-08"
    )
    hint = "Scale the loss with a torch.amp.GradScaler, or use bfloat16."
    finding = _warning("vanishing-gradient", message, hint, [(stage.site, "the gradient is lost here")])
    return replace(finding, cause="underflow")


def exploding(route: Route) -> Finding:
    names = [route.layer.name] if route.layer else []
    end = _layers(names) if names else "an earlier one"
    message = f"the gradient grows {route.gain:.1g} times from the last layer to {end}: {_along(route)}"
    hint = "Start with smaller weights, as torch's own initialisation does, or add normalisation."
    return _warning("exploding-gradient", message, hint, _stage_labels(route.steepest, "it grows most here"), names)


def running_away(gradient: float, loss: float, since: int, update: Update | None) -> Finding:
    message = f"the gradient has grown {gradient:.1g} times since step {since}, and the loss {loss:.1g} times"
    labels = [(update.optimiser, "the optimiser is built here")] if update else []
    hint = "Lower the learning rate, scale the inputs and the targets, or clip the gradient."
    return _warning("exploding-gradient", message, hint, labels)


def wrecked(layer: Layer, gradient: float, update: Update, *, overflows: bool) -> Finding:
    effect = "whose square overflows float32, and it does not move"
    if not overflows:
        size = update.relative or 0.0
        amount = f"by {size:.1g} times their size" if math.isfinite(size) else "by more than their dtype can hold"
        effect = f"which changes its weights {amount}"
    message = f"layer {layer.name} gets a gradient of {gradient:.1g}, {effect}"
    labels = [(layer.made_at or layer.used_at, "this is the layer"), (update.optimiser, "the optimiser is built here")]
    hint = "Start with smaller weights, scale the inputs and the targets, or clip the gradient."
    return _warning("exploding-gradient", message, hint, labels, [layer.name])


def dead_units(names: Sequence[str], units: Units, died_at: int | None, update: Update | None) -> Finding:
    """`died_at` is the first sampled step at which they were so, unless that is the first of all."""
    state = "saturated" if units.saturates else "off"
    which = f"{units.inactive:.0%} of the units of {units.stage.op} after {_layers(names)}"
    message = f"{which} are {state} for every input"
    labels = _stage_labels(units.stage, "no gradient passes here")
    if died_at is None:
        message += f", by values of up to {units.largest_input:.2g}" if units.saturates else ", from the start"
        hint = "Scale the layer's input, and look at how its weights and its bias start."
    else:
        message += f", from step {died_at} on"
        hint = "The steps pushed them there: lower the learning rate, or warm it up."
        labels[1:1] = [(update.optimiser, "the optimiser is built here")] if update else []
    return _warning("dead-units", message, hint, labels, names)


def lost_update(names: Sequence[str], why: Loss, update: Update, *, is_certain: bool) -> Finding:
    """`is_certain` says that no step of the run changed any weight."""
    labels = [(update.scheduler, "this scheduler sets the rate"), (update.optimiser, "the optimiser is built here")]
    if why is Loss.ROUNDED and update.coarse:
        dtype, chosen = dtype_name(update.coarse[0]), update.coarse[1]
        reason = f"the updates of {update.unmoved:.0%} of its weights round away in {dtype}"
        hint = "Keep the weights in float32, and use autocast for the arithmetic."
        labels = [(chosen, f"the weights become {dtype} here"), labels[1]]
    elif why is Loss.NO_RATE:
        reason, hint = "the learning rate is 0", "Give it a rate, or freeze it with requires_grad_(False)."
        if update.scheduler:
            hint = "Call scheduler.step() as often as the schedule counts its steps."
    else:
        reason = f"at a learning rate of {update.rate or 0.0:.2g} the updates round away"
        hint = "Raise the rate, or call scheduler.step() only as often as the schedule counts its steps."
    message = f"{_layers(names)} gets gradients, and the steps leave it as it was: {reason}"
    finding = replace(_warning("lost-update", message, hint, labels, names), cause=why.value)
    return replace(finding, severity="error") if is_certain else finding
