"""Wording parameters that do not learn: nothing steps them, or their gradient is always zero."""

import enum
from collections.abc import Sequence
from dataclasses import replace

from ..._model.records import Finding
from ..._model.wording import count
from ..util import source
from ..util.source import Label, Site
from .training import MAX_NAMES_SHOWN


class Why(enum.Enum):
    """The evidence that a tensor was left out of the optimisers by mistake, and what mends that."""

    BUFFER = "it is registered as a buffer", "Make it an nn.Parameter. If it is a constant, drop requires_grad."
    CONTAINER = (
        "it is kept in a plain container, which parameters() does not look into",
        "Use nn.ModuleList, nn.ModuleDict, nn.ParameterList or nn.ParameterDict.",
    )
    ATTRIBUTE = (
        "it is a plain tensor, which parameters() leaves out",
        "Wrap it in nn.Parameter, after any arithmetic and any .to(). If it is a constant, drop requires_grad.",
    )
    LOOSE = "it belongs to no module and no optimiser", "Give it to the optimiser, or register it in the model."
    LATE = "it was made after the optimiser", "Build the optimiser once the model is complete, or use add_param_group."
    THAWED = "it was frozen when the optimiser was built", "Add it with add_param_group when you thaw it."
    ORPHANS = (
        "the optimiser holds other parameters, which get none",
        "Build the optimiser from the parameters of the model that runs, after any copy or replacement.",
    )
    EMPTY_GROUP = (
        "it is in none of the optimiser's groups, and one of those is empty",
        "Check the filter that builds that group. A generator of parameters can be walked only once.",
    )
    AFTER_TRAINED = (
        "it comes after layers that are trained, and is in no optimiser",
        "Give it to the optimiser, or freeze it with requires_grad_(False).",
    )
    REBUILT = "it is made anew for each pass", "Build the layer once, in __init__ and before the optimiser."

    @property
    def is_about_optimiser(self) -> bool:
        """Whether the line to mend is the one that builds the optimiser."""
        return self in (Why.ORPHANS, Why.EMPTY_GROUP, Why.AFTER_TRAINED)


def _first_and_rest(names: Sequence[str]) -> str:
    return names[0] + (f" (with {len(names) - 1} more)" if len(names) > 1 else "")


def _finding(code: str, message: str, hint: str, labels: Sequence[Label], names: Sequence[str]) -> Finding:
    flag = f"{code}:{names[0]}" if " " not in names[0] else code  # a flag's value is one word
    evidence = {"tensors": list(names[:MAX_NAMES_SHOWN])}
    hint = f"{hint} If this is meant, waive it with --ignore {flag}."
    return Finding(code, message, hint, source.locations(labels), evidence, names=tuple(names))


def left_out(names: Sequence[str], why: Why, made: Site | None, optimiser: Site | None, use: Site | None) -> Finding:
    reason, hint = why.value
    labels = [
        (made, "it is thawed here" if why is Why.THAWED else "it is made here"),
        (optimiser, "the optimiser is built here"),
    ]
    if why.is_about_optimiser:
        labels.reverse()
    labels.append((use, "it is used here"))
    message = f"{_first_and_rest(names)} gets gradients and never changes: {reason}"
    finding = _finding("not-optimised", message, hint, labels, names)
    return replace(finding, severity="warning") if why is Why.AFTER_TRAINED else finding


def left_out_note(names: Sequence[str]) -> str:
    advice = "if that is meant, requires_grad_(False) saves work"
    return f"{_first_and_rest(names)} gets gradients and is in no optimiser; {advice}"


def never_steps(names: Sequence[str], built: Site | None, backward: Site | None, passes: int) -> Finding:
    message = f"{_first_and_rest(names)} got gradients {count(passes, 'time')}, and its optimiser never stepped"
    hint = "Call optimiser.step() after backward, or scaler.step(optimiser) under a GradScaler."
    labels = [(backward, "no step follows this backward"), (built, "the optimiser is built here")]
    return _finding("not-optimised", message, hint, labels, names)


class Barrier(enum.Enum):
    """Why no gradient passes an op, and what mends that."""

    FLAT = (
        "{op} has a slope of zero",
        "Use a smooth function, or a straight-through estimator such as x + (x.round() - x).detach().",
    )
    SINGLE = (
        "{op} runs over a single element, so its result is a constant",
        "Check the dim and the shape of its operand. For one score, use a sigmoid.",
    )
    DISCRETE = (
        "it reaches the loss only through {op}, whose result is discrete",
        "Weight by the scores themselves, through a softmax or a sigmoid, or use a straight-through estimator.",
    )
    OUTSIDE = (
        "it lies wholly outside the range of {op}",
        "Start it inside the range, or bound it with a smooth function such as a sigmoid.",
    )
    ZEROS = (
        "{op} multiplies it by a parameter that is all zero, and that stays so for the same reason",
        "Start at most one factor of a product at zero.",
    )


def always_zero(names: Sequence[str], barrier: Barrier, op: str, site: Site | None, steps: int) -> Finding:
    reason, hint = barrier.value
    message = f"the gradient of {_first_and_rest(names)} is zero at all {steps} steps: {reason.format(op=op)}"
    return _finding("zero-gradient", message, hint, [(site, "the gradient stops here")], names)


def under_no_grad_note(names: Sequence[str], site: Site | None) -> str:
    where = f" (line {site.line})" if site else ""
    return (
        f"{_first_and_rest(names)} is in an optimiser, but runs only under no_grad{where} and so is never trained; "
        "if that is meant, say so with requires_grad_(False)"
    )
