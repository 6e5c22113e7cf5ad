"""From boxes to the pixel ranges of their bins.

A rounding error moves an edge by a whole pixel. So the edges are worked out once, in operators that torch.compile
cannot rewrite, and every device and path pools the same pixels.
"""

import functools
import math
from collections.abc import Sequence
from numbers import Real
from typing import TypeAlias

import torch
from torch import Tensor

from . import _backends
from ._arguments import IntPair, check_floating, check_has_pixels, check_real, check_tensor
from ._layout import Bins, empty_bins
from ._registry import check_operand, define

Rois: TypeAlias = Tensor | Sequence[Tensor]

BINS = "Tensor images, Tensor rows, Tensor columns"  # in a schema


def roi_bins(input: Tensor, rois: Rois, size: IntPair, scale: float) -> Bins:
    boxes = _checked_boxes(input, rois, scale)
    return Bins(*torch.ops.gradcheck_cli.roi_bins(boxes, input.shape, size, float(scale)))


def psroi_bins(input: Tensor, rois: Rois, size: IntPair, scale: float) -> Bins:
    boxes = _checked_boxes(input, rois, scale)
    return Bins(*torch.ops.gradcheck_cli.psroi_bins(boxes, input.shape, size, float(scale)))


def checked_bins(device: torch.device, images: Tensor, rows: Tensor, columns: Tensor) -> Bins:
    """Bins in the form that the kernels read. The kernels guard against the values."""
    check_operand("images", images, (None,), torch.int64, device)
    check_operand("rows", rows, (len(images), None, 2), torch.int64, device)
    check_operand("columns", columns, (len(images), None, 2), torch.int64, device)
    return Bins(images.contiguous(), rows.contiguous(), columns.contiguous())


def _checked_boxes(input: Tensor, rois: Rois, scale: float) -> Tensor:
    """`rois` as one (K, 5) tensor: float64 if it or `input` is, and otherwise float32."""
    check_tensor("input", input, "(N, C, H, W)")
    check_floating("input", input)
    check_has_pixels("input", input)
    if not isinstance(scale, Real) or not 0 < scale < math.inf:
        raise ValueError(f"spatial_scale must be positive and finite, not {scale!r}")
    # Boxes stay on a GPU whose kernels will use them. Any others go to the CPU, which can name a bad one.
    device = input.device if input.is_cuda and _backends.has_kernels(input) else None
    boxes = _join(rois, input.shape[0], device) if isinstance(rois, (list, tuple)) else _table("rois", rois, 5, device)
    return boxes.double() if input.dtype == torch.float64 else boxes


def _table(name: str, boxes: Rois, width: int, device: torch.device | None) -> Tensor:
    check_tensor(name, boxes, f"(K, {width})")
    assert isinstance(boxes, Tensor)
    check_real(name, boxes)
    if boxes.shape[1] != width:
        raise ValueError(f"{name} must have shape (K, {width}), not {tuple(boxes.shape)}")
    boxes = boxes.detach() if boxes.device == device else boxes.detach().cpu()
    return boxes.to(torch.promote_types(boxes.dtype, torch.float32))


def _join(rois: Sequence[Tensor], images: int, device: torch.device | None) -> Tensor:
    if len(rois) != images:
        raise ValueError(f"rois must hold one (L, 4) tensor for each of the {images} images, but it holds {len(rois)}")
    device = device if all(getattr(part, "device", None) == device for part in rois) else None
    tables = [_table(f"rois[{n}]", part, 4, device) for n, part in enumerate(rois)]
    parts = [torch.nn.functional.pad(table, (1, 0), value=n) for n, table in enumerate(tables)]
    return torch.cat(parts) if parts else torch.empty(0, 5, dtype=torch.float32, device="cpu")


def _bins(name: str, boxes: Tensor, shape: list[int], size: list[int], scale: float) -> tuple[Tensor, ...]:
    check_operand("boxes", boxes, (None, 5), torch.promote_types(boxes.dtype, torch.float32))
    if len(shape) != 4 or len(size) != 2 or min(shape) < 0 or min(size) < 1:
        raise ValueError(f"shape must be (N, C, H, W) and size two positive integers, not {shape} and {size}")
    return tuple(_backends.run(name, boxes, shape, size, scale))


def _empty_bins(boxes: Tensor, shape: list[int], size: list[int], scale: float) -> tuple[Tensor, ...]:
    return tuple(empty_bins(boxes, size))


_SIGNATURE = "(Tensor boxes, SymInt[] shape, SymInt[] size, float scale) -> (Tensor, Tensor, Tensor)"
define("roi_bins" + _SIGNATURE, functools.partial(_bins, "roi_bins"), _empty_bins)
define("psroi_bins" + _SIGNATURE, functools.partial(_bins, "psroi_bins"), _empty_bins)
