"""The pooling ops in torch's own ops, for any device and dtype. Autograd can follow each forward."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._arguments import widen
from .._layout import ROI_LOWEST, Axis, Bins, empty_maps, memory_format
from . import edges

__all__ = [
    "maxpool",
    "maxpool_backward",
    "psroi_bins",
    "psroi_pool",
    "psroi_spread",
    "roi_bins",
    "roi_pool",
    "roi_pool_backward",
]


def roi_bins(boxes: Tensor, shape: Sequence[int], size: Sequence[int], scale: float) -> Bins:
    return edges.roi_bins(boxes.cpu(), shape, size, scale).to(boxes.device)


def psroi_bins(boxes: Tensor, shape: Sequence[int], size: Sequence[int], scale: float) -> Bins:
    return edges.psroi_bins(boxes.cpu(), shape, size, scale).to(boxes.device)


def read_winners(input: Tensor, images: Tensor, winners: Tensor, default: float) -> Tensor:
    """The winners' values, and `default` where there is none. Differentiable to any order."""
    _, channels, height, width = input.shape
    planes = images[:, None] * channels + torch.arange(channels, device=input.device)
    positions = (planes * (height * width))[:, :, None, None] + winners.clamp(min=0)
    values = widen(input).flatten().gather(0, positions.flatten()).view(winners.shape)
    return values.masked_fill(winners < 0, default).to(input.dtype)


