"""The tensors whose pointers an extension has taken. Their storages move into the runtime's slots, and stay there."""

import ctypes
import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from ...compat import torch_private
from ...util.source import Site
from .. import blanks
from ..elements import Layout

MAX_STORAGES = 768  # of the runtime's 1,024 slots. The rest are for shared memory and cudaMalloc


class Handed(NamedTuple):
    """The tensor through which a slot was last reached."""

    name: str | None  # that the C++ code has for it
    layout: Layout
    dtype: torch.dtype
    place: int  # the runtime's number for where its pointer was taken
    made: Site | None  # where it was allocated, if it was left unfilled


class Tensors:
    def __init__(self, runtime: ctypes.PyDLL) -> None:
        self.handed: dict[int, Handed] = {}  # by slot
        self._runtime = runtime
        self._storages: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()

    def adopt(self, host: Tensor, name: str | None, place: int, *, is_on_host: bool) -> int | None:
        """Move a tensor's memory into a slot, and return which. Memory that NumPy or a file shares has to stay."""
        storage = host.untyped_storage()
        if not self._runtime.gradcheck_holds(storage.data_ptr()):
            if is_on_host and not storage.resizable():
                return None
            self._make_room()
        pattern, address = blanks.PATTERNS.get(host.dtype, 0), torch_private.storage_address(storage)
        slot: int = self._runtime.gradcheck_adopt(
            address, is_on_host, host.element_size(), host.is_floating_point(), pattern
        )
        self._storages.pop(slot, None)  # so that they stay in the order of their last use
        self._storages[slot] = storage
        self.handed[slot] = Handed(name, Layout.of(host), host.dtype, place, blanks.made_at(storage))
        return slot

    def _make_room(self) -> None:
        """Move the storages back that were used longest ago. No running code still has their pointers."""
        if len(self._storages) >= MAX_STORAGES:
            for slot, storage in list(self._storages.items())[: MAX_STORAGES // 4]:
                del self._storages[slot]
                if storage.resizable() and self._runtime.gradcheck_holds(storage.data_ptr()):
                    self._runtime.gradcheck_evict(torch_private.storage_address(storage))
