"""Keeping the host's addresses from a kernel that was written for a device's."""

from collections.abc import Collection
from typing import Any

from ..compat import op_names
from ..util import source
from ..util.source import Site
from .edits import PlainMode, under
from .repeatable import RepeatableCall


class _NoPointers(PlainMode):
    def __init__(self, sites: Collection[Site | None]) -> None:
        super().__init__()
        self._sites = sites

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op_names.name_of(func) == "data_ptr" and source.called_by_user() and source.here() in self._sites:
            raise RuntimeError("this line hands its address to a kernel of the device's")
        return func(*args, **(kwargs or {}))


def without_pointers(subject: RepeatableCall, sites: Collection[Site | None]) -> RepeatableCall:
    """`sites` are the lines that took an address on the device. A branch for the CPU may take its own."""
    return under(subject, lambda: _NoPointers(sites))
