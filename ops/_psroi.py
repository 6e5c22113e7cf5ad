"""R-FCN's position-sensitive ROI average pooling."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _backends
from ._arguments import PairLike, as_pair
from ._backends import portable
from ._bins import BINS, Rois, checked_bins, psroi_bins
from ._layout import Bins
from ._registry import check_maps, check_operand, define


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

    Along x, and y alike, a box starts at `round(x1) * scale`, ends at `(round(x2) + 1) * scale` and is at least 0.1
    wide. Halves round away from zero. With bins of width `bin`, bin `j` covers the pixels from `floor(start + j * bin)`
    up to but not including `ceil(start + (j + 1) * bin)`, computed in float64 and clipped to the input.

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
    if not _backends.has_kernels(input):
        return portable.psroi_pool(input, bins, groups)
    output: Tensor = torch.ops.gradcheck_cli.psroi_pool(input, *bins.to(input.device), groups)
    return output


def _pool(input: Tensor, images: Tensor, rows: Tensor, columns: Tensor, groups: list[int]) -> Any:
    _check_stacks(input.shape, groups)
    check_operand("input", input, (None,) * 4)
    return _backends.run("psroi_pool", input, checked_bins(input.device, images, rows, columns), groups)


def _spread(
    upstream: Tensor, images: Tensor, rows: Tensor, columns: Tensor, groups: list[int], shape: list[int]
) -> Any:
    """The adjoint of pooling. Both are linear, so each is the other's backward."""
    _check_stacks(shape, groups)
    bins = checked_bins(upstream.device, images, rows, columns)
    check_operand("upstream", upstream, _output_shape(shape, bins, groups))
    return _backends.run("psroi_spread", upstream, bins, groups, shape)


def _check_stacks(shape: Sequence[int], groups: list[int]) -> None:
    check_maps(shape)
    if len(groups) != 2 or min(groups) < 1 or shape[1] % (groups[0] * groups[1]):
        raise ValueError(f"groups must be two positive integers whose product divides {shape[1]}, not {groups}")


def _output_shape(shape: Sequence[int], bins: Bins, groups: list[int]) -> tuple[int, ...]:
    return bins.pooled_shape(shape[1] // (groups[0] * groups[1]))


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


_BINS = f"{BINS}, SymInt[] groups"
define(f"psroi_pool(Tensor input, {_BINS}) -> Tensor", _pool, _empty_output, save=_save, backward=_pool_backward)
define(
    f"psroi_spread(Tensor upstream, {_BINS}, SymInt[] shape) -> Tensor",
    _spread,
    _empty_gradient,
    save=_save,
    backward=_spread_backward,
)
