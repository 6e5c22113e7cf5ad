"""Watching a backward pass with hooks only where a NaN can begin."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from ..compat import torch_messages, torch_nodes, torch_private
from ..compat.torch_nodes import Node
from .facts import Lineage, NonFiniteOrigin, Provenance, TensorInfo
from .finite import all_finite, is_bad
from .graph import BackwardPass, UnseenFunction, note_of

# Given finite values, these divide by nothing that can be zero, and so can at worst overflow.
_TAME = {
    *("Add", "Sub", "Rsub", "Neg", "Mul", "Sum", "Mean", "Mm", "Bmm", "Addmm", "Baddbmm", "Convolution", "Embedding"),
    *("View", "UnsafeView", "ReshapeAlias", "T", "Transpose", "Permute", "Expand", "Squeeze", "Unsqueeze", "Alias"),
    *("Select", "Slice", "Split", "SplitWithSizes", "Unbind", "Cat", "Stack", "Index", "Gather", "Clone", "ToCopy"),
    *("Relu", "LeakyRelu", "Gelu", "Silu", "Tanh", "Sigmoid", "Softmax", "NativeDropout", "MaskedFill", "Where"),
    *("MaxPool2DWithIndices", "AvgPool2D", "ConstantPadNd", "LogSoftmax", "NllLoss", "MseLoss"),
    *("NativeLayerNorm", "NativeBatchNorm", "NativeGroupNorm"),
    *("Exp", "Rsqrt", "Sin", "Cos", "Abs", "Clamp", "Softplus"),
    *("SafeSoftmax", "ScaledDotProductFlashAttentionForCpu", "ScaledDotProductFlashAttention"),
}
_tame_types: set[type] = set()


def _is_tame(node: Node) -> bool:
    """Whether a node's backward can at worst overflow when it is given finite values."""
    if (kind := torch_nodes.node_kind(node)) in _TAME:
        _tame_types.add(type(node))
        return True
    exponent = torch_nodes.saved_number(node, "exponent") if kind == "Pow" else None
    return isinstance(exponent, int | float) and exponent >= 1


class SkimmedPass(BackwardPass):
    """A backward pass with hooks only on the nodes that can make a NaN.

    At the first gradient that is not finite, it looks up the line of every node and hooks the rest.
    """

    def _walk(self, pending: list[Node]) -> None:
        notes, consumers, tame, leaf = self.notes, self.consumers, _tame_types, torch_nodes.LEAF_NODE
        self._watched: list[Node] = []
        self._alarmed = False
        notes.update(dict.fromkeys(pending))
        while pending:
            node = pending.pop()
            if type(node) not in tame and not _is_tame(node):
                self._watched.append(node)
                notes[node] = note_of(node)
            for child, _ in node.next_functions:
                if child is not None and child not in notes:
                    notes[child], consumers[child] = None, node
                    if type(child) is leaf:
                        self.leaves.append(child.variable)
                    else:
                        pending.append(child)

    def __enter__(self) -> "SkimmedPass":
        for node in self._watched:
            if self.notes[node] or torch_nodes.function_of(node):
                self._hook(node)
            else:
                self._handles.append(node.register_hook(functools.partial(self._guarded, self.after_node, node)))
        if self._inherited is not None:
            self._alarm()
        return self

    def __exit__(self, error_type: type | None, *details: object) -> None:
        if error_type is None:
            self._guarded(self._look_at_leaves)
        else:
            self._guarded(self._find_failure, details[0])
        super().__exit__(error_type)

    def after_node(self, node: Node, gradients: Sequence[Tensor | None], upstream: Sequence[Tensor | None]) -> None:
        super().after_node(node, gradients, upstream)
        self.running = None

    def unseen_functions(self) -> list[UnseenFunction]:
        return []

    def _look_up_lines(self) -> None:
        self._taints.catch_up()
        for node in self.notes:  # each comes after its consumer
            self.notes[node] = note_of(node) or self.notes.get(self.consumers.get(node))

    def _alarm(self) -> None:
        """Hook the tame nodes too, now that a gradient is not finite."""
        if not self._alarmed:
            self._alarmed = True
            self._look_up_lines()
            for node in filter(_is_tame, self.notes):
                self._hook(node)

    def _began(
        self, node: Node, gradient: Tensor, upstream: Sequence[Tensor | None], saved: dict[str, Tensor] | None
    ) -> NonFiniteOrigin:
        self._alarm()
        if any(map(is_bad, upstream)):
            return self._unwatched_origin(node)
        return super()._began(node, gradient, upstream, saved)

    def _unwatched_origin(self, node: Node) -> NonFiniteOrigin:
        """Where a NaN or Inf began that reached `node` by way of nodes with no hook.

        It is either in a value of the forward pass, at this node or above it, or an overflow.
        """
        op, above = self.op(node), node
        while above is not None:
            if origin := self.incoming.get(above) or self._taints.behind(self.op(above)):
                return origin
            above = self.consumers.get(above)
        return NonFiniteOrigin("overflow", op.label if op else "an op", op.site if op else self.site, "inf", {})

    def _look_at_leaves(self) -> None:
        self._taints.deferred.settle()
        if self.nonfinite_leaves or all_finite([leaf.grad for leaf in self.leaves]):
            return
        self._look_up_lines()
        for node in self.consumers:
            if type(node) is torch_nodes.LEAF_NODE and is_bad(node.variable.grad):
                self.nonfinite_leaves.append((node.variable, self._unwatched_origin(node)))

    def _find_failure(self, error: BaseException) -> None:
        """Find the node that raised. If it had no hook, it is one whose saved tensors raise the same error."""
        self._look_up_lines()
        if self.running is None and torch_messages.says(error, torch_messages.GRAPH_FREED):
            self.running = next((node for node, note in self.notes.items() if note and note.freed), None)
            if self.running is None:  # the earlier pass was skimmed too, and left no mark
                self.running = next(iter(self.notes))
                self.notes[self.running] = None
        elif self.running is None:
            text = torch_messages.text_of(error)
            refusals = ((node, torch_nodes.unpacking_error(node)) for node in self.notes)
            self.running = next((node for node, its in refusals if its and torch_messages.text_of(its) == text), None)
        if (note := self.notes.get(self.running)) and not note.op.results:
            note.op = replace(note.op, results=tuple(map(_info, torch_nodes.saved_unchecked(self.running))))


def _info(tensor: Tensor) -> TensorInfo:
    key = torch_private.storage_key(tensor)
    return TensorInfo(-1, tuple(tensor.shape), tensor.dtype, tensor.device, key, Provenance(), Lineage())
