"""A checkpoint whose second forward gives other values, so that backward differentiates another function."""

from collections import defaultdict
from collections.abc import Iterator

from ...checks.protocol import CheckResult, Fault, Passed
from ...compat import op_names
from ...messages.terms import other_recomputation
from ..events import Event, Recomputed
from ..watcher import Watcher
from .protocol import REPEATS, Rule

LASTING_GAP = 0.02  # a smaller one may be a power iteration that has yet to settle


class Checkpoints(Rule):
    name = "graph"

    def __init__(self, watcher: Watcher) -> None:
        super().__init__(watcher)
        self._rounds: dict[object, set[int]] = defaultdict(set)

    def on(self, event: Event) -> Iterator[Fault]:
        if not isinstance(event, Recomputed):
            return
        op = event.op
        rounds, draws = self._rounds[op.name, op.site], op.name in op_names.RANDOM | op_names.DROPOUTS
        if event.gap > LASTING_GAP and len(rounds) < REPEATS:
            rounds.add(self.watcher.ledger.dependence.round)
        if draws or len(rounds) == REPEATS:
            yield Fault(other_recomputation(op, event.gap, event.site, draws=draws))

    def finish(self) -> CheckResult:
        return Passed()
