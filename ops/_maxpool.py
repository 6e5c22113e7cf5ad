"""Max pooling in which the last of equal maxima wins."""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from . import _backends
from ._arguments import MAX_INTEGER, PairLike, as_pair, check_has_pixels, check_real, check_tensor
from ._backends import portable
from ._layout import Axis, empty_maps, empty_maxima, is_channels_last
from ._registry import check_maps, check_operand, define


@overload
def last_index_max_pool2d(
    input: Tensor,
    kernel_size: PairLike,
    stride: PairLike | None = None,
    padding: PairLike = 0,
    dilation: PairLike = 1,
    ceil_mode: bool = False,
    return_indices: Literal[False] = False,
) -> Tensor: ...


@overload
def last_index_max_pool2d(
    input: Tensor,
    kernel_size: PairLike,
    stride: PairLike | None = None,
    padding: PairLike = 0,
    dilation: PairLike = 1,
    ceil_mode: bool = False,
    *,
    return_indices: Literal[True],
) -> tuple[Tensor, Tensor]: ...


def last_index_max_pool2d(
    input: Tensor,
    kernel_size: PairLike,
    stride: PairLike | None = None,
    padding: PairLike = 0,
    dilation: PairLike = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`F.max_pool2d`, except that among equal maxima the last in row-major order gets the index and the gradient.

    The last NaN beats every number. Padding never wins: a dilated window that holds nothing else gives the
    dtype's lowest value and the index -1. `input` is `(N, C, H, W)` or `(C, H, W)`, floating or integer.
    A channels-last input gives a channels-last output.
    """
    check_tensor("input", input, "(N, C, H, W)", "(C, H, W)")
    check_real("input", input)
    check_has_pixels("input", input)
    kernel = as_pair("kernel_size", kernel_size)
    steps = kernel if stride is None else as_pair("stride", stride)
    pads, gaps = as_pair("padding", padding, minimum=0), as_pair("dilation", dilation)
    down, across = (_axis(input.shape[i - 2], kernel[i], steps[i], pads[i], gaps[i], ceil_mode) for i in (0, 1))

    batch = input if input.dim() == 4 else input[None]
    channels_last = input.dim() == 4 and is_channels_last(input)
    if _backends.has_kernels(input):
        output, winners = torch.ops.gradcheck_cli.maxpool(batch, list(down), list(across), channels_last)
    else:
        output, winners = portable.maxpool(batch, down, across, channels_last)
    if input.dim() == 3:
        output, winners = output.squeeze(0), winners.squeeze(0)
    return (output, winners.long()) if return_indices else output


def _axis(size: int, kernel: int, stride: int, padding: int, dilation: int, ceil_mode: bool) -> Axis:
    if padding > kernel // 2:
        raise ValueError(f"padding must be at most half of kernel_size {kernel}, not {padding}")
    span = (kernel - 1) * dilation + 1
    windows = (size + 2 * padding - span + (stride - 1 if ceil_mode else 0)) // stride + 1
    if ceil_mode and (windows - 1) * stride >= size + padding:
        windows -= 1  # As in torch, no window starts beyond the input.
    if windows < 1:
        raise ValueError(f"kernel_size spans {span} pixels, but input has only {size + 2 * padding} with its padding")
    return Axis(kernel, stride, padding, dilation, windows)


def _checked_axis(name: str, axis: list[int]) -> Axis:
    if len(axis) != 5 or min(*axis[:2], axis[2] + 1, *axis[3:]) < 1 or max(axis) > MAX_INTEGER:
        raise ValueError(f"{name} must be a valid kernel, stride, padding, dilation and window count, not {axis}")
    return Axis(*axis)


def _pool(input: Tensor, down: list[int], across: list[int], channels_last: bool) -> tuple[Tensor, Tensor]:
    check_maps(input.shape)
    check_operand("input", input, (None,) * 4)
    axes = _checked_axis("down", down), _checked_axis("across", across)
    output, winners = _backends.run("maxpool", input, *axes, channels_last)
    return output, winners.int()


def _empty_results(input: Tensor, down: list[int], across: list[int], channels_last: bool) -> tuple[Tensor, Tensor]:
    return empty_maxima(input, (*input.shape[:2], down[4], across[4]), channels_last)


def _scatter(
    upstream: Tensor, winners: Tensor, down: list[int], across: list[int], shape: list[int], channels_last: bool
) -> Any:
    check_maps(shape)
    axes = _checked_axis("down", down), _checked_axis("across", across)
    check_operand("upstream", upstream, (*shape[:2], down[4], across[4]))
    check_operand("winners", winners, upstream.shape, torch.int32, upstream.device)
    return _backends.run("maxpool_backward", upstream, winners, *axes, shape, channels_last)


def _empty_gradient(
    upstream: Tensor, winners: Tensor, down: list[int], across: list[int], shape: list[int], channels_last: bool
) -> Tensor:
    return empty_maps(upstream, shape, channels_last)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1])
    ctx.set_materialize_grads(False)  # Otherwise autograd fills a gradient of zeros for the winners.
    ctx.geometry = *inputs[1:3], inputs[0].shape, is_channels_last(inputs[0])


def _backward(ctx: Any, upstream: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if upstream is None:
        return (None,) * 4
    return torch.ops.gradcheck_cli.maxpool_backward(upstream, *ctx.saved_tensors, *ctx.geometry), *[None] * 3


def _save_winners(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])


def _second_backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    images = torch.arange(upstream.shape[0], device=upstream.device)
    return portable.read_winners(upstream, images, ctx.saved_tensors[0], 0.0), *[None] * 5


_AXES = "SymInt[] down, SymInt[] across"
define(
    f"maxpool(Tensor input, {_AXES}, bool channels_last) -> (Tensor, Tensor)",
    _pool,
    _empty_results,
    save=_save,
    backward=_backward,
)
define(
    f"maxpool_backward(Tensor upstream, Tensor winners, {_AXES}, SymInt[] shape, bool channels_last) -> Tensor",
    _scatter,
    _empty_gradient,
    save=_save_winners,
    backward=_second_backward,
)
