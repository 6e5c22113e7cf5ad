"""What is measured of a model's layers while it trains."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..util.source import Site


@dataclass(eq=False)
class Layer:
    """A module with trainable parameters of its own, or a parameter that is in no module."""

    name: str
    made_at: Site | None
    used_at: Site | None = None
    order: int | None = None  # in which forward first used it


class Stage(NamedTuple):
    """The calls of one op on one line."""

    op: str
    site: Site | None
    made_at: Site | None  # the line that built its module, if that is one of torch's own


class Route(NamedTuple):
    """What happens to the gradient on its way from the last layer down to another."""

    layer: Layer | None
    gain: float
    steepest: Stage  # the one that does the most of that
    calls: int  # of that stage on the way
    stage_gain: float  # over all of those
    largest_gain: float  # of any single op, in the same direction


class Units(NamedTuple):
    """The results of an activation function."""

    stage: Stage
    saturates: bool  # at both ends, and is not just off below zero
    inactive: float  # the share of its units that pass no gradient for any input
    flat: float  # the share of all its results that pass none
    feeds_a_layer: bool
    largest_input: float


class Update(NamedTuple):
    """What a step did to a layer."""

    weight: float  # the root mean square of the weights before it
    relative: float | None  # to the weights
    effect: float | None  # the same without what weight decay did, over the learning rate
    rate: float | None
    unmoved: float  # the share of the weights with a gradient that have not moved since most of them last did
    coarse: tuple[torch.dtype, Site | None] | None  # if they are stepped in 16 bits: the line that chose those
    optimiser: Site | None
    scheduler: Site | None
