"""What a copy of the user's code has to do without. Work that reaches such a gap has no result."""

import contextlib
import importlib.machinery
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import NoReturn

from ..._model.frames import Owner, owner_of

_reached: list[str] = []


class Uncopyable(Exception):
    """The work reaches something that cannot be copied, such as an open file. The message says what."""


def _reach(what: str) -> NoReturn:
    _reached.append(what)  # since the user's code may catch the error and go another way
    raise Uncopyable(what)


class Absent:
    """Stands for an object that could not be copied, which does no harm until the code uses it."""

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def _use(self, *args: object, **kwargs: object) -> NoReturn:
        _reach(f"it uses a {self._kind}")

    __getattr__ = __call__ = __bool__ = __len__ = __iter__ = __next__ = __getitem__ = __setitem__ = _use
    __contains__ = __enter__ = __exit__ = _use


class _NoUserImports:
    """An import hook. To import a file of the user's again would run its top level, and give a second, fresh state."""

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> None:
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec and spec.origin and spec.origin.endswith(".py") and owner_of(spec.origin) is Owner.USER:
            _reach(f"it imports {name} as it runs")


@contextlib.contextmanager
def with_only(modules: Mapping[str, ModuleType]) -> Iterator[None]:
    """Let the copy import these modules of the user's and no others. Raises Uncopyable at the end if it met a gap."""
    _reached.clear()
    sys.modules.update(modules)
    sys.meta_path.insert(0, hook := _NoUserImports())
    try:
        yield
    finally:
        sys.meta_path.remove(hook)
        for name in modules:
            sys.modules.pop(name, None)
        if _reached:
            raise Uncopyable(_reached[0])
