"""The figures of the sampled steps. However long the run, only so many steps are kept."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...._model.flow import Flow, LayerFlow, Series, TermFlow
from ...trace.layers import Layer, Route, Stage, Units, Update
from ...util.source import Site

MAX_READINGS = 48
KEPT_AT_EACH_END = 4
MAX_TERMS = 64
DIGITS = 4


@dataclass
class LayerReading:
    gradient: float | None = None
    update: Update | None = None
    units: Units | None = None


class TermKey(NamedTuple):
    loss: Site | None  # the line that made the loss that it is a term of
    name: str
    site: Site | None
    is_whole: bool


@dataclass
class Reading:
    step: int
    layers: dict[Layer, LayerReading] = field(default_factory=dict)
    terms: dict[TermKey, tuple[float | None, float | None]] = field(default_factory=dict)  # value and gradient
    weakest: Route | None = None
    strongest: Route | None = None
    underflow: tuple[Stage, float] | None = None  # where a float16 gradient gets too small, and its typical element

    def of(self, layer: Layer) -> LayerReading:
        return self.layers.setdefault(layer, LayerReading())

    @property
    def loss(self) -> float | None:
        return next((value for key, (value, _) in self.terms.items() if key.is_whole), None)

    @property
    def gradient(self) -> float:
        return math.hypot(*(one.gradient or 0.0 for one in self.layers.values()))


class FlowLog:
    def __init__(self) -> None:
        self.readings: list[Reading] = []
        self.has_moved = False  # some step has changed some weight

    def at(self, step: int) -> Reading:
        if not self.readings or self.readings[-1].step != step:
            self.readings.append(Reading(step))
        if len(self.readings) > MAX_READINGS:
            steps = [reading.step for reading in self.readings]
            inner = range(KEPT_AT_EACH_END, len(steps) - KEPT_AT_EACH_END)
            del self.readings[min(inner, key=lambda i: steps[i + 1] - steps[i - 1])]
        return self.readings[-1]

    @property
    def layers(self) -> list[Layer]:
        """One that forward was not seen to use stays after the one that the model lists before it."""
        places, latest = {}, -1
        for layer in dict.fromkeys(layer for reading in self.readings for layer in reading.layers):
            places[layer] = latest = latest if layer.order is None else layer.order
        return sorted(places, key=places.__getitem__)

    def loss_has_fallen(self) -> bool:
        """Whether the loss has come down by half of its size, which shows that something learns."""
        losses = [reading.loss for reading in self.readings if reading.loss is not None]
        return bool(losses) and statistics.median(losses[-3:]) < losses[0] - abs(losses[0]) / 2

    def record(self) -> Flow | None:
        readings = [
            reading for reading in self.readings if any(one.gradient is not None for one in reading.layers.values())
        ]
        if not readings:
            return None
        layers = tuple(_layer_flow(layer, readings) for layer in self.layers)
        return Flow(tuple(reading.step for reading in readings), layers, _term_flows(readings))


def lasting(readings: Sequence[Reading], holds: Callable[[Reading], bool | None]) -> list[Reading]:
    """Return the last readings of which something holds without a break. None from `holds` means it cannot tell."""
    streak = []
    for reading in reversed(readings):
        if (answer := holds(reading)) is False:
            break
        if answer:
            streak.append(reading)
    return streak[::-1]


def _series(figures: Iterable[float | None]) -> Series:
    return tuple(float(f"{one:.{DIGITS}g}") if one is not None and math.isfinite(one) else None for one in figures)


def _layer_flow(layer: Layer, readings: Sequence[Reading]) -> LayerFlow:
    own = [reading.layers.get(layer, LayerReading()) for reading in readings]
    return LayerFlow(
        layer.name,
        _series(one.gradient for one in own),
        _series(one.update.relative if one.update else None for one in own),
        _series(one.units.inactive if one.units else None for one in own),
    )


def _term_flows(readings: Sequence[Reading]) -> tuple[TermFlow, ...]:
    keys = list(dict.fromkeys(key for reading in readings for key in reading.terms))[:MAX_TERMS]
    losses, names = list(dict.fromkeys(key.loss for key in keys)), [key.name for key in keys]
    flows = []
    for key in sorted(keys, key=lambda key: (losses.index(key.loss), not key.is_whole)):
        line = f"line {key.site.line}" if key.site else key.name
        name = f"{key.name} ({line})" if names.count(key.name) > 1 and line != key.name else key.name
        values, gradients = zip(*(reading.terms.get(key, (None, None)) for reading in readings), strict=True)
        flows.append(TermFlow(name, _series(values), _series(gradients), key.is_whole))
    return tuple(flows)
