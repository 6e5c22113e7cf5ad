"""Max pooling in which the last of equal maxima wins."""

import math
from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor

from ._arguments import MAX_INTEGER, PairLike, as_pair, check_has_pixels, check_real, check_tensor
from ._native import call, check_maps_shape, check_operand, runs_natively
from ._registry import define
from ._winners import input_gradient, is_channels_last, memory_format, read_winners, save_winners


class _Axis(NamedTuple):
    """Along one axis, window `i` reads `i * stride - padding + tap * dilation` for each `tap < kernel`."""

    kernel: int
    stride: int
    padding: int
    dilation: int
    windows: int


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
    if runs_natively(input):
        output, winners = torch.ops.gradcheck_cli.maxpool(batch, list(down), list(across), channels_last)
    else:
        layout = memory_format(channels_last)
        output, winners = (part.contiguous(memory_format=layout) for part in _pool_portably(batch, down, across))
    if input.dim() == 3:
        output, winners = output.squeeze(0), winners.squeeze(0)
    return (output, winners.long()) if return_indices else output


def _axis(size: int, kernel: int, stride: int, padding: int, dilation: int, ceil_mode: bool) -> _Axis:
    if padding > kernel // 2:
        raise ValueError(f"padding must be at most half of kernel_size {kernel}, not {padding}")
    span = (kernel - 1) * dilation + 1
    windows = (size + 2 * padding - span + (stride - 1 if ceil_mode else 0)) // stride + 1
    if ceil_mode and (windows - 1) * stride >= size + padding:
        windows -= 1  # As in torch, no window starts beyond the input.
    if windows < 1:
        raise ValueError(f"kernel_size spans {span} pixels, but input has only {size + 2 * padding} with its padding")
    return _Axis(kernel, stride, padding, dilation, windows)


def _pool_portably(input: Tensor, down: _Axis, across: _Axis) -> tuple[Tensor, Tensor]:
    """The last maximum of a window is the last among its rows' last maxima, so the axes are reduced in turn."""
    lowest = -math.inf if input.is_floating_point() else torch.iinfo(input.dtype).min
    row_maxima, columns = _last_maxima(input.detach(), 3, across, lowest)
    rows = _last_maxima(row_maxima, 2, down, lowest)[1].long()
    columns = columns.gather(2, rows.clamp(min=0))
    winners = (rows * input.shape[3] + columns).masked_fill((rows < 0) | (columns < 0), -1)
    return read_winners(input, torch.arange(input.shape[0], device=input.device), winners, lowest), winners


def _last_maxima(values: Tensor, dim: int, axis: _Axis, lowest: float) -> tuple[Tensor, Tensor]:
    """Each window's maximum along `dim` and the last place that holds it, or -1 if the window is all padding."""
    windows = _windows(values, dim, axis, lowest)
    maxima = windows.amax(dim=0)
    tied = (windows == maxima) | windows.isnan()
    # The work is bound by memory, so places are as narrow as they can be. They count from 1, and padding is 0.
    size = values.shape[dim]
    places = torch.arange(1, size + 1, dtype=torch.int16 if size < 2**15 - 1 else torch.int64, device=values.device)
    places = _windows(places.view([size if each == dim else 1 for each in range(4)]), dim, axis, 0)
    return maxima, (tied * places).amax(dim=0) - 1


def _windows(values: Tensor, dim: int, axis: _Axis, filler: float) -> Tensor:
    """The windows along `dim`, with their taps as a new first dimension, over which reductions vectorise."""
    span = (axis.kernel - 1) * axis.dilation + 1
    shape = list(values.shape)
    shape[dim] = max((axis.windows - 1) * axis.stride + span, axis.padding + values.shape[dim])
    padded = values.new_full(shape, filler)
    padded.narrow(dim, axis.padding, values.shape[dim]).copy_(values)
    windows = padded.unfold(dim, span, axis.stride).narrow(dim, 0, axis.windows)
    return windows[..., :: axis.dilation].movedim(-1, 0).contiguous()


def _pool_natively(input: Tensor, down: list[int], across: list[int], channels_last: bool) -> tuple[Tensor, Tensor]:
    check_maps_shape(input.shape)
    check_operand("input", input, (None,) * 4)
    for name, axis in (("down", down), ("across", across)):
        if len(axis) != 5 or min(*axis[:2], axis[2] + 1, *axis[3:]) < 1 or max(axis) > MAX_INTEGER:
            raise ValueError(f"{name} must be a valid kernel, stride, padding, dilation and window count, not {axis}")
    output, winners = _empty_results(input, down, across, channels_last)
    source = input.contiguous(memory_format=torch.channels_last) if channels_last else input
    call("maxpool", source, (*down[:4], *across[:4]), channels_last, output, winners)
    return output, winners


def _empty_results(input: Tensor, down: list[int], across: list[int], channels_last: bool) -> tuple[Tensor, Tensor]:
    shape = (*input.shape[:2], down[4], across[4])
    output = torch.empty(shape, dtype=input.dtype, device=input.device, memory_format=memory_format(channels_last))
    return output, torch.empty_like(output, dtype=torch.int32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    input = inputs[0]
    save_winners(ctx, input, torch.arange(input.shape[0], device=input.device), output[1])


def _backward(ctx: Any, upstream: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    return input_gradient(ctx, upstream), None, None, None


define(
    "maxpool(Tensor input, SymInt[] down, SymInt[] across, bool channels_last) -> (Tensor, Tensor)",
    _pool_natively,
    _empty_results,
    save=_save,
    backward=_backward,
)
