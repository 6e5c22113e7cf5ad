"""Joining the runtime to the engine: it calls back for each pointer and launch, and follows the current kernel log."""

import _thread
import ctypes
import functools
import os
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...compat import torch_modes, torch_private
from ...compat.bugs import OWN_CODE
from ...util import source
from .. import blanks, kernels
from ..kernels import KernelLaunch, KernelLog, UninitialisedRead
from . import cache, errors, runtime
from .build import Built
from .events import ALLOCATIONS, Places, Report, SharedMemory
from .lines import Lines
from .tensors import Handed, Tensors

MAX_UNFILLED = 64  # tensors from `empty` that are kept until a log ends, to see whether they were filled
UNWATCHED = (
    "a CPU tensor whose memory is shared, as with NumPy, went to an extension, and its accesses were not watched"
)


class _Unfilled(NamedTuple):
    storage: torch.UntypedStorage
    tensor: Handed
    slot: int


def _callback(method: Callable[..., Any]) -> Callable[..., Any]:
    """Keep a call from C++ out of the trace. No exception can return from one, so each is raised again later."""

    @functools.wraps(method)
    def call(*args: Any) -> Any:
        try:
            with OWN_CODE, torch_modes.unseen():
                return method(*args)
        except KeyboardInterrupt:
            _thread.interrupt_main()
        except Exception:  # OWN_CODE has kept it
            pass
        return None

    return call


class Bridge:
    def __init__(self, path: str) -> None:
        self._runtime = runtime.open_runtime(path)
        self._lines, self._tensors, self._places = Lines(self._runtime), Tensors(self._runtime), Places()
        self._following: tuple[KernelLog, bool, bool] | None = None
        self._unfilled: deque[_Unfilled] = deque(maxlen=MAX_UNFILLED)
        self._writers: dict[int, tuple[KernelLaunch, str]] = {}  # of each slot in the current log
        self._error = ctypes.create_string_buffer(0)  # the runtime reads it after the callback has returned
        self._callbacks = runtime.Callbacks(
            runtime.PointerOf(self._pointer_of),
            runtime.LeftBlank(self._left_blank),
            runtime.BeforeLaunch(self._before_launch),
            runtime.Report(self._report),
        )
        if not self._runtime.gradcheck_connect(self._callbacks):
            raise errors.Beyond(
                "checking an extension needs 32 TiB of addresses, though little memory, and the system refuses them; "
                "lift `ulimit -v`, or set vm.overcommit_memory to 0"
            )

    def loaded(self, built: Built) -> None:
        self._lines.users_files.update(built.files)
        self._runtime.gradcheck_loaded(os.fsencode(cache.root() / "part-"), built.has_thread_locals)

    def _follow(self) -> KernelLog:
        """Give the runtime the conditions of the current log, if it has not got them."""
        log = kernels.current()
        state, conditions = (log, log.watches, log.in_backward), log.conditions
        if self._following is None or self._following[0] is not log:
            self._unfilled, self._writers = deque(maxlen=MAX_UNFILLED), {}
            log.at_end = functools.partial(self._end, log, self._unfilled, self._writers)
        if self._following != state:
            self._following = state
            self._runtime.gradcheck_begin_log(log.watches, ALLOCATIONS in conditions.filled_buffers)
            for place in self._places.stores.get(log.marked, ()):
                self._runtime.gradcheck_mark(place)
            for place in (place for site in conditions.filled_lanes for place in self._places.shuffles.get(site, ())):
                self._runtime.gradcheck_fill_lanes(place)
            for slot in (key for key in conditions.filled_buffers if isinstance(key, SharedMemory)):
                self._runtime.gradcheck_fill_shared(slot)
        return log

    def _end(self, log: KernelLog, unfilled: deque[_Unfilled], writers: dict[int, tuple[KernelLaunch, str]]) -> None:
        self._runtime.gradcheck_flush()
        _note_unfilled(log, unfilled, writers)

    @_callback
    def _before_launch(self) -> None:
        self._follow()

    @_callback
    def _pointer_of(self, tensor: Tensor, name: bytes | None, place: int) -> int | None:
        """Return where a tensor's data are, or None for one that torch should answer for."""
        log, host = self._follow(), _host_of(tensor)
        if host is None or not host.numel():
            return None
        slot = self._tensors.adopt(
            host, name.decode(errors="replace") if name else None, place, is_on_host=host is tensor
        )
        if slot is None:
            log.notes.add(UNWATCHED)
            return None
        handed = self._tensors.handed[slot]
        if handed.made in log.conditions.filled_buffers:
            blanks.fill(host)
        elif handed.made and log.watches:
            self._unfilled.append(_Unfilled(host.untyped_storage(), handed, slot))
        return host.data_ptr()

    @_callback
    def _left_blank(self, tensor: Tensor, place: int) -> None:
        log, host = self._follow(), _host_of(tensor)
        if host is not None:
            is_asked = log.watches or log.conditions.filled_buffers
            blanks.marked(host, (self._lines.innermost(place) if is_asked else None) or source.here())

    @_callback
    def _report(self, record: Any, events: Any, count: int) -> int | None:
        report = Report(record[0] if record else None, self._lines, self._tensors.handed, self._places)
        error = report.enter(events[:count])
        self._writers.update(report.written)
        if error is None:
            return None
        self._error = ctypes.create_string_buffer(errors.relay(error).encode(errors="replace"))
        return ctypes.addressof(self._error)


def _host_of(tensor: Tensor) -> Tensor | None:
    """Return the CPU tensor that holds the data, if there is one."""
    host: Tensor = vars(tensor).get("host", tensor)
    is_plain = host.is_cpu and host.layout == torch.strided and torch_private.has_own_memory(host)
    return host if is_plain else None


def _note_unfilled(log: KernelLog, unfilled: deque[_Unfilled], writers: dict[int, tuple[KernelLaunch, str]]) -> None:
    """Add to a log that ends the tensors which still have elements that nothing has written."""
    with torch_modes.unseen():
        while unfilled and log.launches:
            storage, tensor, slot = unfilled.pop()
            if tensor.made not in log.blanks and len(left := blanks.left_in(storage, tensor.dtype)):
                launch, name = writers.get(slot) or (next(reversed(log.launches.values())), tensor.name or "a tensor")
                element = tensor.layout.element(name, int(left[0]))
                log.blanks[tensor.made] = launch, UninitialisedRead(name, element, len(left), tensor.made, None)
