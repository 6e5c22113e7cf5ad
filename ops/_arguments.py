"""Checks of the ops' arguments. Every error names the argument at fault."""

from collections.abc import Sequence
from numbers import Integral
from typing import TypeAlias

import torch
from torch import Tensor

IntPair: TypeAlias = tuple[int, int]
PairLike: TypeAlias = int | Sequence[int]

# As in torch's own pooling ops. The product of two sizes then fits in 64 bits.
MAX_INTEGER = 2**31 - 1


def check_tensor(name: str, value: object, *layouts: str) -> None:
    """Require a tensor with as many dimensions as one of `layouts`, each written like "(N, C, H, W)"."""
    if not isinstance(value, Tensor):
        raise ValueError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        raise ValueError(f"{name} must be a dense tensor, not a sparse or nested one")
    if value.dim() not in [layout.count(",") + 1 for layout in layouts]:
        raise ValueError(f"{name} must have shape {' or '.join(layouts)}, not {tuple(value.shape)}")


def check_floating(name: str, value: Tensor) -> None:
    if not value.is_floating_point():
        raise ValueError(f"{name} must have a floating dtype, not {value.dtype}")


def check_real(name: str, value: Tensor) -> None:
    if value.is_complex() or value.dtype == torch.bool:
        raise ValueError(f"{name} must have a floating or integer dtype, not {value.dtype}")


def check_has_pixels(name: str, value: Tensor) -> None:
    if value.shape[-2] == 0 or value.shape[-1] == 0:
        raise ValueError(f"{name} must have at least one row and one column, but its shape is {tuple(value.shape)}")


def check_same_device(name: str, value: Tensor, other_name: str, other: Tensor) -> None:
    if value.device != other.device:
        raise ValueError(f"{name} is on {value.device}, but {other_name} is on {other.device}")


def as_integer(name: str, value: object, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}")
    if int(value) > MAX_INTEGER:
        raise ValueError(f"{name} must be at most {MAX_INTEGER}, not {value!r}")
    return int(value)


def as_pair(name: str, value: PairLike, minimum: int = 1) -> IntPair:
    """Read one integer for both axes, or a height and a width."""
    values = value if isinstance(value, Sequence) else (value,)
    if len(values) not in (1, 2):
        raise ValueError(f"{name} must be one integer or two, not {value!r}")
    return as_integer(name, values[0], minimum), as_integer(name, values[-1], minimum)


def widen(value: Tensor) -> Tensor:
    """Lift 16-bit floats to float32, so that sums in either pass are rounded once and not at every term."""
    return value.float() if value.dtype in (torch.float16, torch.bfloat16) else value
