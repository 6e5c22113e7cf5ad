"""A parameter whose gradient is zero at every step, for a reason that lies in the graph and not in the data."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ...checks.protocol import CheckResult, Fault, Found, Passed
from ...messages.untrained import always_zero
from ...sources.modules import parameter_name, parameter_names
from ...trace.facts import Cut, Lineage
from ...trace.live import BackwardCall
from ..barriers import Blocked, only_rounding, stopped_leaves
from ..events import AfterBackward, Event, GradientsTaken, OptimiserSeen
from ..gradients import sizes
from ..watcher import Watcher
from .protocol import REPEATS, Rule

NOISE_SPREAD = 100  # the factor by which rounding noise may grow from one step to another


@dataclass(eq=False)
class _OnlyZeros:
    """A parameter that has had nothing but zeros."""

    stop: Blocked | None = None
    steps: int = 0
    noise: float = 0.0  # the largest gradient that a fused kernel's rounding has given it


class ZeroGradients(Rule):
    name = "graph"
    each_round = (GradientsTaken,)

    def __init__(self, watcher: Watcher) -> None:
        super().__init__(watcher)
        self._waiting = WeakIdKeyDictionary()  # None for one that has had a gradient
        self._suspects: dict[_OnlyZeros, str] = {}

    def on(self, event: Event) -> Iterable[Fault]:
        if isinstance(event, OptimiserSeen):
            for parameter in event.parameters:
                self._waiting.setdefault(parameter, _OnlyZeros())
        elif isinstance(event, AfterBackward) and event.call.accumulates:
            self._clear_those_with_gradients(event.call)
            self._find_barriers(event.call)
        elif isinstance(event, GradientsTaken) and (self._suspects or self.watcher.pace.is_whole):
            self._step(event.parameters)
        return ()

    def _clear_those_with_gradients(self, call: BackwardCall) -> None:
        """Stop waiting for each parameter to which a backward pass has given more than rounding noise."""
        gradients = self.watcher.gradients
        moved = [leaf for leaf in call.graph.all_leaves() if self._waiting.get(leaf) and gradients.of(leaf)]
        if not moved:
            return
        noisy = only_rounding(call.graph, moved)
        for leaf in moved:
            if id(leaf) in noisy and (held := gradients.of(leaf)):
                self._waiting[leaf].noise = max(self._waiting[leaf].noise, held.size)
            else:
                self._clear(leaf)

    def _find_barriers(self, call: BackwardCall) -> None:
        """Record what kept a backward pass from giving a gradient to each parameter that still waits for one."""
        waiting = [(leaf, entry) for leaf, entry in self._waiting.items() if entry and leaf.requires_grad]
        if not waiting:
            return
        reached = {id(leaf) for leaf in call.graph.all_leaves()}
        zero = [leaf for leaf, _ in waiting if id(leaf) in reached]
        stops = stopped_leaves(call.graph, zero) if zero else {}
        lineages = [self.watcher.ledger.fact(root).lineage for root in call.roots]
        for leaf, entry in waiting:
            if id(leaf) in reached:
                entry.stop = stops.get(id(leaf))
            elif choice := _discrete_choice(lineages, self.watcher.parameters.bit(leaf)):
                entry.stop = Blocked.at_choice(choice)

    def _clear(self, parameter: Tensor) -> None:
        if entry := self._waiting.get(parameter):
            self._waiting[parameter] = None
            self._suspects.pop(entry, None)

    def _step(self, parameters: Iterable[Tensor]) -> None:
        waiting = [(leaf, entry) for leaf in parameters if (entry := self._waiting.get(leaf))]
        names = None
        for (leaf, entry), size in zip(waiting, sizes([leaf.grad for leaf, _ in waiting]), strict=True):
            entry.steps += 1
            if size is None or not size <= NOISE_SPREAD * entry.noise:
                self._clear(leaf)
            elif entry.stop and entry.steps >= REPEATS and entry not in self._suspects:
                names = parameter_names() if names is None else names
                self._suspects[entry] = parameter_name(leaf, names)

    def finish(self) -> CheckResult:
        groups: dict[Blocked, list[_OnlyZeros]] = defaultdict(list)
        for entry in self._suspects:
            if entry.stop:
                groups[entry.stop].append(entry)
        findings = [
            always_zero([self._suspects[entry] for entry in group], *stop, group[0].steps)
            for stop, group in groups.items()
        ]
        return Found.of(*findings) if findings else Passed()


def _discrete_choice(lineages: Sequence[Lineage], bit: int) -> Cut | None:
    """Return a choice, such as an argmax, by which the losses depend on a parameter, unless a cut also lies between."""
    if any(cut.sources & bit for lineage in lineages for cut in (*lineage.cuts, lineage.ended) if cut):
        return None
    return next((cut for lineage in lineages for cut in lineage.choices if cut.sources & bit), None)
