"""The one table that chooses the code for the pooling ops, and the one place that gives up on a kernel.

A backend is a module with `is_ready()` and the functions that `portable` lists in `__all__`. Others use `kernel_path`,
`has_kernels`, `run`, `DTYPES` and `portable`.
"""

import os
from types import ModuleType
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._layout import MAX_PIXELS
from . import cpu, gpu, portable
from .fallback import Unavailable

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_BY_DEVICE = {"cpu": cpu, "cuda": gpu, "sim": gpu}


def select(device_type: str, dtype: torch.dtype) -> ModuleType:
    backend = _BY_DEVICE.get(device_type)
    wanted = dtype in DTYPES and os.environ.get("GRADCHECK_CLI_NATIVE") != "0"
    return backend if backend is not None and wanted and backend.is_ready() else portable


def kernel_path(device: torch.device | str, dtype: torch.dtype) -> Literal["native", "portable"]:
    """Which code the three pooling ops now run for plain tensors of this device and dtype.

    "native" stands for the C++ kernels on the CPU, and the Triton kernels on CUDA. The first call that could answer so
    for the CPU builds the kernels if they are not in the cache.
    Setting the environment variable GRADCHECK_CLI_NATIVE to 0 forces the portable path.
    """
    # `torch.device` would reject a back end that is not registered yet.
    return "native" if _is_native(str(device).partition(":")[0], dtype) else "portable"


def _is_native(device_type: str, dtype: torch.dtype) -> bool:
    return select(device_type, dtype) is not portable


# This is all that `torch.compiler.assume_constant_result` does, after it has imported torch._dynamo.
_is_native._dynamo_marked_constant = True  # type: ignore[attr-defined]


def has_kernels(input: Tensor) -> bool:
    """Whether to call an operator, or else to compose the op from torch's own."""
    fits = input.shape[-2] * input.shape[-1] <= MAX_PIXELS
    return fits and _is_plain(input) and not _is_transformed(input) and _is_native(input.device.type, input.dtype)


def _is_plain(input: Tensor) -> bool:
    """torch.export stands a subclass of its own in for a plain tensor, and so does a simulated device."""
    if type(input) in (Tensor, torch.nn.Parameter) or torch.compiler.is_exporting():
        return True
    return input.is_cuda and type(input) is type(torch.empty(0, device=input.device))


def _is_transformed(input: Tensor) -> bool:
    """A torch.library operator has only a backward formula, which serves neither torch.func nor forward mode."""
    return torch._C._are_functorch_transforms_active() or forward_ad.unpack_dual(input).tangent is not None


def run(name: str, first: Tensor, *others: Any) -> Any:
    """The body of an operator. It may be part of a graph that was made where other kernels were at hand."""
    try:
        return getattr(select(first.device.type, first.dtype), name)(first, *others)
    except Unavailable:
        return getattr(portable, name)(first, *others)
