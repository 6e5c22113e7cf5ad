"""The C++ backend: allocating the results and calling the entry points of csrc/kernels.cpp."""

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._layout import Axis, Bins, empty_maps, empty_maxima, is_channels_last
from .build import Loader
from .edges import psroi_bins, roi_bins

__all__ = ["psroi_bins", "roi_bins"]

# By the values of `Status` and `Format` in csrc/arrays.h.
_FAILURES = {
    1: (MemoryError, "could not allocate its working memory"),
    2: (IndexError, "was given a batch index outside the input"),
    3: (IndexError, "was given a bin outside the input"),
}
_FORMATS = {torch.float16: 1, torch.bfloat16: 2}

_loader = Loader()


def is_ready() -> bool:
    return _loader.library() is not None


def maxpool(input: Tensor, down: Axis, across: Axis, channels_last: bool) -> tuple[Tensor, Tensor]:
    results = empty_maxima(input, (*input.shape[:2], down.windows, across.windows), channels_last)
    source = input.contiguous(memory_format=torch.channels_last) if channels_last else input
    _call("maxpool", source, (*down[:4], *across[:4]), channels_last, *results)
    return results


def maxpool_backward(
    upstream: Tensor, winners: Tensor, down: Axis, across: Axis, shape: Sequence[int], channels_last: bool
) -> Tensor:
    return _scatter(upstream, torch.arange(shape[0], device="cpu"), winners, shape, channels_last)


def roi_pool(input: Tensor, bins: Bins) -> tuple[Tensor, Tensor]:
    results = empty_maxima(input, bins.pooled_shape(input.shape[1]))
    _call("roi_pool", input, *bins, *results)
    return results


def roi_pool_backward(
    upstream: Tensor, winners: Tensor, bins: Bins, shape: Sequence[int], channels_last: bool
) -> Tensor:
    return _scatter(upstream, bins.images, winners, shape, channels_last)


def _scatter(upstream: Tensor, images: Tensor, winners: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    """It goes in the order of the winners, which for boxes are far more than the pixels."""
    by_pixel = is_channels_last(winners)
    gradient = empty_maps(upstream, shape, by_pixel)
    _call("scatter_to_winners", upstream.flatten(2), images, winners.flatten(2), by_pixel, gradient)
    return gradient if by_pixel == channels_last else empty_maps(upstream, shape, channels_last).copy_(gradient)


def psroi_pool(input: Tensor, bins: Bins, groups: Sequence[int]) -> Tensor:
    output = empty_maps(input, bins.pooled_shape(input.shape[1] // math.prod(groups)))
    _call("psroi_pool", input, *bins, groups, output)
    return output


def psroi_spread(upstream: Tensor, bins: Bins, groups: Sequence[int], shape: Sequence[int]) -> Tensor:
    gradient = empty_maps(upstream, shape)
    _call("psroi_spread", upstream.contiguous(), *bins, groups, gradient)
    return gradient


@functools.cache
def _openmp_entry() -> int:
    """The address at which torch's own OpenMP runtime starts a parallel region, or 0 if it has none."""
    try:
        return ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p).value or 0
    except (AttributeError, OSError):
        return 0


def _call(name: str, *arguments: Tensor | Sequence[int] | bool) -> None:
    """Run an entry point on torch's number of threads."""
    threads = (torch.get_num_threads(), _openmp_entry())
    status = getattr(_loader.library(), name)(*map(_to_c, (threads, *arguments)))
    if status:
        error, reason = _FAILURES[status]
        raise error(f"gradcheck_cli::{name} {reason}")


def _to_c(value: Tensor | Sequence[int] | bool) -> Any:
    """Every structure that the kernels take is a run of 64-bit integers."""
    if isinstance(value, bool):
        return value
    if isinstance(value, Tensor):
        spare = (1,) * (4 - value.dim())
        elements = value.data_ptr(), value.element_size(), _FORMATS.get(value.dtype, 0)
        value = (*elements, *value.shape, *spare, *value.stride(), *spare)
    return (ctypes.c_int64 * len(value))(*value)
