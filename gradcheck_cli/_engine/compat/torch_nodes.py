"""The private parts of the nodes of autograd's graph, and of the tensors that they save."""

import contextlib
import functools
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from . import node_names

_C: Any = torch._C
Node = Any  # torch.autograd.graph.Node is abstract, and declares only part of what nodes have
LEAF_NODE: Any = _C._functions.AccumulateGrad


def upstream_dtypes(node: Node) -> list[torch.dtype]:
    """Return the dtypes of the gradients that a node is given."""
    return [metadata.dtype for metadata in node._input_metadata]


def node_kind(node: Node) -> str:
    """Return `Mul` for a `MulBackward0`, and an empty string for the node of any Function."""
    return "" if function_of(node) else node_names.kind_of(type(node))


def builtin_name(node: Node) -> str:
    """Return the name of a built-in node, and an empty string for a Function's.

    A Function may be called anything, and an older torch cannot read its name once its graph is gone.
    """
    return "" if function_of(node) else str(node.name())


def output_shape(node: Node, number: int = 0) -> tuple[int, ...]:
    """Return the shape of a result of the node's op."""
    return tuple(node._input_metadata[number].shape)


def output_count(node: Node) -> int:
    return len(node._input_metadata)


def can_be_called(node: Node) -> bool:
    """Tell whether calling a node runs none of the user's code: no backward of theirs, and no hook on what it saved."""
    if function_of(node) or "CppNode" in node.name():
        return False
    return not any(_may_run_a_hook(getattr(node, name)) for name in _names(node.__class__, "_raw_saved_"))


def saved_setting(node: Node, name: str) -> Any:
    """Return an argument of a built-in node's op that is no tensor. Unlike tensors, it is never freed."""
    value = getattr(node, f"_saved_{name}", None)
    return value - 2**64 if isinstance(value, int) and value >= 2**63 else value  # a dimension comes back unsigned


def saved_number(node: Node, name: str) -> float | None:
    """Return a numeric argument of a built-in node's op, or None if it was left out or is a tensor."""
    return None if hasattr(type(node), f"_raw_saved_{name}") else getattr(node, f"_saved_{name}", None)


def function_of(node: Node) -> type | None:
    """Return the Function class that a node belongs to, or None for a built-in node."""
    return getattr(node, "_forward_cls", None)


def _may_run_a_hook(raw: Any) -> bool:
    """Whether unpacking something that a node saved, a tensor or a list of them, may run a hook."""
    return any(getattr(one, "unpack_hook", None) for one in (raw if isinstance(raw, tuple) else (raw,)))


def saved_tensors(node: Node, *, unpacks: bool = True) -> dict[str, Tensor]:
    """Return the tensors that a built-in node saved and can still give back, by name.

    Without `unpacks`, those are left out whose unpacking may run a checkpoint or a hook of the user's.
    """
    saved = {}
    for name in _names(node.__class__, "_saved_"):
        with contextlib.suppress(RuntimeError):
            raws = getattr(node, f"_raw{name}", None)
            if not unpacks and _may_run_a_hook(raws):
                continue
            if isinstance(value := getattr(node, name), Tensor):
                saved[name.removeprefix("_saved_")] = value.detach()
    return saved


@functools.lru_cache
def _names(node_class: type, prefix: str) -> list[str]:
    return [name for name in dir(node_class) if name.startswith(prefix)]


def _raw_saved(node: Node) -> dict[str, Any]:
    """The single tensors that a built-in node saved with no hook to unpack them."""
    if function_of(node):
        return {}
    raws = {}
    for name in _names(node.__class__, "_raw_saved_"):
        with contextlib.suppress(RuntimeError):  # a list of them that has been freed
            raws[name.removeprefix("_raw")] = getattr(node, name)
    return {name: raw for name, raw in raws.items() if not (isinstance(raw, tuple) or _may_run_a_hook(raw))}


def unpacking_error(node: Node) -> RuntimeError | None:
    """Return the error that a built-in node would raise on reading its saved tensors, if there is one."""
    try:
        for name in _raw_saved(node):
            getattr(node, name)
    except RuntimeError as error:
        return error
    return None


def saved_unchecked(node: Node) -> list[Tensor]:
    """Return what a built-in node saved, even if it has been overwritten since."""
    return [raw.data for raw in _raw_saved(node).values() if isinstance(getattr(raw, "data", None), Tensor)]


def lacks_autograd_kernel(node: Node) -> bool:
    """Whether torch made this node for an operator with no formula. It warns, and sends no gradient."""
    return builtin_name(node).endswith("NotImplemented")


def input_template(node: Node, number: int) -> tuple[tuple[int, ...], torch.dtype]:
    """Return the shape and the dtype of a gradient that a node takes."""
    metadata = node._input_metadata[number]
    return tuple(metadata.shape), metadata.dtype
