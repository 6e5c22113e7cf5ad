"""SiamMask's selection of paired mask predictions."""

import math

import torch
from torch import Tensor

from ._arguments import as_integer, check_floating, check_same_device, check_tensor, widen


def select_mask_pairs(
    mask_1: Tensor, weight_1: Tensor, mask_2: Tensor, weight_2: Tensor, size: int = 127
) -> tuple[Tensor, Tensor]:
    """Pair the masks that two branches predict at their positive positions, and resize them.

    For each sample, both sides keep their first `min(n1, n2)` positions of weight 1, in row-major order.
    Only those positions are read, and no whole mask tensor is copied. There may be none.

    Args:
        mask_1, mask_2: `(B, S², H, W)`, a flattened S×S mask at every position.
        weight_1, weight_2: `(B, 1, H, W)`.
        size: the side to which each kept mask is resized, bilinearly with `align_corners=True`.

    Returns:
        Two `(N, size, size)` tensors in batch order. Row `i` of one is paired with row `i` of the other.
    """
    size = as_integer("size", size, minimum=1)
    _check_side("mask_1", mask_1, "weight_1", weight_1)
    _check_side("mask_2", mask_2, "weight_2", weight_2)
    check_same_device("mask_2", mask_2, "mask_1", mask_1)
    if mask_1.shape[0] != mask_2.shape[0]:
        raise ValueError(f"mask_2 holds {mask_2.shape[0]} samples, but mask_1 holds {mask_1.shape[0]}")

    positive_1, positive_2 = (weight_1 == 1).flatten(1), (weight_2 == 1).flatten(1)
    quotas = torch.minimum(positive_1.sum(dim=1, keepdim=True), positive_2.sum(dim=1, keepdim=True))
    return _resize(_first(mask_1, positive_1, quotas), size), _resize(_first(mask_2, positive_2, quotas), size)


def _check_side(mask_name: str, mask: Tensor, weight_name: str, weight: Tensor) -> None:
    check_tensor(mask_name, mask, "(B, S², H, W)")
    check_floating(mask_name, mask)
    check_tensor(weight_name, weight, "(B, 1, H, W)")
    check_same_device(weight_name, weight, mask_name, mask)
    samples, channels, height, width = mask.shape
    if channels == 0 or _side(channels) ** 2 != channels:
        raise ValueError(f"{mask_name} must have a positive square number of channels, not {channels}")
    if weight.shape != (samples, 1, height, width):
        raise ValueError(f"{weight_name} must have shape {(samples, 1, height, width)}, not {tuple(weight.shape)}")


def _side(channels: int) -> int:
    return round(math.sqrt(channels))


def _first(mask: Tensor, positive: Tensor, quotas: Tensor) -> Tensor:
    """The channel vectors at each sample's first positive positions. Indexing in place copies nothing else."""
    kept = positive & (positive.cumsum(dim=1) <= quotas)
    samples, rows, columns = kept.unflatten(1, mask.shape[2:]).nonzero(as_tuple=True)
    return mask[samples, :, rows, columns]


def _resize(vectors: Tensor, size: int) -> Tensor:
    side = _side(vectors.shape[1])
    squares = widen(vectors).unflatten(1, (1, side, side))
    resized = torch.nn.functional.interpolate(squares, size=(size, size), mode="bilinear", align_corners=True)
    return resized.squeeze(1).to(vectors.dtype)
