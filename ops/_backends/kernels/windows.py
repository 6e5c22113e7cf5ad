"""The max pool. The lanes are neighbours in the memory of the result."""

from typing import Any

import triton
import triton.language as tl

from .common import filled, kernel, lanes, unravel, widened


@triton.jit
def _coordinates(
    index: tl.tensor, channels: tl.tensor, height: tl.tensor, width: tl.tensor, CHANNELS_LAST: tl.constexpr
) -> Any:
    if CHANNELS_LAST:
        n, y, x, c = unravel(index, height, width, channels)
    else:
        n, c, y, x = unravel(index, channels, height, width)
    return n, c, y, x


@triton.jit
def _pixels(
    window: tl.tensor,
    size: tl.tensor,
    REACH: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDING: tl.constexpr,
    DILATION: tl.constexpr,
) -> Any:
    """A window's first tap that is no padding, and its end."""
    start = window * STRIDE - PADDING
    skipped = (tl.maximum(-start, 0) + (DILATION - 1)) // DILATION
    return start + skipped * DILATION, tl.minimum(start + REACH, size)


@kernel
def maxpool(
    input: tl.tensor, output: tl.tensor, winners: tl.tensor, count: tl.tensor, channels: tl.tensor, height: tl.tensor,
    width: tl.tensor, rows: tl.tensor, columns: tl.tensor, input_n: tl.tensor, input_c: tl.tensor, input_y: tl.tensor,
    input_x: tl.tensor, REACH_Y: tl.constexpr, STRIDE_Y: tl.constexpr, PADDING_Y: tl.constexpr,
    DILATION_Y: tl.constexpr, REACH_X: tl.constexpr, STRIDE_X: tl.constexpr, PADDING_X: tl.constexpr,
    DILATION_X: tl.constexpr, TAPS_Y: tl.constexpr, TAPS_X: tl.constexpr, CHANNELS_LAST: tl.constexpr,
    INDEX: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index = lanes(INDEX, BLOCK)
    mask = index < count
    n, c, i, j = _coordinates(index, channels, rows, columns, CHANNELS_LAST)
    y, bottom = _pixels(i, height, REACH_Y, STRIDE_Y, PADDING_Y, DILATION_Y)
    left, right = _pixels(j, width, REACH_X, STRIDE_X, PADDING_X, DILATION_X)
    plane = input + (n * input_n + c * input_c)
    best = filled((BLOCK,), float("-inf"), input)
    winner = tl.full((BLOCK,), -1, tl.int32)
    for _ in range(TAPS_Y):
        x = left
        for _ in range(TAPS_X):
            real = mask & (y < bottom) & (x < right)
            value = widened(tl.load(plane + (y * input_y + x * input_x), real, other=0))
            wins = real & ((value >= best) | (value != value))
            best = tl.where(wins, value, best)
            winner = tl.where(wins, (y * width + x).to(tl.int32), winner)
            x += DILATION_X
        y += DILATION_Y
    tl.store(output + index, best, mask)
    tl.store(winners + index, winner, mask)


@triton.jit
def _windows(
    pixel: tl.tensor, count: tl.tensor, REACH: tl.constexpr, STRIDE: tl.constexpr, PADDING: tl.constexpr
) -> Any:
    """The first and the last window that spans a pixel."""
    first = tl.maximum(pixel + PADDING - REACH + STRIDE, 0) // STRIDE
    return first, tl.minimum((pixel + PADDING) // STRIDE, count - 1)


@kernel
def maxpool_backward(
    upstream: tl.tensor, winners: tl.tensor, gradient: tl.tensor, count: tl.tensor, channels: tl.tensor,
    height: tl.tensor, width: tl.tensor, rows: tl.tensor, columns: tl.tensor, upstream_n: tl.tensor,
    upstream_c: tl.tensor, upstream_i: tl.tensor, upstream_j: tl.tensor, winners_n: tl.tensor, winners_c: tl.tensor,
    winners_i: tl.tensor, winners_j: tl.tensor, REACH_Y: tl.constexpr, STRIDE_Y: tl.constexpr, PADDING_Y: tl.constexpr,
    REACH_X: tl.constexpr, STRIDE_X: tl.constexpr, PADDING_X: tl.constexpr, OVERLAP_Y: tl.constexpr,
    OVERLAP_X: tl.constexpr, CHANNELS_LAST: tl.constexpr, INDEX: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each pixel asks the windows over it whether it won. That needs no atomics and no zeroing."""
    index = lanes(INDEX, BLOCK)
    mask = index < count
    n, c, y, x = _coordinates(index, channels, height, width, CHANNELS_LAST)
    i, last_i = _windows(y, rows, REACH_Y, STRIDE_Y, PADDING_Y)
    first_j, last_j = _windows(x, columns, REACH_X, STRIDE_X, PADDING_X)
    values = upstream + (n * upstream_n + c * upstream_c)
    positions = winners + (n * winners_n + c * winners_c)
    total = filled((BLOCK,), 0.0, upstream)
    for _ in range(OVERLAP_Y):
        j = first_j
        for _ in range(OVERLAP_X):
            real = mask & (i <= last_i) & (j <= last_j)
            won = tl.load(positions + (i * winners_i + j * winners_j), real, other=-1) == y * width + x
            total += widened(tl.load(values + (i * upstream_i + j * upstream_j), real & won, other=0))
            j += 1
        i += 1
    tl.store(gradient + index, total, mask)
