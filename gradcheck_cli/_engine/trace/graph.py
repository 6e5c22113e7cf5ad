"""Watching one backward pass: which node is running, which forward line it belongs to, and where a NaN begins."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compat import op_names, torch_functions, torch_modes, torch_nodes, torch_transforms
from ..compat.bugs import OWN_CODE
from ..compat.torch_nodes import Node
from ..util.source import Site
from ..util.tensors import duplicate, is_dense
from ..util.trees import tensors_in
from .facts import Attribute, Cut, NonFiniteOrigin, Op, Phase, Sample, site_of
from .finite import Taints, is_bad

_KEY = "gradcheck_cli"


@dataclass(eq=False, slots=True)
class NodeNote:
    """Ties the nodes of an op to that op, and holds what happens to them later. It lives as long as they do."""

    op: Op
    sample: Sample | None = None  # until a backward pass takes it
    has_run: bool = False  # the backward of its Function
    freed: Site | bool = False  # the backward call that freed them
    detached: Cut | None = None
    attribute: Attribute | None = None  # where a module stored its result
    is_derivative: bool = False  # the nodes are those of its backward, recorded for a second derivative


class UnseenFunction(NamedTuple):
    """A Function, in C++ or in Python, whose forward call the trace did not see."""

    name: str
    used_at: Site | None
    cls: Any  # None if it is in C++


def node_of(tensor: Tensor) -> Node | None:
    try:
        return tensor.grad_fn
    except RuntimeError:  # a view that was made and then written to under no_grad
        return None


def attach(node: Node, note: NodeNote) -> None:
    node.metadata.setdefault(_KEY, note)


def tag(node: Node, name: str, site: Site | None, serial: int) -> None:
    """Tie a node to a skimmed op cheaply. Its `NodeNote` is made only if it is asked for."""
    node.metadata.setdefault(_KEY, (name, site, serial))


def note_of(node: Node) -> NodeNote | None:
    note: NodeNote | tuple[str, Site | None, int] | None = None if node is None else node.metadata.get(_KEY)
    if isinstance(note, tuple):
        name, site, serial = note
        note = node.metadata[_KEY] = NodeNote(Op(name, op_names.spelled(name), site, serial, Phase(), ()))
    return note


def op_of(node: Node) -> Op | None:
    return note.op if (note := note_of(node)) else None


class BackwardPass:
    """Watches one backward pass. Inside its `with` block, every node below `roots` has hooks."""

    def __init__(
        self,
        roots: Iterable[Tensor],
        taints: Taints,
        site: Site | None,
        *,
        frees: bool,
        inherited: NonFiniteOrigin | None,
    ) -> None:
        """`inherited` is the origin of a non-finite upstream gradient, for a pass that runs inside another."""
        self.site, self._taints, self._frees, self._inherited = site, taints, frees, inherited
        self.notes: dict[Node, NodeNote | None] = {}  # the inner nodes of a composite op share its note
        self.consumers: dict[Node, Node] = {}
        self.running: Node | None = None
        self.returned: tuple[Any, ...] | None = None  # by the running node, if it is a Function that has returned
        self.strided: tuple[int, ...] | None = None  # of its upstream gradient, if that is not contiguous
        self.sampled: dict[Node, Sample] = {}  # in the order in which backward reached them
        self.leaves: list[Tensor] = []
        self.nonfinite_leaves: list[tuple[Tensor, NonFiniteOrigin]] = []
        self.accumulates, self.is_inner = True, False  # into `.grad`; inside another pass
        self.inner: list[BackwardPass] = []  # those that its Functions ran, at any depth
        self.unseen_inside: list[UnseenFunction] = []  # of the passes that its Functions ran
        self.incoming: dict[Node, NonFiniteOrigin] = {}  # of each non-finite upstream gradient
        self.hear_gradients: Callable[[Node, Sequence[Tensor | None]], None] | None = None  # that each node sends
        self._ran: list[NodeNote] = []
        self._handles: list[Any] = []
        self._walk([root.grad_fn for root in roots if root.grad_fn is not None])

    def op(self, node: Node) -> Op | None:
        return note.op if (note := self.notes.get(node)) else None

    def has_own_op(self, node: Node) -> bool:
        """Whether the node gave the result of an op, and is not somewhere inside one."""
        return note_of(node) is not None

    def all_leaves(self) -> list[Tensor]:
        """Every leaf that this pass reaches, once, with those that only a pass inside it reaches."""
        return list({id(leaf): leaf for graph in (self, *self.inner) for leaf in graph.leaves}.values())

    def origin_of_upstream(self) -> NonFiniteOrigin | None:
        """Where a non-finite upstream gradient of the running node began. A root has it from the pass outside."""
        self._taints.deferred.settle()
        return self.incoming.get(self.running) or self._inherited

    def origin_of_results(self, upstream: Any) -> NonFiniteOrigin | None:
        """Where a NaN or an Inf began that `grad` has returned: behind the `upstream` that it was given, or in it."""
        if (given := next(filter(is_bad, tensors_in([upstream])), None)) is not None:
            return self._taints.of(given)
        return next(iter(self.incoming.values()), None)

    def _walk(self, pending: list[Node]) -> None:
        self.notes.update((node, note_of(node)) for node in pending)
        while pending:
            node = pending.pop()
            for child, _ in node.next_functions:
                if child is None or child in self.notes:
                    continue
                self.notes[child], self.consumers[child] = note_of(child) or self.notes[node], node
                if hasattr(child, "variable"):
                    self.leaves.append(child.variable)
                else:
                    pending.append(child)

    def __enter__(self) -> "BackwardPass":
        for node in self.notes:
            if not hasattr(node, "variable"):
                self._hook(node)
        return self

    def _hook(self, node: Node) -> None:
        self._handles.append(node.register_prehook(functools.partial(self._guarded, self.before_node, node)))
        self._handles.append(node.register_hook(functools.partial(self._guarded, self.after_node, node)))

    def __exit__(self, error_type: type | None, *_: object) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles.clear()
        if error_type is None:
            self._guarded(self._taints.deferred.settle)
            self.running = None
            if self._frees:
                for note in self._ran:
                    note.freed = note.freed or self.site or True

    @staticmethod
    def _guarded(hook: Any, *args: Any) -> None:
        with OWN_CODE, torch_modes.untraced():
            hook(*args)

    def before_node(self, node: Node, upstream: Sequence[Tensor | None]) -> None:
        self.running, self.returned = node, None
        if torch_nodes.function_of(node):
            self.strided = next(
                (t.stride() for t in upstream if t is not None and is_dense(t) and not t.is_contiguous()), None
            )
        if (note := self.notes[node]) is None:
            return
        self._ran.append(note)
        if (sample := note.sample) is None or note_of(node) is not note:
            return
        given = [None if n is None or n >= len(upstream) else upstream[n] for n in sample.call.output_numbers]
        if not any(tensor is not None and torch_transforms.is_transformed(tensor) for tensor in given):
            copies = tuple(None if tensor is None else duplicate(tensor) for tensor in given)
            self.sampled[node] = replace(sample, upstream=copies, twice=torch.is_grad_enabled())
            note.sample = None

    def after_node(self, node: Node, gradients: Sequence[Tensor | None], upstream: Sequence[Tensor | None]) -> None:
        self.returned = self.returned and ()  # torch would have to copy a gradient that we still held
        if self.hear_gradients:
            self.hear_gradients(node, gradients)
        if torch.is_grad_enabled() and (op := self.op(node)) and not op.call:
            for made in (node_of(gradient) for gradient in gradients if gradient is not None):
                if made is not None and not torch_nodes.function_of(made):
                    attach(made, NodeNote(op, is_derivative=True))
        for position, gradient in enumerate(gradients):
            if gradient is not None:
                # The node frees what it saved as soon as this hook returns.
                waits = self._taints.deferred.would_wait(gradient)
                saved = torch_nodes.saved_tensors(node, unpacks=False) if waits else None
                self._taints.deferred.ask(
                    gradient, functools.partial(self._on_finite_check, node, position, gradient, upstream, saved)
                )

    def _on_finite_check(
        self,
        node: Node,
        position: int,
        gradient: Tensor,
        upstream: Sequence[Tensor | None],
        saved: dict[str, Tensor] | None,
        bad: bool,
    ) -> None:
        """If a node's gradient is `bad`, find where that began and pass it on to the next node."""
        if not bad or (child := node.next_functions[position][0]) is None:
            return
        origin = self.incoming.get(node) or (self._inherited if any(map(is_bad, upstream)) else None)
        origin = origin or self._began(node, gradient, upstream, saved)
        self.incoming.setdefault(child, origin)
        if hasattr(child, "variable"):
            self.nonfinite_leaves.append((child.variable, origin))

    def _began(
        self, node: Node, gradient: Tensor, upstream: Sequence[Tensor | None], saved: dict[str, Tensor] | None
    ) -> NonFiniteOrigin:
        saved = torch_nodes.saved_tensors(node) if saved is None else saved
        return self._taints.backward(node, self.op(node), gradient, upstream, saved)

    def unseen_functions(self) -> list[UnseenFunction]:
        """The hand-written Functions in the graph whose forward call the trace did not see."""
        found = [*self.unseen_inside]
        for node in self.notes:
            cls, op = torch_nodes.function_of(node), self.op(node)
            hand_written = torch_functions.is_hand_written(cls) if cls else "CppNode" in node.name()
            if hand_written and note_of(node) is None and not (op and op.call and not cls):
                name = cls.__name__ if cls else node.name().partition("<")[2].removesuffix(">")
                found.append(UnseenFunction(name, site_of(op), cls))
        return found
