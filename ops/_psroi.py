"""R-FCN's position-sensitive ROI average pooling."""

import torch
from torch import Tensor

from ._arguments import Pair, PairLike, as_pair, widen
from ._bins import Bins, Rois, psroi_bins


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
    return _pool_portably(input, Bins(*(part.to(input.device) for part in bins)), groups)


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
