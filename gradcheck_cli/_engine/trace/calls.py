"""Recording a call of a Function or custom op, so that it can be checked by itself."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..compat import node_names, torch_functions, torch_modes, torch_nodes, torch_private, torch_transforms
from ..devices import backend_of, is_foreign, shown
from ..util import source
from ..util.tensors import duplicate, is_readable, of_class
from ..util.trees import map_tensors, tensors_in
from .facts import Call, Callee, Sample
from .graph import node_of
from .symmetry import is_symmetric, stays_symmetric


def callee_of(cls: Any) -> Callee:
    identity = cls.__qualname__, source.code_of(cls.forward), source.code_of(torch_functions.user_backward(cls))
    return Callee(cls.__name__, cls.apply, identity)


def take_sample(call: Call, args: Sequence[Any], kwargs: Mapping[str, Any], tracked: Sequence[Tensor]) -> Sample:
    """Copy what a call receives. `tracked` are the arguments that autograd connects it to."""
    copies: dict[int, Tensor] = {}
    leaves = []

    def copy(tensor: Tensor) -> Tensor:
        if id(tensor) not in copies:
            copies[id(tensor)] = of_class(tensor, duplicate(tensor)).requires_grad_(
                tensor.requires_grad and any(tensor is other for other in tracked)
            )
            if tensor.requires_grad and node_of(tensor) is None:
                leaves.append((tensor, copies[id(tensor)]))
        return copies[id(tensor)]

    own_args, own_kwargs = map_tensors((tuple(args), dict(kwargs)), copy)
    symmetry = {
        place: stays_symmetric(tensor)
        for place, tensor in enumerate(tensors_in(args, kwargs))
        if tensor.requires_grad and _is_plainly_symmetric(tensor)
    }
    computed = frozenset(place for place, tensor in enumerate(tensors_in(args, kwargs)) if _is_computed(tensor))
    return Sample(call, own_args, own_kwargs, tuple(leaves), symmetry=symmetry, computed=computed)


def _is_computed(tensor: Tensor) -> bool:
    """Tell whether it is more than a leaf that was reshaped, sliced, copied, cast or shifted."""
    node = node_of(tensor)
    while node is not None and node_names.kind_of(type(node)) in node_names.COPIES | node_names.SHIFTS:
        node, *others = (child for child, _ in node.next_functions if child is not None)
        if others:
            return True
    return node is not None and (type(node) is not torch_nodes.LEAF_NODE or node.variable.numel() < tensor.numel())


def unwrapped_sample(call: Call, args: Sequence[Any], kwargs: Mapping[str, Any], place: float) -> Sample | None:
    """Copy what a call inside a transform receives, as plain tensors. None if its batch is empty.

    Under vmap they are those of one sample: `place` says which, from 0 up to 1.
    """
    plain: dict[int, Tensor] = {}
    computed = set()
    with torch_modes.untraced(), torch_transforms.outside_transforms():
        for number, tensor in enumerate(tensors_in(args, kwargs)):
            if (one := torch_transforms.one_sample(tensor, place)) is None:
                return None
            if any(map(_is_computed, torch_transforms.tracked_levels(tensor))):
                computed.add(number)
            plain[id(tensor)] = one.detach().requires_grad_(torch_transforms.is_tracked(tensor))
        own_args, own_kwargs = map_tensors((tuple(args), dict(kwargs)), lambda tensor: plain[id(tensor)])
        sample = take_sample(call, own_args, own_kwargs, list(plain.values()))
    twice = any(len(torch_transforms.tracked_levels(tensor)) > 1 for tensor in tensors_in(args, kwargs))
    # Their graph lies inside the transform, where no gradient can be sent through it.
    return replace(
        sample, leaves=(), symmetry=dict.fromkeys(sample.symmetry), computed=frozenset(computed), twice=twice
    )


def _is_plainly_symmetric(tensor: Tensor) -> bool:
    """Tell whether it is a symmetric matrix that can be looked at without waiting for another rank."""
    is_plain = is_readable(tensor) and not is_foreign(tensor) and tensor.element_size() > 1
    return is_plain and is_symmetric(tensor.detach())


def autocast_on(device: torch.device) -> tuple[str, torch.dtype] | None:
    kind = backend_of(device).autocast
    return (kind, torch.get_autocast_dtype(kind)) if kind and torch.is_autocast_enabled(kind) else None


def kept_on_context(outputs: Sequence[Tensor]) -> tuple[int, ...]:
    node = next(filter(None, map(node_of, outputs)), None)
    return tuple(map(torch_private.storage_key, tensors_in(list(getattr(node, "__dict__", {}).values()))))


def check_devices(call: Call, returned: Any, needed: Sequence[bool]) -> None:
    """torch makes this check itself, except for the tensors of the simulated device."""
    gradients = returned if isinstance(returned, tuple) else (returned,)
    for fact, gradient, is_needed in zip(call.arguments, gradients, needed, strict=False):
        if not is_needed or fact is None or not isinstance(gradient, Tensor) or not gradient.dim():
            continue
        unchecked = not all(backend_of(device).checks_gradient_devices for device in (gradient.device, fact.device))
        if unchecked and gradient.device != fact.device:
            raise RuntimeError(
                f"invalid gradient: expected device {shown(fact.device)} but got {shown(gradient.device)}"
            )
