"""A term of the loss that depends on the parameters being stepped, and gives them no gradient or only a part of it."""

import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch.optim.optimizer import Optimizer

from ...checks.protocol import CheckResult, Fault, Found, Passed
from ...compat import node_names
from ...compat.torch_nodes import LEAF_NODE, Node, function_of, node_kind
from ...messages.terms import lost_term, partly_lost_term
from ...trace.dependence import sources_of
from ...trace.facts import Cut, CutCause
from ...trace.graph import BackwardPass
from ...util.source import Site
from ..events import AfterBackward, BeforeBackward, Event, OptimiserSeen, TraceResumed
from ..gradients import Accumulation
from ..loss import Term
from ..parameters import parameters_of
from ..watcher import Watcher
from .protocol import NO_BACKWARD, REPEATS, Rule

MAX_SUSPECTS = 64
MAX_PASSES = 32  # the latest are remembered for one term


class _Pass(NamedTuple):
    """One backward pass through a term that is in the graph. The steps that follow it decide what it means."""

    deposit: Accumulation
    reached: frozenset[int]  # the optimisers to whose parameters the term's gradient goes, by their ids
    cuts: dict[int, Cut]  # for each optimiser, the latest cut between its parameters and the term


@dataclass
class _Suspect:
    name: str
    added_at: Site | None
    passes: deque[_Pass] = field(default_factory=lambda: deque(maxlen=MAX_PASSES))


class LossTerms(Rule):
    name = "graph"
    codes = ("graph-cut",)

    def __init__(self, watcher: Watcher) -> None:
        super().__init__(watcher)
        self._looked = self._resumed = False
        self._optimisers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._suspects: dict[object, _Suspect] = {}

    def on(self, event: Event) -> Iterator[Fault]:
        if isinstance(event, OptimiserSeen):
            self._optimisers.add(event.optimiser)
        elif isinstance(event, TraceResumed):
            self._resumed = True  # what is left from a skimmed round would pass for a value of this one
        elif isinstance(event, BeforeBackward):
            self._looked = True
            terms = self._terms(event)
            yield from self._constants([term for term in terms if not term.edges], event)
            yield from self._flat(terms if len(terms) > 1 else (), event.call.graph)
        elif isinstance(event, AfterBackward):
            for term in self._terms(event):
                self._note(term, event.call.graph)
            self._resumed = False

    def _terms(self, event: BeforeBackward | AfterBackward) -> list[Term]:
        """With an upstream gradient, the roots are no sum of terms."""
        if self._resumed or not event.call.accumulates or event.call.has_upstream:
            return []
        return [term for root in event.call.roots for term in self.watcher.terms.terms_of(root)]

    def _constants(self, terms: Sequence[Term], event: BeforeBackward) -> Iterator[Fault]:
        trains, graph = self.watcher.parameters.any_trainable, event.call.graph
        reached = set(filter(None, graph.notes.values())) if terms else set()
        for term in terms:
            # A mere copy of a value that the pass reaches anyway. So a multiplier learns from its constraint.
            if reached.intersection(term.originals if term.has_learned_weight else term.originals[:1]):
                continue
            learning = sources_of(map(self.watcher.ledger.fact, graph.leaves)) if term.has_learned_weight else -1
            if cut := next((cut for cut in term.cuts if trains(cut.sources & learning)), None):
                others = [other for other in term.beside if other is not cut and trains(other.sources)]
                yield Fault(lost_term([cut, *others], term.name, term.added_at))

    def _flat(self, terms: Sequence[Term], graph: BackwardPass) -> Iterator[Fault]:
        """Report the terms whose every way down leads through an op such as `round`."""
        for term in terms:
            op = next(filter(None, map(graph.op, _flat_nodes(term))), None)
            if op and self.watcher.parameters.any_trainable(sources := sources_of(op.operands)):
                cut = Cut(op.name, op.site, op.serial, 0, sources, CutCause(discrete=True))
                yield Fault(lost_term([cut], term.name, term.added_at))

    def _note(self, term: Term, graph: BackwardPass) -> None:
        """Record a pass through a term of the graph that has cuts inside it."""
        cuts = sorted((cut for cut in term.cuts if _may_be_a_mistake(cut)), key=lambda cut: -cut.serial)
        deposit = self.watcher.gradients.latest
        if not term.edges or deposit is None or not (cuts or term.key in self._suspects):
            return
        if (leaves := _leaves_below(term, graph)) is None:
            return
        if term.key not in self._suspects and len(self._suspects) >= MAX_SUSPECTS:
            return
        reached, behind = set(), {}
        for optimiser in self._optimisers:
            parameters = [parameter for parameter in parameters_of(optimiser) if parameter.requires_grad]
            if not leaves.isdisjoint(map(id, parameters)):
                reached.add(id(optimiser))
            bits = sum(set(map(self.watcher.parameters.bit, parameters)))
            if cut := next((cut for cut in cuts if cut.sources & bits and not _is_covered(cut, term.cuts)), None):
                behind[id(optimiser)] = cut
        suspect = self._suspects.setdefault(term.key, _Suspect(term.name, term.added_at))
        suspect.passes.append(_Pass(deposit, frozenset(reached), behind))

    def finish(self) -> CheckResult:
        faults = tuple(filter(None, map(_judge, self._suspects.values())))
        return Found(faults) if faults else Passed() if self._looked else NO_BACKWARD


