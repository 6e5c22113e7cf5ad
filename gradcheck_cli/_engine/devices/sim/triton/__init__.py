"""Triton kernels on the simulated device. Only this folder knows Triton's private APIs.

A kernel's source is rewritten to call `language`, which runs Triton's own type rules over NumPy arrays. The language
is never patched, so the same kernel can also be compiled. Others use `when_imported`, and `blanks`, which like this
module does not import Triton.
"""

import contextlib
import importlib.abc
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any
from unittest import mock

_entered: list[contextlib.ExitStack] = []  # only the outermost does anything


class _ImportHook(importlib.abc.MetaPathFinder):
    """Calls back as soon as Triton is imported, before a library can ask it about the device."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback, self._is_searching = callback, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "triton" or self._is_searching:
            return None
        with mock.patch.object(self, "_is_searching", True):
            spec = importlib.util.find_spec(name)
        if spec is None or spec.loader is None or spec.origin is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_call(module: ModuleType) -> None:
            with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):  # or its own functions could not be compiled
                execute(module)
            self._callback()

        spec.loader.exec_module = execute_and_call  # type: ignore[method-assign]
        return spec


@contextlib.contextmanager
def when_imported() -> Iterator[None]:
    """Inside, launches go to the simulated device, whether Triton was imported before or is imported later."""
    with contextlib.ExitStack() as undo:

        def attach() -> None:
            if hasattr(sys.modules["triton"], "JITFunction"):  # and not some other module of that name
                from .driver import attached

                undo.enter_context(attached())

        if not _entered and sys.modules.get("triton") is not None:
            attach()
        elif not _entered:
            sys.meta_path.insert(0, finder := _ImportHook(attach))
            undo.callback(sys.meta_path.remove, finder)
        _entered.append(undo)
        undo.callback(_entered.pop)
        yield
