"""Position-sensitive average pooling, and its adjoint with atomics and without."""

from typing import Any

import triton
import triton.language as tl

from .common import filled, image_of, kernel, lanes, span, tile, unravel, widened


@triton.jit
def _channel(
    c: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    groups_y: tl.tensor,
    groups_x: tl.tensor,
) -> Any:
    return (c * groups_y + i * groups_y // down) * groups_x + j * groups_x // across


@kernel
def psroi_pool(
    input: tl.tensor, images: tl.tensor, rows: tl.tensor, columns: tl.tensor, output: tl.tensor, count: tl.tensor,
    depth: tl.tensor, down: tl.tensor, across: tl.tensor, batch: tl.tensor, height: tl.tensor, width: tl.tensor,
    input_n: tl.tensor, input_c: tl.tensor, input_y: tl.tensor, input_x: tl.tensor, groups_y: tl.tensor,
    groups_x: tl.tensor, INDEX: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index = lanes(INDEX, BLOCK)
    box, c, i, j = unravel(index, depth, down, across)
    n, exists = image_of(images, box, batch, index < count)
    top, bottom = span(rows, box * down + i, height, exists)
    left, right = span(columns, box * across + j, width, exists)
    channel = _channel(c, i, j, down, across, groups_y, groups_x)
    corner = input + (n * input_n + channel * input_c + top * input_y + left * input_x)
    total = filled((BLOCK,), 0.0, input)
    widest = tl.max(right - left)
    for dy in range(tl.max(bottom - top)):
        for dx in range(widest):
            real = (dy < bottom - top) & (dx < right - left)
            total += widened(tl.load(corner + (dy * input_y + dx * input_x), real, other=0))
    area = tl.maximum((bottom - top) * (right - left), 1)
    tl.store(output + index, total / area.to(total.dtype), index < count)


@kernel
def psroi_scatter(
    upstream: tl.tensor, images: tl.tensor, rows: tl.tensor, columns: tl.tensor, gradient: tl.tensor, boxes: tl.tensor,
    depth: tl.tensor, down: tl.tensor, across: tl.tensor, batch: tl.tensor, height: tl.tensor, width: tl.tensor,
    upstream_k: tl.tensor, upstream_c: tl.tensor, upstream_i: tl.tensor, upstream_j: tl.tensor, gradient_n: tl.tensor,
    gradient_c: tl.tensor, gradient_y: tl.tensor, gradient_x: tl.tensor, groups_y: tl.tensor, groups_x: tl.tensor,
    INDEX: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    box, c, i, j = unravel(lanes(INDEX, BLOCK), depth, down, across)
    n, exists = image_of(images, box, batch, box < boxes)
    top, bottom = span(rows, box * down + i, height, exists)
    left, right = span(columns, box * across + j, width, exists)
    channel = _channel(c, i, j, down, across, groups_y, groups_x)
    corner = gradient + (n * gradient_n + channel * gradient_c + top * gradient_y + left * gradient_x)
    offsets = box * upstream_k + c * upstream_c + i * upstream_i + j * upstream_j
    value = widened(tl.load(upstream + offsets, exists, other=0))
    share = value / tl.maximum((bottom - top) * (right - left), 1).to(value.dtype)
    widest = tl.max(right - left)
    for dy in range(tl.max(bottom - top)):
        for dx in range(widest):
            real = (dy < bottom - top) & (dx < right - left)
            tl.atomic_add(corner + (dy * gradient_y + dx * gradient_x), share, real, sem="relaxed")


@kernel
def psroi_gather(
    upstream: tl.tensor, images: tl.tensor, rows: tl.tensor, columns: tl.tensor, gradient: tl.tensor, boxes: tl.tensor,
    depth: tl.tensor, down: tl.tensor, across: tl.tensor, batch: tl.tensor, height: tl.tensor, width: tl.tensor,
    upstream_k: tl.tensor, upstream_c: tl.tensor, upstream_i: tl.tensor, upstream_j: tl.tensor, gradient_n: tl.tensor,
    gradient_c: tl.tensor, gradient_y: tl.tensor, gradient_x: tl.tensor, groups_y: tl.tensor, groups_x: tl.tensor,
    INDEX: tl.constexpr, PLANES: tl.constexpr, PIXELS: tl.constexpr,
) -> None:  # fmt: skip
    """A program has one place in the grid of maps, and adds the bins that read there in the order of the boxes."""
    stack, c, first = tile(depth, height * width, INDEX, PLANES, PIXELS)
    n, gi, gj = stack // groups_x // groups_y, stack // groups_x % groups_y, stack % groups_x
    pixel = first + tl.arange(0, PIXELS)[None, :]
    y, x = pixel // width, pixel % width
    total = filled((PLANES, PIXELS), 0.0, upstream)
    for box in range(boxes.to(INDEX)):
        if tl.load(images + box) == n:
            for i in range(tl.cdiv(gi * down, groups_y), tl.cdiv((gi + 1) * down, groups_y)):
                top, bottom = span(rows, box * down + i, height, True)
                if (top * width < first + PIXELS) & (bottom * width > first):
                    values = upstream + (box * upstream_k + c * upstream_c + i * upstream_i)
                    for j in range(tl.cdiv(gj * across, groups_x), tl.cdiv((gj + 1) * across, groups_x)):
                        left, right = span(columns, box * across + j, width, True)
                        value = widened(tl.load(values + j * upstream_j, c < depth, other=0))
                        share = value / tl.maximum((bottom - top) * (right - left), 1).to(value.dtype)
                        total += tl.where((y >= top) & (y < bottom) & (x >= left) & (x < right), share, 0.0)
    channel = (c * groups_y + gi) * groups_x + gj
    offsets = n * gradient_n + channel * gradient_c + y * gradient_y + x * gradient_x
    tl.store(gradient + offsets, total, (c < depth) & (y < height))