def _may_be_a_mistake(cut: Cut) -> bool:
    """A cut value is rightly a target or a weight. It is the input of further layers, or one of two classic slips."""
    if cut.cause.by_design or cut.usage.straight_through or cut.op == "requires_grad_":
        return False
    return cut.usage.fed or _loses_a_part(cut)


def _loses_a_part(cut: Cut) -> bool:
    """Whether it is a sample that no log-probability stands in for, or a derivative that is itself fitted."""
    if cut.op == "grad":
        return cut.usage.compared and not cut.usage.fed
    return cut.cause.has_rsample and not cut.usage.scored


def _is_covered(cut: Cut, cuts: Iterable[Cut]) -> bool:
    """Whether a later cut, such as the detach of a target, takes the same sources out anyway."""
    later = (other for other in cuts if other.serial > cut.serial and other.site != cut.site)
    return any(not cut.sources & ~other.sources and not other.cause.discrete for other in later)


def _flat_nodes(term: Term) -> list[Node]:
    """Return the nodes without a slope at which a term's gradient ends, or nothing if some of it reaches a leaf."""
    waiting, seen, flat = [edge.node for edge in term.edges], set(), []
    while waiting:
        if (node := waiting.pop()) in seen:
            continue
        seen.add(node)
        if type(node) is LEAF_NODE or function_of(node):
            return []
        if node_kind(node) in node_names.FLAT:
            flat.append(node)
        else:
            waiting += [child for child, _ in node.next_functions if child is not None]
    return flat


def _leaves_below(term: Term, graph: BackwardPass) -> set[int] | None:
    """Return the ids of the leaves that a term's gradient goes to, or None if a checkpoint hides some."""
    nodes, leaves = list({edge.node for edge in term.edges}), set()
    seen = set(nodes)
    for node in nodes:  # it grows as it is walked
        if type(node) is LEAF_NODE:
            leaves.add(id(node.variable))
        elif function_of(node) and graph.inner:
            return None
        new = {child for child, _ in node.next_functions if child is not None} - seen
        seen |= new
        nodes += new
    return leaves


def _judge(suspect: _Suspect) -> Fault | None:
    lost, partly_lost, is_of_use = [], [], False
    for deposit, reached, cuts in suspect.passes:
        is_of_use |= deposit.read_elsewhere or not reached.isdisjoint(deposit.stepped)
        stepped = [cut for optimiser, cut in cuts.items() if optimiser in deposit.stepped]
        lost += stepped[:1]
        partly_lost += list(filter(_loses_a_part, stepped))[:1]
    if len(lost) >= REPEATS and not is_of_use:
        return Fault(lost_term(lost[-1:], suspect.name, suspect.added_at))
    if len(partly_lost) >= REPEATS:
        return Fault(partly_lost_term(partly_lost[-1], suspect.name, suspect.added_at))
    return None
