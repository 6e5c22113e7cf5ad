"""Fresh memory for large copies. Page faults take most of the time of such a copy, and huge pages spare them."""

import ctypes
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

LEAST_BYTES = 2**24


def fresh(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Do what `torch.empty` does, and ask Linux for huge pages if the tensor is large."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if tensor.nbytes >= LEAST_BYTES and device.type == "cpu" and hasattr(mmap, "MADV_HUGEPAGE"):
        start = tensor.data_ptr() - tensor.data_ptr() % mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(tensor.nbytes), mmap.MADV_HUGEPAGE)
    return tensor


def _is_large_and_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout == torch.strided and tensor.nbytes >= LEAST_BYTES


def contiguous_copy(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    dtype = dtype or tensor.dtype
    if _is_large_and_plain(tensor):
        return fresh(tensor.shape, dtype, tensor.device).copy_(tensor)
    return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)


def zeros_for(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Do what `new_zeros` does, for a shape that is at least as large as the tensor's."""
    return fresh(shape, tensor.dtype, tensor.device).zero_() if _is_large_and_plain(tensor) else tensor.new_zeros(shape)


def padded(flat: Tensor, before: int, after: int = 0) -> Tensor:
    """Return a copy of a flat tensor, with that many zeros in front and behind."""
    if not before and not after:
        return contiguous_copy(flat)
    parts = [flat.new_zeros(before), flat, flat.new_zeros(after)]
    if _is_large_and_plain(flat) and not flat.requires_grad:
        return torch.cat(parts, out=fresh([before + len(flat) + after], flat.dtype, flat.device))
    return torch.cat(parts)
