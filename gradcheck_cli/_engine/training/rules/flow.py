"""Layers that cannot learn, judged by what the steps do to them and never by the size of a gradient alone."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from ...._model.records import Finding
from ...checks.protocol import CheckResult, Fault, Found, Passed, Skipped
from ...compat import op_names
from ...messages import flow as words
from ...trace.layers import Layer, Update
from ..events import AfterStep, Event, SchedulerStep
from ..flow.log import FlowLog, LayerReading, Reading, lasting
from ..flow.recorder import OPS, FlowRecorder
from ..flow.updates import UNMOVED
from ..watcher import Watcher
from .protocol import REPEATS, Rule

STARVED_GRADIENT, STARVED_UPDATE = 1e-4, 1e-3  # beside the layers that get the most. Both have to hold
RECOVERING = 30  # the factor by which a starved layer's share may have grown
OPENING = 1.5  # the factor by which the weights of a gate that starts near zero have grown
EXPLODING = 1e5  # the growth from the last layer down
RUNAWAY_GRADIENT, RUNAWAY_LOSS = 1e4, 1e3  # the growth over the steps
WRECKED = 100  # one step has made a layer's weights this large, and this many times what they were
OVERFLOWING = 2e19  # float32 cannot hold its square
SETTLED = 1e-3  # a loss below this may rightly have saturated the last activation function
NEARLY_ALL, ALL = 0.95, 0.999  # of the units
SATURATED, MOSTLY = 0.98, 0.8  # of a saturating function's results, and then of its units
COLLAPSED = 1e-3  # of its first size: a gradient that has fallen below this may rightly move nothing
LONG = 16  # steps
CERTAIN = 10  # steps that change nothing at all


class GradientFlow(Rule):
    name = "flow"
    follows_from = ("zero-gradient",)
    ops = OPS
    each_round = (SchedulerStep,)

    def __init__(self, watcher: Watcher) -> None:
        super().__init__(watcher)
        self._recorder, self._log = FlowRecorder(watcher), watcher.flow
        self._is_scheduled = self._has_run_away = False

    def on(self, event: Event) -> Iterator[Fault]:
        self._is_scheduled |= isinstance(event, SchedulerStep)
        self._recorder.on(event)
        if (
            isinstance(event, AfterStep)
            and not self._has_run_away
            and (finding := _runaway(self._log) or _wrecked(self._log))
        ):
            self._has_run_away = True  # now, since a NaN may soon end the run
            yield Fault(finding)

    def finish(self) -> CheckResult:
        log = self._log
        if len(log.readings) < REPEATS:
            return Skipped(f"it takes {REPEATS} steps")
        is_stuck = not log.has_moved and not self._is_scheduled and self.watcher.steps >= CERTAIN
        # What stops a gradient also starves the layers before it.
        starved = _underflow(log) or _dead_units(log) or _vanishing(log)
        lost = list(_lost_updates(log, is_certain=is_stuck))
        findings = [*filter(None, [starved, _exploding(log)]), *lost]
        return Found.of(*findings) if findings else Passed()


def _is_for_good(streak: Sequence[Reading], log: FlowLog) -> bool:
    """Whether it has held for the later half of the run."""
    return len(streak) >= REPEATS and streak[0].step <= log.readings[-1].step / 2


def _own(reading: Reading, layer: Layer) -> LayerReading:
    return reading.layers.get(layer) or LayerReading()


def _underflow(log: FlowLog) -> Finding | None:
    measured = [reading for reading in log.readings if reading.weakest or reading.underflow]
    if len(measured) < REPEATS or not all(reading.underflow for reading in measured) or not measured[-1].underflow:
        return None
    return words.underflowing(*measured[-1].underflow)


def _dead_units(log: FlowLog) -> Finding | None:
    has_learnt = log.loss_has_fallen()

    def is_dead(reading: Reading, layer: Layer) -> bool | None:
        if (units := _own(reading, layer).units) is None:
            return None
        if not units.feeds_a_layer:  # a hinge at rest, unless nothing else is left of a loss that is not zero
            loss = abs(reading.loss or 0.0)
            if units.saturates:
                is_stuck = not has_learnt and loss > SETTLED and reading.gradient < COLLAPSED * loss
                return units.inactive >= ALL and is_stuck
            return units.inactive >= ALL and not reading.gradient and bool(loss)
        is_saturated = units.saturates and units.flat >= SATURATED and units.inactive >= MOSTLY
        return units.inactive >= ALL or (not has_learnt and (units.inactive >= NEARLY_ALL or is_saturated))

    streaks = {layer: lasting(log.readings, functools.partial(is_dead, layer=layer)) for layer in log.layers}
    dead = {
        layer: streak
        for layer, streak in streaks.items()
        if _is_for_good(streak, log) or (len(streak) >= REPEATS and streak[-1].step - streak[0].step >= LONG)
    }
    for layer, streak in dead.items():
        first = next(reading for reading in log.readings if _own(reading, layer).units)
        died_at = None if streak[0] is first else streak[0].step
        units = _own(streak[-1], layer).units
        assert units is not None
        return words.dead_units([one.name for one in dead], units, died_at, _last_update(log, layer))
    return None


def _last_update(log: FlowLog, layer: Layer | None = None) -> Update | None:
    readings = (one for reading in log.readings[::-1] for key, one in reading.layers.items() if layer in (None, key))
    return next((one.update for one in readings if one.update), None)


def _shares(reading: Reading) -> dict[Layer, tuple[float, float]]:
    """Return each layer's gradient and the effect of its update, over the largest."""
    known = {
        layer: (one.gradient, one.update.effect)
        for layer, one in reading.layers.items()
        if one.gradient and one.update and one.update.effect is not None
    }
    gradient, effect = (max(column) for column in zip((0.0, 0.0), *known.values(), strict=True))
    # An update that changes the weights by more than the learning rate is that of weights which start near zero.
    effect = min(effect, 1.0) if effect else 0.0
    return {layer: (own / gradient, moved / effect) for layer, (own, moved) in known.items() if effect}


