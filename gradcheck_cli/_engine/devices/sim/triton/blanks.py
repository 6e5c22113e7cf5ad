"""Memory that nothing has written holds one bit pattern, which survives copies and which no kernel computes."""

import contextlib
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor

from ....compat import torch_private
from ....util import source
from ....util.source import Site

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
_marks = False


@contextlib.contextmanager
def marking() -> Iterator[None]:
    global _marks
    _marks = True
    try:
        yield
    finally:
        _marks = False


def marked(host: Tensor) -> Tensor:
    """Fill a newly allocated tensor with the pattern of unwritten memory, if Triton is in use."""
    if _marks and host.dtype in PATTERNS:
        with torch_private.untraced():
            bits = torch.empty(0, dtype=_BITS[host.element_size()], device="cpu")
            bits.set_(storage := host.untyped_storage()).fill_(PATTERNS[host.dtype])
        _made[storage] = source.here()
    return host


def made_at(storage: torch.UntypedStorage) -> Site | None:
    return _made.get(storage)
