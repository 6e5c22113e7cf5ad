"""Arithmetic on large tensors a piece at a time, on their own device, so that no temporary is as large as they are."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from .precision import SAMPLE_SIZE, typical

LARGE = 2**16  # elements, from which the arithmetic around a call costs more than Python does
HOST_PIECE = 2**16  # elements, which stay in the processor's cache
DEVICE_PIECE = 2**22  # elements, which keep a GPU busy


def is_large(tensors: Iterable[Tensor | None]) -> bool:
    return sum(tensor.numel() for tensor in tensors if tensor is not None) >= LARGE


def pieces(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Yield the same flat slices of tensors of one size. Those of a contiguous tensor can be written to."""
    size = HOST_PIECE if tensors[0].is_cpu else DEVICE_PIECE
    return zip(*(tensor.detach().reshape(-1).split(size) for tensor in tensors), strict=True)


def dot_and_norm(a: Tensor, b: Tensor) -> tuple[float, float]:
    """Return the sum of the products of their elements, and the length of the vector of those products."""
    total = squares = torch.zeros((), dtype=torch.float64, device=a.device)
    for first, second in pieces(a, b):
        terms = first.double() * second
        total, squares = total + terms.sum(), squares + terms.dot(terms)
    return float(total), math.sqrt(float(squares))


def sample_of(tensor: Tensor) -> Tensor:
    return tensor.detach().reshape(-1)[:: tensor.numel() // SAMPLE_SIZE | 1]


def usual_size(tensor: Tensor) -> float:
    """Return the typical magnitude of its elements that are not zero, or 0."""
    usual = typical(sample_of(tensor).abs().cpu().double().numpy())
    return usual or typical(np.array([float(piece.abs().max()) for (piece,) in pieces(tensor) if piece.numel()]))


def are_close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Tell whether all elements are finite and within the tolerance, relative to their size plus the tensor's."""
    if (
        (actual.shape, actual.device) != (expected.shape, expected.device)
        or actual.is_complex()
        or expected.is_complex()
    ):
        return False
    dtype = torch.promote_types(torch.promote_types(actual.dtype, expected.dtype), torch.float32)
    lengths = (torch.linalg.vector_norm(piece.to(dtype)) for (piece,) in pieces(expected))
    slack = tolerance * math.hypot(*map(float, lengths)) / math.sqrt(max(expected.numel(), 1))
    excesses = (
        (a.to(dtype) - b).abs_().sub_(b.abs(), alpha=tolerance).max() for a, b in pieces(actual, expected) if a.numel()
    )
    return math.isfinite(slack) and all(float(excess) <= slack for excess in excesses)


def random_factors(rng: np.random.Generator, like: Tensor) -> Tensor:
    """Draw a flat float32 tensor of numbers with either sign and a size from 1/2 to 1. Only bytes go to a device."""
    drawn = torch.from_numpy(rng.bit_generator.random_raw(like.numel() // 8 + 1).view(np.int8)[: like.numel()])
    factors = drawn.to(like.device).float().add_(0.5)
    return factors.add_(factors.sign(), alpha=128).div_(256)
