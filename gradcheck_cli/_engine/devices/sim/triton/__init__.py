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

from ....compat.patching import Patches

_entered: list[contextlib.ExitStack] = []  # only the outermost does anything


class _ImportHook(importlib.abc.MetaPathFinder):
    """Calls back as soon as Triton is imported, before a library can ask it about the device."""

    def __init__(self, callback: Callable[[], None], patches: Patches) -> None:
        self._callback, self._patches, self._is_searching = callback, patches, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "triton" or self._is_searching:
            return None
        with Patches() as patches:
            patches.replace(self, "_is_searching", True)
            spec = importlib.util.find_spec(name)
        if spec is None or spec.loader is None or spec.origin is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_call(module: ModuleType) -> None:
            with Patches() as patches:
                patches.set_item(os.environ, "TRITON_INTERPRET", "0")  # or its own functions could not be compiled
                execute(module)
            self._callback()

        self._patches.replace(spec.loader, "exec_module", execute_and_call)
        return spec


@contextlib.contextmanager
def when_imported() -> Iterator[None]:
    """Inside, launches go to the simulated device, whether Triton was imported before or is imported later."""
    with Patches() as undo:

        def attach() -> None:
            if hasattr(sys.modules["triton"], "JITFunction"):  # and not some other module of that name
                from .driver import attached

                undo.enter_context(attached())

        if not _entered and sys.modules.get("triton") is not None:
            attach()
        elif not _entered:
            sys.meta_path.insert(0, finder := _ImportHook(attach, undo))
            undo.callback(sys.meta_path.remove, finder)
        _entered.append(undo)
        undo.callback(_entered.pop)
        yield
