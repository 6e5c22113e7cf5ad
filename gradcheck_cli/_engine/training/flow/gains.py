"""By how much each node of a backward pass shrinks or enlarges the gradient."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...compat import node_names, torch_private
from ...compat.torch_nodes import LEAF_NODE, Node, node_kind
from ...trace.graph import BackwardPass
from ...trace.layers import Layer, Route, Stage
from ...util.tensors import is_readable
from ..gradients import numbers
from ..own_errors import OwnErrors

MAX_NODES = 50_000
UNDERFLOWING = 1e-7  # a typical element: under two of float16's smallest steps, so rounding has taken much of it
NEARLY = 1e-5  # one of this size can turn to zeros in one more op


class _Sent(NamedTuple):
    """The gradient that a node sent along one edge."""

    node: Node
    child: Node
    norm: Tensor
    elements: int
    dtype: torch.dtype


class Gains:
    """Listens to one pass. `finish` waits for the device once, and after it the other methods may be used."""

    def __init__(self, graph: BackwardPass, errors: OwnErrors, stage_of: Callable[[Node], Stage]) -> None:
        self._graph, self._stage_of = graph, stage_of
        self._sent: list[_Sent] = []
        self._sizes: dict[Node, float] = {}  # of the largest gradient that came to each node
        self._senders: dict[Node, Node] = {}  # of that one
        self.underflow: tuple[Stage, float] | None = None
        if len(graph.notes) <= MAX_NODES:
            graph.hear_gradients = errors.guarded(self._after)

    def _after(self, node: Node, gradients: Sequence[Tensor | None]) -> None:
        for (child, _), gradient in zip(node.next_functions, gradients, strict=False):
            if child is None or gradient is None or type(child) is LEAF_NODE or not _is_plain(gradient):
                continue
            norm = torch.linalg.vector_norm(gradient.detach(), dtype=torch.promote_types(gradient.dtype, torch.float32))
            self._sent.append(_Sent(node, child, norm, gradient.numel(), gradient.dtype))

    def close(self) -> None:
        self._graph.hear_gradients = None

    def finish(self) -> None:
        self.close()
        typical: dict[Node, float] = {}
        for sent, size in zip(self._sent, numbers([sent.norm for sent in self._sent]), strict=True):
            if not math.isfinite(size):
                continue
            element = size / math.sqrt(sent.elements)
            if size >= self._sizes.get(sent.child, 0.0):
                self._sizes[sent.child], self._senders[sent.child], typical[sent.child] = size, sent.node, element
            if self.underflow is None and _underflows(sent, element, typical.get(sent.node, 0.0)):
                self.underflow = self._stage_of(sent.child), element or typical[sent.node]

    def routes(self, layer_of: Callable[[Node], Layer | None]) -> tuple[Route | None, Route | None]:
        """Return the ways to the layer that gets the least gradient, and to the one that gets the most."""
        layers = {node: size for node, size in self._sizes.items() if size and node_kind(node) in node_names.LAYERS}
        if not layers:
            return None, None
        weakest, strongest = (extreme(layers, key=layers.__getitem__) for extreme in (min, max))
        return self._route(weakest, layer_of(weakest), -1), self._route(strongest, layer_of(strongest), 1)

    def _route(self, end: Node, layer: Layer | None, direction: int) -> Route | None:
        chain = [end]
        while (sender := self._senders.get(chain[-1])) is not None and self._sizes.get(sender):
            chain.append(sender)
        while node_kind(chain[-1]) not in node_names.LAYERS:  # the loss only scales the gradient of all layers alike
            chain.pop()
        logs: dict[Stage, dict[object, float]] = defaultdict(lambda: defaultdict(float))
        for child, node in itertools.pairwise(chain):
            logs[self._stage_of(node)][self._graph.op(node)] += math.log(self._sizes[child] / self._sizes[node])
        if not logs:
            return None
        steepest = max(logs, key=lambda stage: direction * sum(logs[stage].values()))
        single = max((one for calls in logs.values() for one in calls.values()), key=lambda one: direction * one)
        gain, own = self._sizes[end] / self._sizes[chain[-1]], logs[steepest]
        return Route(layer, gain, steepest, len(own), math.exp(sum(own.values())), math.exp(single))


def _is_plain(gradient: Tensor) -> bool:
    is_plain = is_readable(gradient) and not torch_private.is_wrapper(gradient)
    return is_plain and gradient.element_size() > 1 and gradient.numel() > 0


def _underflows(sent: _Sent, element: float, given: float) -> bool:
    """`element` and `given` are the typical sizes of what the node sent and got. Zeros may have other causes."""
    if sent.dtype != torch.float16 or not given or element >= UNDERFLOWING:
        return False
    return element > 0 or given < NEARLY


def below_layers(graph: BackwardPass) -> set[Node]:
    """Return the nodes whose results go into a layer, sooner or later."""
    nodes = [node for node in graph.notes if node_kind(node) in node_names.LAYERS]
    below: set[Node] = set()
    for node in nodes:  # it grows as it is walked
        new = {child for child, _ in node.next_functions if child is not None} - below
        below |= new
        nodes += new
    return below
