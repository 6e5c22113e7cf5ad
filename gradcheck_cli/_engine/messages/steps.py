"""Wording what goes wrong between a backward pass and the optimiser's step."""

from dataclasses import replace

from ..._model.records import Finding
from ..._model.wording import count
from ..trace.facts import Call
from ..util import source
from ..util.source import Label, Site
from .labels import call_labels
from .trials import waiver_hint


def _finding(code: str, message: str, hint: str, labels: list[Label], *names: str, **evidence: object) -> Finding:
    hint = f"{hint} If this is meant, waive it with --ignore {code}."
    return Finding(code, message, hint, source.locations(labels), evidence, names=names)


def never_cleared(name: str, step: Site | None, backward: Site | None, earlier: Site | None, *, grown: bool) -> Finding:
    """The finding for a gradient that a second step uses again.

    `grown` says that a backward pass has added to it since the `earlier` step.
    """
    labels = [(step, "this step uses it again"), (earlier, "this step used it before")]
    if grown:
        message = f"the gradient of {name} is not cleared after a step, so the next step applies it again"
        hint = "Call zero_grad() on this optimiser between each step and the next backward."
        return _finding("stale-gradient", message, hint, [(backward, "this adds to the old gradient"), *labels], name)
    message = f"the gradient of {name} is stepped on again, with no backward since the last step"
    hint = "Step once for each gradient, and call zero_grad() before the next step that has no new one."
    return _finding("stale-gradient", message, hint, [*labels, (backward, "this made the gradient")], name)


def never_cleared_by_hand(name: str, step: Site | None, backward: Site | None) -> Finding:
    message = f"the gradient of {name} is not cleared after an update, so the next update applies it again"
    labels = [(backward, "this adds to the old gradient"), (step, "the update is here")]
    return _finding("stale-gradient", message, "Set its .grad to None after each update.", labels, name)


def left_by_another_loss(name: str, step: Site | None, foreign: Site | None, own: Site | None) -> Finding:
    message = f"a step of {name} includes the gradient of a loss that was meant for another optimiser"
    hint = "Call this optimiser's zero_grad() just before its own backward, and after that of the other loss."
    labels = [
        (own, "this adds to what was left"),
        (foreign, "the other loss leaves it here"),
        (step, "the step is here"),
    ]
    return _finding("stale-gradient", message, hint, labels, name)


def autocast_cache(name: str, block: Site | None, step: Site | None, use: Site | None) -> Finding:
    message = (
        f"forward uses autocast's copy of {name} from before the last step, so the gradient is that of old weights"
    )
    hint = "Autocast keeps its copies until its outermost block ends. Put only forward and the loss inside the block."
    labels = [(block, "this block outlasts the step"), (step, "the step is here"), (use, "the old copy is used here")]
    return _finding("stale-gradient", message, hint, labels, name)


def computed_once(name: str, op: str, made: Site | None, step: Site | None, steps: int) -> Finding:
    message = f"forward uses a result of {op} that was computed from {name} {count(steps, 'step')} ago"
    hint = "It keeps the values that the parameter had then. Compute it again in every step."
    return _finding("stale-gradient", message, hint, [(made, "it is computed here"), (step, "the step is here")], name)


def wrongly_written(call: Call, name: str, writer: Site | None, gap: float) -> Finding:
    message = f"{call.name} leaves the gradient of {name} to other code, and what the step gets is off by {gap:.1%}"
    hint = (
        "Add the share of every call to .grad, once and before the step: an assignment loses those of a tied weight "
        f"and of earlier passes.{waiver_hint('wrong-gradient', call.names)}"
    )
    places = source.locations([(writer, "it is last written here"), *call_labels(call)])
    evidence = {"function": call.name, "input": name, "relative error": gap}
    return Finding("wrong-gradient", message, hint, places, evidence, names=(*call.names, name))


def discarded(backward: Site | None, cleared: Site | None, step: Site | None, lost: int, passes: int) -> Finding:
    message = f"the gradients of {lost} of {passes} traced backward passes are cleared before any step uses them"
    hint = "Clear the gradients after the step, or before the first backward that belongs to it."
    labels = [(cleared, "they are cleared here"), (backward, "they are made here"), (step, "the step is here")]
    return _finding("discarded-gradient", message, hint, labels)


def cleared_before_step(name: str, backward: Site | None, cleared: Site | None, step: Site | None) -> Finding:
    message = f"the gradient of {name} is always cleared before its optimiser steps, so that step has nothing to apply"
    hint = "Clear each optimiser's gradients only after its own step."
    labels = [(cleared, "it is cleared here"), (backward, "it is made here"), (step, "the step is here")]
    if cleared is None:  # as by an assignment in a hook, which is not traced
        labels = [(step, "it is gone by this step"), (backward, "it is made here")]
    return _finding("discarded-gradient", message, hint, labels, name)


def clip_unread(clip: Site | None, step: Site | None, limit: float, *, after_step: bool) -> Finding:
    if after_step:
        message = "the gradients are clipped after the step, which has taken them unclipped"
        hint = "Clip between backward and the step."
    else:
        message = "the gradients that are clipped here reach no step"
        hint = "Clip the parameters of the optimiser that steps next."
    labels = [(clip, "they are clipped here"), (step, "the step is here")]
    return _finding("misplaced-clip", message, hint, labels, limit=limit)


def clip_of_nothing(clip: Site | None, step: Site | None, limit: float) -> Finding:
    message = "there is no gradient to clip here, so the steps are not clipped"
    hint = (
        "Clip between backward and the step, and give it the parameters that are stepped, in a list or a new generator."
    )
    labels = [(clip, "the clip is here"), (step, "the step is here")]
    return _finding("misplaced-clip", message, hint, labels, limit=limit)


def clip_while_scaled(clip: Site | None, backward: Site | None, limit: float, scale: float) -> Finding:
    message = f"the gradients are clipped while they are scaled by {scale:g}, so the real limit is {limit / scale:.3g}"
    labels = [(clip, "they are clipped here"), (backward, "the loss is scaled here")]
    hint = "Call scaler.unscale_(optimiser) before the clip."
    return _finding("misplaced-clip", message, hint, labels, limit=limit, scale=scale)


def stepped_while_scaled(
    name: str, step: Site | None, backward: Site | None, scale: float, *, is_certain: bool
) -> Finding:
    """The finding for a step that goes round the GradScaler. It is an error if the update is surely scaled too."""
    message = f"the optimiser steps on the gradient of {name} while a GradScaler has it scaled by {scale:g}"
    if is_certain:
        effect = f"Each update is {scale:g} times what the learning rate says."
    else:
        effect = "Even if the optimiser cancels the scale, as Adam mostly does, it will not skip an overflow."
    hint = (
        f"{effect} Call scaler.step(optimiser) and scaler.update() in place of optimiser.step(). "
        "If this is meant, waive it with --ignore wrong-gradient:GradScaler."
    )
    places = source.locations([(step, "the step is here"), (backward, "the scaled gradient is made here")])
    finding = Finding("wrong-gradient", message, hint, places, {"scale": scale}, names=("GradScaler", name))
    return finding if is_certain else replace(finding, severity="warning")
