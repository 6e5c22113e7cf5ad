"""The trainable tensors that a case uses without having been handed them, as through a closure or a global."""

import contextlib
from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from ..compat import torch_nodes
from ..compat.torch_nodes import Node
from ..trace.graph import node_of
from ..util.precision import DIFFERENCING
from ..util.tensors import is_dense
from .repeatable import Invocation, Raised, RepeatableCall


def reaches_others(invocation: Invocation, leaves: Iterable[Tensor]) -> bool:
    """Tell whether a backward pass, whose graph had these leaves, reached more than the call's own inputs."""
    own = set(map(id, invocation.leaves))
    return any(id(leaf) not in own for leaf in (*leaves, *_with_gradients(invocation)))


def other_leaves(subject: RepeatableCall) -> list[Tensor]:
    """Return the user's tensors that every call connects to its outputs, other than its inputs.

    Two calls tell them from a leaf that each makes afresh, and from one that lies behind a result of an earlier run.
    """
    try:
        with subject.entered() as invocation:
            earlier = _nodes(invocation.forward())
        with subject.entered() as invocation:
            outputs = invocation.forward()
            lasting = {id(tensor) for tensor in (*_leaves(earlier), *invocation.live)}
            stale = {node for node in _nodes(outputs) if node in earlier and not _is_leaf(node)}
            fresh = _nodes(outputs, stale)
            reached = [*_leaves(fresh), *_reached_in_backward(invocation, _leaves(earlier))]
    except Raised:
        return []
    own = set(map(id, invocation.leaves))
    users = {id(live): slot.tensor for slot, live in zip(subject.slots, invocation.live, strict=True)}
    chosen = {id(leaf): users.get(id(leaf), leaf) for leaf in reached if id(leaf) in lasting - own}
    found = [*chosen.values(), *_earlier_results(subject, fresh, own | chosen.keys())]
    return [leaf for leaf in found if is_dense(leaf) and leaf.dtype.to_real() in DIFFERENCING]


def _earlier_results(subject: RepeatableCall, fresh: Collection[Node], inputs: Collection[int]) -> list[Tensor]:
    """Return the tensors that were computed beforehand and that the call uses, such as `0.1 * leaf`.

    One that was computed from an input stays as it is: that it does not follow its input is the fault to find.
    """
    used = {child for node in fresh for child, _ in node.next_functions}
    results = (slot.tensor for slot in subject.inventory.results.values() if node_of(slot.tensor) in used)
    return [result for result in results if not any(id(leaf) in inputs for leaf in _leaves(_nodes([result])))]


def _reached_in_backward(invocation: Invocation, in_the_graph: Iterable[Tensor]) -> list[Tensor]:
    """Return the tensors that only a pass inside backward reaches, as that of a reentrant checkpoint does."""
    with contextlib.suppress(Raised):
        invocation.backward(invocation.outputs, [torch.ones_like(output) for output in invocation.outputs])
    known = set(map(id, in_the_graph))
    return [tensor for tensor in _with_gradients(invocation) if id(tensor) not in known]


def _with_gradients(invocation: Invocation) -> list[Tensor]:
    return [tensor for tensor in invocation.live if tensor.is_leaf and tensor.grad is not None]


def _nodes(outputs: Iterable[Tensor], avoided: Collection[Node] = ()) -> dict[Node, None]:
    """Return the nodes below the outputs, in a fixed order, without passing through the avoided ones."""
    found: dict[Node, None] = {}
    pending = [node_of(output) for output in outputs]
    while pending:
        if (node := pending.pop()) is not None and node not in found and node not in avoided:
            found[node] = None
            pending += [child for child, _ in node.next_functions]
    return found


def _is_leaf(node: Node) -> bool:
    return type(node) is torch_nodes.LEAF_NODE


def _leaves(nodes: Iterable[Node]) -> list[Tensor]:
    return [node.variable for node in nodes if _is_leaf(node)]
