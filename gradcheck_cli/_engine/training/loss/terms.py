"""Splitting a loss into the terms that the user added up, as the ops that add and scale them run."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ...compat import node_names, op_names, torch_nodes, torch_private
from ...compat.torch_nodes import LEAF_NODE, Node
from ...trace.dependence import kind_of_cut
from ...trace.facts import Cut, Op, TensorInfo
from ...trace.graph import NodeNote, node_of, note_of
from ...trace.ledger import Ledger
from ...util import source
from ...util.source import Site
from ...util.tensors import is_readable
from ...util.trees import tensors_in
from .cut_values import cuts_of, note_uses, own_cuts
from .names import name_at, operand_texts

MAX_TERMS = 32  # of each kind. Beyond that, a sum counts as one term
MAX_PARTS = 256  # that one line adds, as a loop over time steps does
MAX_WEIGHT_NODES = 16  # in the graph of a learned weight
MAX_AFFINE_OPS = 4  # between a value and its detached copy
_PRODUCTS = {"mul", "mul_", "__rmul__"}
# These leave the value of a loss as it is.
_COPIES = {"clone", "contiguous", "view", "reshape", "flatten", "unsqueeze", "double", "type_as", "cpu", "cuda"}
_AFFINE_NODES = {"Add", "Sub", "Rsub", "Neg", "Mul", "Div", "Mean", "Sum", *node_names.COPIES}


class Edge(NamedTuple):
    """A tensor of the graph that is added to the loss."""

    node: Node
    number: int  # among the node's results
    total: Tensor  # of its elements
    weight: float | Tensor = 1.0  # of each of those in the loss


@dataclass(frozen=True, eq=False)
class Term:
    name: str
    made_at: Site | None
    added_at: Site | None
    edges: tuple[Edge, ...] = ()  # none for a constant
    cuts: tuple[Cut, ...] = ()  # of this round. For a constant, those that keep it out of the graph, the latest first
    beside: tuple[Cut, ...] = ()  # a constant's other cuts, which may do so too
    originals: tuple[NodeNote | None, ...] = ()  # of the value that a constant is a mere copy of: see `_affine_chain`
    has_learned_weight: bool = False  # a constant that one multiplies

    @property
    def key(self) -> tuple[object, ...]:
        return self.name, self.made_at, self.added_at


@dataclass(frozen=True)
class _Sum:
    attached: tuple[Term, ...] = ()  # none if the tensor counts as one term
    constants: tuple[Term, ...] = ()


@dataclass(frozen=True)
class _Operand:
    """What an op was given, as it was before the op could write to it."""

    info: TensorInfo
    is_live: bool
    node: Node | None
    edge: Edge | None  # if it is small enough to be a term
    known: _Sum = field(default_factory=_Sum)
    originals: tuple[NodeNote | None, ...] = ()
    is_weighted: bool = False  # a constant that has just been multiplied by a number


class TermTracker:
    """Knows the terms of each live tensor that is a sum. Only ops of rounds that are traced in full reach it."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._sums, self._originals, self._weighted, self._revived = (WeakIdKeyDictionary() for _ in range(4))
        self._running: dict[int, tuple[list[_Operand], Sequence[Any]]] = {}  # by the op's serial
        self._attached: dict[int, list[bool]] = {}

    def terms_of(self, loss: Tensor) -> tuple[Term, ...]:
        """Return the terms of a loss, which is its own one term if it is no sum."""
        known: _Sum = self._sums.get(loss, _Sum())
        return (*(known.attached or self.whole(loss)), *known.constants)

    def whole(self, loss: Tensor) -> tuple[Term, ...]:
        operand = self._operand(loss, self._ledger.fact(loss), is_added=True)
        return self._as_term(operand, name_at(operand.info.provenance.site) or "loss", None) if operand.edge else ()

    def before_op(self, op: Op, args: Sequence[Any], kwargs: Any) -> None:
        if not op.is_recorded:
            return
        tensors = tensors_in(args, kwargs)
        self._attached, self._running = {op.serial: [tensor.requires_grad for tensor in tensors]}, {}
        is_added, is_detached = op.name in op_names.SUMS, op.name in op_names.DETACHES
        if is_added or is_detached or op.name in op_names.SCALINGS or op.name in _COPIES:
            pairs = zip(tensors, op.operands, strict=True)
            self._running[op.serial] = [self._operand(*pair, is_added=is_added) for pair in pairs], args

    def after_op(self, op: Op, results: Sequence[Tensor]) -> None:
        if (attached := self._attached.pop(op.serial, None)) is None:
            return
        operands, args = self._running.pop(op.serial, ([], ()))
        for result in results if op.writes else ():
            for table in (self._sums, self._originals, self._weighted, self._revived):
                table.pop(result, None)
        if operands and len(results) == 1:
            self._follow(op, operands, args, results[0])
        if any(attached) and op.name not in op_names.DETACHES:
            pairs = list(zip(op.operands, attached, strict=True))
            note_uses(op, [info for info, flag in pairs if flag], [info for info, flag in pairs if not flag])

    def _operand(self, tensor: Tensor, info: TensorInfo, *, is_added: bool) -> _Operand:
        if self._is_revived(tensor, info):
            return _Operand(info, False, None, None)
        node, edge = node_of(tensor), None
        is_plain = is_readable(tensor) and tensor.is_floating_point() and not torch_private.is_wrapper(tensor)
        if is_added and node is not None and is_plain and (tensor.dim() <= 2 or tensor.numel() == 1):
            edge = Edge(node, tensor.output_nr, tensor.detach().sum())
        known, originals = self._sums.get(tensor, _Sum()), self._originals.get(tensor, ())
        return _Operand(info, tensor.requires_grad, node, edge, known, originals, tensor in self._weighted)

    def _is_revived(self, tensor: Tensor, info: TensorInfo) -> bool:
        """Whether it is a cut number that was only told to require grad again, or a multiple of one."""
        if not tensor.requires_grad or math.prod(info.shape) != 1:
            return False
        if tensor.is_leaf and not isinstance(tensor, nn.Parameter):
            return any(cut.round == self._ledger.dependence.round for cut in cuts_of(info))
        return tensor in self._revived

    def _follow(self, op: Op, operands: Sequence[_Operand], args: Sequence[Any], result: Tensor) -> None:
        if not result.requires_grad:
            originals = _affine_chain(operands[0].node) if op.name in op_names.DETACHES else ()
            if originals := originals or next(filter(None, (one.originals for one in operands)), ()):
                self._originals[result] = originals
            if op.name in _PRODUCTS and len(operands) == 1:
                self._weighted[result] = True
        elif op.name in op_names.DETACHES:  # which makes a parameter
            return
        elif not any(one.is_live for one in operands):
            self._revived[result] = True
        else:
            known = self._added(op, operands) if op.name in op_names.SUMS else self._scaled(op, operands, args)
            if known.attached or known.constants:
                self._sums[result] = known

    def _added(self, op: Op, operands: Sequence[_Operand]) -> _Sum:
        live = [one.info for one in operands if one.is_live]
        is_split = all(one.edge or not one.is_live for one in operands) and source.called_by_user()
        is_split = is_split and len({math.prod(one.info.shape) for one in operands}) == 1
        has_names = len(operands) > 1 and (is_split or any(cuts_of(one.info) for one in operands if not one.is_live))
        texts = operand_texts(len(operands)) if has_names else [None] * len(operands)
        attached: list[Term] = []
        constants = [term for one in operands if one.is_live for term in one.known.constants]
        for place, (one, text) in enumerate(zip(operands, texts, strict=True)):
            is_subtracted = place == 0 if op.name == "__rsub__" else place == 1 and "sub" in op.name
            if not one.is_live:
                constants += self._constant(op, one, live, text)
            elif is_split or len(operands) == 1:
                own = one.known.attached or (self._as_term(one, text, op.site) if len(operands) > 1 else ())
                attached += _times(own, -1.0) if is_subtracted else own
        if op.returning and math.prod(live[0].shape) == 1:
            constants += self._cut_term(op.returning, live, Term("a number", op.returning[-1].site, op.site))
        # A loop that adds at one line again and again must not push out the terms of the others.
        distinct = {(term.added_at, *map(kind_of_cut, term.cuts)): term for term in constants}
        return _Sum(_merged(attached), tuple(distinct.values())[-MAX_TERMS:])

    def _as_term(self, operand: _Operand, text: str | None, added_at: Site | None) -> tuple[Term, ...]:
        assert operand.edge is not None
        lineage, made_at = operand.info.lineage, operand.info.provenance.site
        cuts = (cut for cut in (*lineage.cuts, *lineage.choices) if cut.round == self._ledger.dependence.round)
        return (Term(_name(text, made_at, added_at), made_at, added_at, (operand.edge,), tuple(cuts)),)

    def _constant(self, op: Op, operand: _Operand, live: Sequence[TensorInfo], text: str | None) -> tuple[Term, ...]:
        info, cuts = operand.info, cuts_of(operand.info)
        latest = next(own_cuts(cuts, live, self._ledger.dependence.round), None)
        if latest and any(other.serial in latest.cause.made_from for other in live):  # as in `x + (y - x).detach()`
            latest.usage.straight_through = True
            return ()
        if math.prod(info.shape) > 1 and "add" not in op.name and not operand.is_weighted:
            return ()  # between tensors, a plain subtraction takes off a target
        made_at = info.provenance.site
        return self._cut_term(
            cuts, live, Term(_name(text, made_at, op.site), made_at, op.site, originals=operand.originals)
        )

    def _cut_term(self, cuts: Sequence[Cut], live: Sequence[TensorInfo], term: Term) -> tuple[Term, ...]:
        """Return a constant with its cuts filled in, or nothing if none of them is its own."""
        this_round = self._ledger.dependence.round
        own = tuple(own_cuts(cuts, live, this_round))
        # A cut value that has met the graph again is a target inside the term, and not what keeps it out.
        loose = (cut for cut in reversed(cuts) if cut.round == this_round and not cut.usage.rejoined)
        beside = tuple(cut for cut in loose if not (cut.cause.by_design or cut.cause.discrete))
        return (replace(term, cuts=own, beside=beside),) if own else ()

    def _scaled(self, op: Op, operands: Sequence[_Operand], args: Sequence[Any]) -> _Sum:
        if op.name not in _PRODUCTS | op_names.QUOTIENTS:
            first, size = operands[0], math.prod(operands[0].info.shape)
            if (op.name in _COPIES and size > 1) or not first.is_live:
                return _Sum()
            number = -1.0 if op.name == "neg" else 1.0
            if op.name == "mean":
                number = math.prod(op.results[0].shape) / max(size, 1)
            return replace(first.known, attached=_times(first.known.attached, number))
        carrier = next((one for one in operands if one.known != _Sum()), None)
        others = [one for one in operands if one is not carrier]
        if carrier is None:
            return self._weighed(op, operands)
        if any(one.is_live and not (_is_bare(one.node) or one.known != _Sum()) for one in others):
            return _Sum()
        constants = (*carrier.known.constants, *(term for one in others for term in one.known.constants))
        factor = _factor(op, args, operands.index(carrier))
        return _Sum(() if factor is None else _times(carrier.known.attached, factor), constants)

    def _weighed(self, op: Op, operands: Sequence[_Operand]) -> _Sum:
        """Return the constant that a learned weight multiplies, if that is what the op does."""
        weights, constants = ([one for one in operands if one.is_live is flag] for flag in (True, False))
        if len(constants) != 1 or math.prod(constants[0].info.shape) > 1 or not cuts_of(constants[0].info):
            return _Sum()
        if not _is_bare(weights[0].node) or (op.name in op_names.QUOTIENTS and operands[0] is weights[0]):
            return _Sum()
        terms = self._constant(op, constants[0], [weights[0].info], operand_texts(2)[operands.index(constants[0])])
        return _Sum((), tuple(replace(term, has_learned_weight=True) for term in terms))


