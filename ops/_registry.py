"""Registration with torch.library, under `torch.ops.gradcheck_cli`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ._backends import DTYPES
from ._layout import MAX_PIXELS

# `torch.library.custom_op` would be shorter, but its first call imports torch._dynamo, which takes seconds.
_LIBRARY = torch.library.Library("gradcheck_cli", "DEF")


def define(
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    *,
    save: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
) -> None:
    """Define an operator. `fake` gives its outputs' shapes to torch.compile, and `save` prepares `backward`."""
    name = schema.partition("(")[0]
    _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    for device in ("CPU", "CUDA"):
        _LIBRARY.impl(name, kernel, device)
    # The dispatcher does not give a kernel back, so this is where a simulated device finds it.
    getattr(torch.ops.gradcheck_cli, name).default.py_impl(torch._C.DispatchKey.CUDA)(kernel)
    torch.library.register_fake(f"gradcheck_cli::{name}", fake, lib=_LIBRARY)
    if backward is not None:
        torch.library.register_autograd(f"gradcheck_cli::{name}", backward, setup_context=save, lib=_LIBRARY)


def check_operand(
    name: str,
    value: Tensor,
    shape: Sequence[int | None],
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
) -> None:
    """Anyone can call an operator through `torch.ops`, so each checks what it hands on. None stands for any size."""
    dtypes = DTYPES if dtype is None else (dtype,)
    fits = value.dim() == len(shape) and all(size in (None, got) for size, got in zip(shape, value.shape, strict=True))
    if not fits or value.dtype not in dtypes or device not in (None, value.device):
        sizes = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(
            f"{name} must be a {device or value.device} tensor of shape ({sizes}) and dtype "
            f"{' or '.join(map(str, dtypes))}, "
            f"not a {value.device} tensor of shape {tuple(value.shape)} and dtype {value.dtype}"
        )


def check_maps(shape: Sequence[int]) -> None:
    if len(shape) != 4 or min(shape) < 0 or not 0 < shape[2] * shape[3] <= MAX_PIXELS:
        raise ValueError(f"the input must be (N, C, H, W) with 1 to {MAX_PIXELS} pixels a plane, not {tuple(shape)}")
