"""The memory that one launch can reach. No address is real, so a stray access is dropped and harms nothing."""

import math
import sys
from collections.abc import Callable, Hashable, Iterator
from types import FrameType
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from ....._model.frames import is_machinery
from ....util.precision import Array
from ....util.source import Site
from ... import blanks
from ...elements import Layout
from ...kernels import FILLER, Access, Hazard, KernelLaunch, KernelLog, NonFinite, UninitialisedRead, Verb
from .. import Unsimulated
from .races import Clock, Conflict, Shadow
from .values import AS_WRITTEN, FLOATS, Value, ValueKind, conformed, decoded, encoded

# An address is the argument's number above these bits, plus a signed offset in its storage. The number survives
# pointer arithmetic, so each lane is held against the storage that its pointer came from.
OFFSET_BITS = 48
_HALF = 1 << OFFSET_BITS - 1
_ALL = slice(None)


class Buffer:
    """A tensor argument."""

    def __init__(self, name: str, host: Tensor, dtype: Any, number: int) -> None:
        """Wrap the tensor's storage. `dtype` is the kernel's, which in a widened case can be narrower."""
        self.name, self.host, self.storage, self.dtype = name, host, host.untyped_storage(), dtype
        self.bytes = torch.empty(0, dtype=torch.uint8, device="cpu").set_(self.storage).numpy()
        self.is_widened = host.dtype == torch.float64 and dtype.is_fp32()
        self.base = number << OFFSET_BITS
        self.start = host.storage_offset() * (4 if self.is_widened else host.element_size())
        self.pattern = blanks.PATTERNS.get(host.dtype)
        self.is_written = False
        self._views: dict[ValueKind, View] = {}

    def view(self, pointer: ValueKind) -> "View":
        if (view := self._views.get(pointer)) is None:
            view = self._views[pointer] = View(self, pointer)
        return view

    def blanks(self) -> Array:
        """The elements of the storage that nothing has written."""
        size = self.host.element_size()
        if self.pattern is None or len(self.bytes) % size:
            return np.zeros(0, np.int64)
        return np.flatnonzero(self.bytes.view(f"u{size}") == self.pattern)

    def element(self, index: int, step: int) -> str:
        """Name an element of `step` bytes. Unless that is the tensor's own size, it has an offset and no indices."""
        is_own = self.is_widened or step == self.host.element_size()
        layout = Layout.of(self.host) if is_own else Layout((), (), int(self.start) // step)
        return layout.element(self.name, index)


class View:
    """A buffer's storage, as the elements of one type of pointer."""

    def __init__(self, buffer: Buffer, pointer: ValueKind) -> None:
        element = pointer.dtype.element_ty
        if buffer.is_widened and element != buffer.dtype:
            raise Unsimulated("the kernel reinterprets a tensor that was widened")
        self.buffer, self.step = buffer, pointer.step
        self.kind = AS_WRITTEN.of(tl.float64 if buffer.is_widened else element)
        size = 8 if buffer.is_widened else pointer.step
        self.bits = buffer.bytes[: len(buffer.bytes) // size * size].view(f"u{size}")
        self.end = buffer.base + len(self.bits) * pointer.step
        self.key = buffer.storage.data_ptr(), size

    def values(self, bits: Array) -> Array:
        return decoded(bits, self.kind.dtype.name) if self.kind.rounded else bits.view(self.kind.held)

    def encode(self, values: Array) -> Array:
        if self.kind.rounded:
            return encoded(values, self.kind.dtype.name)
        return values.astype(self.kind.held).view(self.bits.dtype)


def _site() -> Site | None:
    """The kernel's line, or that of the device function that it has called."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and is_machinery(frame.f_code.co_filename):
        frame = frame.f_back
    return frame and Site(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)


def _spread(data: Any, shape: tuple[int, ...]) -> Any:
    return data if data.shape == shape else np.broadcast_to(data, shape)


def _lanes(pointer: Value, mask: Any, *operands: Any) -> tuple[tuple[int, ...], Any, list[Array]]:
    """Broadcast the operands of an access, and pick out the lanes that are on.

    Returns the common shape, the mask in that shape, and the addresses and operands of those lanes.
    """
    arrays = (pointer.data, *operands)
    shape = pointer.data.shape
    if any(other is not None and other.shape != shape for other in (mask, *operands)):
        shape = np.broadcast(*arrays, True if mask is None else mask).shape
    if mask is None or mask.all():
        return shape, None, [_spread(array, shape).reshape(-1) for array in arrays]
    mask = _spread(mask, shape)
    return shape, mask, [_spread(array, shape)[mask] for array in arrays]


def _block(values: Array, shape: tuple[int, ...], mask: Any, other: Any) -> Array:
    if mask is None:
        return values.reshape(shape)
    block = np.empty(shape, values.dtype)
    block[...] = other
    block[mask] = values
    return block


class Memory:
    def __init__(self, launch: KernelLaunch, kernel_log: KernelLog, grid: tuple[int, ...]) -> None:
        self.launch, self._log, self._watches = launch, kernel_log, kernel_log.watches
        self.grid, self._rank = (*grid, 1, 1)[:3], len(grid)
        self.program: tuple[int, ...] = (0, 0, 0)
        self.turns = 0  # of the running program's while loops
        self._buffers: dict[int, Buffer] = {}
        self._shadows: dict[Hashable, Shadow] = {}
        self._accesses: list[Access] = []
        self._clock = Clock()

    def pointer_to(self, name: str, host: Tensor, dtype: Any) -> Value:
        number = len(self._buffers) + 1
        buffer = self._buffers[number] = Buffer(name, host, dtype, number)
        pointer = Value(np.int64(buffer.base + buffer.start), tl.pointer_type(dtype))
        if (filled := self._log.conditions.filled_buffers) and self._key(buffer) in filled:
            view = buffer.view(pointer.kind)
            view.bits[buffer.blanks()] = view.encode(np.array([FILLER if view.kind.is_float else 0.0]))
        return pointer

    def begin(self, program: tuple[int, ...]) -> None:
        self.program, self.turns = program, 0
        self._clock.start, self._clock.horizon = len(self._accesses), 0

    def finish(self) -> None:
        """Note the buffers that are still not filled."""
        if not self._watches:
            return
        for buffer in self._buffers.values():
            known = self._log.blanks.get(key := self._key(buffer))
            if (known is None or (buffer.is_written and known[1].access is None)) and len(left := buffer.blanks()):
                element = buffer.element(int(left[0]), buffer.host.element_size())
                blank = UninitialisedRead(buffer.name, element, len(left), blanks.made_at(buffer.storage), None)
                self._log.blanks[key] = self.launch, blank

    def note_narrowing(self, dtype: torch.dtype) -> None:
        if self._watches and dtype not in self.launch.narrowings:
            self.launch.narrowings[dtype] = _site()

    def load(self, pointer: Value, mask: Any, other: Any, *, is_volatile: bool = False) -> Array:
        """Read the lanes that are on, and give the rest `other`.

        If that is None they are undefined. NVIDIA's GPUs leave 0 there.
        """
        shape, mask, (addresses,) = _lanes(pointer, mask)
        kind = Value.kinds.of(pointer.kind.dtype.element_ty)
        values = np.zeros(len(addresses), kind.held)
        for view, lanes, index in self._resolve("loads", pointer.kind, addresses):
            bits = view.bits[index]
            values[lanes] = view.values(bits)
            if self._watches:
                self._note_race(view, self._shadow(view).load(index, is_volatile=is_volatile))
                self._note_blanks(view, index, bits)
        if mask is not None and other is None:
            other = self._undefined(pointer) if kind.is_float else 0
        return _block(values, shape, mask, other)

    def store(self, pointer: Value, data: Any, mask: Any) -> None:
        _, _, (addresses, values) = _lanes(pointer, mask, data)
        for view, lanes, index in self._resolve("stores", pointer.kind, addresses):
            bits = self._written(view, values[lanes])
            if not self._watches:
                view.bits[index] = bits
                continue
            self._note_race(view, self._shadow(view).store(index, _differ(view, view.bits[index], bits)))
            view.bits[index] = bits
            self._note_nonfinite(view, index)
            if (lost := _differ(view, view.bits[index], bits)).any():  # two lanes have one address
                self._note_race(view, (int(index[lost.argmax()]), self._clock.now))

    def update(self, pointer: Value, mask: Any, combine: Callable[..., Array], *operands: Any) -> Array:
        """Apply an atomic operation, and return what each lane found."""
        shape, mask, (addresses, *given) = _lanes(pointer, mask, *operands)
        found = np.zeros(len(addresses), Value.kinds.of(pointer.kind.dtype.element_ty).held)
        for view, lanes, index in self._resolve("atomically updates", pointer.kind, addresses):
            before, numbers = view.bits[index], np.arange(len(addresses))[lanes]
            for turn in _turns(index):
                found[numbers[turn]] = old = view.values(view.bits[index[turn]])
                new = combine(old, *(operand[numbers[turn]] for operand in given))
                view.bits[index[turn]] = self._written(view, conformed(new, view.kind))
            if self._watches:
                changes, is_integer = view.bits[index] != before, not view.kind.is_float
                self._note_race(view, self._shadow(view).update(index, changes, synchronises=is_integer))
                self._note_blanks(view, index, before)
                self._note_nonfinite(view, index)
        return _block(found, shape, mask, 0)

    def _resolve(self, verb: Verb, pointer: ValueKind, addresses: Array) -> list[tuple[View, Any, Array]]:
        """Split addresses by the storage that they fall in, and note those that fall in none.

        Returns each storage's view, its lanes, and their elements.
        """
        if not len(addresses):
            return []
        if self._watches:
            self._clock.now = len(self._accesses)
            self._accesses.append(Access(verb, _site(), self.program[: self._rank]))
        low, high = int(addresses.min()), int(addresses.max())
        if (buffer := self._buffers.get(low >> OFFSET_BITS)) and high < (view := buffer.view(pointer)).end:
            return [(view, _ALL, (addresses - buffer.base) // pointer.step)]
        found, numbers = [], (addresses + _HALF) >> OFFSET_BITS
        for number in np.unique(numbers).tolist():
            if (buffer := self._buffers.get(number)) is None:
                self._note_stray(None, 0)
                continue
            view, own = buffer.view(pointer), numbers == number
            index = (addresses - buffer.base) // pointer.step
            inside = own & (index >= 0) & (index < len(view.bits))
            if (stray := own & ~inside).any():
                self._note_stray(view, int(index[stray.argmax()]))
            if inside.any():
                found.append((view, inside, index[inside]))
        return found

    def _written(self, view: View, values: Array) -> Array:
        view.buffer.is_written = True
        if view.kind.is_float:
            if (marked := self._log.marked) and marked == _site():
                values = np.full_like(values, np.nan)
            if self._watches and (site := self._accesses[-1].site):
                self.launch.stores.setdefault(site, view.buffer.name)
            if Value.kinds.is_exact and not view.buffer.is_widened:
                self.note_narrowing(FLOATS[view.kind.dtype.name])
        return view.encode(values)

    def _undefined(self, pointer: Value) -> float:
        filled = self._log.conditions.filled_lanes
        if not (self._watches or filled) or (site := _site()) is None:
            return 0.0
        if self._watches and site not in self.launch.masked:
            buffer = self._buffers.get((int(pointer.data.flat[0]) + _HALF) >> OFFSET_BITS)
            access = Access("loads", site, self.program[: self._rank])
            self.launch.masked[site] = buffer.name if buffer else "a pointer", access
        return FILLER if site in filled else 0.0

    def _shadow(self, view: View) -> Shadow:
        if (shadow := self._shadows.get(view.key)) is None:
            shadow = self._shadows[view.key] = Shadow(len(view.bits), self._clock)
        return shadow

    def _key(self, buffer: Buffer) -> Hashable:
        """Return a key for a buffer that is the same in every run of the case."""
        return blanks.made_at(buffer.storage) or (self.launch.kernel, buffer.name)

    def _note_blanks(self, view: View, index: Array, bits: Array) -> None:
        buffer = view.buffer
        if buffer.pattern is None or bits.itemsize != buffer.host.element_size():
            return
        if (blank := bits == buffer.pattern).any():
            known = self._log.blanks.get(key := self._key(buffer))
            if known is None or known[1].access is None:
                element, made = buffer.element(int(index[blank.argmax()]), view.step), blanks.made_at(buffer.storage)
                found = UninitialisedRead(buffer.name, element, int(blank.sum()), made, self._accesses[-1])
                self._log.blanks[key] = self.launch, found

    def _note_nonfinite(self, view: View, index: Array) -> None:
        known = self._log.nonfinite
        if not view.kind.is_float or (known and math.isnan(known[1].value)):
            return
        if not np.isfinite(values := view.values(view.bits[index])).all():
            lane = np.abs(values).argmax()  # a NaN if there is one
            element = view.buffer.element(int(index[lane]), view.step)
            self._log.nonfinite = self.launch, NonFinite(self._accesses[-1], element, float(values[lane]))

    def _note_stray(self, view: View | None, index: int) -> None:
        """Record an access outside every storage, unless the launch has one already.

        One wrong offset mostly serves several accesses.
        """
        if not self._watches or (key := "stray") in self.launch.hazards:
            return
        access = self._accesses[-1]
        if view is None:
            self.launch.hazards[key] = Hazard("stray", access, None, "an element")
            return
        buffer, first = view.buffer, view.buffer.start // view.step
        extent = range(-first, len(view.bits) - first)
        self.launch.hazards[key] = Hazard("stray", access, buffer.name, buffer.element(index, view.step), extent)

    def _note_race(self, view: View, conflict: Conflict | None) -> None:
        if conflict is not None and (key := ("race", view.buffer.name)) not in self.launch.hazards:
            element, other = view.buffer.element(conflict[0], view.step), self._accesses[conflict[1]]
            self.launch.hazards[key] = Hazard("race", self._accesses[-1], view.buffer.name, element, other=other)


def _differ(view: View, old: Array, new: Array) -> Any:
    """Return where two arrays of bits hold different values. 0 equals -0, and a NaN equals itself."""
    differ = old != new
    return differ & (view.values(old) != view.values(new)) if view.kind.is_float else differ


def _turns(index: Array) -> Iterator[Array]:
    """Split the lanes into groups, each of which has no address twice."""
    left = np.arange(len(index))
    while len(left):
        first = np.unique(index[left], return_index=True)[1]
        yield left[first]
        left = np.delete(left, first)
