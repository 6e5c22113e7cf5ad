"""Memory that nothing has written holds one bit pattern, which survives copies and which no kernel computes."""

import contextlib
import math
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor

from ..compat import torch_modes
from ..util import source
from ..util.source import Site
from .kernels import FILLER

# For floats, a quiet NaN with a payload. For integers, an index far beyond any tensor.
PATTERNS = {
    torch.float64: 0x7FFDA5A5A5A5A5A5,
    torch.float32: 0x7FE5A5A5,
    torch.float16: 0x7FE5,
    torch.bfloat16: 0x7FE5,
    torch.int64: 0x25A5A5A5A5,
    torch.int32: 0x25A5A5A5,
}
_BITS = {8: torch.int64, 4: torch.int32, 2: torch.int16}

_made: "weakref.WeakKeyDictionary[torch.UntypedStorage, Site | None]" = weakref.WeakKeyDictionary()
_markers: list[None] = []


@contextlib.contextmanager
def marking() -> Iterator[None]:
    """Mark new tensors within a block. It is worth its time only where kernels can run."""
    (markers := _markers).append(None)  # the block may last until Python has cleared this module's globals
    try:
        yield
    finally:
        markers.pop()


def marked(host: Tensor, site: Site | None = None) -> Tensor:
    """Fill a newly allocated tensor with the pattern of unwritten memory, and remember the line that made it."""
    if _markers and host.dtype in PATTERNS:
        with torch_modes.untraced():
            _bits(storage := host.untyped_storage(), host.dtype).fill_(PATTERNS[host.dtype])
        _made[storage] = site or source.here()
    return host


def left_in(storage: torch.UntypedStorage, dtype: torch.dtype) -> Tensor:
    """Return the indices of the elements that nothing has written."""
    return (_bits(storage, dtype) == PATTERNS.get(dtype, math.nan)).nonzero().flatten()


def fill(host: Tensor) -> None:
    """Give a harmless value to each element of a tensor's storage that nothing has written."""
    if host.dtype in PATTERNS:
        bits = _bits(host.untyped_storage(), host.dtype)
        bits.view(host.dtype)[bits == PATTERNS[host.dtype]] = FILLER if host.is_floating_point() else 0


def _bits(storage: torch.UntypedStorage, dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=_BITS.get(dtype.itemsize, torch.uint8), device="cpu").set_(storage)


def made_at(storage: torch.UntypedStorage) -> Site | None:
    return _made.get(storage)
