"""Short linear summaries of tensors. They draw no random numbers, and come out the same on every machine."""

import functools
import math

import torch
from torch import Tensor

from ..._runs.logs import Array

BUCKETS, PERIOD = 256, 2**16  # the elements of a sketch, and those of a tensor after which its signs repeat
SIGNATURE = 8  # elements
_PRIME = 2**31 - 1


def _scattered(count: int, salt: int) -> Tensor:
    """Return numbers between -1 and 1 that show no pattern."""
    state = (torch.arange(count, device="cpu") + 1 + 7919 * salt) % _PRIME
    for _ in range(3):
        state = (state * state % _PRIME * 48271 + state + 12345) % _PRIME
    return 2 * state.double() / _PRIME - 1


@functools.cache
def _signs(salt: int) -> Tensor:
    return _scattered(PERIOD, salt).sign()


def as_real(tensor: Tensor) -> Tensor:
    dense = tensor.detach().to_dense()
    return torch.view_as_real(dense) if dense.is_complex() else dense


def sketch(tensor: Tensor) -> Array:
    """Add up a tensor's elements, with scattered signs, in a few buckets."""
    parts = as_real(tensor).cpu().flatten().split(PERIOD)
    total = torch.zeros(BUCKETS * math.ceil(len(parts[0]) / BUCKETS), dtype=torch.float64, device="cpu")
    for part, sign in zip(parts, _signs(1)[: len(parts)].tolist(), strict=True):
        total[: len(part)].add_(part, alpha=sign)
    return (total * _signs(2)[: len(total)]).view(-1, BUCKETS).sum(0)[: len(parts[0])].numpy()


@functools.lru_cache(maxsize=32)
def _projection(width: int, device: torch.device) -> Tensor:
    return _scattered(width * SIGNATURE, 3).view(width, SIGNATURE).float().to(device)


def signatures(tensor: Tensor) -> Tensor:
    """Return a signature of each row: a sample of a batch of images, and otherwise a vector along the last axis."""
    rows = tensor.detach().float().reshape(-1, row_width(tensor)).nan_to_num(0.0, 0.0, 0.0)
    with torch.autocast(rows.device.type, enabled=False):
        return (rows @ _projection(rows.shape[1], rows.device)).cpu()


def row_width(tensor: Tensor) -> int:
    return math.prod(tensor.shape[1:]) if tensor.dim() != 3 else tensor.shape[-1]
