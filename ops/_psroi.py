"""R-FCN's position-sensitive ROI average pooling."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._arguments import Pair, PairLike, as_pair, widen
from ._bins import Bins, Rois, checked_operands, psroi_bins
from ._native import call, check_maps_shape, check_operand, runs_natively
from ._registry import define


def psroi_pool(
    input: Tensor,
    rois: Rois,
    output_size: PairLike,
    spatial_scale: float = 1.0,
    group_size: PairLike | None = None,
) -> Tensor:
    """Cut each box into a grid of bins, and average each bin over the channels that belong to its place in the grid.

    Output `(c, i, j)` averages input channel `(c * group_size + gi) * group_size + gj`, where
    `gi = i * group_size // height` and `gj = j * group_size // width`. A bin outside the map gives 0.

    Args:
        input: score maps, `(N, C, H, W)`.
        rois: `(K, 5)` rows of batch index, x1, y1, x2, y2 with the ends included, or one `(L, 4)` tensor per image.
        output_size: the number of bins, as one integer or as `(height, width)`.
        spatial_scale: the factor that takes box coordinates to feature-map coordinates.
        group_size: the side of the grid of score maps, or its height and width. The default is `output_size`.

    Returns:
        `(K, C / group_size², height, width)`.
    """
    size = as_pair("output_size", output_size)
    groups = size if group_size is None else as_pair("group_size", group_size)
    bins = psroi_bins(input, rois, size, spatial_scale)
    if input.shape[1] % (groups[0] * groups[1]):
        raise ValueError(
            f"input has {input.shape[1]} channels, which is not a multiple of the {groups[0]}×{groups[1]} maps "
            f"that {'output_size' if group_size is None else 'group_size'} asks for"
        )
    if not runs_natively(input):
        return _pool_portably(input, Bins(*(part.to(input.device) for part in bins)), groups)
    output: Tensor = torch.ops.gradcheck_cli.psroi_pool(input, *bins, groups)
    return output


def _pool_portably(input: Tensor, bins: Bins, groups: Pair) -> Tensor:
    """Add up each bin's own pixels. A summed-area table would cancel digits, and carry a NaN to other bins."""
    count, channels, height, width = input.shape
    maps = groups[0] * groups[1]
    depth = channels // maps
    image, top, bottom, left, right = bins.flatten()
    areas = (bottom - top) * (right - left)
    corners = ((image * maps + _maps_of_bins(bins, groups)) * height + top) * width + left
    owners, pixels = _list_pixels(corners, right - left, areas, width)

    table = widen(input).reshape(count, depth, maps * height * width).transpose(1, 2).flatten(0, 1).contiguous()
    sums = table.new_zeros(len(areas), depth).index_add(0, owners, table.index_select(0, pixels))
    means = sums / areas.clamp(min=1)[:, None]
    means = means.view(len(bins.images), bins.rows.shape[1], bins.columns.shape[1], depth)
    return means.permute(0, 3, 1, 2).contiguous().to(input.dtype)


def _maps_of_bins(bins: Bins, groups: Pair) -> Tensor:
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


def _pool_natively(input: Tensor, images: Tensor, rows: Tensor, columns: Tensor, groups: list[int]) -> Tensor:
    _check_stacks(input.shape, groups)
    check_operand("input", input, (None,) * 4)
    bins = checked_operands(images, rows, columns)
    output = _empty_output(input, *bins, groups)
    call("psroi_pool", input.contiguous(), *bins, groups, output)
    return output


def _spread_natively(
    upstream: Tensor, images: Tensor, rows: Tensor, columns: Tensor, groups: list[int], shape: list[int]
) -> Tensor:
    """The adjoint of pooling. Both are linear, so each is the other's backward."""
    _check_stacks(shape, groups)
    bins = checked_operands(images, rows, columns)
    check_operand("upstream", upstream, _output_shape(shape, bins, groups))
    gradient = upstream.new_empty(shape)
    call("psroi_spread", upstream.contiguous(), *bins, groups, gradient)
    return gradient


def _check_stacks(shape: Sequence[int], groups: list[int]) -> None:
    check_maps_shape(shape)
    if len(groups) != 2 or min(groups) < 1 or shape[1] % (groups[0] * groups[1]):
        raise ValueError(f"groups must be two positive integers whose product divides {shape[1]}, not {groups}")


def _output_shape(shape: Sequence[int], bins: Bins, groups: list[int]) -> tuple[int, ...]:
    return bins.images.shape[0], shape[1] // (groups[0] * groups[1]), bins.rows.shape[1], bins.columns.shape[1]


def _empty_output(input: Tensor, images: Tensor, rows: Tensor, columns: Tensor, groups: list[int]) -> Tensor:
    return input.new_empty(_output_shape(input.shape, Bins(images, rows, columns), groups))


def _empty_gradient(
    upstream: Tensor, images: Tensor, rows: Tensor, columns: Tensor, groups: list[int], shape: list[int]
) -> Tensor:
    return upstream.new_empty(shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:4])
    ctx.shape, ctx.groups = inputs[0].shape, inputs[4]


def _pool_backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    return torch.ops.gradcheck_cli.psroi_spread(upstream, *ctx.saved_tensors, ctx.groups, ctx.shape), *[None] * 4


def _spread_backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    return torch.ops.gradcheck_cli.psroi_pool(upstream, *ctx.saved_tensors, ctx.groups), *[None] * 5


_BINS = "Tensor images, Tensor rows, Tensor columns, SymInt[] groups"
define(
    f"psroi_pool(Tensor input, {_BINS}) -> Tensor", _pool_natively, _empty_output, save=_save, backward=_pool_backward
)
define(
    f"psroi_spread(Tensor upstream, {_BINS}, SymInt[] shape) -> Tensor",
    _spread_natively,
    _empty_gradient,
    save=_save,
    backward=_spread_backward,
)
