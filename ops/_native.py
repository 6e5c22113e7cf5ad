"""Choosing between the native and the portable path, and calling a native kernel."""

import ctypes
import functools
import os
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ._build import load_library

_DTYPES = (torch.float32, torch.float64)
_MAX_PIXELS = 2**31 - 1  # The kernels record a winner's position in 32 bits.
# By the values of `Status` in csrc/arrays.h.
_FAILURES = {
    1: (MemoryError, "could not allocate its working memory"),
    2: (IndexError, "was given a batch index outside the input"),
    3: (IndexError, "was given a bin outside the input"),
}


def kernel_path(device: torch.device | str, dtype: torch.dtype) -> Literal["native", "portable"]:
    """Which code the three pooling ops run for plain tensors of this device and dtype.

    The first call that could answer "native" builds the kernels if they are not in the cache.
    Setting the environment variable GRADCHECK_CLI_NATIVE to 0 forces the portable path.
    """
    on_cpu = str(device).partition(":")[0] == "cpu"  # `torch.device` rejects a back end that is not registered yet.
    return "native" if on_cpu and dtype in _DTYPES and _enabled() else "portable"


def runs_natively(input: Tensor) -> bool:
    # torch.export stands a subclass of its own in for a plain tensor.
    plain = type(input) in (Tensor, torch.nn.Parameter) or torch.compiler.is_exporting()
    fits = input.device.type == "cpu" and input.dtype in _DTYPES and input.shape[-2] * input.shape[-1] <= _MAX_PIXELS
    return plain and fits and not _transformed(input) and _enabled()


def _transformed(input: Tensor) -> bool:
    """A torch.library operator has only a backward formula, which serves neither torch.func nor forward mode."""
    return torch._C._are_functorch_transforms_active() or forward_ad.unpack_dual(input).tangent is not None


def _enabled() -> bool:
    return os.environ.get("GRADCHECK_CLI_NATIVE") != "0" and _library() is not None


# This is all that `torch.compiler.assume_constant_result` does, after it has imported torch._dynamo.
_enabled._dynamo_marked_constant = True  # type: ignore[attr-defined]


@functools.cache
def _library() -> ctypes.CDLL | None:
    return load_library()


@functools.cache
def _openmp_entry() -> int:
    """The address at which torch's own OpenMP runtime starts a parallel region, or 0 if it has none."""
    try:
        return ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p).value or 0
    except (AttributeError, OSError):
        return 0


def check_operand(name: str, value: Tensor, shape: Sequence[int | None], dtype: torch.dtype | None = None) -> None:
    """Anyone can call an operator through `torch.ops`, so each checks what it hands on. None stands for any size."""
    dtypes = _DTYPES if dtype is None else (dtype,)
    fits = value.dim() == len(shape) and all(size in (None, got) for size, got in zip(shape, value.shape, strict=True))
    if not fits or value.dtype not in dtypes or value.device.type != "cpu":
        sizes = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(
            f"{name} must be a CPU tensor of shape ({sizes}) and dtype {' or '.join(map(str, dtypes))}, "
            f"not a {value.device} tensor of shape {tuple(value.shape)} and dtype {value.dtype}"
        )


def check_maps_shape(shape: Sequence[int]) -> None:
    if len(shape) != 4 or min(shape) < 0 or not 0 < shape[2] * shape[3] <= _MAX_PIXELS:
        raise ValueError(f"the input must be (N, C, H, W) with 1 to {_MAX_PIXELS} pixels a plane, not {tuple(shape)}")


def call(name: str, *arguments: Tensor | Sequence[int] | bool) -> None:
    """Run an entry point of csrc/kernels.cpp on torch's number of threads."""
    library = _library()
    if library is None:
        raise RuntimeError(f"gradcheck_cli::{name} needs the native kernels, which could not be built here")
    threads = (torch.get_num_threads(), _openmp_entry())
    status = getattr(library, name)(*map(_to_c, (threads, *arguments)))
    if status:
        error, reason = _FAILURES[status]
        raise error(f"gradcheck_cli::{name} {reason}")


def _to_c(value: Tensor | Sequence[int] | bool) -> Any:
    """Every structure that the kernels take is a run of 64-bit integers."""
    if isinstance(value, bool):
        return value
    if isinstance(value, Tensor):
        spare = (1,) * (4 - value.dim())
        value = (value.data_ptr(), value.element_size(), *value.shape, *spare, *value.stride(), *spare)
    return (ctypes.c_int64 * len(value))(*value)
