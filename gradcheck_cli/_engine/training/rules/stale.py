"""A step on a gradient that was stepped on before, or that the loss of another optimiser left."""

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

from ...._model.records import Finding
from ...checks.protocol import CheckResult, Fault, Passed
from ...messages.steps import left_by_another_loss, never_cleared, never_cleared_by_hand
from ...sources.modules import parameter_name
from ...util.source import Site
from ..events import BeforeBackward, Event, GradientsTaken, SteppedByHand
from ..gradients import BY_HAND, Accumulation
from ..watcher import Watcher
from .protocol import OptimiserRule

REPORTED_AT = 2  # once may be the seam between two phases of training


class _Mixed(NamedTuple):
    """A step on its own loss and on one that another optimiser had stepped on."""

    optimiser: int
    parameter: weakref.ref[Tensor]
    step: Site | None
    foreign: Accumulation
    own: Accumulation


class StaleGradients(OptimiserRule):
    def __init__(self, watcher: Watcher) -> None:
        super().__init__(watcher)
        self._times: Counter[object] = Counter()
        self._again: dict[Site | None, tuple[int, int]] = {}  # the round and optimiser that each line last counted
        self._mixed: dict[int, _Mixed] = {}
        self._by_hand: Accumulation | None = None  # the last pass whose step by hand was on an old gradient too

    @property
    def applies(self) -> bool:
        return super().applies or self._by_hand is not None

    def on(self, event: Event) -> Iterator[Fault]:
        if isinstance(event, GradientsTaken):
            yield from self._taken(event)
        elif isinstance(event, SteppedByHand):
            yield from self._stepped_by_hand(event)
        elif isinstance(event, BeforeBackward):
            # By now it is known who else steps on the later loss. Layers that two tasks share get both on purpose.
            waiting, self._mixed = self._mixed, {}
            for optimiser, reference, step, foreign, own in waiting.values():
                if own.owners == {optimiser} and (parameter := reference()) is not None:
                    word = functools.partial(left_by_another_loss, step=step, foreign=foreign.site, own=own.site)
                    yield from self._count(("mixed", step), parameter, word)

    def _taken(self, event: GradientsTaken) -> Iterator[Fault]:
        optimiser = id(event.optimiser)
        for parameter in event.parameters:
            if (held := self.watcher.gradients.of(parameter)) is None:
                continue
            *earlier, own = held.deposits
            if optimiser in held.spent:
                before = held.spent[optimiser]
                word = functools.partial(
                    never_cleared, step=event.site, backward=own.site, earlier=before, grown=held.fresh
                )
                if not self._is_counted(event):
                    yield from self._count(("again", event.site), parameter, word)
                return
            if foreign := next((one for one in earlier if one.stepped), None):
                self._mixed.setdefault(optimiser, _Mixed(optimiser, weakref.ref(parameter), event.site, foreign, own))

    def _is_counted(self, event: GradientsTaken) -> bool:
        """Whether this line has just been counted for another optimiser, as when each parameter has its own."""
        now, optimiser = self.watcher.ledger.dependence.round, id(event.optimiser)
        then, other = self._again.get(event.site, (None, None))
        if then == now and other != optimiser:
            return True
        self._again[event.site] = now, optimiser
        return False

    def _stepped_by_hand(self, event: SteppedByHand) -> Iterator[Fault]:
        """Count an update by hand whose gradient still holds what an earlier one used.

        With no backward in between, a second write is a line search or a part of the same step.
        """
        held = self.watcher.gradients.of(event.leaf)
        if held and held.fresh and BY_HAND in held.spent and (own := held.deposits[-1]) is not self._by_hand:
            self._by_hand = own
            word = functools.partial(never_cleared_by_hand, step=event.site, backward=own.site)
            yield from self._count("by hand", event.leaf, word)

    def _count(self, kind: object, parameter: Tensor, word: Callable[[str], Finding]) -> Iterator[Fault]:
        self._times[kind] += 1
        if self._times[kind] == REPORTED_AT:
            yield Fault(word(parameter_name(parameter)))

    def finish(self) -> CheckResult:
        return Passed()