def _scatter(upstream: Tensor, images: Tensor, winners: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    """The adjoint of `read_winners`."""
    area, values = shape[2] * shape[3], widen(upstream)
    planes = images[:, None] * shape[1] + torch.arange(shape[1], device=upstream.device)
    positions = (planes * area)[:, :, None, None] + winners.clamp(0, area - 1)
    values = values.masked_fill((winners < 0) | (winners >= area), 0)
    sums = values.new_zeros(math.prod(shape)).index_add_(0, positions.flatten(), values.flatten())
    return empty_maps(upstream, shape, channels_last).copy_(sums.view(shape))


def maxpool(input: Tensor, down: Axis, across: Axis, channels_last: bool) -> tuple[Tensor, Tensor]:
    """The last maximum of a window is the last among its rows' last maxima, so the axes are reduced in turn."""
    lowest = -math.inf if input.is_floating_point() else torch.iinfo(input.dtype).min
    row_maxima, columns = _last_maxima(input.detach(), 3, across, lowest)
    rows = _last_maxima(row_maxima, 2, down, lowest)[1].long()
    columns = columns.gather(2, rows.clamp(min=0))
    winners = (rows * input.shape[3] + columns).masked_fill((rows < 0) | (columns < 0), -1)
    output = read_winners(input, torch.arange(input.shape[0], device=input.device), winners, lowest)
    layout = memory_format(channels_last)
    return output.contiguous(memory_format=layout), winners.contiguous(memory_format=layout)


def maxpool_backward(
    upstream: Tensor, winners: Tensor, down: Axis, across: Axis, shape: Sequence[int], channels_last: bool
) -> Tensor:
    return _scatter(upstream, torch.arange(shape[0], device=upstream.device), winners, shape, channels_last)


def _last_maxima(values: Tensor, dim: int, axis: Axis, lowest: float) -> tuple[Tensor, Tensor]:
    """Each window's maximum along `dim` and the last place that holds it, or -1 if the window is all padding."""
    windows = _windows(values, dim, axis, lowest)
    maxima = windows.amax(dim=0)
    tied = (windows == maxima) | windows.isnan()
    # The work is bound by memory, so places are as narrow as they can be. They count from 1, and padding is 0.
    size = values.shape[dim]
    places = torch.arange(1, size + 1, dtype=torch.int16 if size < 2**15 - 1 else torch.int64, device=values.device)
    places = _windows(places.view([size if each == dim else 1 for each in range(4)]), dim, axis, 0)
    return maxima, (tied * places).amax(dim=0) - 1


def _windows(values: Tensor, dim: int, axis: Axis, filler: float) -> Tensor:
    """The windows along `dim`, with their taps as a new first dimension, over which reductions vectorise."""
    shape = list(values.shape)
    shape[dim] = max((axis.windows - 1) * axis.stride + axis.reach, axis.padding + values.shape[dim])
    padded = values.new_full(shape, filler)
    padded.narrow(dim, axis.padding, values.shape[dim]).copy_(values)
    windows = padded.unfold(dim, axis.reach, axis.stride).narrow(dim, 0, axis.windows)
    return windows[..., :: axis.dilation].movedim(-1, 0).contiguous()


def roi_pool(input: Tensor, bins: Bins) -> tuple[Tensor, Tensor]:
    images, rows, columns = bins.to(input.device)
    empty = (rows[:, None, :, None].diff() * columns[:, None, None].diff()).squeeze(4) == 0
    winners = _find_winners(widen(input.detach()), bins).masked_fill(empty, -1)
    values = read_winners(widen(input), images, winners, 0.0)
    lost = ~(values > ROI_LOWEST)
    return values.masked_fill(lost, ROI_LOWEST).to(input.dtype), winners.masked_fill(lost, -1)


def roi_pool_backward(
    upstream: Tensor, winners: Tensor, bins: Bins, shape: Sequence[int], channels_last: bool
) -> Tensor:
    return _scatter(upstream, bins.images, winners, shape, channels_last)


def _find_winners(input: Tensor, bins: Bins) -> Tensor:
    """Rank each plane's pixels, best and then earliest first. A bin's winner is then its lowest rank."""
    count, channels, height, width = input.shape
    order = input.masked_fill(input.isnan(), -math.inf).flatten(2).argsort(dim=2, descending=True, stable=True)
    places = torch.arange(height * width, dtype=torch.int32, device=input.device).expand(order.shape)
    ranks = torch.empty_like(order, dtype=torch.int32).scatter(2, order, places)
    lowest = _bin_minima(ranks.transpose(1, 2).reshape(count, height, width, channels).contiguous(), bins)
    lowest = lowest.view(len(bins.images), bins.rows.shape[1], bins.columns.shape[1], channels).permute(0, 3, 1, 2)
    return read_winners(order.view(input.shape), bins.images.to(input.device), lowest.contiguous(), 0)


def _bin_minima(table: Tensor, bins: Bins) -> Tensor:
    """Each bin's minimum in an (N, H, W, C) table, as (bins, C).

    Four overlapping blocks with power-of-two sides cover any bin. Each round doubles a side of the blocks and
    answers the bins that they now fit, so the rounds are logarithmic in the largest bin and one table is held.
    """
    edges = torch.stack(bins.flatten())
    heights, widths = edges[2] - edges[1], edges[4] - edges[3]
    minima = table.new_zeros(edges.shape[1], table.shape[3])
    for tall in _powers_of_two(heights):
        table = blocks = _double_blocks(table, 1, tall)
        for wide in _powers_of_two(widths):
            blocks = _double_blocks(blocks, 2, wide)
            fitting = ((heights // tall == 1) & (widths // wide == 1)).nonzero().flatten()
            image, top, bottom, left, right = edges[:, fitting].to(table.device)
            corners = [blocks[image, y, x] for y in (top, bottom - tall) for x in (left, right - wide)]
            minima[fitting.to(table.device)] = torch.stack(corners).amin(dim=0)
    return minima


def _powers_of_two(sides: Tensor) -> list[int]:
    longest = int(sides.max()) if len(sides) else 0
    return [2**level for level in range(longest.bit_length())]


def _double_blocks(table: Tensor, dim: int, side: int) -> Tensor:
    """Minima over `side` entries along `dim`, from a table of minima over half as many."""
    if side == 1:
        return table
    length = table.shape[dim] - side // 2
    return torch.minimum(table.narrow(dim, 0, length), table.narrow(dim, side // 2, length))


def psroi_pool(input: Tensor, bins: Bins, groups: Sequence[int]) -> Tensor:
    """Add up each bin's own pixels. A summed-area table would cancel digits, and carry a NaN to other bins."""
    count, channels, height, width = input.shape
    maps = groups[0] * groups[1]
    depth = channels // maps
    owners, pixels, areas = _pixels_of_bins(bins.to(input.device), groups, height, width)
    table = widen(input).reshape(count, depth, maps * height * width).transpose(1, 2).flatten(0, 1).contiguous()
    sums = table.new_zeros(len(areas), depth).index_add(0, owners, table.index_select(0, pixels))
    means = sums / areas.clamp(min=1)[:, None]
    means = means.view(len(bins.images), bins.rows.shape[1], bins.columns.shape[1], depth)
    return means.permute(0, 3, 1, 2).contiguous().to(input.dtype)


def psroi_spread(upstream: Tensor, bins: Bins, groups: Sequence[int], shape: Sequence[int]) -> Tensor:
    count, _, height, width = shape
    depth, stack = upstream.shape[1], groups[0] * groups[1] * height * width
    owners, pixels, areas = _pixels_of_bins(bins, groups, height, width)
    shares = widen(upstream).permute(0, 2, 3, 1).flatten(0, 2) / areas.clamp(min=1)[:, None]
    table = shares.new_zeros(count * stack, depth).index_add_(0, pixels, shares.index_select(0, owners))
    return empty_maps(upstream, shape).copy_(table.view(count, stack, depth).transpose(1, 2).reshape(shape))


def _pixels_of_bins(bins: Bins, groups: Sequence[int], height: int, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """For every pixel of every bin, its bin and its row in a table of (image, map, y, x); then each bin's area."""
    image, top, bottom, left, right = bins.flatten()
    areas = (bottom - top) * (right - left)
    corners = ((image * (groups[0] * groups[1]) + _maps_of_bins(bins, groups)) * height + top) * width + left
    return *_list_pixels(corners, right - left, areas, width), areas


def _maps_of_bins(bins: Bins, groups: Sequence[int]) -> Tensor:
    height, width, device = bins.rows.shape[1], bins.columns.shape[1], bins.rows.device
    rows = torch.arange(height, device=device) * groups[0] // height
    columns = torch.arange(width, device=device) * groups[1] // width
    return (rows[:, None] * groups[1] + columns).flatten().repeat(len(bins.images))


def _list_pixels(corners: Tensor, widths: Tensor, areas: Tensor, row_stride: int) -> tuple[Tensor, Tensor]:
    """For every pixel of every bin, its bin and its flat position."""
    owners = torch.repeat_interleave(areas)
    offsets = torch.arange(len(owners), device=areas.device) - (areas.cumsum(0) - areas)[owners]
    widths = widths[owners]
    return owners, corners[owners] + offsets // widths * row_stride + offsets % widths
