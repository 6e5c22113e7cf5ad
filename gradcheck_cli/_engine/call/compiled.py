"""A subject under torch.compile: as a whole, up to some op, or around one Function."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from ..hooks import compiling
from ..hooks.compiling import Compiler, Graph
from ..util.source import Site
from ..util.tensors import is_readable, plain
from .repeatable import RepeatableCall


class GraphOp(NamedTuple):
    """One op of a captured graph."""

    label: str
    site: Site | None


@dataclass
class Captured:
    graphs: int = 0
    nodes: list[GraphOp] = field(default_factory=list)  # of all the graphs, in the order of their capture


def _ops(graph: Graph) -> list[Any]:
    calls = (node for node in graph.graph.nodes if node.op.startswith("call_"))
    return [node for node in calls if not _unpacks(node)]


def _unpacks(node: Any) -> bool:
    return node.target is operator.getitem and isinstance(node.args[0].meta.get("example_value"), tuple | list)


def _described(node: Any) -> GraphOp:
    return GraphOp(str(getattr(node.target, "__name__", node.target)), compiling.site_of_node(node))


@contextlib.contextmanager
def compiled(
    subject: RepeatableCall, compiler: Compiler, *, limit: int | None = None
) -> Iterator[tuple[RepeatableCall, Captured]]:
    """Yield the subject under torch.compile, and a record of the graphs that are captured.

    With `limit`, only that many ops go to the compiler, and the rest of the graphs run as they were captured.
    """
    captured = Captured()

    def counting(graph: Graph, inputs: list[Any]) -> Callable[..., Any]:
        ops, done = _ops(graph), len(captured.nodes)
        captured.graphs += 1
        captured.nodes += map(_described, ops)
        if limit is None or done + len(ops) <= limit:
            return compiler(graph, inputs)
        return _up_to(graph, inputs, ops[limit - done], compiler) if limit > done else graph.forward

    scope = functools.partial(compiling.compiling_with, counting)
    with compiling.clean_slate():
        other = subject.calling(compiling.compile_function(subject.fn, counting)).within(scope)
        yield replace(other, backward_scopes=(*other.backward_scopes, scope)), captured


def _up_to(graph: Graph, inputs: list[Any], first_left: Any, compiler: Compiler) -> Callable[..., Any]:
    """Compile the graph up to the node `first_left`, and return a function that interprets the rest.

    The head of the graph keeps all its inputs, since the compiler matches those with what the tracer has noted.
    """
    nodes = list(graph.graph.nodes)
    cut = nodes.index(first_left)
    before = [node for i, node in enumerate(nodes) if i < cut or node.op == "placeholder"]
    after = [node for node in nodes if node not in before]
    needed = [node for node in before if node.op.startswith("call_") and any(user in after for user in node.users)]
    head = torch.fx.Graph()
    copies: dict[Any, Any] = {}
    for node in before:
        copies[node] = head.node_copy(node, copies.__getitem__)
    head.output(tuple(copies[node] for node in needed))
    module = torch.fx.GraphModule(graph, head)
    module.meta.update(graph.meta)
    run_head = compiler(module, inputs)

    def run(*args: Any) -> Any:
        known = dict.fromkeys(node for node in before if node.op != "get_attr")
        known |= zip((node for node in nodes if node.op == "placeholder"), args, strict=True)
        known |= zip(needed, run_head(*args), strict=True)
        return torch.fx.Interpreter(graph).run(*args, initial_env=known)

    return run


def keeping_values(kept: list[tuple[GraphOp, Tensor]]) -> Compiler:
    """Return a compiler that runs each graph as it was captured, and keeps what each op returns."""

    class Keeper(torch.fx.Interpreter):
        def run_node(self, node: Any) -> Any:
            value = super().run_node(node)
            if node.op.startswith("call_") and isinstance(value, Tensor) and is_readable(value):
                kept.append((_described(node), plain(value).to("cpu", copy=True)))
            return value

    return lambda graph, inputs: Keeper(graph).run


def left_eager(cls: Any) -> contextlib.AbstractContextManager[Any]:
    """Keep the compiler from tracing a Function's forward.

    That breaks the graph, and autograd then runs its backward.
    """
    return mock.patch.object(cls, "forward", staticmethod(torch.compiler.disable(cls.forward)))
