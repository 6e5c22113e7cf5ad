"""Single tensors: copying, flattening, comparing and describing them."""

import cmath
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..compat.torch_modes import untraced
from ..compat.torch_private import as_subclass, is_wrapper
from ..compat.torch_transforms import is_transformed
from .pages import LEAST_BYTES, contiguous_copy, padded
from .precision import SAMPLE_SIZE, Array, dtype_name

MAX_OFFSET = 16  # a copy of a slice keeps this much of its offset, enough to trip code that ignores offsets
INEXACT = {
    one for one in vars(torch).values() if type(one) is torch.dtype and (one.is_floating_point or one.is_complex)
}


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)


def is_readable(tensor: Tensor) -> bool:
    """Whether the tensor's values can be looked at with ordinary ops."""
    return is_dense(tensor) and not is_transformed(tensor) and not torch.nn.parameter.is_lazy(tensor)


def _overlaps(tensor: Tensor) -> bool:
    """Whether two elements of the tensor may have one address, as those of an expanded tensor do."""
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * max(size - 1, 0)
    return False


def laid_out_like(template: Tensor, values: Tensor, dtype: torch.dtype | None = None, device: Any = None) -> Tensor:
    """A copy of `values` with the strides of `template`, unless its elements overlap."""
    dtype, device = dtype or template.dtype, device or template.device
    if values.device != device:  # which may not have the dtype that they are in
        values = values.to(dtype)
    if template.is_contiguous() or _overlaps(template):
        return contiguous_copy(values.to(device), dtype)
    # Code that ignores the strides reads the gaps, so they must hold the same values in every call.
    return (
        torch.zeros(_extent(template), dtype=dtype, device=device)
        .as_strided(template.shape, template.stride())
        .copy_(values)
        .detach()
    )


def _extent(tensor: Tensor) -> int:
    """Return how many elements of its storage the tensor spans."""
    return 1 + sum(stride * (size - 1) for stride, size in zip(tensor.stride(), tensor.shape, strict=True))


def duplicate(tensor: Tensor) -> Tensor:
    """Copy a tensor's values and strides into fresh memory, with no history."""
    tensor = tensor.detach()
    if not is_dense(tensor) or not tensor.numel():
        return tensor.clone()
    if tensor.is_contiguous() and not tensor.storage_offset() and tensor.nbytes < LEAST_BYTES:
        return tensor.clone()
    # A kernel that ignores the strides of an expanded tensor must not crash the probe.
    offset, extent = min(int(tensor.storage_offset()), MAX_OFFSET), _extent(tensor)
    span = padded(tensor.as_strided((extent,), (1,)), offset, max(tensor.numel() - extent, 0))
    return span.as_strided(tensor.shape, tensor.stride(), offset).detach()


def to_array(tensor: Tensor) -> Array:
    """Flatten a tensor to float64 in row-major order, a complex element as two. This may share its memory."""
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.to(torch.complex128))
    return tensor.to(torch.float64).contiguous().numpy().reshape(-1)


def from_array(array: Any, template: Tensor) -> Tensor:
    """Undo `to_array`, giving a tensor on the CPU in the array's memory."""
    tensor = torch.from_numpy(array)
    if template.is_complex():
        tensor = torch.complex(tensor[::2], tensor[1::2])
    return tensor.view(template.shape)


def real_size(tensor: Tensor) -> int:
    return tensor.numel() * (2 if tensor.is_complex() else 1)


def position(flat: int, tensor: Tensor) -> list[int]:
    """The index in `tensor` of an element of `to_array(tensor)`."""
    return [int(i) for i in np.unravel_index(flat // (2 if tensor.is_complex() else 1), tuple(tensor.shape))]


def is_finite(tensor: Tensor) -> bool:
    """Whether the tensor has no NaN or Inf. A sum is tried first, since it is cheapest, but it can overflow."""
    if not tensor.dim():
        return cmath.isfinite(tensor.item())
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.dtype in (torch.float32, torch.float64) and math.isfinite(tensor.sum().item()):
        return True
    if tensor.dtype in (torch.float16, torch.bfloat16) and math.isfinite(tensor.sum(dtype=torch.float32).item()):
        return True
    return tensor.element_size() == 1 or bool(tensor.isfinite().all())


def differing(a: Tensor, b: Tensor) -> Tensor:
    """Where two tensors of one shape differ, NaN being equal to NaN."""
    return (a != b) & ((a == a) | (b == b))


def differ(a: Tensor, b: Tensor) -> bool:
    """Whether they differ anywhere. Mostly they do not, which shows with no temporary."""
    return not (a.dtype == b.dtype and a.equal(b)) and bool(differing(a, b).any())


def describe(shape: Sequence[int], dtype: torch.dtype | None = None) -> str:
    return f"{dtype_name(dtype)} {tuple(shape)}" if dtype else str(tuple(shape))


def element(name: str, index: Sequence[int]) -> str:
    return f"{name}[{', '.join(map(str, index))}]" if index else name


def plain(tensor: Tensor) -> Tensor:
    """Detach a tensor and drop its subclass. A wrapper of other tensors stays one."""
    with untraced():
        return tensor.detach()


def of_class(template: Tensor, value: Tensor) -> Tensor:
    """Give `value`, which has no history, the subclass and attributes of `template`."""
    if type(value) is not Tensor or type(template) in (Tensor, torch.nn.Parameter) or is_wrapper(template):
        return value
    with untraced():
        fresh = as_subclass(type(template), value)
    vars(fresh).update(vars(template))
    return fresh


def fits(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Whether a sample of the tensor's values can be held in `dtype` exactly."""
    sample = tensor.detach().reshape(-1)[:: tensor.numel() // SAMPLE_SIZE | 1].cpu()
    return bool((sample.to(dtype).to(sample.dtype) == sample).all())


def cloned(tensor: Tensor) -> Tensor:
    """A differentiable copy that keeps the attributes of a subclass."""
    copy = tensor.clone()
    if type(copy) is type(tensor) and not is_wrapper(tensor):
        vars(copy).update(vars(tensor))
    return copy


def spread_sample(tensor: Tensor, most: int) -> Tensor:
    """Return a copy of at most that many elements, at even distances. Tensors of one size give the same places."""
    stride = max(math.ceil(tensor.numel() / most), 1)
    while math.gcd(stride, tensor.numel()) > 1:  # or they could all lie in one column
        stride += 1
    return tensor.detach().flatten()[::stride].clone()
