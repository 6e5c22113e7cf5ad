"""Writing what the runtime reports into a kernel log."""

import linecache
import math
import os
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence

import torch

from ...._model.paths import shown
from ...util import source
from ...util.precision import dtype_name
from ...util.source import Label, Site
from .. import kernels
from ..elements import Layout
from ..kernels import Access, Hazard, HazardKind, KernelLaunch, KernelLog, NonFinite, Rejection, UninitialisedRead, Verb
from .errors import Beyond, note_failed_check
from .lines import Lines
from .runtime import NO_THREAD, THREAD_BITS, Event, Kind, LaunchRecord, Space, Touch
from .tensors import Handed

ALLOCATIONS = "cudaMalloc"  # all that it gives, as a key of `KernelLog.blanks`
_VERBS: tuple[Verb, ...] = ("loads", "stores", "atomically updates")
_BETWEEN_THREADS: dict[int, HazardKind] = {
    Kind.RACE: "race",
    Kind.LOCKSTEP: "lockstep",
    Kind.SKIPPED_BARRIER: "skipped barrier",
    Kind.OTHER_BARRIER: "other barrier",
    Kind.ABSENT_LANE: "absent lane",
}
_INTEGER_CAST = r"\b(u?int\d*(?:_t)?|long(?: long)?|size_t)\s*(?:const\s*)?\*\s*[>)]\s*\(?\s*{name}\b"


class Places:
    """The runtime's numbers for the lines that a check may later ask it to treat differently."""

    def __init__(self) -> None:
        self.stores: dict[Site | None, set[int]] = defaultdict(set)
        self.shuffles: dict[Site | None, set[int]] = defaultdict(set)