def _name(text: str | None, made_at: Site | None, added_at: Site | None) -> str:
    """Return the operand's source. A running total says nothing by its name, and goes by the line that made it."""
    total = name_at(added_at)
    if text and text != total:
        return text
    if (name := name_at(made_at)) and name != total:
        return name
    return f"line {made_at.line}" if made_at else "a term"


def _factor(op: Op, args: Sequence[Any], place: int) -> float | Tensor | None:
    """Return the one number by which an op multiplies its operand at that place among the tensors, if there is one."""
    if len(args) != 2 or (place and op.name in op_names.QUOTIENTS):
        return None
    factor = args[0] if place or not isinstance(args[0], Tensor) else args[1]
    if isinstance(factor, Tensor):
        if factor.numel() != 1 or not is_readable(factor) or torch_private.is_wrapper(factor) or factor.is_complex():
            return None
        factor = factor.detach().reshape(()).clone()
    elif not isinstance(factor, int | float) or not factor:
        return 0.0 if factor == 0 else None
    result: float | Tensor = 1 / factor if op.name in op_names.QUOTIENTS else factor
    return result


def _times(terms: Iterable[Term], factor: float | Tensor) -> tuple[Term, ...]:
    return tuple(
        replace(term, edges=tuple(edge._replace(weight=edge.weight * factor) for edge in term.edges)) for term in terms
    )


