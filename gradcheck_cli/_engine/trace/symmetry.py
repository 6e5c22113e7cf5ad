"""Whether the program can move a matrix that it has computed in symmetric directions only.

An antisymmetric gradient is sent back through the matrix's graph. If it cancels on the way, as it does behind
`x @ x.T`, no change of the program's leaves can make the matrix asymmetric. Nodes are called directly, which runs no
hook and frees nothing.
"""

from collections import Counter

import numpy as np
import torch
from torch import Tensor

from ..compat import torch_nodes
from ..compat.torch_nodes import Node
from ..util.pieces import is_large
from ..util.precision import loose_tolerance
from ..util.tensors import is_inexact, is_readable
from .graph import node_of

SYMMETRY_TOLERANCE = 1e-5  # of the largest element: a float32 product that is summed in two orders differs by less

# By the number of a node's output: the antisymmetric gradient, and two general ones that show what would not cancel.
_Arrivals = dict[int, list[Tensor]]


def is_symmetric(value: Tensor) -> bool:
    if value.dim() < 2 or not value.shape[-1] == value.shape[-2] > 1 or not is_inexact(value) or not value.numel():
        return False
    if is_large([value]) and not value.is_complex():  # one row is enough to show that most are not
        low, high = value.aminmax()
        if (value[..., 0, :] - value[..., :, 0]).abs().max() > SYMMETRY_TOLERANCE * high.maximum(-low):
            return False
    return bool((value - value.mH).abs().max() <= SYMMETRY_TOLERANCE * value.abs().max())


def stays_symmetric(matrix: Tensor) -> bool | None:
    """Tell whether every change of the leaves keeps this symmetric matrix so. None if its graph cannot be followed."""
    if (root := node_of(matrix)) is None:
        return False
    rng = np.random.default_rng(0)
    first, *general = (torch.from_numpy(rng.normal(size=tuple(matrix.shape))).to(matrix.detach()) for _ in range(3))
    pending: dict[Node, _Arrivals] = {root: {matrix.output_nr: [first - first.mH, *general]}}
    waiting, ready = _consumers(root), [root]
    with torch.no_grad():
        while pending:
            node = ready.pop()
            arrivals = pending.pop(node, None)
            if arrivals is not None and not _has_cancelled(arrivals):
                if type(node) is torch_nodes.LEAF_NODE:
                    return False
                if not _pass_on(node, arrivals, pending):
                    return None
            for child in _children(node):
                waiting[child] -= 1
                if not waiting[child]:
                    ready.append(child)
    return True


def _children(node: Node) -> list[Node]:
    return [child for child, _ in node.next_functions if child is not None]


def _consumers(root: Node) -> Counter[Node]:
    """Count the edges into each node below the root."""
    counts: Counter[Node] = Counter()
    nodes = [root]
    for node in nodes:  # it grows as it is walked
        for child in _children(node):
            if not counts[child]:
                nodes.append(child)
            counts[child] += 1
    return counts


def _has_cancelled(arrivals: _Arrivals) -> bool:
    """Tell whether the antisymmetric gradient is gone while the general ones are not, as behind a zero factor."""
    for antisymmetric, *general in arrivals.values():
        size = max(float(gradient.norm()) for gradient in general)
        if not float(antisymmetric.norm()) < loose_tolerance(antisymmetric.dtype.to_real()) * size:
            return False
    return True


def _pass_on(node: Node, arrivals: _Arrivals, pending: dict[Node, _Arrivals]) -> bool:
    """Send the gradients through a node of torch's own. Returns whether that was possible."""
    outputs = range(torch_nodes.output_count(node))
    try:
        if not torch_nodes.can_be_called(node):
            return False
        results = [node(*(arrivals[n][k] if n in arrivals else None for n in outputs)) for k in range(3)]
    except RuntimeError:  # what it saved has been freed or overwritten
        return False
    edges = zip(*(result if isinstance(result, tuple) else (result,) for result in results), strict=True)
    for (child, number), gradients in zip(node.next_functions, edges, strict=True):
        if child is None or gradients[0] is None:
            continue
        if not is_readable(gradients[0]):
            return False
        summed = [gradient.sum_to_size(torch_nodes.output_shape(child, number)) for gradient in gradients]
        earlier = pending.setdefault(child, {}).get(number)
        pending[child][number] = [a + b for a, b in zip(earlier, summed, strict=True)] if earlier else summed
    return True
