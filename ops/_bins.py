"""From boxes to the pixel ranges of their bins.

A rounding error moves an edge by a whole pixel. So the edges are worked out once, on the CPU, in operators that
torch.compile cannot rewrite, and every device and path pools the same pixels.
"""

import math
from collections.abc import Sequence
from numbers import Real
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from ._arguments import Pair, check_floating, check_has_pixels, check_real, check_tensor
from ._native import check_operand
from ._registry import define

Rois: TypeAlias = Tensor | Sequence[Tensor]

_MIN_PSROI_EXTENT = 0.1


class Bins(NamedTuple):
    """Bin (i, j) of box k is `input[images[k], :, slice(*rows[k, i]), slice(*columns[k, j])]`. All are int64."""

    images: Tensor  # (K,)
    rows: Tensor  # (K, height, 2)
    columns: Tensor  # (K, width, 2)

    def flatten(self) -> tuple[Tensor, ...]:
        """The image, top, bottom, left and right of every bin, in the order (box, i, j)."""
        rows, columns = self.rows[:, :, None], self.columns[:, None]
        shape = (rows.shape[0], rows.shape[1], columns.shape[2])
        parts = (self.images[:, None, None], *rows.unbind(3), *columns.unbind(3))
        return tuple(part.expand(shape).flatten() for part in parts)


def roi_bins(input: Tensor, rois: Rois, size: Pair, scale: float) -> Bins:
    boxes = _checked_boxes(input, rois, scale)
    return Bins(*torch.ops.gradcheck_cli.roi_bins(boxes, input.shape, size, float(scale)))


def psroi_bins(input: Tensor, rois: Rois, size: Pair, scale: float) -> Bins:
    boxes = _checked_boxes(input, rois, scale).double()
    return Bins(*torch.ops.gradcheck_cli.psroi_bins(boxes, input.shape, size, float(scale)))


def checked_operands(images: Tensor, rows: Tensor, columns: Tensor) -> Bins:
    """Bins in the form that the native kernels read. The kernels check the values."""
    check_operand("images", images, (None,), torch.int64)
    check_operand("rows", rows, (len(images), None, 2), torch.int64)
    check_operand("columns", columns, (len(images), None, 2), torch.int64)
    return Bins(images.contiguous(), rows.contiguous(), columns.contiguous())


def _checked_boxes(input: Tensor, rois: Rois, scale: float) -> Tensor:
    """`rois` as one (K, 5) CPU tensor: float64 if it or `input` is, and otherwise float32."""
    check_tensor("input", input, "(N, C, H, W)")
    check_floating("input", input)
    check_has_pixels("input", input)
    if not isinstance(scale, Real) or not 0 < scale < math.inf:
        raise ValueError(f"spatial_scale must be positive and finite, not {scale!r}")
    boxes = _join(rois, input.shape[0]) if isinstance(rois, (list, tuple)) else _on_cpu("rois", rois, 5)
    return boxes.double() if input.dtype == torch.float64 else boxes


def _on_cpu(name: str, boxes: Rois, width: int) -> Tensor:
    check_tensor(name, boxes, f"(K, {width})")
    assert isinstance(boxes, Tensor)
    check_real(name, boxes)
    if boxes.shape[1] != width:
        raise ValueError(f"{name} must have shape (K, {width}), not {tuple(boxes.shape)}")
    return boxes.detach().cpu().to(torch.promote_types(boxes.dtype, torch.float32))


def _join(rois: Sequence[Tensor], images: int) -> Tensor:
    if len(rois) != images:
        raise ValueError(f"rois must hold one (L, 4) tensor for each of the {images} images, but it holds {len(rois)}")
    parts = [torch.nn.functional.pad(_on_cpu(f"rois[{n}]", part, 4), (1, 0), value=n) for n, part in enumerate(rois)]
    return torch.cat(parts) if parts else torch.empty(0, 5, dtype=torch.float32, device="cpu")


def _roi_bins(boxes: Tensor, shape: list[int], size: list[int], scale: float) -> tuple[Tensor, Tensor, Tensor]:
    """To agree with torchvision to the pixel, divide in the boxes' own precision, and add exactly."""
    images = _checked_images(boxes, shape[0])
    corners = _round_half_away(_bounded(boxes[:, 1:] * scale)).double()
    start = corners[:, :2]
    extent = (corners[:, 2:] - start + 1).clamp(min=1).to(boxes.dtype)
    rows = _ranges(_offsets(extent[:, 1:], size[0]), shape[2], start[:, 1:])
    columns = _ranges(_offsets(extent[:, :1], size[1]), shape[3], start[:, :1])
    return images, rows, columns


def _psroi_bins(boxes: Tensor, shape: list[int], size: list[int], scale: float) -> tuple[Tensor, Tensor, Tensor]:
    images = _checked_images(boxes, shape[0])
    corners = _round_half_away(boxes[:, 1:])
    start = _bounded(corners[:, :2] * scale)
    extent = (_bounded((corners[:, 2:] + 1) * scale) - start).clamp(min=_MIN_PSROI_EXTENT)
    rows = _ranges(start[:, 1:] + _offsets(extent[:, 1:], size[0]), shape[2])
    columns = _ranges(start[:, :1] + _offsets(extent[:, :1], size[1]), shape[3])
    return images, rows, columns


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


def _empty_bins(boxes: Tensor, shape: list[int], size: list[int], scale: float) -> tuple[Tensor, ...]:
    count = boxes.shape[0]
    shapes = ((count,), (count, size[0], 2), (count, size[1], 2))
    return tuple(boxes.new_empty(each, dtype=torch.int64) for each in shapes)


_SIGNATURE = "(Tensor boxes, SymInt[] shape, SymInt[] size, float scale) -> (Tensor, Tensor, Tensor)"
define("roi_bins" + _SIGNATURE, _roi_bins, _empty_bins)
define("psroi_bins" + _SIGNATURE, _psroi_bins, _empty_bins)
