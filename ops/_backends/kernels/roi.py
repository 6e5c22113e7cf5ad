"""ROI max pooling, and its backward with atomics and without."""

import triton.language as tl

from ..._layout import ROI_LOWEST
from .common import filled, image_of, kernel, lanes, span, tile, unravel, widened

_LOWEST = tl.constexpr(ROI_LOWEST)


@kernel
def roi_pool(
    input: tl.tensor, images: tl.tensor, rows: tl.tensor, columns: tl.tensor, output: tl.tensor, winners: tl.tensor,
    count: tl.tensor, channels: tl.tensor, down: tl.tensor, across: tl.tensor, batch: tl.tensor, height: tl.tensor,
    width: tl.tensor, input_n: tl.tensor, input_c: tl.tensor, input_y: tl.tensor, input_x: tl.tensor,
    INDEX: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A block mostly holds bins of one box, which differ in size by a pixel at most."""
    index = lanes(INDEX, BLOCK)
    box, c, i, j = unravel(index, channels, down, across)
    n, exists = image_of(images, box, batch, index < count)
    top, bottom = span(rows, box * down + i, height, exists)
    left, right = span(columns, box * across + j, width, exists)
    plane = input + (n * input_n + c * input_c)
    best = tl.where((top < bottom) & (left < right), filled((BLOCK,), _LOWEST, input), 0.0)
    winner = tl.full((BLOCK,), -1, tl.int32)
    widest = tl.max(right - left)
    for dy in range(tl.max(bottom - top)):
        for dx in range(widest):
            real = (dy < bottom - top) & (dx < right - left)
            y, x = top + dy, left + dx
            value = widened(tl.load(plane + (y * input_y + x * input_x), real, other=0))
            wins = real & (value > best)
            best = tl.where(wins, value, best)
            winner = tl.where(wins, (y * width + x).to(tl.int32), winner)
    tl.store(output + index, best, index < count)
    tl.store(winners + index, winner, index < count)


@kernel
def roi_scatter(
    upstream: tl.tensor, winners: tl.tensor, images: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    gradient: tl.tensor, boxes: tl.tensor, channels: tl.tensor, down: tl.tensor, across: tl.tensor, batch: tl.tensor,
    height: tl.tensor, width: tl.tensor, upstream_k: tl.tensor, upstream_c: tl.tensor, upstream_i: tl.tensor,
    upstream_j: tl.tensor, gradient_n: tl.tensor, gradient_c: tl.tensor, gradient_y: tl.tensor, gradient_x: tl.tensor,
    INDEX: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index = lanes(INDEX, BLOCK)
    box, c, i, j = unravel(index, channels, down, across)
    n, exists = image_of(images, box, batch, box < boxes)
    winner = tl.load(winners + index, exists, other=-1).to(INDEX)
    won = (winner >= 0) & (winner < height * width)
    value = tl.load(upstream + (box * upstream_k + c * upstream_c + i * upstream_i + j * upstream_j), won, other=0)
    pixel = n * gradient_n + c * gradient_c + winner // width * gradient_y + winner % width * gradient_x
    tl.atomic_add(gradient + pixel, widened(value), won, sem="relaxed")


@kernel
def roi_gather(
    upstream: tl.tensor, winners: tl.tensor, images: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    gradient: tl.tensor, boxes: tl.tensor, channels: tl.tensor, down: tl.tensor, across: tl.tensor, batch: tl.tensor,
    height: tl.tensor, width: tl.tensor, upstream_k: tl.tensor, upstream_c: tl.tensor, upstream_i: tl.tensor,
    upstream_j: tl.tensor, gradient_n: tl.tensor, gradient_c: tl.tensor, gradient_y: tl.tensor, gradient_x: tl.tensor,
    INDEX: tl.constexpr, PLANES: tl.constexpr, PIXELS: tl.constexpr,
) -> None:  # fmt: skip
    """Adds in the order of the boxes and their bins, as the CPU does."""
    n, c, first = tile(channels, height * width, INDEX, PLANES, PIXELS)
    pixel = first + tl.arange(0, PIXELS)[None, :]
    total = filled((PLANES, PIXELS), 0.0, upstream)
    for box in range(boxes.to(INDEX)):
        if tl.load(images + box) == n:
            for i in range(down.to(INDEX)):
                top, bottom = span(rows, box * down + i, height, True)
                if (top * width < first + PIXELS) & (bottom * width > first):
                    positions = winners + ((box * channels + c) * down + i) * across
                    values = upstream + (box * upstream_k + c * upstream_c + i * upstream_i)
                    for j in range(across.to(INDEX)):
                        winner = tl.load(positions + j, c < channels, other=-1)
                        value = widened(tl.load(values + j * upstream_j, c < channels, other=0))
                        total += tl.where(winner == pixel, value, 0.0)
    offsets = n * gradient_n + c * gradient_c + pixel // width * gradient_y + pixel % width * gradient_x
    tl.store(gradient + offsets, total, (c < channels) & (pixel < height * width))
