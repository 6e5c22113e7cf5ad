"""The functions of CUDA's libdevice, by their symbols."""

import functools
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ....util.precision import Array
from .. import Unsimulated


def _by_torch(function: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    return lambda x: function(torch.tensor(x, dtype=torch.float64, device="cpu")).numpy()


def _half_away(x: Array) -> Any:
    whole = np.trunc(x)
    return np.where(abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _of_bits(function: Callable[[str], int]) -> Callable[..., Any]:
    """Apply a function to the binary digits of each element, which it gets as text with the highest first."""

    def apply(x: Array) -> Array:
        digits = (np.binary_repr(int(number), 8 * x.itemsize) for number in np.ravel(x))
        return np.array([*map(function, digits)], np.uint64).reshape(x.shape)

    return apply


_AS_IN_NUMPY = (
    "abs cbrt ceil copysign cos cosh exp exp2 expm1 fabs floor fmod hypot isinf isnan ldexp log log10 log1p log2 "
    "nextafter rint signbit sin sinh sqrt tan tanh trunc isfinite"
)
_AS_IN_TORCH = {
    **{name: name for name in ("erf", "erfc", "erfcx", "erfinv")},
    **{name: f"bessel_{name}" for name in ("j0", "j1", "y0", "y1")},
    "lgamma": "gammaln",
    "normcdf": "ndtr",
    "normcdfinv": "ndtri",
    "cyl_bessel_i0": "i0",
    "cyl_bessel_i1": "i1",
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY.split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **{name: _by_torch(getattr(torch.special, own)) for name, own in _AS_IN_TORCH.items()},
    **dict.fromkeys(("pow", "powi"), np.power),
    **dict.fromkeys(("round", "llround"), _half_away),
    **dict.fromkeys(("nearbyint", "llrint"), np.rint),
    **dict.fromkeys(("div", "fdivide"), np.divide),
    **dict.fromkeys(("logb", "ilogb"), lambda x: np.frexp(x)[1] - 1),
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "rcp": np.reciprocal,
    "llabs": np.abs,
    "finite": np.isfinite,
    "scalbn": np.ldexp,
    "fma": lambda a, b, c: a.astype(np.float64) * b + c,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "rcbrt": lambda x: 1 / np.cbrt(x),
    "rhypot": lambda a, b: 1 / np.hypot(a, b),
    "exp10": lambda x: 10.0**x,
    "sinpi": lambda x: np.sin(math.pi * x.astype(np.float64)),
    "cospi": lambda x: np.cos(math.pi * x.astype(np.float64)),
    "fdim": lambda a, b: np.maximum(a - b, 0),
    "saturate": lambda x: np.fmin(np.fmax(x, 0), 1),
    "remainder": lambda a, b: a - b * np.rint(a / b),
    "erfcinv": _by_torch(lambda x: -torch.special.ndtri(x / 2) / math.sqrt(2)),
    "tgamma": _by_torch(lambda x: x.lgamma().exp() * torch.where(x < 0, (math.pi * x).sin().sign(), 1)),
    "popc": _of_bits(lambda digits: digits.count("1")),
    "clz": _of_bits(lambda digits: len(digits) - len(digits.lstrip("0"))),
    "ffs": _of_bits(lambda digits: digits[::-1].find("1") + 1),
    "brev": _of_bits(lambda digits: int(digits[::-1], 2)),
    **dict.fromkeys(("float_as_int", "float_as_uint"), lambda x: x.astype(np.float32).view(np.int32)),
    **dict.fromkeys(("int_as_float", "uint_as_float"), lambda x: x.view(np.float32)),
    "double_as_longlong": lambda x: x.view(np.int64),
    "longlong_as_double": lambda x: x.view(np.float64),
}
_TO_INTEGER = {"rn": np.rint, "rz": np.trunc, "rd": np.floor, "ru": np.ceil}


@functools.cache
def function_of(symbol: str) -> Callable[..., Any]:
    """Return the NumPy function for a symbol of libdevice.

    A symbol is a function's name with marks for its dtype, its speed and its rounding.
    """
    name = symbol.removeprefix("__nv_").removeprefix("fast_")
    if match := re.fullmatch(r"(?:float|double)2u?(?:int|ll)_(r[nzdu])", name):
        return _TO_INTEGER[match[1]]
    if re.fullmatch(r"\w+2(float|double)_rn", name):
        return np.asarray
    stem = name.removesuffix("_rn")
    for candidate in (stem, re.sub(r"(f|d|ll)$", "", stem), re.sub(r"^[fd]", "", stem)):
        if candidate in FUNCTIONS:
            return FUNCTIONS[candidate]
    raise Unsimulated(f"it lacks the external function {symbol}")
