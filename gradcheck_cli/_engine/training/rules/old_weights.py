"""A forward pass on a copy of a parameter from before its last step, as autocast's cache serves."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch.utils.weak import WeakIdKeyDictionary

from ...checks.protocol import CheckResult, Fault, Passed
from ...compat import node_names, torch_nodes, torch_private
from ...messages.steps import autocast_cache, computed_once
from ...sources.modules import parameter_name
from ...trace.facts import site_of
from ...trace.graph import BackwardPass
from ...util.source import Site
from ..events import BeforeBackward, Event, GradientsTaken
from ..watcher import Watcher
from .protocol import REPEATS, OptimiserRule

_KEY = "gradcheck_cli.steps"  # on a node: the steps that each of its leaves had had when a pass first reached it


@dataclass
class _StepHistory:
    count: int = 0
    site: Site | None = None
    in_autocast: bool = False


class OldWeights(OptimiserRule):
    """Finds a node straight above a parameter that is in the graphs both before and after a step."""

    def __init__(self, watcher: Watcher) -> None:
        super().__init__(watcher)
        self._steps = WeakIdKeyDictionary()
        self._reported: set[Site | None] = set()

    def on(self, event: Event) -> Iterator[Fault]:
        if isinstance(event, GradientsTaken):
            in_autocast = torch_private.autocast_depth() > 0
            for parameter in filter(self.watcher.gradients.of, event.parameters):
                count = self._steps.get(parameter, _StepHistory()).count + 1
                self._steps[parameter] = _StepHistory(count, event.site, in_autocast)
        elif isinstance(event, BeforeBackward):
            yield from self._reused(event.call.graph)

    def _reused(self, graph: BackwardPass) -> Iterator[Fault]:
        for child, node in graph.consumers.items():
            if type(child) is not torch_nodes.LEAF_NODE or (leaf := child.variable) not in self.watcher.parameters:
                continue
            steps = self._steps.get(leaf, _StepHistory())
            age = steps.count - node.metadata.setdefault(_KEY, {}).setdefault(id(leaf), steps.count)
            if not age or (op := graph.op(node)) is None or op.call:
                continue
            is_cast = torch_nodes.node_kind(node) == node_names.CAST
            is_cached = steps.in_autocast and is_cast and not graph.has_own_op(node)
            if (place := self.watcher.autocast_at if is_cached else op.site) in self._reported:
                continue
            if is_cached:
                self._reported.add(place)
                yield Fault(autocast_cache(parameter_name(leaf), place, steps.site, site_of(op)))
            elif age >= REPEATS and op.results and all(op.results[0].key != fact.key for fact in op.operands):
                self._reported.add(place)
                yield Fault(computed_once(parameter_name(leaf), op.label, op.site, steps.site, age))

    def finish(self) -> CheckResult:
        return Passed()