class Report:
    """The events of one launch, or some of the host's code."""

    def __init__(self, record: LaunchRecord | None, lines: Lines, handed: dict[int, Handed], places: Places) -> None:
        self._record, self._lines, self._handed, self._places = record, lines, handed, places
        self._log: KernelLog = kernels.current()
        self._parameters = str(record.parameters, errors="replace").split(",") if record else []
        self.written: dict[int, tuple[KernelLaunch, str]] = {}  # by slot, with the name that it has there

    def enter(self, events: Sequence[Event]) -> Exception | None:
        """Write the events into the log. Returns the error with which the call ends, if it does."""
        if self._record:
            kernels.cuda_launches[self._record.name.decode(errors="replace")] += 1
        if not events and not self._log.watches:
            return None
        touched = (touch.site for event in events for touch in (event.touch, event.other))
        self._lines.look_up([*touched, self._record.site if self._record else 0])
        if self._record:
            self._launch_of(None)
        for event in events:
            if event.kind == Kind.FAILED_CHECK:
                note_failed_check(event.text.decode(errors="replace"), self._lines.innermost(event.touch.site))
            elif error := self._enter(event, self._launch_of(event)):
                return error
        return None

    def _launch_of(self, event: Event | None) -> KernelLaunch:
        log, record = self._log, self._record
        if record:
            name, site = record.name.decode(errors="replace"), self._lines.innermost(record.site)
            launch = KernelLaunch(name, site, log.in_backward, language="CUDA", block=tuple(record.block))
        else:
            sites = self._lines.own(event.touch.site) if event else []
            name = next((site.function for site in sites if site.function), "")
            name = name or (os.path.basename(sites[0].file) if sites else "the extension")
            site = source.here()  # there is none for what a thread of the extension's own reports later
            launch = KernelLaunch(
                name, site if site and os.path.isfile(site.file) else None, log.in_backward, language="C++"
            )
        return log.launches.setdefault((name, launch.site, log.in_backward), launch) if log.watches else launch

    def _enter(self, event: Event, launch: KernelLaunch) -> Exception | None:
        access = self._access(event.touch)
        if event.kind == Kind.PAST_AN_ARRAY:
            element = f"index {event.offset} of an array of the type {event.text.decode(errors='replace')}"
            hazard = launch.hazards.setdefault("stray", Hazard("past an array", access, None, element))
            return kernels.Stopped(launch, hazard) if self._record else None
        if event.kind >= Kind.UNMAPPED or (event.kind == Kind.WRONG_SPACE and self._record):
            return self._error(event, launch, access)
        if event.kind in _BETWEEN_THREADS:
            self._between_threads(event, launch, access)
        elif event.kind in (Kind.STRAY, Kind.WRONG_SPACE):
            self._hazard(event, launch, access)
        elif event.kind == Kind.STORED:
            self._stored(event, launch, access)
        elif event.kind == Kind.BLANK:
            self._blank(event, launch, access)
        elif event.kind == Kind.NON_FINITE:
            self._non_finite(event, launch, access)
        elif access.site:
            launch.masked.setdefault(access.site, ("a lane that takes no part", access))
            self._places.shuffles[access.site].add(event.touch.site)
        return None

    def _access(self, touch: Touch) -> Access:
        sites = self._lines.own(touch.site)
        site = next(iter(sites), None)
        caller = next((one for one in sites if sites[0].function and one.function not in ("", sites[0].function)), None)
        if self._record is None:
            return Access(_VERBS[touch.verb], site, () if touch.thread == NO_THREAD else (touch.thread,), (), caller)
        block, thread = divmod(touch.thread, 1 << THREAD_BITS)
        program = _index(block, self._record.grid)
        return Access(_VERBS[touch.verb], site, program, _index(thread, self._record.block), caller)

    def _tensor(self, event: Event) -> Handed | None:
        return None if event.array.name else self._handed.get(event.slot)

    def _name(self, event: Event) -> str:
        argument: int = event.argument
        if 0 <= argument < len(self._parameters) and self._parameters[argument]:
            return self._parameters[argument]
        if event.array.name:
            return str(event.array.name.decode(errors="replace"))
        tensor = self._tensor(event)
        return (tensor and tensor.name) or "a tensor"

    def _layout(self, event: Event) -> Layout:
        if tensor := self._tensor(event):
            return tensor.layout
        shape = tuple(extent for extent in event.array.extents if extent)
        return Layout(shape, tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape))), 0)

    def _element(self, event: Event, offset: int | None = None) -> str:
        offset, name, size = event.offset if offset is None else offset, self._name(event), event.array.element or 1
        if event.array.name and not any(event.array.extents):
            return name if event.array.bytes == size and not offset else f"byte {offset} of {name}"
        return self._layout(event).element(name, offset // size)

    def _hazard(self, event: Event, launch: KernelLaunch, access: Access) -> Hazard:
        """Keep the first of a launch alone, since one wrong offset mostly serves several accesses."""
        kind: HazardKind = "wrong space" if event.kind == Kind.WRONG_SPACE else "stray"
        if event.slot < 0 or (event.space == Space.UNUSED and not 0 <= event.offset < 2**24):
            hazard = Hazard(kind, access, None, "through a null pointer" if event.text else "an element")
        elif event.space == Space.UNUSED:
            hazard = Hazard("freed", access, self._name(event), self._element(event))
        else:
            is_astride = kind == "stray" and 0 <= event.offset < event.array.bytes
            element = self._element(event, event.array.bytes if is_astride else None)
            is_in_bytes = event.array.name and not any(event.array.extents)
            start, count = self._layout(event).start, event.array.bytes // (1 if is_in_bytes else event.array.element)
            hazard = Hazard(kind, access, self._name(event), element, range(-start, count - start))
        return launch.hazards.setdefault(kind, hazard._replace(cast=self._wrong_cast(access)))

    def _wrong_cast(self, access: Access) -> Label | None:
        """Find a line, up to that of a stray access, that has taken a floating tensor's pointer for one to integers."""
        floats = [one for one in self._handed.values() if one.dtype.is_floating_point and one.name]
        self._lines.look_up(one.place for one in floats)
        found = []
        for tensor in floats:
            site = self._lines.innermost(tensor.place)
            if site and access.site and site.file == access.site.file and (self._record or site[:2] <= access.site[:2]):
                pattern = _INTEGER_CAST.format(name=tensor.name)
                if cast := re.search(pattern, linecache.getline(site.file, site.line)):
                    found.append((site, f"this reads {tensor.name}, which is {dtype_name(tensor.dtype)}, as {cast[1]}"))
        return max(found, default=None)

    def _between_threads(self, event: Event, launch: KernelLaunch, access: Access) -> None:
        kind, other = _BETWEEN_THREADS[event.kind], self._access(event.other)
        if event.slot >= 0:
            hazard = Hazard(kind, access, self._name(event), self._element(event), other=other)
        elif kind == "race":
            # The libraries' inline code has state of its own, which they keep apart by ways that we cannot see.
            store = event.touch if access.verb != "loads" else event.other
            if not self._record and not self._lines.is_written_out(store.site):
                return
            hazard = Hazard(kind, access, None, "a variable that they share", other=other)
        else:
            hazard = Hazard(kind, access, None, "", other=other)
        launch.hazards.setdefault((kind, hazard.argument), hazard)

    def _stored(self, event: Event, launch: KernelLaunch, access: Access) -> None:
        self.written[event.slot] = launch, self._name(event)
        if (tensor := self._tensor(event)) and tensor.dtype.is_floating_point and access.site:
            launch.stores.setdefault(access.site, self._name(event))
            self._places.stores[access.site].add(event.touch.site)

    def _blank(self, event: Event, launch: KernelLaunch, access: Access) -> None:
        tensor = self._tensor(event)
        key: Hashable = tensor.made if tensor else ALLOCATIONS
        if event.space == Space.SHARED:
            key = SharedMemory(event.slot)
        if key and (key not in self._log.blanks or self._log.blanks[key][1].access is None):
            read = UninitialisedRead(
                self._name(event), self._element(event), 1, tensor.made if tensor else None, access
            )
            self._log.blanks[key] = launch, read

    def _non_finite(self, event: Event, launch: KernelLaunch, access: Access) -> None:
        tensor, known = self._tensor(event), self._log.nonfinite
        if tensor is None or (known and math.isnan(known[1].value)):
            return
        bits = bytearray(event.width.to_bytes(8, "little", signed=True))
        if not math.isfinite(value := torch.frombuffer(bits, dtype=tensor.dtype)[0].item()):
            self._log.nonfinite = launch, NonFinite(access, self._element(event), value)

    def _error(self, event: Event, launch: KernelLaunch, access: Access) -> Exception:
        text = (event.text or b"").decode(errors="replace")
        if event.kind == Kind.UNBUILT:
            return Beyond(text)
        if event.kind == Kind.UNSIMULATED:
            place = f"{shown(access.site.file)}:{access.site.line}" if access.site else launch.kernel
            return Beyond(f"{place} uses {text}, which the simulated device cannot run; check it on a GPU")
        if event.kind == Kind.REFUSED:
            return kernels.Rejected(launch, Rejection(text, launch.site or source.here() or Site("", 0)))
        if event.kind == Kind.TRAP:
            return kernels.Stopped(launch, Hazard("trap", access, None, text))
        if event.kind == Kind.WRONG_TYPE:
            return kernels.Stopped(launch, Hazard("wrong type", access, self._name(event), text))
        if event.kind == Kind.MISALIGNED:
            element = f"{event.width} bytes at {self._element(event)}"
            return kernels.Stopped(launch, Hazard("misaligned", access, self._name(event), element))
        return kernels.Stopped(launch, self._hazard(event, launch, access))


class SharedMemory(int):
    """The slot of a shared array, as a key of `KernelLog.blanks`."""


def _index(number: int, size: Sequence[int]) -> tuple[int, ...]:
    """Return a block's or a thread's index, without the dimensions at the end that have one value."""
    x, y, z = (max(length, 1) for length in size)  # a launch with an empty one is refused
    rank = 3 if z > 1 else 2 if y > 1 else 1
    return (number % x, number // x % y, number // x // y)[:rank]
