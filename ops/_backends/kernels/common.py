"""What the kernels share."""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl


def kernel(function: Callable[..., None]) -> Any:
    """Triton would compile anew when a size or a stride became 1 or a multiple of 16, which gains a gather nothing."""
    parameters = inspect.signature(function).parameters
    return triton.jit(function, do_not_specialize=[name for name, p in parameters.items() if p.annotation is tl.tensor])


@triton.jit
def lanes(INDEX: tl.constexpr, BLOCK: tl.constexpr) -> Any:
    return tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def unravel(index: tl.tensor, second: tl.tensor, third: tl.tensor, fourth: tl.tensor) -> Any:
    """The four coordinates of a row-major index, given the last three sizes."""
    rows = index // fourth
    planes = rows // third
    return planes // second, planes % second, rows % third, index % fourth


@triton.jit
def widened(values: tl.tensor) -> Any:
    """16-bit floats as float32."""
    if values.dtype.primitive_bitwidth == 16:
        values = values.to(tl.float32)
    return values


@triton.jit
def filled(shape: tl.constexpr, value: tl.constexpr, pointer: tl.tensor) -> Any:
    """A block in the type that the pointer's elements are computed in."""
    if pointer.dtype.element_ty.primitive_bitwidth == 64:
        block = tl.full(shape, value, tl.float64)
    else:
        block = tl.full(shape, value, tl.float32)
    return block


@triton.jit
def span(spans: tl.tensor, entry: tl.tensor, limit: tl.tensor, mask: tl.tensor) -> Any:
    """The start and the end of one bin along one axis, kept inside the map whatever the table holds."""
    start = tl.minimum(tl.maximum(tl.load(spans + 2 * entry, mask, other=0), 0), limit)
    end = tl.minimum(tl.maximum(tl.load(spans + 2 * entry + 1, mask, other=0), start), limit)
    return start.to(entry.dtype), end.to(entry.dtype)


@triton.jit
def image_of(images: tl.tensor, box: tl.tensor, batch: tl.tensor, mask: tl.tensor) -> Any:
    """A box's image, and whether there is such an image."""
    image = tl.load(images + box, mask, other=-1)
    exists = (image >= 0) & (image < batch)
    return tl.where(exists, image, 0).to(box.dtype), exists


@triton.jit
def tile(channels: tl.tensor, area: tl.tensor, INDEX: tl.constexpr, PLANES: tl.constexpr, PIXELS: tl.constexpr) -> Any:
    """What is left of the program's number, its channels as a column, and its first pixel."""
    program = tl.program_id(0).to(INDEX)
    across = tl.cdiv(area.to(INDEX), PIXELS)
    down = tl.cdiv(channels, PLANES)
    channel = program // across % down * PLANES + tl.arange(0, PLANES)[:, None]
    return program // across // down, channel, program % across * PIXELS