def _vanishing(log: FlowLog) -> Finding | None:
    shares = {reading.step: _shares(reading) for reading in log.readings}

    def is_starved(reading: Reading, layer: Layer) -> bool | None:
        own = shares[reading.step].get(layer)
        return own and own[0] < STARVED_GRADIENT and own[1] < STARVED_UPDATE

    starved: dict[Layer, tuple[float, float]] = {}
    for layer in log.layers:
        if _is_for_good(streak := lasting(log.readings, functools.partial(is_starved, layer=layer)), log):
            first, last = (shares[reading.step][layer] for reading in (streak[0], streak[-1]))
            if last[0] < RECOVERING * first[0] and last[0] < STARVED_GRADIENT * _gate_after(layer, log):
                starved[layer] = last
    if not starved:
        return None
    worst = min(starved, key=starved.__getitem__)
    route = next((reading.weakest for reading in log.readings[::-1] if reading.weakest), None)
    is_the_cause = route is not None and route.gain < math.sqrt(STARVED_GRADIENT)
    names = [worst.name, *(layer.name for layer in starved if layer is not worst)]
    return words.vanishing(names, *starved[worst], route if is_the_cause else None, worst.made_at or worst.used_at)


def _gate_after(layer: Layer, log: FlowLog) -> float:
    """Return the size of the next weights that are growing from near zero, or 1. It is all that they let through."""
    layers = log.layers
    for later in layers[layers.index(layer) + 1 :]:
        weights = [update.weight for reading in log.readings if (update := _own(reading, later).update)]
        if weights and weights[-1] > OPENING * weights[0]:
            return min(weights[-1], 1.0)
    return 1.0


def _explodes(reading: Reading) -> bool | None:
    """One op that enlarges the gradient is a change of units, as a normalisation is, unless it loops over time."""
    if (route := reading.strongest) is None:
        return False if reading.weakest else None
    return route.gain > EXPLODING and (route.largest_gain**2 < route.gain or route.steepest.op in op_names.RECURRENT)


def _exploding(log: FlowLog) -> Finding | None:
    streak = lasting(log.readings, _explodes)
    route = streak[-1].strongest if _is_for_good(streak, log) else None
    return words.exploding(route) if route else None


def _runaway(log: FlowLog) -> Finding | None:
    """Return the finding if the gradient and the loss have grown together, far beyond where they began."""
    readings = [reading for reading in log.readings if reading.gradient and reading.loss]
    if len(readings) <= REPEATS:
        return None
    latest, first = readings[-REPEATS:], readings[: min(len(readings) - REPEATS, REPEATS)]
    losses, start = ([abs(one.loss or 0.0) for one in some] for some in (latest, first))
    gradient = latest[-1].gradient / max(one.gradient for one in first)
    is_rising = losses == sorted(losses) and losses[0] > max(start) and losses[-1] > RUNAWAY_LOSS * max(start)
    if not (is_rising and gradient > RUNAWAY_GRADIENT):
        return None
    return words.running_away(gradient, losses[-1] / max(start), first[0].step, _last_update(log))


def _wrecked(log: FlowLog) -> Finding | None:
    for reading in log.readings[-1:]:
        for layer, own in reading.layers.items():
            if (update := own.update) is None or not own.gradient:
                continue
            if (update.relative or 0.0) * min(update.weight, 1.0) > WRECKED:
                return words.wrecked(layer, own.gradient, update, overflows=False)
            if own.gradient > OVERFLOWING and update.unmoved >= UNMOVED:
                return words.wrecked(layer, own.gradient, update, overflows=True)
    return None


def _lost_updates(log: FlowLog, *, is_certain: bool) -> Iterator[Finding]:
    groups: dict[words.Loss, dict[Layer, Update]] = defaultdict(dict)
    for layer in log.layers:
        own = [reading for reading in log.readings if _own(reading, layer).update]
        if own and (why := _why_lost(own, layer, log)) and (update := _own(own[-1], layer).update):
            groups[why][layer] = update
    for why, updates in groups.items():
        names, update = [layer.name for layer in updates], next(iter(updates.values()))
        yield words.lost_update(names, why, update, is_certain=is_certain)


def _why_lost(own: Sequence[Reading], layer: Layer, log: FlowLog) -> words.Loss | None:
    """`own` are the readings of the steps that had a gradient for the layer."""
    updates = {reading.step: update for reading in own if (update := _own(reading, layer).update)}
    streak = lasting(own, lambda reading: updates[reading.step].unmoved >= UNMOVED)
    if not _is_for_good(streak, log):
        return None
    latest, last = streak[-1], updates[streak[-1].step]
    if last.rate == 0:
        return words.Loss.NO_RATE if updates[streak[0].step].rate == 0 else None
    *earlier, rate = (update.rate or 0.0 for update in updates.values())
    if rate > max(earlier) or latest.gradient < COLLAPSED * own[0].gradient:  # it is warming up, or has converged
        return None
    if (_own(latest, layer).gradient or 0.0) > OVERFLOWING:  # which is the cause, and is reported as that
        return None
    if last.coarse:
        # A layer that gets next to nothing would not move in any dtype.
        is_starved = (_own(latest, layer).gradient or 0.0) < STARVED_GRADIENT * latest.gradient
        return None if is_starved else words.Loss.ROUNDED
    peers = (one.update for one in latest.layers.values() if one.update and one.update.rate == last.rate)
    return words.Loss.TINY_RATE if all(update.unmoved >= UNMOVED for update in peers) else None
