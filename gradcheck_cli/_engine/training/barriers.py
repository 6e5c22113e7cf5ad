"""The ops of a graph that no gradient can pass, and the leaves that can be reached only through them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from ..compat import op_names, torch_private
from ..compat.torch_private import LEAF_NODE, Node, node_kind, output_shape, saved_setting
from ..messages.untrained import Barrier
from ..trace.facts import Cut
from ..trace.graph import BackwardPass
from ..util.source import Site
from ..util.tensors import is_readable

_FLAT = {"Round", "Floor", "Ceil", "Trunc", "Sign", "Bernoulli", "Poisson", "Normal"}
_SOFTMAXES = {"Softmax", "LogSoftmax", "SafeSoftmax"}
_PRODUCTS = {"Mul": (0, 1), "Mm": (0, 1), "Bmm": (0, 1), "Addmm": (1, 2), "Convolution": (0, 1)}  # the factors' edges
_KEEPING_ZERO = {
    *("T", "Transpose", "View", "UnsafeView", "Expand", "Permute", "ToCopy"),
    *("Tanh", "Relu", "LeakyRelu", "Gelu", "Silu"),
}


class Blocked(NamedTuple):
    barrier: Barrier
    op: str
    site: Site | None

    @classmethod
    def at_choice(cls, cut: Cut) -> "Blocked":
        is_comparison = cut.op.strip("_") in ("gt", "ge", "lt", "le", "eq", "ne")
        return cls(Barrier.DISCRETE, "a comparison" if is_comparison else op_names.spelled(cut.op), cut.site)


def stopped_leaves(outermost: BackwardPass, leaves: Sequence[Tensor]) -> dict[int, Blocked]:
    """Those of `leaves`, whose gradients are zero, that every path from the loss meets a barrier before. By id."""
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
    """Behind a fused kernel that normalises a single element, the gradient is zero only up to rounding. By id."""
    if not any(_fuses_single(node) for graph in (outermost, *outermost.inner) for node in graph.notes):
        return set()
    return {key for key, stop in stopped_leaves(outermost, leaves).items() if stop.barrier is Barrier.SINGLE}


def _leaves_below(
    start: Iterable[Node], graph: BackwardPass | None, all_zero: set[int], barred: list[tuple[Node, Blocked]]
) -> set[int]:
    """With a `graph`, it stops at each barrier and adds what lies behind that to `barred`."""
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
    kind = node_kind(node)
    if kind in _FLAT or (kind == "Div" and saved_setting(node, "rounding_mode")):
        return Barrier.FLAT
    if kind in _SOFTMAXES and (output_shape(node) or (1,))[saved_setting(node, "dim")] == 1:
        return Barrier.SINGLE
    if edge < 2 and _fuses_single(node):
        return Barrier.SINGLE
    if kind in ("Clamp", "ClampMin", "ClampMax", "Hardtanh") and _is_outside(node):
        return Barrier.OUTSIDE
    if all_zero and edge in (factors := _PRODUCTS.get(kind, ())):
        other = node.next_functions[sum(factors) - edge][0]
        return Barrier.ZEROS if _is_zero(other, all_zero, depth=8) else None
    return None


def _fuses_single(node: Node) -> bool:
    """Attention over one key, or a layer norm over one feature. Neither depends on its first two arguments."""
    kind = node_kind(node)
    if kind.startswith("ScaledDotProduct"):
        keys, number = node.next_functions[1]
        return keys is not None and output_shape(keys, number)[-2] == 1
    return kind == "NativeLayerNorm" and set(saved_setting(node, "normalized_shape")) == {1}


def _is_outside(node: Node) -> bool:
    """Only for the clamp of a parameter itself: what else is clamped depends on the data."""
    child = node.next_functions[0][0]
    low, high = (
        next(
            (bound for name in (side, f"{side}_val") if (bound := torch_private.saved_number(node, name)) is not None),
            None,
        )
        for side in ("min", "max")
    )
    if type(child) is not LEAF_NODE or not is_readable(child.variable) or (low is None and high is None):
        return False
    return bool((child.variable.detach().clamp(low, high) != child.variable).all())


def _is_zero(node: Node, all_zero: set[int], depth: int) -> bool:
    """Whether the result of the node's op is zero because one of these leaves is."""
    if node is None or not depth:
        return False
    if type(node) is LEAF_NODE:
        return id(node.variable) in all_zero
    kind, children = node_kind(node), [child for child, _ in node.next_functions]
    if kind == "Addmm":  # the bias, then the factors
        bias, *rest = (_is_zero(child, all_zero, depth - 1) for child in children)
        return bias and any(rest)
    factors = children[:1] if kind in _KEEPING_ZERO else children if kind in ("Mul", "Mm", "Bmm") else ()
    return any(_is_zero(child, all_zero, depth - 1) for child in factors)
