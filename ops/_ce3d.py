"""Cross-entropy for semantic scene completion, where nearly every voxel is empty."""

import math
from numbers import Integral, Real

import torch
from torch import Tensor

from ._arguments import check_floating, check_same_device, check_tensor, widen


def sampled_cross_entropy3d(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = 255,
    empty_ratio: float = 2.0,
    reduction: str = "mean",
    generator: torch.Generator | None = None,
) -> Tensor:
    """`F.cross_entropy` on every occupied voxel and on a random sample of the empty ones (label 0).

    The sample is the first `min(empty, floor(empty_ratio * occupied))` of a `torch.randperm` of the empty voxels.

    Args:
        logits: `(N, C, D, H, W)`.
        target: `(N, D, H, W)`, uint8 or int64.
        weight: a weight for each of the C classes.
        ignore_index: the label of voxels that take no part.
        empty_ratio: the most empty voxels to keep for each occupied one.
        reduction: "mean" divides by the kept voxels' total weight, and gives 0 if that is 0. "sum" adds.
            "none" gives each voxel's loss in the shape of `target`, with 0 where the voxel was not kept.
        generator: a CPU generator. The sample is drawn on the CPU, so it is the same on every device.
    """
    _check_tensors(logits, target, weight)
    _check_options(empty_ratio, reduction, generator)
    if isinstance(ignore_index, bool) or not isinstance(ignore_index, Integral):
        raise ValueError(f"ignore_index must be an integer, not {ignore_index!r}")
    labels = target.flatten().long()
    zero = labels == 0
    occupied = ~zero & (labels != ignore_index)
    chosen = occupied
    if ignore_index != 0:
        sample = _sample(zero.nonzero().flatten(), empty_ratio * int(occupied.count_nonzero()), generator)
        chosen = occupied.index_fill(0, sample, True)
    kept = chosen.nonzero().flatten()  # In row-major order, in which reading the logits is twice as fast.
    labels = labels[kept]
    _check_labels(labels, kept, target.shape, logits.shape[1])

    losses = -widen(_scores(logits, kept)).log_softmax(dim=0).gather(0, labels[None])[0]
    weights = torch.ones_like(losses) if weight is None else weight.to(losses.dtype)[labels]
    loss = _reduce(losses * weights, weights, kept, target.shape, reduction)
    return loss if _autocasting(logits.device) else loss.to(logits.dtype)


def _check_tensors(logits: Tensor, target: Tensor, weight: Tensor | None) -> None:
    check_tensor("logits", logits, "(N, C, D, H, W)")
    check_floating("logits", logits)
    check_tensor("target", target, "(N, D, H, W)")
    check_same_device("target", target, "logits", logits)
    samples, classes, *grid = logits.shape
    if classes == 0:
        raise ValueError(f"logits must have at least one class, but its shape is {tuple(logits.shape)}")
    if target.shape != (samples, *grid):
        raise ValueError(f"target must have shape {(samples, *grid)} to match logits, not {tuple(target.shape)}")
    if target.dtype not in (torch.uint8, torch.int64):
        raise ValueError(f"target must be uint8 or int64, not {target.dtype}")
    if weight is not None:
        check_tensor("weight", weight, "(C)")
        check_same_device("weight", weight, "logits", logits)
        if len(weight) != classes:
            raise ValueError(f"weight must have one entry for each of the {classes} classes, not {len(weight)}")


def _check_options(empty_ratio: float, reduction: str, generator: torch.Generator | None) -> None:
    if not isinstance(empty_ratio, Real) or not 0 <= empty_ratio < math.inf:
        raise ValueError(f"empty_ratio must be finite and at least 0, not {empty_ratio!r}")
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    if generator is not None and not (isinstance(generator, torch.Generator) and generator.device.type == "cpu"):
        raise ValueError(f"generator must be a CPU torch.Generator, not {generator!r}")


def _check_labels(labels: Tensor, voxels: Tensor, shape: torch.Size, classes: int) -> None:
    invalid = (labels < 0) | (labels >= classes)
    if invalid.any():
        voxel, label = int(voxels[invalid][0]), int(labels[invalid][0])
        place = [voxel // math.prod(shape[dim + 1 :]) % size for dim, size in enumerate(shape)]
        raise IndexError(f"target{place} is {label}, which is neither a class from 0 to {classes - 1} nor ignore_index")


def _sample(voxels: Tensor, quota: float, generator: torch.Generator | None) -> Tensor:
    order = torch.randperm(len(voxels), generator=generator, device="cpu")
    return voxels[order[: math.floor(min(quota, len(voxels)))].to(voxels.device)]


def _scores(logits: Tensor, voxels: Tensor) -> Tensor:
    """The logits of these voxels, as (C, voxels). Neither of the usual layouts is copied."""
    classes, volume = logits.shape[1], max(math.prod(logits.shape[2:]), 1)
    if not logits.is_contiguous():
        return logits.movedim(1, -1).flatten(0, 3).index_select(0, voxels).T
    firsts = voxels + voxels // volume * ((classes - 1) * volume)
    positions = firsts + torch.arange(classes, device=voxels.device)[:, None] * volume
    return logits.flatten().gather(0, positions.flatten()).view(positions.shape)


def _reduce(losses: Tensor, weights: Tensor, kept: Tensor, shape: torch.Size, reduction: str) -> Tensor:
    if reduction == "none":
        return losses.new_zeros(shape.numel()).scatter(0, kept, losses).view(shape)
    if reduction == "sum":
        return losses.sum()
    total = weights.sum()
    return losses.sum() / total.masked_fill(total == 0, 1)


def _autocasting(device: torch.device) -> bool:
    """Under autocast a loss stays in float32, as `F.cross_entropy` does."""
    try:
        return torch.is_autocast_enabled(device.type)
    except RuntimeError:  # This kind of device has no autocast.
        return False
