"""The ops of a graph that no gradient can pass, and the leaves that can be reached only through them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from ..compat import node_names, op_names, torch_nodes
from ..compat.torch_nodes import LEAF_NODE, Node, node_kind, output_shape, saved_setting
from ..messages.untrained import Barrier
from ..trace.facts import Cut
from ..trace.graph import BackwardPass
from ..util.source import Site
from ..util.tensors import is_readable

MAX_ZERO_DEPTH = 8  # ops between a leaf that is all zero and the factor that it makes zero


class Blocked(NamedTuple):
    barrier: Barrier
    op: str
    site: Site | None

    @classmethod
    def at_choice(cls, cut: Cut) -> "Blocked":
        is_comparison = cut.op.strip("_") in ("gt", "ge", "lt", "le", "eq", "ne")
        return cls(Barrier.DISCRETE, "a comparison" if is_comparison else op_names.spelled(cut.op), cut.site)


def stopped_leaves(outermost: BackwardPass, leaves: Sequence[Tensor]) -> dict[int, Blocked]:
    """Find the leaves that every path from the loss meets a barrier before, and return the barriers by their ids.

    The gradients of `leaves` are known to be zero.
    """
    stops: dict[int, Blocked] = {}
    open_leaves: set[int] = set()
    all_zero = {id(leaf) for leaf in leaves if is_readable(leaf) and not leaf.any()}
    for graph in (outermost, *outermost.inner):
        barred: list[tuple[Node, Blocked]] = []
        open_leaves |= _leaves_below(
            [node for node in graph.notes if node not in graph.consumers], graph, all_zero, barred
        )
        for node, stop in barred:
            stops = dict.fromkeys(_leaves_below([node], None, set(), []), stop) | stops
    # A zero factor is a lasting barrier only if it is stuck behind one too, and not while a loss is switched off.
    stuck = {key: stop for key, stop in stops.items() if key not in open_leaves}
    if all_zero <= stuck.keys() or not any(stop.barrier is Barrier.ZEROS for stop in stuck.values()):
        return stuck
    return stopped_leaves(outermost, [leaf for leaf in leaves if id(leaf) in stuck])


def only_rounding(outermost: BackwardPass, leaves: Sequence[Tensor]) -> set[int]:
    """Return the ids of the leaves whose gradients are nothing but rounding noise.

    Behind a fused kernel that normalises a single element, the gradient is zero only up to rounding.
    """
    if not any(_fuses_single(node) for graph in (outermost, *outermost.inner) for node in graph.notes):
        return set()
    return {key for key, stop in stopped_leaves(outermost, leaves).items() if stop.barrier is Barrier.SINGLE}


def _leaves_below(
    start: Iterable[Node], graph: BackwardPass | None, all_zero: set[int], barred: list[tuple[Node, Blocked]]
) -> set[int]:
    """Return the ids of the leaves that can be reached from these nodes.

    With a `graph`, it stops at each barrier and adds what lies behind that to `barred`.
    """
    pending, leaves = list(start), set()
    seen = set(pending)
    while pending:
        if type(node := pending.pop()) is LEAF_NODE:
            leaves.add(id(node.variable))
            continue
        for edge, (child, _) in enumerate(node.next_functions):
            if child is None or child in seen:
                continue
            if graph and (barrier := _barrier(node, edge, all_zero)):
                op = graph.op(node)
                barred.append(
                    (child, Blocked(barrier, op.label if op else node_kind(node), op.site if op else graph.site))
                )
            else:
                seen.add(child)
                pending.append(child)
    return leaves


def _barrier(node: Node, edge: int, all_zero: set[int]) -> Barrier | None:
    """Return why the node sends no gradient along that edge, or None if it may send one."""
    kind = node_kind(node)
    if kind in node_names.FLAT or (kind == node_names.DIVISION and saved_setting(node, "rounding_mode")):
        return Barrier.FLAT
    if kind in node_names.SOFTMAXES and (output_shape(node) or (1,))[saved_setting(node, "dim")] == 1:
        return Barrier.SINGLE
    if edge < 2 and _fuses_single(node):
        return Barrier.SINGLE
    if kind in node_names.CLAMPS and _is_outside(node):
        return Barrier.OUTSIDE
    factors = node_names.FACTOR_EDGES.get(kind, ())
    if all_zero and edge in factors and len(node.next_functions) > max(factors):  # a product with a number has one edge
        other = node.next_functions[sum(factors) - edge][0]
        return Barrier.ZEROS if _is_zero(other, all_zero, MAX_ZERO_DEPTH) else None
    return None


def _fuses_single(node: Node) -> bool:
    """Whether the node is attention over one key, or a layer norm over one feature.

    Neither depends on its first two arguments.
    """
    kind = node_kind(node)
    if kind.startswith(node_names.ATTENTION_PREFIX):
        keys, number = node.next_functions[1]
        return keys is not None and output_shape(keys, number)[-2] == 1
    return kind == node_names.LAYER_NORM and set(saved_setting(node, "normalized_shape")) == {1}


def _is_outside(node: Node) -> bool:
    """Whether the node clamps a leaf whose elements all lie outside the bounds.

    Only a leaf counts, since what else is clamped depends on the data.
    """
    child = node.next_functions[0][0]
    low, high = _bound(node, "min"), _bound(node, "max")
    if type(child) is not LEAF_NODE or not is_readable(child.variable) or (low is None and high is None):
        return False
    return bool((child.variable.detach().clamp(low, high) != child.variable).all())


def _bound(node: Node, side: str) -> float | None:
    """Return the `min` or `max` of a clamp, which hardtanh calls `min_val` and `max_val`."""
    bound = torch_nodes.saved_number(node, side)
    return torch_nodes.saved_number(node, f"{side}_val") if bound is None else bound


def _is_zero(node: Node, all_zero: set[int], depth: int) -> bool:
    """Whether the result of the node's op is zero because one of these leaves is."""
    if node is None or not depth:
        return False
    if type(node) is LEAF_NODE:
        return id(node.variable) in all_zero
    kind, children = node_kind(node), [child for child, _ in node.next_functions]
    if kind == node_names.ADDMM:  # the bias, then the factors
        bias, *rest = (_is_zero(child, all_zero, depth - 1) for child in children)
        return bias and any(rest)
    if kind in node_names.KEEPING_ZERO:
        return _is_zero(children[0], all_zero, depth - 1)
    return kind in node_names.PLAIN_PRODUCTS and any(_is_zero(child, all_zero, depth - 1) for child in children)
