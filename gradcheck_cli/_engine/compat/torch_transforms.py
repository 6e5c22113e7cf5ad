"""The private parts of `torch.func`, and of the tensors that it wraps."""

import contextlib
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch._functorch import pyfunctorch

_C: Any = torch._C


def in_transform() -> bool:
    return bool(_C._are_functorch_transforms_active())


def is_transformed(tensor: Tensor) -> bool:
    """Whether the tensor is a wrapper of `torch.func` or of batched gradients, whose values cannot be read."""
    return bool(_C._functorch.is_functorch_wrapped_tensor(tensor) or _C._functorch.is_legacy_batchedtensor(tensor))


def tracked_levels(tensor: Tensor) -> list[Tensor]:
    """Return the tensor as each level of autograd sees it that follows it, through the transforms that wrap it."""
    levels = [tensor] if tensor.requires_grad else []
    if _C._functorch.is_functorch_wrapped_tensor(tensor):
        return levels + tracked_levels(_C._functorch.get_unwrapped(tensor))
    return levels


def is_tracked(tensor: Tensor) -> bool:
    return tensor.requires_grad or bool(tracked_levels(tensor))


def one_sample(tensor: Tensor, place: float) -> Tensor | None:
    """Return a transform's tensor as a plain one: under vmap, the sample that far along. None if there is none."""
    if not _C._functorch.is_functorch_wrapped_tensor(tensor):
        return tensor
    inner = one_sample(_C._functorch.get_unwrapped(tensor), place)
    if inner is None or not _C._functorch.is_batchedtensor(tensor):
        return inner
    axis = _C._functorch.maybe_get_bdim(tensor)
    return inner.select(axis, int(place * inner.shape[axis])) if inner.shape[axis] else None


def outside_transforms() -> contextlib.AbstractContextManager[object]:
    return pyfunctorch.temporarily_clear_interpreter_stack()
