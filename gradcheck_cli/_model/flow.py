"""How the gradient flowed through a model over the steps of a run. None stands for a figure that was not measured."""

from dataclasses import dataclass

Series = tuple[float | None, ...]  # one figure for each of the sampled steps


@dataclass(frozen=True)
class LayerFlow:
    name: str  # its path in the user's model
    gradient: Series  # the norm over its parameters, as the step took it
    update: Series  # the norm of what the step changed, over that of the weights
    inactive: Series  # the share of the units after it that were off or saturated for every input


@dataclass(frozen=True)
class TermFlow:
    name: str  # as the user wrote it
    value: Series
    gradient: Series  # the norm of its own gradient over all the parameters
    is_whole: bool = False  # it is a loss, and the terms that follow it add up to it


@dataclass(frozen=True)
class Flow:
    steps: tuple[int, ...]
    layers: tuple[LayerFlow, ...]  # in the order in which forward uses them
    terms: tuple[TermFlow, ...]
