"""What the values of an input look like. None of it is proof of what the program means."""

import numpy as np
import torch
from torch import Tensor

from ..trace.symmetry import SYMMETRY_TOLERANCE
from ..util.pieces import is_large
from ..util.precision import loose_tolerance

REPEATED_SHARE = 0.1  # of the elements. Random float32 numbers repeat this often only in a tensor of millions


def is_diagonal(value: Tensor) -> bool:
    """Tell whether it is a matrix with nothing off its diagonal, as zeros and the identity are."""
    return value.dim() >= 2 and min(value.shape[-2:]) > 1 and not (value.triu(1).any() or value.tril(-1).any())


def is_constant(value: Tensor) -> bool:
    return bool((value.flatten() == value.flatten()[:1]).all())


def has_repeats(value: Tensor) -> bool:
    """Tell whether many of its real numbers are equal to another."""
    if value.is_cpu and is_large([value]) and value.dtype in (torch.float32, torch.float64):
        ordered = np.sort(value.detach().numpy(), axis=None)  # many times as quick as torch's
        return bool(np.count_nonzero(ordered[1:] == ordered[:-1]) > REPEATED_SHARE * value.numel())
    return bool(value.unique().numel() < (1 - REPEATED_SHARE) * value.numel())


def looks_constrained(value: Tensor) -> bool:
    """Tell whether it lies on a set that a program may keep it on, and is not just a usual value to start from."""
    if value.numel() < 2 or is_diagonal(value) or not value.any():
        return False
    return _is_normalised(value) or (not is_constant(value) and (_is_patterned(value) or _is_ordered(value)))


def _is_normalised(value: Tensor) -> bool:
    """Tell whether its lines along some axis, or all of it, have unit length or add up to 1 or to 0."""
    tolerance = loose_tolerance(value.dtype.to_real())
    for lines, axis in [(value.flatten(), 0), *((value, axis) for axis in range(value.dim()))]:
        if lines.shape[axis] < 2:
            continue
        lengths, sums = torch.linalg.vector_norm(lines, dim=axis), lines.sum(axis)
        if any(bool((gap.abs() <= tolerance).all()) for gap in (lengths - 1, sums - 1, sums / lengths)):
            return True
    return False


def _is_patterned(value: Tensor) -> bool:
    """Tell whether it is a triangular or an antisymmetric matrix."""
    if value.dim() < 2 or not value.shape[-1] == value.shape[-2] > 1:
        return False
    is_antisymmetric = (value + value.mH).abs().max() <= SYMMETRY_TOLERANCE * value.abs().max()
    return bool(is_antisymmetric) or not value.triu(1).any() or not value.tril(-1).any()


def _is_ordered(value: Tensor) -> bool:
    """Tell whether it is sorted along its last axis and has ties, as the knots of a spline do."""
    if value.is_complex() or value.shape[-1] < 3 or not has_repeats(value):
        return False
    steps = value.diff()
    return bool((steps >= 0).all() or (steps <= 0).all())
