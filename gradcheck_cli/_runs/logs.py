"""What is recorded of one run.

A sketch is a short vector that is linear in a tensor and has about its norm, so two sketches are as far apart as their
tensors. A signature is the same for one row of a tensor.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import NDArray

from .._model.records import Location

Array = NDArray[Any]

LIVE, DEAD, UNKNOWN = 1, 0, -1  # whether a gradient came to a row
FLOAT32_ROUNDING = 2e-6  # 32 times its own, so that a disturbed run flips a ReLU or a tie sooner than a rewrite does


@dataclass
class Rows:
    """A module's input or output over all its calls in a step. Their order and their padding do not matter."""

    width: int
    signatures: Array
    states: Array
    pull: Array | None  # the sum over the rows of the gradient's signature times the row's own, after a 1


@dataclass
class ModuleLog:
    given: Rows | None = None
    output: Rows | None = None
    tokens: Array | None = None  # for an embedding of the model's own argument: each index, and whether it was live
    follows_a_draw: bool = False  # random numbers were drawn in it, or earlier in its pass


@dataclass
class ParameterLog:
    """Sketches, each None where there was nothing to sketch."""

    before: Array
    after_backward: Array | None = None
    gradient: Array | None = None  # as the step took it
    update: Array | None = None


@dataclass
class StepLog:
    modules: dict[str, ModuleLog] = field(default_factory=dict)  # in the order in which they first returned
    parameters: dict[str, ParameterLog] = field(default_factory=dict)
    loss: float = 0.0  # summed over the backward passes
    clipped_norm: float | None = None  # of all gradients, before a clip
    dropout: list[float] = field(default_factory=list)  # the rates that were switched off
    dropout_places: int = 0  # the modules and lines that would have dropped something
    draws: list[str] = field(default_factory=list)  # the generators' states around each pass that drew random numbers
    rates: list[float] = field(default_factory=list)  # of learning
    first_call: str | None = None  # the module that was called first
    places: dict[str, Location] = field(default_factory=dict)  # by what happens there


class Weight(NamedTuple):
    names: tuple[str, ...]  # several if it is tied
    shape: tuple[int, ...]
    dtype: str
    digest: str | None  # of its first values. None if those are all the same


class ModulePlaces(NamedTuple):
    forward: Location | None  # where the user or a library defines it, or else where it is built
    call: Location | None


@dataclass
class Header:
    script: str = ""
    ranks: int = 1
    steps: int = 0
    rounding: float = FLOAT32_ROUNDING  # the relative size of the errors of its coarsest arithmetic
    weights: list[Weight] = field(default_factory=list)
    modules: dict[str, ModulePlaces] = field(default_factory=dict)
    pairs: dict[str, str] = field(default_factory=dict)  # if it followed another run: that run's name for each weight
    skipped_steps: bool = False  # a GradScaler left some out
