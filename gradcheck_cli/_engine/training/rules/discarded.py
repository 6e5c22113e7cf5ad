"""Backward passes whose gradients are cleared, again and again, before any step has used them."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from ...checks.protocol import CheckResult, Fault, Found, Passed
from ...compat import torch_private
from ...messages.steps import discarded
from ...sources.modules import live_modules
from ...util.source import Site
from ..events import AfterBackward, Event, GradientsTaken, TraceResumed
from ..gradients import Accumulation, are_empty
from ..watcher import Watcher
from .protocol import REPEATS, OptimiserRule

# Clearing inside an accumulation loop loses at least every other pass. Skipped batches and the short group at the end
# of an epoch lose fewer. A stretch of the trace can end on either kind, hence the margin.
MIN_SHARE = 0.45
MANY = 8  # passes lost for each one that is used, which is no accident even if there are few steps
MAX_WAITING = 256


@dataclass
class _PassCounts:
    """What has become of the backward passes from one line."""

    used: int = 0
    routes: set[int] = field(default_factory=set)  # of those that were stepped on
    glanced: Counter[int] = field(default_factory=Counter)  # those that gave only a norm, by each other route
    lost: int = 0
    used_since: int = 0  # the last that was lost: a network may rest while another warms up
    lost_before: int = 0  # the number of steps that came after such a loss
    empty_steps: int = 0  # that had no gradient at all, straight after one of these was cleared
    last: Accumulation | None = None  # that was lost
    step: Site | None = None


class DiscardedGradients(OptimiserRule):
    def __init__(self, watcher: Watcher) -> None:
        super().__init__(watcher)
        self._waiting: deque[Accumulation] = deque(maxlen=MAX_WAITING)
        self._tallies: dict[object, _PassCounts] = defaultdict(_PassCounts)
        self._unstepped: dict[object, _PassCounts] = {}  # those that have lost a pass since the last step
        self._hooked: bool | None = None

    def on(self, event: Event) -> Iterable[Fault]:
        if isinstance(event, TraceResumed):
            self._waiting.clear()
        elif isinstance(event, AfterBackward) and event.call.accumulates:
            self._settle()
            if (deposit := self.watcher.gradients.latest) and deposit.holders:
                self._waiting.append(deposit)
        elif isinstance(event, GradientsTaken):
            self._step(event)
        return ()

    def _step(self, event: GradientsTaken) -> None:
        latest = self.watcher.gradients.latest
        if latest and latest in self._waiting and _is_lost(latest) and are_empty(event.parameters):
            tally = self._tallies[latest.site, latest.loss]
            tally.empty_steps += 1
            latest.read = False  # whatever was read of it, this step was meant to have it
        self._settle()
        for tally in self._unstepped.values():
            tally.lost_before, tally.step = tally.lost_before + 1, event.site
        if self._hooked is None and self._unstepped:
            self._hooked = self._has_module_hooks()
        self._unstepped.clear()

    def _settle(self) -> None:
        """Count each waiting pass that has by now been stepped on or cleared as used or as lost."""
        for deposit in [deposit for deposit in self._waiting if deposit.stepped or not deposit.holders]:
            self._waiting.remove(deposit)
            tally = self._tallies[key := (deposit.site, deposit.loss)]
            # A pass may be run for its norm alone, but not by the very code that also feeds the steps.
            if deposit.stepped:
                tally.routes.add(deposit.route)
                wasted = tally.glanced.pop(deposit.route, 0)
                tally.used, tally.lost = tally.used - wasted, tally.lost + wasted
            is_for_norm = deposit.read and not deposit.kept and deposit.route not in tally.routes
            tally.glanced[deposit.route] += is_for_norm
            if deposit.stepped or (deposit.read and deposit.kept) or is_for_norm:
                tally.used, tally.used_since = tally.used + 1, tally.used_since + 1
            elif _is_lost(deposit):
                tally.lost, tally.last, self._unstepped[key] = tally.lost + 1, deposit, tally
                tally.used_since = 0

    def _has_module_hooks(self) -> bool:
        trained = (m for m in live_modules() if any(p in self.watcher.parameters for p in m.parameters()))
        return any(torch_private.backward_hooks(vars(part)) for module in trained for part in module.modules())

    def _is_habit(self, tally: _PassCounts) -> bool:
        """Whether a line loses its passes so regularly that the loop must be at fault."""
        if tally.lost < MIN_SHARE * (tally.lost + tally.used) or tally.used_since >= REPEATS:
            return False
        if tally.empty_steps >= REPEATS:
            return True
        if self._hooked or self.watcher.has_hooks:  # then a pass may be run only for what its hooks collect
            return False
        return tally.lost_before >= REPEATS or bool(tally.lost_before and tally.lost >= MANY * tally.used > 0)

    def finish(self) -> CheckResult:
        self._settle()
        findings = [
            discarded(tally.last.site, tally.last.cleared_at, tally.step, tally.lost, tally.lost + tally.used)
            for tally in self._tallies.values()
            if tally.last and self._is_habit(tally)
        ]
        return Found.of(*findings) if findings else Passed()


def _is_lost(deposit: Accumulation) -> bool:
    return not (deposit.holders or deposit.stepped or deposit.overflowed)
