"""The one way to replace an attribute of torch's, or of anything else, and to put it back."""

import contextlib
from collections.abc import Callable, Iterator, MutableMapping
from types import ModuleType
from typing import Any

from .bugs import refuse
from .versions import TORCH, TRITON, Dependency

_ABSENT = object()


class Patches(contextlib.ExitStack):
    """An ExitStack that also records patches. Closing it undoes them, the latest first."""

    def replace(self, owner: object, name: str, value: object) -> None:
        """Set an attribute that exists already. To add one that nothing reads would pass for a working hook."""
        self._current(owner, name)
        own = vars(owner).get(name, _ABSENT)  # as it is stored, so that a classmethod stays one
        setattr(owner, name, value)
        if own is _ABSENT:
            self.callback(delattr, owner, name)
        else:
            self.callback(setattr, owner, name, own)

    def wrap(self, owner: object, name: str, wrapper: Callable[[Any], object]) -> None:
        """Replace an attribute with `wrapper(its current value)`."""
        self.replace(owner, name, wrapper(self._current(owner, name)))

    def set_item(self, mapping: MutableMapping[str, Any], key: str, value: object) -> None:
        """Set an entry, such as an environment variable, which need not exist yet."""
        if key in mapping:
            self.callback(mapping.__setitem__, key, mapping[key])
        else:
            self.callback(mapping.pop, key, None)
        mapping[key] = value

    def _current(self, owner: object, name: str) -> Any:
        value = getattr(owner, name, _ABSENT)
        if value is _ABSENT:
            owner_name = getattr(owner, "__name__", type(owner).__name__)
            refuse(_dependency_of(owner).unsupported(f"{owner_name}.{name} no longer exists"))
        return value


def _dependency_of(owner: object) -> Dependency:
    """Return the package whose version is to blame if `owner` lacks an attribute."""
    module = owner.__name__ if isinstance(owner, ModuleType) else getattr(owner, "__module__", "")
    return TRITON if module.partition(".")[0] == TRITON.module else TORCH


@contextlib.contextmanager
def wrapped(owner: object, name: str, wrapper: Callable[[Any], object]) -> Iterator[None]:
    """Apply a single `Patches.wrap` for the length of a block."""
    with Patches() as patches:
        patches.wrap(owner, name, wrapper)
        yield
