"""The edges of the bins, worked out on the CPU. The Triton kernel repeats these very steps."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._layout import MIN_PSROI_EXTENT, Bins


def roi_bins(boxes: Tensor, shape: Sequence[int], size: Sequence[int], scale: float) -> Bins:
    """To agree with torchvision to the pixel, divide in the boxes' own precision, and add exactly."""
    images = _checked_images(boxes, shape[0])
    corners = _round_half_away(_bounded(boxes[:, 1:] * scale)).double()
    start = corners[:, :2]
    extent = (corners[:, 2:] - start + 1).clamp(min=1).to(boxes.dtype)
    rows = _ranges(_offsets(extent[:, 1:], size[0]), shape[2], start[:, 1:])
    columns = _ranges(_offsets(extent[:, :1], size[1]), shape[3], start[:, :1])
    return Bins(images, rows, columns)


def psroi_bins(boxes: Tensor, shape: Sequence[int], size: Sequence[int], scale: float) -> Bins:
    images = _checked_images(boxes, shape[0])
    corners = _round_half_away(boxes[:, 1:].double())
    start = _bounded(corners[:, :2] * scale)
    extent = (_bounded((corners[:, 2:] + 1) * scale) - start).clamp(min=MIN_PSROI_EXTENT)
    rows = _ranges(start[:, 1:] + _offsets(extent[:, 1:], size[0]), shape[2])
    columns = _ranges(start[:, :1] + _offsets(extent[:, :1], size[1]), shape[3])
    return Bins(images, rows, columns)


def _checked_images(boxes: Tensor, count: int) -> Tensor:
    finite = boxes.isfinite().all(dim=1)
    if not finite.all():
        box = int((~finite).nonzero()[0])
        raise ValueError(f"rois must be finite, but box {box} is {boxes[box].tolist()}")
    column = boxes[:, 0]
    invalid = (column < 0) | (column >= count) | (column != column.trunc())
    if invalid.any():
        box = int(invalid.nonzero()[0])
        raise IndexError(f"rois[{box}] has batch index {float(column[box]):g}, but input holds {count} images")
    return column.long()


def _bounded(coordinates: Tensor) -> Tensor:
    """Keep the difference of two coordinates finite. A box this large is far outside any map either way."""
    limit = torch.finfo(coordinates.dtype).max / 4
    return coordinates.clamp(-limit, limit)


def _round_half_away(values: Tensor) -> Tensor:
    """C's `round`. torch rounds halves to even, and `floor(x + 0.5)` is wrong just below a half."""
    return values.trunc() + (2 * values.frac()).trunc()


def _offsets(extent: Tensor, count: int) -> Tensor:
    return torch.arange(count + 1, dtype=extent.dtype, device=extent.device) * (extent / count)


def _ranges(edges: Tensor, limit: int, shift: Tensor | None = None) -> Tensor:
    ranges = torch.stack((edges[:, :-1].floor(), edges[:, 1:].ceil()), dim=2)
    if shift is not None:
        ranges = ranges + shift[:, :, None]
    return ranges.clamp(0, limit).long()
