"""What finite differences can come to. `messages.measurements` words the reasons and the caveats."""

import enum
import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from .probe import Probe, StepSizes
from .vector import VectorFunction


class Caveat(NamedTuple):
    """Something that the reader of a pass should know."""

    kind: Literal["no elements", "nearby", "other steps", "faint input", "by autograd", "along a path"]
    detail: str = ""  # the step, or the input


@dataclass(frozen=True)
class Agreement:
    sensitivity: float | None  # None if the whole gradient is zero
    caveats: tuple[Caveat, ...] = ()
    sizes: StepSizes | None = None  # the steps that served
    nearby: bool = False  # it was measured near the point, and not at it
    exact: bool = False  # every gradient was resolved in float64, so that no element can hide in the noise
    by_autograd: bool = False  # the sensitivity is that of the second oracle


@dataclass(frozen=True)
class Mismatch:
    function: VectorFunction
    probe: Probe
    sizes: StepSizes
    only_here: bool = False  # backward is right at nearby points
    apart: bool = False  # backward is right when every output is used


class Unmeasured(NamedTuple):
    """An input whose gradient differences cannot measure, as when it is lost in the rounding of the outputs."""

    function: VectorFunction
    input: int
    dtype: torch.dtype  # whose rounding that is
    goal: float  # the relative error that a pass has to rule out
    floor: float = 0.0  # a relative gap that is harmless


class Obstacle(enum.Enum):
    """What kept a measurement from passing or failing."""

    NOT_SMOOTH = enum.auto()
    NOISE = enum.auto()
    OWN_ROUNDING = enum.auto()
    MIXED = enum.auto()
    PROBE_RAISED = enum.auto()
    LOOSE_SOLVER = enum.auto()
    LONG_STEPS = enum.auto()
    ROUNDED_AWAY = enum.auto()
    SMALL_BUDGET = enum.auto()
    OFF_ALONG_A_PATH = enum.auto()
    NO_MEMORY = enum.auto()


@dataclass(frozen=True)
class Unresolved:
    obstacle: Obstacle
    detail: str = ""  # the input that is lost in the noise, or the type of the error that a probe raised
    reach: float = math.inf  # the least relative error that would have shown in that input
    dtype: torch.dtype = torch.float64  # whose rounding that noise is
    unmeasured: tuple[Unmeasured, ...] = ()  # all that stands between it and...
    rest: Agreement | None = None  # ...this


Judgement = Agreement | Mismatch | Unresolved
