"""The Triton backend: allocating the results and launching the kernels. Nothing here waits for the GPU."""

import functools
import importlib.util
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._layout import Axis, Bins, empty_bins, empty_maps, empty_maxima
from .fallback import Unavailable, warn

BLOCK = 512  # results for each program
BOXES = 32  # for each program that works out bins
TILE = (8, 256)  # channels and pixels for each program that gathers a gradient
# Offsets are 32-bit below this, since a GPU divides those several times faster. It leaves room for a block's overhang.
NARROW_LIMIT = 2**31 - 2**16

_failures: list[str] = []


def is_ready() -> bool:
    return not _failures and _has_triton()


@functools.cache
def _has_triton() -> bool:
    if (found := importlib.util.find_spec("triton")) is None:
        warn("the GPU kernels need Triton, which is not installed")
    return found is not None


def _launch(name: str, programs: int, *arguments: Any, largest: int = 0, **constants: Any) -> None:
    """`largest` is the largest number that the kernel computes, apart from offsets into its tensors."""
    tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
    is_wide = max(largest, *map(_extent, tensors)) >= NARROW_LIMIT
    try:
        from . import kernels

        with torch.cuda.device(tensors[0].device):
            getattr(kernels, name)[(programs,)](*arguments, INDEX=kernels.INDICES[is_wide], **constants)
    except (MemoryError, torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except Exception as error:  # Triton's compiler, assembler and driver have no base class in common.
        _failures.append(name)
        reason = str(error).strip().splitlines()[-1:]
        warn(f"Triton could not build the kernel {name} ({': '.join([type(error).__name__, *reason])})")
        raise Unavailable from error


def _extent(tensor: Tensor) -> int:
    span = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return max(span, tensor.numel())


def _blocks(count: int, block: int) -> int:
    return -(-count // block)


def _bins(boxes: Tensor, shape: Sequence[int], size: Sequence[int], scale: float, *, is_psroi: bool) -> Bins:
    bins = empty_bins(boxes, size)
    if count := len(boxes):
        arguments = boxes, *bins, count, *boxes.stride(), shape[0], *shape[2:], *size, scale
        # Each product is rounded before it is added, as on the CPU. `debug` keeps the assertion on the boxes.
        options = {"enable_fp_fusion": False, "debug": True, "sanitize_overflow": False, "num_warps": 1}
        _launch("bins", _blocks(count, BOXES), *arguments, PSROI=is_psroi, BLOCK=BOXES, **options)
    return bins


roi_bins = functools.partial(_bins, is_psroi=False)
psroi_bins = functools.partial(_bins, is_psroi=True)


def _window(down: Axis, across: Axis) -> dict[str, int]:
    names = ("REACH", "STRIDE", "PADDING", "DILATION")
    axes = {"Y": down, "X": across}
    return {
        f"{name}_{letter}": value
        for letter, axis in axes.items()
        for name, value in zip(names, (axis.reach, *axis[1:4]), strict=True)
    }


def _farthest(down: Axis, across: Axis, shape: Sequence[int]) -> int:
    return max(axis.windows * axis.stride + 2 * axis.reach + axis.padding for axis in (down, across)) + max(shape[2:])


def maxpool(input: Tensor, down: Axis, across: Axis, channels_last: bool) -> tuple[Tensor, Tensor]:
    output, winners = empty_maxima(input, (*input.shape[:2], down.windows, across.windows), channels_last)
    if count := output.numel():
        _launch(
            "maxpool",
            _blocks(count, BLOCK),
            *(input, output, winners, count, *input.shape[1:], *output.shape[2:], *input.stride()),
            largest=_farthest(down, across, input.shape),
            TAPS_Y=min(down.kernel, _blocks(input.shape[2], down.dilation)),
            TAPS_X=min(across.kernel, _blocks(input.shape[3], across.dilation)),
            CHANNELS_LAST=channels_last,
            BLOCK=BLOCK,
            **_window(down, across),
        )
    return output, winners


def maxpool_backward(
    upstream: Tensor, winners: Tensor, down: Axis, across: Axis, shape: Sequence[int], channels_last: bool
) -> Tensor:
    gradient = empty_maps(upstream, shape, channels_last)
    if count := gradient.numel():
        _launch(
            "maxpool_backward",
            _blocks(count, BLOCK),
            *(upstream, winners, gradient, count, *shape[1:], *upstream.shape[2:]),
            *(*upstream.stride(), *winners.stride()),
            largest=_farthest(down, across, shape),
            OVERLAP_Y=min(down.windows, _blocks(down.reach, down.stride)),
            OVERLAP_X=min(across.windows, _blocks(across.reach, across.stride)),
            CHANNELS_LAST=channels_last,
            BLOCK=BLOCK,
            **{name: value for name, value in _window(down, across).items() if not name.startswith("DILATION")},
        )
    return gradient


def _pool_bins(name: str, input: Tensor, bins: Bins, results: Sequence[Tensor], *more: int) -> None:
    if count := results[0].numel():
        sizes = count, *results[0].shape[1:], input.shape[0], *input.shape[2:]
        largest = max(input.shape[1] * max(results[0].shape[2:]), math.prod(input.shape[2:]))
        _launch(
            name,
            _blocks(count, BLOCK),
            input,
            *bins,
            *results,
            *sizes,
            *input.stride(),
            *more,
            largest=largest,
            BLOCK=BLOCK,
        )


def roi_pool(input: Tensor, bins: Bins) -> tuple[Tensor, Tensor]:
    results = empty_maxima(input, bins.pooled_shape(input.shape[1]))
    _pool_bins("roi_pool", input, bins, results)
    return results


def psroi_pool(input: Tensor, bins: Bins, groups: Sequence[int]) -> Tensor:
    output = empty_maps(input, bins.pooled_shape(input.shape[1] // math.prod(groups)))
    _pool_bins("psroi_pool", input, bins, [output], *groups)
    return output


def _unpool(name: str, given: Sequence[Tensor], gradient: Tensor, stacks: int, *more: int) -> Tensor:
    """`given` begins with the upstream gradient. Each image has `stacks` planes for each channel of that.

    Atomics add in no fixed order. Where bits must repeat, each program instead goes through all boxes for its pixels.
    """
    upstream, (images, channels, height, width) = given[0], gradient.shape
    if not upstream.numel() or not gradient.numel():
        return gradient.zero_()
    sizes = *upstream.shape, images, height, width, *upstream.stride(), *gradient.stride(), *more
    largest = channels * max(upstream.shape[2:])
    if torch.are_deterministic_algorithms_enabled():
        programs = images * stacks * _blocks(upstream.shape[1], TILE[0]) * _blocks(height * width, TILE[1])
        _launch(f"{name}_gather", programs, *given, gradient, *sizes, largest=largest, PLANES=TILE[0], PIXELS=TILE[1])
        return gradient
    wide = torch.promote_types(gradient.dtype, torch.float32)
    sums = gradient.zero_() if gradient.dtype == wide else torch.zeros_like(gradient, dtype=wide)
    _launch(f"{name}_scatter", _blocks(upstream.numel(), BLOCK), *given, sums, *sizes, largest=largest, BLOCK=BLOCK)
    return gradient if sums is gradient else gradient.copy_(sums)


def roi_pool_backward(
    upstream: Tensor, winners: Tensor, bins: Bins, shape: Sequence[int], channels_last: bool
) -> Tensor:
    return _unpool("roi", (upstream, winners.contiguous(), *bins), empty_maps(upstream, shape, channels_last), 1)


def psroi_spread(upstream: Tensor, bins: Bins, groups: Sequence[int], shape: Sequence[int]) -> Tensor:
    return _unpool("psroi", (upstream, *bins), empty_maps(upstream, shape), math.prod(groups), *groups)
