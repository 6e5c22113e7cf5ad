"""The gradient of one term alone, from calling the graph's built-in nodes directly.

That runs no hook, frees nothing and touches no `.grad`, as a second backward pass of autograd's would.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...compat import torch_nodes
from ...compat.torch_nodes import LEAF_NODE, Node
from ..gradients import sizes
from .terms import Edge

Gradients = dict[int, Tensor]  # by the result of a node's op


class Share(NamedTuple):
    at_leaves: float  # the norm of the gradient that has reached the leaves
    on_the_way: float  # and that of what waits at nodes which only the real pass may run


def gradient_size(edges: Sequence[Edge], counts: Callable[[Tensor], bool]) -> Share | None:
    """Return the size of a term's gradient at the leaves that count, or None if a node refuses to be called."""
    waiting, pending = _consumers(edge.node for edge in edges), dict[Node, Gradients]()
    for edge in edges:
        shape, dtype = torch_nodes.input_template(edge.node, edge.number)
        ones = torch.ones(shape, dtype=dtype, device=edge.total.device)
        _add(pending.setdefault(edge.node, {}), edge.number, (ones * edge.weight).to(dtype))
    ready, arrived, stuck = [node for node in pending if not waiting[node]], list[Tensor](), list[Tensor]()
    while ready:
        node = ready.pop()
        given = pending.pop(node, {})
        if type(node) is LEAF_NODE:
            arrived += [_norm(gradient) for gradient in given.values() if counts(node.variable)]
        elif given and not _may_call(node):
            stuck += map(_norm, given.values())
        elif given and not _pass_on(node, given, pending):
            return None
        for child in _children(node):
            waiting[child] -= 1
            if not waiting[child]:
                ready.append(child)
    return Share(*(math.hypot(*filter(None, sizes(norms))) for norms in (arrived, stuck)))


def _children(node: Node) -> list[Node]:
    return [child for child, _ in node.next_functions if child is not None]


def _consumers(roots: Iterable[Node]) -> Counter[Node]:
    """Count the edges into each node below the roots."""
    counts, nodes = Counter[Node](), list(dict.fromkeys(roots))
    seen = set(nodes)
    for node in nodes:  # it grows as it is walked
        for child in _children(node):
            counts[child] += 1
            if child not in seen:
                seen.add(child)
                nodes.append(child)
    return counts


def _may_call(node: Node) -> bool:
    """A write to a view wraps the op's own node, which may be a Function's and whose saved tensors it frees."""
    return torch_nodes.can_be_called(node) and "CopySlices" not in node.name()


def _pass_on(node: Node, given: Gradients, pending: dict[Node, Gradients]) -> bool:
    """Run a node, and hand its children their gradients as the engine would. False if that raises."""
    try:
        with torch.no_grad(), torch.autocast(next(iter(given.values())).device.type, enabled=False):
            result = node(*map(given.get, range(torch_nodes.output_count(node))))
        results = result if isinstance(result, tuple) else (result,)
        for (child, number), gradient in zip(node.next_functions, results, strict=True):
            if child is not None and gradient is not None:
                shape, dtype = torch_nodes.input_template(child, number)
                gradient = gradient if gradient.is_sparse else gradient.sum_to_size(shape)
                _add(pending.setdefault(child, {}), number, gradient.to(dtype))
    except (RuntimeError, TypeError, ValueError):  # the real pass will say so, if it is the graph's fault
        return False
    return True


def _add(gradients: Gradients, number: int, more: Tensor) -> None:
    gradients[number] = gradients[number] + more if number in gradients else more


def _norm(gradient: Tensor) -> Tensor:
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    norm: Tensor = torch.linalg.vector_norm(values, dtype=torch.promote_types(values.dtype, torch.float32))
    return norm
