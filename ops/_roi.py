"""Fast R-CNN's ROI max pooling."""

from typing import Any

import torch
from torch import Tensor

from . import _backends
from ._arguments import PairLike, as_pair
from ._backends import portable
from ._bins import BINS, Rois, checked_bins, roi_bins
from ._layout import Bins, empty_maps, empty_maxima, is_channels_last
from ._registry import check_maps, check_operand, define


def roi_pool(input: Tensor, rois: Rois, output_size: PairLike, spatial_scale: float = 1.0) -> Tensor:
    """Cut each box into a grid of bins and take each bin's maximum, as `torchvision.ops.roi_pool` does.

    The first of equal maxima gets the gradient, NaN is passed over, and a bin outside the map gives 0.
    Boxes get no gradient, and one that is not finite is an error.

    Args:
        input: feature maps, `(N, C, H, W)`.
        rois: `(K, 5)` rows of batch index, x1, y1, x2, y2 with the ends included, or one `(L, 4)` tensor per image.
        output_size: the number of bins, as one integer or as `(height, width)`.
        spatial_scale: the factor that takes box coordinates to feature-map coordinates.

    Returns:
        `(K, C, height, width)`.
    """
    bins = roi_bins(input, rois, as_pair("output_size", output_size), spatial_scale)
    if not _backends.has_kernels(input):
        return portable.roi_pool(input, bins)[0]
    output: Tensor = torch.ops.gradcheck_cli.roi_pool(input, *bins.to(input.device))[0]
    return output


def _pool(input: Tensor, images: Tensor, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    check_maps(input.shape)
    check_operand("input", input, (None,) * 4)
    output, winners = _backends.run("roi_pool", input, checked_bins(input.device, images, rows, columns))
    return output, winners.int()


def _empty_results(input: Tensor, images: Tensor, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    return empty_maxima(input, Bins(images, rows, columns).pooled_shape(input.shape[1]))


def _scatter(
    upstream: Tensor,
    winners: Tensor,
    images: Tensor,
    rows: Tensor,
    columns: Tensor,
    shape: list[int],
    channels_last: bool,
) -> Any:
    check_maps(shape)
    bins = checked_bins(upstream.device, images, rows, columns)
    check_operand("upstream", upstream, bins.pooled_shape(shape[1]))
    check_operand("winners", winners, upstream.shape, torch.int32, upstream.device)
    return _backends.run("roi_pool_backward", upstream, winners, bins, shape, channels_last)


def _empty_gradient(
    upstream: Tensor,
    winners: Tensor,
    images: Tensor,
    rows: Tensor,
    columns: Tensor,
    shape: list[int],
    channels_last: bool,
) -> Tensor:
    return empty_maps(upstream, shape, channels_last)


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1], *inputs[1:])
    ctx.set_materialize_grads(False)  # Otherwise autograd fills a gradient of zeros for the winners.
    ctx.geometry = inputs[0].shape, is_channels_last(inputs[0])


def _backward(ctx: Any, upstream: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if upstream is None:
        return (None,) * 4
    return torch.ops.gradcheck_cli.roi_pool_backward(upstream, *ctx.saved_tensors, *ctx.geometry), *[None] * 3


def _save_winners(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])


def _second_backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    winners, images = ctx.saved_tensors
    return portable.read_winners(upstream, images, winners, 0.0), *[None] * 6


define(f"roi_pool(Tensor input, {BINS}) -> (Tensor, Tensor)", _pool, _empty_results, save=_save, backward=_backward)
define(
    f"roi_pool_backward(Tensor upstream, Tensor winners, {BINS}, SymInt[] shape, bool channels_last) -> Tensor",
    _scatter,
    _empty_gradient,
    save=_save_winners,
    backward=_second_backward,
)
