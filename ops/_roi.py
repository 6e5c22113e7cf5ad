"""Fast R-CNN's ROI max pooling."""

import math
from typing import Any

import torch
from torch import Tensor

from ._arguments import PairLike, as_pair, widen
from ._bins import Bins, Rois, checked_operands, roi_bins
from ._native import call, check_maps_shape, check_operand, runs_natively
from ._registry import define
from ._winners import input_gradient, read_winners, save_winners

# torchvision's running maximum starts here in every dtype, so NaN and -inf never win.
_LOWEST = torch.finfo(torch.float32).min


def roi_pool(input: Tensor, rois: Rois, output_size: PairLike, spatial_scale: float = 1.0) -> Tensor:
    """Cut each box into a grid of bins and take each bin's maximum, as `torchvision.ops.roi_pool` does.

    The first of equal maxima gets the gradient, NaN is passed over, and a bin outside the map gives 0.

    Args:
        input: feature maps, `(N, C, H, W)`.
        rois: `(K, 5)` rows of batch index, x1, y1, x2, y2 with the ends included, or one `(L, 4)` tensor per image.
        output_size: the number of bins, as one integer or as `(height, width)`.
        spatial_scale: the factor that takes box coordinates to feature-map coordinates.

    Returns:
        `(K, C, height, width)`.
    """
    bins = roi_bins(input, rois, as_pair("output_size", output_size), spatial_scale)
    if not runs_natively(input):
        return _pool_portably(input, bins)
    output: Tensor = torch.ops.gradcheck_cli.roi_pool(input, *bins)[0]
    return output


def _pool_portably(input: Tensor, bins: Bins) -> Tensor:
    images, rows, columns = (part.to(input.device) for part in bins)
    empty = (rows[:, None, :, None].diff() * columns[:, None, None].diff()).squeeze(4) == 0
    winners = _find_winners(widen(input.detach()), bins).masked_fill(empty, -1)
    values = read_winners(widen(input), images, winners, 0.0)
    return values.masked_fill(~(values > _LOWEST), _LOWEST).to(input.dtype)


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


def _pool_natively(input: Tensor, images: Tensor, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    check_maps_shape(input.shape)
    check_operand("input", input, (None,) * 4)
    bins = checked_operands(images, rows, columns)
    output, winners = _empty_results(input, *bins)
    call("roi_pool", input, *bins, output, winners)
    return output, winners


def _empty_results(input: Tensor, images: Tensor, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    shape = (images.shape[0], input.shape[1], rows.shape[1], columns.shape[1])
    return input.new_empty(shape), input.new_empty(shape, dtype=torch.int32)


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    save_winners(ctx, inputs[0], inputs[1], output[1])


def _backward(ctx: Any, upstream: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    return input_gradient(ctx, upstream), None, None, None


define(
    "roi_pool(Tensor input, Tensor images, Tensor rows, Tensor columns) -> (Tensor, Tensor)",
    _pool_natively,
    _empty_results,
    save=_save,
    backward=_backward,
)
