"""From boxes to bins, by the same roundings as `edges`."""

from typing import Any

import triton
import triton.language as tl

from ..._layout import MIN_PSROI_EXTENT
from .common import kernel, lanes

_LEAST_EXTENT = tl.constexpr(MIN_PSROI_EXTENT)
_LARGEST_FLOAT32 = tl.constexpr(3.4028234663852886e38)
_LARGEST_FLOAT64 = tl.constexpr(1.7976931348623157e308)


@triton.jit
def _largest(like: tl.tensor) -> Any:
    if like.dtype.primitive_bitwidth == 64:
        largest = tl.full(like.shape, _LARGEST_FLOAT64, tl.float64)
    else:
        largest = tl.full(like.shape, _LARGEST_FLOAT32, tl.float32)
    return largest


@triton.jit
def _bounded(values: tl.tensor) -> Any:
    limit = _largest(values) * 0.25
    return tl.minimum(tl.maximum(values, -limit), limit)


@triton.jit
def _round_half_away(values: tl.tensor) -> Any:
    whole = tl.floor(tl.abs(values))
    rounded = tl.where(tl.abs(values) - whole >= 0.5, whole + 1, whole)
    return tl.where(values < 0, -rounded, rounded)


@triton.jit
def _divided(values: tl.tensor, count: tl.tensor) -> Any:
    """Triton's plain division of float32 is approximate."""
    divisor = tl.zeros_like(values) + count.to(values.dtype)
    return values / divisor if values.dtype.primitive_bitwidth == 64 else tl.div_rn(values, divisor)


@triton.jit
def _store_axis(
    spans: tl.tensor, box: tl.tensor, mask: tl.tensor, low: tl.tensor, high: tl.tensor, count: tl.tensor,
    limit: tl.tensor, scale: tl.tensor, PSROI: tl.constexpr,
) -> None:  # fmt: skip
    zeros = tl.zeros(low.shape, tl.float64)
    if PSROI:
        start = _bounded(_round_half_away(low.to(tl.float64)) * scale)
        end = _bounded((_round_half_away(high.to(tl.float64)) + 1) * scale)
        step = _divided(tl.maximum(end - start, tl.full(low.shape, _LEAST_EXTENT, tl.float64)), count)
        before, after = start, zeros
    else:
        start = _round_half_away(_bounded(low * scale.to(low.dtype))).to(tl.float64)
        end = _round_half_away(_bounded(high * scale.to(low.dtype))).to(tl.float64)
        step = _divided(tl.maximum(end - start + 1, 1.0).to(low.dtype), count)
        before, after = tl.zeros_like(step), start
    most = zeros + limit.to(tl.float64)
    for i in range(count):
        number = tl.zeros(low.shape, tl.int32) + i
        first = tl.floor(before + number.to(step.dtype) * step).to(tl.float64) + after
        last = tl.ceil(before + (number + 1).to(step.dtype) * step).to(tl.float64) + after
        entry = spans + 2 * (box * count + i)
        tl.store(entry, tl.minimum(tl.maximum(first, zeros), most).to(tl.int64), mask)
        tl.store(entry + 1, tl.minimum(tl.maximum(last, zeros), most).to(tl.int64), mask)


@kernel
def bins(
    boxes: tl.tensor, images: tl.tensor, rows: tl.tensor, columns: tl.tensor, count: tl.tensor, box_stride: tl.tensor,
    field_stride: tl.tensor, batch: tl.tensor, height: tl.tensor, width: tl.tensor, down: tl.tensor, across: tl.tensor,
    scale: tl.float64, PSROI: tl.constexpr, INDEX: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    box = lanes(INDEX, BLOCK)
    mask = box < count
    fields = boxes + box * box_stride
    step = field_stride.to(INDEX)
    image = tl.load(fields, mask, other=0)
    x1, y1 = tl.load(fields + step, mask, other=0), tl.load(fields + 2 * step, mask, other=0)
    x2, y2 = tl.load(fields + 3 * step, mask, other=0), tl.load(fields + 4 * step, mask, other=0)
    most = _largest(image)
    finite = (tl.abs(x1) <= most) & (tl.abs(y1) <= most) & (tl.abs(x2) <= most) & (tl.abs(y2) <= most)
    exists = (image >= 0) & (image.to(tl.float64) < batch.to(tl.float64)) & (image == tl.floor(image))
    tl.device_assert(finite, "rois must be finite")
    tl.device_assert(exists | ~mask, "a box in rois has a batch index that the input does not hold")
    tl.store(images + box, tl.where(exists, image, -1).to(tl.int64), mask)
    _store_axis(rows, box, mask, y1, y2, down, height, scale, PSROI)
    _store_axis(columns, box, mask, x1, x2, across, width, scale, PSROI)
