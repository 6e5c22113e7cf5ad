"""The gradients and updates of the paired weights at one step, against the noise that rounding makes in them."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from .._model.records import LayerGap
from .distances import distance, factor, norm
from .logs import Array, ParameterLog, StepLog, Weight
from .pairing import parent_of
from .parting import MARGIN

EPSILON = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
STEP_ROUNDING = 2e-5  # of an update: 1 - 0.999 has only so many digits in float32
LEAST_FOR_A_DIRECTION = 32  # elements

Field = Callable[[ParameterLog], Array | None]


@dataclass(frozen=True)
class Pair:
    ours: Weight  # the changed side's
    theirs: Weight

    @property
    def name(self) -> str:
        return self.ours.names[0]

    @property
    def epsilon(self) -> float:
        return max(EPSILON.get(one.dtype, EPSILON["float32"]) for one in (self.ours, self.theirs))


@dataclass(frozen=True)
class Measured:
    """One quantity of one weight."""

    name: str
    base: Array | None
    changed: Array | None
    noise: float  # the distance that rounding makes
    is_biased: bool = False  # the difference has a direction, which rounding has not

    @property
    def size(self) -> float:
        return max(norm(self.base), norm(self.changed))

    @property
    def distance(self) -> float:
        return distance(self.base, self.changed)

    @property
    def differs(self) -> bool:
        return self.is_biased or not self.distance <= MARGIN * self.noise


def overall_gap(measured: Sequence[Measured]) -> float:
    return math.hypot(*(one.distance for one in measured)) / (math.hypot(*(one.size for one in measured)) or 1.0)


def overall_noise(measured: Sequence[Measured]) -> float:
    return math.hypot(*(one.noise for one in measured)) / (math.hypot(*(one.size for one in measured)) or 1.0)


def plain_factor(measured: Sequence[Measured]) -> float | None:
    """Return the one factor between the two sides, if it leaves nothing but noise."""
    pairs = [(one.base, one.changed, one.noise) for one in measured if one.base is not None and one.changed is not None]
    if len(pairs) < len(measured) or sum(np.count_nonzero(base) for base, _, _ in pairs) < 2:
        return None
    found = factor(*(np.concatenate([pair[side] for pair in pairs]) for side in (0, 1)))
    fits = all(distance(found * base, changed) <= MARGIN * noise * max(abs(found), 1) for base, changed, noise in pairs)
    return found if found and fits and not math.isclose(found, 1, abs_tol=1e-3) else None


def by_layer(measured: Iterable[Measured]) -> tuple[LayerGap, ...]:
    layers: dict[str, list[Measured]] = defaultdict(list)
    for one in measured:
        layers[parent_of(one.name) or one.name].append(one)
    return tuple(
        LayerGap(
            name,
            math.hypot(*(norm(one.base) for one in own)),
            math.hypot(*(norm(one.changed) for one in own)),
            overall_gap(own),
            overall_noise(own),
            any(one.differs for one in own),
        )
        for name, own in layers.items()
    )


@dataclass(frozen=True)
class Steps:
    """One step of each run."""

    pairs: Sequence[Pair]
    base: StepLog
    changed: StepLog
    disturbed: StepLog
    rounding: float
    pooled: Mapping[str, float]  # for each weight, the largest relative noise of its gradient over all steps

    def _values(self, field: Field) -> Iterable[tuple[Pair, Array | None, Array | None, float]]:
        """Yield each pair with its two values, and how far the disturbance has moved the second."""
        for pair in self.pairs:
            logs = (
                self.base.parameters.get(pair.theirs.names[0]),
                self.changed.parameters.get(pair.name),
                self.disturbed.parameters.get(pair.name),
            )
            base, changed, disturbed = (field(log) if log else None for log in logs)
            if base is not None or changed is not None:
                yield pair, base, changed, 0.0 if disturbed is None else distance(changed, disturbed)

    def gradients(self, field: Field = lambda log: log.gradient) -> list[Measured]:
        """A gradient that cancels is all noise, of the size that the other gradients' elements round by."""
        values = list(self._values(field))
        elements = sum(math.prod(pair.ours.shape) for pair, *_ in values)
        typical = math.hypot(*(norm(base) for _, base, _, _ in values)) / math.sqrt(elements or 1)
        measured = []
        for pair, base, changed, noise in values:
            floor = self.rounding * max(norm(base), typical * math.sqrt(math.prod(pair.ours.shape)))
            pooled = self.pooled.get(pair.name, 0.0) * norm(changed)
            measured.append(Measured(pair.name, base, changed, max(noise, pooled, floor)))
        return measured

    def updates(self) -> list[Measured]:
        weights = {pair.name: base for pair, base, _, _ in self._values(lambda log: log.before)}
        measured = []
        for pair, base, changed, noise in self._values(lambda log: log.update):
            weight, own = weights[pair.name], max(noise, max(STEP_ROUNDING, pair.epsilon) * norm(base))
            is_biased = _decays_otherwise(weight, base, changed, pair.epsilon * norm(weight) + own)
            measured.append(Measured(pair.name, base, changed, max(own, pair.epsilon * norm(weight) / 2), is_biased))
        return measured

    def weights(self, steps_taken: int) -> list[Measured]:
        """Each step before this one may have rounded them otherwise."""
        values = (one for one in self._values(lambda log: log.before) if one[1] is not None and one[2] is not None)
        return [
            Measured(pair.name, base, changed, max(pair.epsilon, STEP_ROUNDING) * (steps_taken + 1) * norm(base))
            for pair, base, changed, _ in values
        ]


def _decays_otherwise(weight: Array | None, base: Array | None, changed: Array | None, noise: float) -> bool:
    """Whether two updates differ along the weight itself. At a low rate, a decay is only a few roundings in size."""
    if weight is None or base is None or changed is None or len(weight) < LEAST_FOR_A_DIRECTION:
        return False
    return abs(factor(weight, changed - base)) * norm(weight) > noise


def pooled_noise(changed: Iterable[StepLog], disturbed: Iterable[StepLog]) -> dict[str, float]:
    """A flip of a ReLU that the disturbance causes at one step could as well happen at another."""
    pooled: dict[str, float] = defaultdict(float)
    for ours, theirs in zip(changed, disturbed, strict=False):
        for name in ours.parameters.keys() & theirs.parameters.keys():
            own, other = ours.parameters[name].gradient, theirs.parameters[name].gradient
            pooled[name] = max(pooled[name], distance(own, other) / (max(norm(own), norm(other)) or 1.0))
    return pooled
