"""Every table by dtype, and the little NumPy that the measurements share."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

Array = np.ndarray[Any, np.dtype[Any]]


@dataclass(frozen=True)
class Differencing:
    """How to take finite differences in one dtype."""

    steps: tuple[int, ...]  # as powers of 1/2, relative to each element's magnitude, largest first
    start: int  # the one that suits a smooth function
    bits: int  # random bits in a direction: few enough that the smallest step is exact in this dtype
    target: float  # the relative bound at which the search for a step ends
    floor: float  # a relative gap that correct code can have: float64 kernels hold float32 constants
    loosest: float  # a pass must have been able to notice this relative error


DIFFERENCING = {
    torch.float64: Differencing((4, 7, 10, 13, 16, 20, 24, 28, 33, 38, 43), 20, 4, 3e-7, 5e-7, 1e-2),
    torch.float32: Differencing((4, 6, 8, 10, 12, 15, 18), 8, 4, 2e-4, 2e-6, 1e-2),
    torch.float16: Differencing((3, 4, 5, 7, 9), 5, 1, 2e-2, 2**-11, 2**-5),
    torch.bfloat16: Differencing((3, 4, 5, 6), 4, 1, 1e-1, 2**-8, 2**-3),
}
# Between two correct ways to compute one thing, relative to an element's size plus its tensor's: four units in the
# last place for 16 bits, where sums are carried in float32, and otherwise room for long sums and float32 constants.
TOLERANCE = {torch.float64: 2e-6, torch.float32: 3e-5, torch.float16: 2**-8, torch.bfloat16: 2**-5}
# A relative gap that float64 can measure is no fault in a case whose own dtype cannot hold it: float32 code may use a
# polynomial for erf.
HARMLESS = {torch.float64: 0.0, torch.float32: 3e-5, torch.float16: 5e-4, torch.bfloat16: 2e-3}

# Bad conditioning multiplies rounding errors, and a gross fault is far above a thousandth.
LOOSE_FACTOR, LOOSE_FLOOR = 4, 1e-3
SAMPLE_SIZE = 4096  # about as many elements stand for a larger array, at an odd stride so that they cross its columns

SIXTEEN_BITS = (torch.float16, torch.bfloat16)


def loose_tolerance(dtype: torch.dtype) -> float:
    """Return a tolerance that only gross faults exceed, and badly conditioned code does not."""
    return max(LOOSE_FACTOR * TOLERANCE[dtype], LOOSE_FLOOR)


def epsilon(dtype: torch.dtype) -> float:
    return float(torch.finfo(dtype).eps)


def smallest(dtype: torch.dtype) -> float:
    """The least positive number, which is a subnormal one."""
    return float(torch.finfo(dtype).smallest_normal) * epsilon(dtype)


def narrowest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """Return the least precise of the dtypes, in its real form.

    Integers, and floats that are too coarse for finite differences, are left out.
    """
    return max((dtype.to_real() for dtype in dtypes if dtype.to_real() in DIFFERENCING), key=epsilon)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_floating(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def matching(dtype: torch.dtype, real: torch.dtype) -> torch.dtype:
    """Return the dtype `real`, or its complex form if `dtype` is complex."""
    if dtype.is_complex:
        return torch.complex128 if real == torch.float64 else torch.complex64
    return real


def dot(a: Array, b: Array) -> float:
    return float(np.einsum("i,i->", a, b))  # not BLAS, whose idle threads would spin against torch's


def norm(a: Array) -> float:
    return float(np.sqrt(dot(a, a)))


def typical(magnitudes: Array, share: float = 0.5) -> float:
    """A quantile of the positive finite entries, or 0. Large arrays are sampled."""
    positive = magnitudes[(magnitudes > 0) & (magnitudes < np.inf)]
    if not positive.size:
        return 0.0
    sample = np.sort(positive[:: positive.size // SAMPLE_SIZE | 1])
    return float(sample[int(share * sample.size)])


def signs(rng: np.random.Generator, size: int) -> Array:
    """Draw `size` numbers, each 1 or -1."""
    return rng.integers(0, 2, size, dtype=np.int8) * np.int8(2) - np.int8(1)
