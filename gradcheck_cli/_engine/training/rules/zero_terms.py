"""A term of the loss that compares a value with itself, and so is zero whatever the parameters are."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch

from ...checks.protocol import CheckResult, Fault, Found, Passed
from ...compat import op_names, torch_private
from ...compat.torch_nodes import Node, node_kind
from ...messages.terms import compared_with_itself
from ...trace.facts import Op
from ...trace.graph import node_of
from ...util.precision import SIXTEEN_BITS
from ...util.tensors import is_readable
from ...util.trees import tensors_in
from ..events import BeforeBackward, Event, OpRan
from ..loss import Term, gradient_size
from ..watcher import Watcher
from .protocol import REPEATS, Rule

_KEY = "gradcheck_cli.equal"  # on the node of an op whose operands were equal
NOTHING, NOTHING_IN_16_BITS = 1e-5, 1e-2  # beside the gradient of the other terms
MAX_MEASURED = 8  # passes, for one term
MAX_TERMS = 256
_EVEN = {"Pow", "Abs", "LinalgVectorNorm", "Norm"}  # the nodes that turn a difference into a distance


@dataclass
class _Suspect:
    name: str
    op: Op
    steps: set[int]


class ZeroTerms(Rule):
    name = "graph"
    ops = frozenset({"sub", "kl_div", *op_names.DISTANCES})

    def __init__(self, watcher: Watcher) -> None:
        super().__init__(watcher)
        self._any_marked = False
        self._suspects: dict[object, _Suspect | None] = {}  # None for a term that has been seen to do something

    def on(self, event: Event) -> Iterable[Fault]:
        if isinstance(event, OpRan) and event.op.is_recorded and (node := node_of(event.result)) is not None:
            if _compares_with_itself(event):
                node.metadata[_KEY], self._any_marked = event.op, True
        elif isinstance(event, BeforeBackward) and event.call.accumulates and not event.call.has_upstream:
            terms = [term for root in event.call.roots for term in self.watcher.terms.terms_of(root) if term.edges]
            terms = _with_their_parts_joined(terms) if self._any_marked else terms
            for term in terms if len(self._suspects) < MAX_TERMS else ():
                if self._suspects.get(term.key, True):
                    self._look_at(term, terms, event.step)
        return ()

    def _look_at(self, term: Term, terms: list[Term], step: int) -> None:
        marked = _marked_below(term) if self._any_marked else None
        suspect = self._suspects.get(term.key)
        is_known = suspect is not None and (len(suspect.steps) >= MAX_MEASURED or step in suspect.steps)
        if marked is None or not (is_known or _is_nothing(term, terms, is_distance=marked[1])):
            self._suspects[term.key] = None
        elif not is_known:
            self._suspects[term.key] = _Suspect(term.name, marked[0], {step, *(suspect.steps if suspect else ())})

    def finish(self) -> CheckResult:
        suspects = [one for one in self._suspects.values() if one and len(one.steps) >= REPEATS]
        if suspects and self.watcher.flow.has_moved:  # until then a model rightly equals its earlier self
            return Found.of(*(compared_with_itself(one.name, one.op) for one in suspects))
        return Passed()


def _compares_with_itself(event: OpRan) -> bool:
    """Whether the two operands come from the same parameters, and are equal."""
    operands, infos = tensors_in(event.args, event.kwargs)[:2], event.op.operands[:2]
    if len(infos) < 2 or infos[0].shape != infos[1].shape or infos[0].lineage.sources != infos[1].lineage.sources:
        return False
    if not all(is_readable(one) and not torch_private.is_wrapper(one) for one in operands):
        return False
    first, second = (one.detach() for one in operands)
    if first.dim() > 1 and len(first) > 1 and first[0].equal(first[-1]):  # a model that has collapsed to a constant
        return False
    if event.op.name == "kl_div" and not event.kwargs.get("log_target"):
        return torch.allclose(first.float().exp(), second.float(), rtol=1e-5, atol=1e-7)
    return first.dtype == second.dtype and first.equal(second)


def _marked_below(term: Term) -> tuple[Op, bool] | None:
    """Return the nearest such op in a term, and whether the term takes it as a distance."""
    nodes: list[tuple[Node, Node | None]] = [(edge.node, None) for edge in term.edges]
    seen = {edge.node for edge in term.edges}
    for node, consumer in nodes:  # it grows as it is walked
        if op := node.metadata.get(_KEY):
            return op, op.name != "sub" or (consumer is not None and node_kind(consumer) in _EVEN)
        new = [child for child, _ in node.next_functions if child is not None and child not in seen]
        seen.update(new)
        nodes += [(child, node) for child in new]
    return None


def _with_their_parts_joined(terms: list[Term]) -> list[Term]:
    """The parts of `exp(d) - d - 1` cancel only together. They compare the same two values."""
    groups: dict[object, Term] = {}
    for term in terms:
        marked = _marked_below(term)
        key = tuple(info.serial for info in marked[0].operands) if marked else term
        earlier = groups.get(key)
        groups[key] = replace(earlier, edges=earlier.edges + term.edges) if earlier else term
    return list(groups.values())


def _is_nothing(term: Term, terms: list[Term], *, is_distance: bool) -> bool:
    """Whether the term's gradient cancels. `x - x.detach()` is zero too, and is there for its gradient."""
    if not any(bool(torch.as_tensor(edge.weight)) for edge in term.edges):
        return False
    if (own := _size(term)) is None or (own == 0 and is_distance):
        return own is not None
    is_coarse = any(edge.total.dtype in SIXTEEN_BITS for edge in term.edges)
    others = max(filter(None, (_size(other) for other in terms if other is not term)), default=0.0)
    value = min(float(edge.total.abs()) for edge in term.edges)
    share = NOTHING_IN_16_BITS if is_coarse else NOTHING
    return own < share * others and value < share


def _size(term: Term) -> float | None:
    share = gradient_size(term.edges, lambda leaf: True)
    return None if share is None else max(share)
