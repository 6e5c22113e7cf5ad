"""Wording how two runs compare."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from .._model.records import MAX_LOCATIONS, Finding, Location
from .._model.wording import count, listed
from .causes import Divergence, Doubt
from .gaps import Pair, Steps, overall_gap, overall_noise
from .logs import Header, ModulePlaces, StepLog
from .pairing import module_names
from .parting import Parting

MAX_NAMED = 4
_HINTS = {
    "forward": "Compare this code on the two sides: its constants, its masks and the dtypes that it computes in.",
    "loss": (
        "Compare how each side weights, masks and averages the loss. A mean of the means of micro-batches or ranks "
        "is the batch's mean only if each has as many valid targets."
    ),
    "backward": "Look for a cut of the graph, a checkpoint, a hook or a hand-written backward that only one side has.",
    "gradient": "Compare how each side clears, averages over ranks, scales and clips the gradients.",
    "step": "Compare the two optimisers: their settings, their groups of parameters and their schedules.",
}

Label = tuple[Location | None, str]


def share(gap: float) -> str:
    if gap < 1e-3:
        return f"{gap:.1g}"
    return f"{100 * gap:.2g}%" if gap < 0.1 else f"{gap:.0%}"


def _some(names: Sequence[str]) -> str:
    more = len(names) - MAX_NAMED
    return listed([*names[:MAX_NAMED], f"{more} more"] if more > 0 else names)


def the_same(gap: float, steps: int) -> str:
    within = f"the same to within {share(gap)}" if gap else "exactly the same"
    return f"over {count(steps, 'step')} the gradients are {within}, and the updates agree"


def too_noisy(gap: float) -> str:
    return f"the gradients differ by {share(gap)}, and rounding could do as much or hide a fault; use a finer dtype"


def one_step_only(step: int, gap: float) -> str:
    return f"the gradients differ by {share(gap)} at step {step} alone, which a flipped ReLU may do; raise --steps"


def other_lengths(base: int, changed: int) -> str:
    return f"they agree, but the base takes {count(base, 'step')} and the changed side {changed}"


def not_paired(names: Sequence[str]) -> str:
    return f"{_some(names)} could not be paired with a weight of the other side, by name, values or order"


def doubt(kind: Doubt, step: int, base: Header, changed: Header) -> str:
    if kind == "other weights":
        return "a side changes its weights between its first forward pass and its first step"
    if kind == "other dropout":
        return "they agree without dropout, but one side applies it in more places than the other; compare those"
    if kind == "random numbers":
        return f"at step {step} the two sides draw other random numbers, besides those of dropout; fix those draws"
    if base.skipped_steps or changed.skipped_steps:
        return f"at step {step} the two sides saw other data, after a GradScaler skipped a step; lower its init_scale"
    return f"at step {step} the two sides saw other data; give them the same samples in each step, and seed any shuffle"


def notes(pairs: Iterable[Pair]) -> list[str]:
    other = [
        pair.name for pair in pairs if pair.ours.dtype == pair.theirs.dtype and pair.ours.digest != pair.theirs.digest
    ]
    return [f"{_some(other)} began with other values, and got those of the base"] if other else []


def notes_on_step(base: StepLog, changed: StepLog) -> list[str]:
    has_dropout = base.dropout or changed.dropout
    return ["dropout was switched off on both sides, and its rates were compared"] if has_dropout else []


def diverges(found: Divergence, step: int, steps: Steps, base: Header, changed: Header) -> Finding:
    evidence: dict[str, Any] = {"step": step}
    if found.parting:
        evidence["module"] = found.parting.module
    labels = module_labels(found.parting, base, changed) if found.parting else _step_labels(found, steps)
    if found.stage == "loss":
        evidence["loss"] = [steps.base.loss, steps.changed.loss]
    if found.stage == "step" and steps.base.rates != steps.changed.rates:
        evidence |= {"base's rates": steps.base.rates, "changed rates": steps.changed.rates}
    if not found.is_dropout:
        evidence |= {"gap": overall_gap(found.measured), "noise": overall_noise(found.measured)}
    if found.factor:
        evidence["factor"] = found.factor
    message = f"at step {step}, {_where(found, steps)}{_by_how_much(found)}"
    hint = "Look for another rate, or a model that is left in eval mode." if found.is_dropout else _HINTS[found.stage]
    hint = "Tie them on both sides, or on neither." if found.tied else hint
    names = (found.parting.module,) if found.parting and found.parting.module else ()
    return Finding("run-divergence", message, hint, locations(labels), evidence, cause=found.stage, names=names)


def in_module(parting: Parting) -> str:
    place = parting.module or "the model"
    if parting.child:
        return f"they part in the forward of {place}, where {parting.child} gets an input {share(parting.gap)} apart"
    if parting.stage == "forward":
        return f"they part in the forward of {place}, whose output differs by {share(parting.gap)}"
    return f"they part in the backward of {place}"


def _where(found: Divergence, steps: Steps) -> str:
    if found.is_dropout:
        base, changed = (listed([f"{rate:g}" for rate in log.dropout] or ["0"]) for log in (steps.base, steps.changed))
        return f"the rate of dropout is {base} in the base, and {changed} on the changed side"
    if found.is_outside_the_step:
        return f"a side has changed {_some([one.name for one in found.measured])} outside the optimiser's step"
    if found.tied:
        return f"{_some(found.tied)} are one weight on one side only"
    if found.missing:
        first = next(one for one in found.measured if one.name == found.missing[0])
        side = "base" if first.changed is None else "changed side"
        return f"only the {side} {'steps' if found.stage == 'step' else 'gives a gradient to'} {_some(found.missing)}"
    if found.parting:
        return in_module(found.parting)
    return {
        "loss": "the model's outputs agree, and the runs part in the loss",
        "backward": "the losses agree, and they part in backward",
        "gradient": "backward agrees, and they part before the step",
        "step": "the gradients agree, and they part in the optimiser's step",
    }[found.stage]


def _by_how_much(found: Divergence) -> str:
    if found.is_dropout or found.is_outside_the_step or found.missing:
        return ""
    what = "updates" if found.stage == "step" else "gradients"
    if found.factor:
        return f": the changed side's {what} are {found.factor:.4g} times the base's"
    differing = [one for one in found.measured if one.differs]
    if len(differing) <= len(found.measured) / 2:
        return f": the {what} of {_some([one.name for one in differing])} differ by {share(overall_gap(differing))}"
    return f": the {what} differ by {share(overall_gap(found.measured))}"


def module_labels(parting: Parting, base: Header, changed: Header) -> list[Label]:
    nowhere, rename = ModulePlaces(None, None), module_names(changed.pairs)
    ours, theirs = changed.modules.get(parting.module, nowhere), base.modules.get(rename(parting.module), nowhere)
    child = changed.modules.get(parting.child, nowhere) if parting.child else nowhere
    return [
        (child.call, f"the input of {parting.child} differs here"),
        (ours.forward, "this is the module on the changed side"),
        (theirs.forward, "this is the module in the base"),
        (ours.call, "it is called here"),
    ]


def _step_labels(found: Divergence, steps: Steps) -> list[Label]:
    kinds = {
        "loss": ("loss", "backward"),
        "backward": ("loss", "backward"),
        "gradient": ("clip", "step", "backward"),
        "step": ("own step", "optimiser", "scheduler"),
    }.get(found.stage, ())
    roles = {
        "loss": "the loss is made here",
        "backward": "backward is called here",
        "clip": "the gradients are clipped here",
        "step": "the step takes them here",
        "own step": "this is the optimiser's step",
        "optimiser": "the optimiser is built here",
        "scheduler": "the scheduler is built here",
    }
    sides = ((steps.changed, ""), (steps.base, " in the base"))
    return [(log.places.get(kind), roles[kind] + side) for log, side in sides for kind in kinds]


def locations(labels: Iterable[Label]) -> tuple[Location, ...]:
    found: dict[tuple[str, int], Location] = {}
    for place, role in labels:
        if place is not None:
            found.setdefault((place.file, place.line), replace(place, role=role))
    return tuple(found.values())[:MAX_LOCATIONS]
