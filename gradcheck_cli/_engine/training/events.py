"""What the watcher tells the rules. An event holds the script's own objects, so a rule must not keep it.

Those about ops, and about clearing, clipping and writing gradients, come only in rounds that are traced in full.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import Optimizer

from ..trace.facts import NonFiniteOrigin, Op
from ..trace.live import BackwardCall
from ..util.source import Site
from .gradients import GradState


@dataclass(eq=False, slots=True)
class Event:
    step: int  # the optimiser steps completed before it, or the backward passes if there is no optimiser
    site: Site | None  # the user's line that caused it


@dataclass(eq=False, slots=True)
class OptimiserSeen(Event):
    """An optimiser got a group of parameters, or one was found that already had them."""

    optimiser: Optimizer
    parameters: tuple[Tensor, ...]
    built: bool  # by the watched code


@dataclass(eq=False, slots=True)
class TraceResumed(Event):
    """Rounds have been skimmed, so what was known of the gradients before them no longer holds."""


@dataclass(eq=False, slots=True)
class ParameterMade(Event):
    parameter: Tensor


@dataclass(eq=False, slots=True)
class RequiresGradSet(Event):
    """A parameter is about to be frozen or thawed."""

    parameter: Tensor
    thawed: bool


@dataclass(eq=False, slots=True)
class OpRan(Event):
    """An op has run. Only the rules that list it in their `ops` hear of it."""

    op: Op
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    result: Tensor  # its first


@dataclass(eq=False, slots=True)
class GradientWritten(Event):
    """The program itself assigns a tensor to a `.grad`, or writes to one in place."""

    storage: int


@dataclass(eq=False, slots=True)
class BeforeRescale(Event):
    """A clip, a GradScaler or the program is about to scale or clamp the tensors in these storages."""

    storages: frozenset[int]


@dataclass(eq=False, slots=True)
class Clip(Event):
    """Gradients are about to be clipped, by norm or by value."""

    leaves: tuple[Tensor, ...]
    gradients: tuple[GradState, ...]  # those that are not all zero
    any_gradient: bool  # it may be one that no traced backward pass made
    limit: float
    changes: bool
    norm: float | None = None  # of all of them, for a clip by norm


@dataclass(eq=False, slots=True)
class SteppedByHand(Event):
    """The program is about to write something made from a gradient to a leaf that is in no optimiser."""

    leaf: Tensor


@dataclass(eq=False, slots=True)
class ZeroGrad(Event):
    """`zero_grad` has run."""

    owner: Optimizer | torch.nn.Module


@dataclass(eq=False, slots=True)
class BeforeScale(Event):
    """A GradScaler is about to scale these losses."""

    losses: tuple[Tensor, ...]


@dataclass(eq=False, slots=True)
class BeforeBackward(Event):
    """The script calls `backward` or `grad`. A pass inside another, as in a checkpoint, has no events of its own."""

    call: BackwardCall
    scaler: torch.amp.GradScaler | None  # the one that scaled its loss
    upstream: tuple[Tensor, ...]  # the gradients that `backward` was given to start from


@dataclass(eq=False, slots=True)
class AfterBackward(Event):
    call: BackwardCall
    scaler: torch.amp.GradScaler | None
    # The first leaf that it left a NaN or Inf in, and where that began.
    nonfinite: tuple[Tensor, NonFiniteOrigin] | None
    returned: tuple[Tensor, ...]  # by `grad`
    has_stepped: bool  # its hooks have stepped an optimiser
    # The parameters whose new gradients its hooks gave to `zero_grad` and to no step: by id, with that line.
    discarded: Mapping[int, Site | None]


@dataclass(eq=False, slots=True)
class Recomputed(Event):
    """A checkpoint's second forward has given other values than its first."""

    op: Op  # the first that is known to differ, or else the checkpoint
    gap: float  # relative to the size of those values


@dataclass(eq=False, slots=True)
class Raised(Event):
    """An op on tensors of the graph, a backward pass or a step raises. The script may yet catch the error."""

    what: Literal["forward", "backward", "grad", "step"]
    error: Exception


@dataclass(eq=False, slots=True)
class BeforeStep(Event):
    """An optimiser is about to step. Where one wraps another, only the outer one has events."""

    optimiser: Optimizer
    parameters: tuple[Tensor, ...]


@dataclass(eq=False, slots=True)
class GradientsTaken(Event):
    """A step is about to read the gradients: at its start, or else each time that its closure has made new ones."""

    optimiser: Optimizer
    parameters: tuple[Tensor, ...]


@dataclass(eq=False, slots=True)
class AfterStep(Event):
    optimiser: Optimizer
    parameters: tuple[Tensor, ...]


@dataclass(eq=False, slots=True)
class StepInOtherThread(Event):
    """An optimiser steps in a thread that is not traced. This event arrives in that thread."""


@dataclass(eq=False, slots=True)
class SchedulerStep(Event):
    """A scheduler has moved on."""

    scheduler: LRScheduler


@dataclass(eq=False, slots=True)
class SchedulerBuilt(Event):
    """A scheduler has set its first rates."""

    scheduler: LRScheduler


EACH_ROUND = (BeforeScale, BeforeBackward, AfterBackward, BeforeStep, GradientsTaken, AfterStep, SchedulerStep)