def _merged(terms: Iterable[Term]) -> tuple[Term, ...]:
    """Join the terms that one line adds again and again. Nothing is returned for a sum that counts as one term."""
    by_key: dict[object, Term] = {}
    for term in terms:
        if earlier := by_key.get(term.key):
            term = replace(term, edges=earlier.edges + term.edges)
        by_key[term.key] = term
    is_useful = 1 < len(by_key) <= MAX_TERMS and all(len(term.edges) <= MAX_PARTS for term in by_key.values())
    return tuple(by_key.values()) if is_useful else ()


def _is_bare(node: Node | None) -> bool:
    """Whether a value is made from a few scalar or vector parameters, and from no layer's work on the data."""
    nodes = [node] if node is not None else []
    for one in nodes:  # it grows as it is walked
        is_matrix = type(one) is LEAF_NODE and one.variable.dim() > 1
        if is_matrix or len(nodes) > MAX_WEIGHT_NODES or torch_nodes.node_kind(one) in node_names.LAYERS:
            return False
        nodes += [child for child, _ in one.next_functions if child is not None]
    return True


def _affine_chain(node: Node | None) -> tuple[NodeNote | None, ...]:
    """Return the note of a value, and those of the values that it only shifts, scales or averages.

    Their nodes would keep the graph alive for as long as the copy is.
    """
    chain = [node] if node is not None else []
    while chain and len(chain) <= MAX_AFFINE_OPS and torch_nodes.node_kind(chain[-1]) in _AFFINE_NODES:
        below = [child for child, _ in chain[-1].next_functions if child is not None]
        if len(below) != 1:
            break
        chain += below
    return tuple(map(note_of, chain))
