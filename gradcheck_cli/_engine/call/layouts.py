"""The same values in other memory layouts."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..util.pages import padded, zeros_for
from ..util.tensors import is_dense
from .repeatable import RepeatableCall

Relayout = Callable[[Tensor], Tensor]
ALIGNED_OFFSET = 16  # elements


def _transposed(tensor: Tensor) -> Tensor:
    order = list(range(tensor.dim()))[::-1]
    return tensor.permute(order).contiguous().permute(order)


def _strided(tensor: Tensor) -> Tensor:
    """Return the values with gaps between them, as after `cat` or `stack`.

    The gaps hold zeros, which are valid as indices too.
    """
    return zeros_for(tensor, (*tensor.shape, 2))[..., 0].copy_(tensor.detach()).detach()


def _sliced(tensor: Tensor) -> Tensor:
    """Return the values at an offset into their storage.

    Kernels may rely on the alignment of what torch allocates, so the offset keeps to it.
    """
    return padded(tensor.reshape(-1), ALIGNED_OFFSET)[ALIGNED_OFFSET:].view(tensor.shape).detach()


def scattered(tensor: Tensor) -> Tensor:
    """Return the values transposed, strided and sliced all at once."""
    order = list(range(tensor.dim()))[::-1]
    return (
        _sliced(torch.stack([tensor.permute(order), torch.zeros_like(tensor).permute(order)], -1))[..., 0]
        .permute(order)
        .detach()
    )


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor


def _expanded(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1)[tensor.abs().argmax()].expand(tensor.shape) if tensor.numel() else tensor


UPSTREAM_LAYOUTS: dict[str, Relayout] = {
    "transposed": _transposed,
    "strided": _strided,
    "sliced": _sliced,
    "expanded": _expanded,
}
INPUT_LAYOUTS: dict[str, Relayout] = {
    "transposed": _transposed,
    "strided": _strided,
    "sliced": _sliced,
    "channels-last": _channels_last,
}


def relaid(subject: RepeatableCall, lay: Relayout) -> RepeatableCall:
    """Return the subject with every argument in that layout."""
    pairs = zip(subject.slots, subject.values, strict=True)
    return replace(
        subject, values=tuple(lay(v) if s.kind == "argument" and is_dense(v) and v.numel() > 1 else v for s, v in pairs)
    )
