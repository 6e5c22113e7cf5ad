"""What the two max pools share: reading the winning pixels, and sending gradients back to them.

`winners[k, c, i, j]` is a position `y * W + x` in channel c of image `images[k]`, or -1 where nothing won.
"""

from typing import Any

import torch
from torch import Tensor

from ._arguments import widen
from ._native import call, check_maps_shape, check_operand
from ._registry import define


def read_winners(input: Tensor, images: Tensor, winners: Tensor, default: float) -> Tensor:
    """The winners' values, and `default` where there is none. Differentiable to any order."""
    _, channels, height, width = input.shape
    planes = images[:, None] * channels + torch.arange(channels, device=input.device)
    positions = (planes * (height * width))[:, :, None, None] + winners.clamp(min=0)
    values = widen(input).flatten().gather(0, positions.flatten()).view(winners.shape)
    return values.masked_fill(winners < 0, default).to(input.dtype)


def is_channels_last(input: Tensor) -> bool:
    return input.is_contiguous(memory_format=torch.channels_last) and not input.is_contiguous()


def memory_format(channels_last: bool) -> torch.memory_format:
    return torch.channels_last if channels_last else torch.contiguous_format


def save_winners(ctx: Any, input: Tensor, images: Tensor, winners: Tensor) -> None:
    """Prepare `input_gradient` in a native max pool's forward."""
    ctx.save_for_backward(images, winners)
    ctx.set_materialize_grads(False)  # Otherwise autograd fills a gradient of zeros for the winners.
    ctx.shape, ctx.channels_last = input.shape, is_channels_last(input)


def input_gradient(ctx: Any, upstream: Tensor | None) -> Tensor | None:
    if upstream is None:
        return None
    gradient: Tensor = torch.ops.gradcheck_cli.scatter_to_winners(
        upstream, *ctx.saved_tensors, ctx.shape, ctx.channels_last
    )
    return gradient


def _scatter(upstream: Tensor, images: Tensor, winners: Tensor, shape: list[int], channels_last: bool) -> Tensor:
    check_maps_shape(shape)
    check_operand("upstream", upstream, (None, shape[1], None, None))
    check_operand("images", images, upstream.shape[:1], torch.int64)
    check_operand("winners", winners, upstream.shape, torch.int32)
    gradient = _empty_gradient(upstream, images, winners, shape, channels_last)
    call("scatter_to_winners", upstream.flatten(2), images.contiguous(), winners.flatten(2), channels_last, gradient)
    return gradient


def _empty_gradient(upstream: Tensor, images: Tensor, winners: Tensor, shape: list[int], channels_last: bool) -> Tensor:
    return torch.empty(shape, dtype=upstream.dtype, device=upstream.device, memory_format=memory_format(channels_last))


def _save_scatter(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])


def _scatter_backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    images, winners = ctx.saved_tensors
    return read_winners(upstream, images, winners, 0.0), None, None, None, None


define(
    "scatter_to_winners(Tensor upstream, Tensor images, Tensor winners, SymInt[] shape, bool channels_last) -> Tensor",
    _scatter,
    _empty_gradient,
    save=_save_scatter,
    backward=_scatter_backward,
)
