"""Triton kernels on the simulated device. Only this folder knows Triton's private APIs.

A kernel's source is rewritten to call `language`, which runs Triton's own type rules over NumPy arrays. The language
is never patched, so the same kernel can also be compiled. Others use this module and `blanks`, neither of which
imports Triton.
"""

import contextlib
import importlib.abc
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ....compat import capabilities
from ....compat.patching import Patches
from ....compat.versions import TRITON

_entered: list[contextlib.ExitStack] = []  # only the outermost does anything
_refusals: list[str] = []  # why the imported Triton cannot be used, while it is refused
_FOLDER = os.path.dirname(__file__)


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
    """Send Triton's launches to the simulated device, whether Triton was imported before or is imported later."""
    with Patches() as undo:
        if not _entered and sys.modules.get("triton") is not None:
            _attach(undo)
        elif not _entered:
            sys.meta_path.insert(0, finder := _ImportHook(lambda: _attach(undo), undo))
            undo.callback(sys.meta_path.remove, finder)
        _entered.append(undo)
        undo.callback(_entered.pop)
        yield


def _attach(undo: contextlib.ExitStack) -> None:
    """Take over the launches of the imported Triton, or refuse them if it does not work as we assume."""
    if not hasattr(sys.modules["triton"], "JITFunction"):
        return  # it is some other module of that name
    from . import driver

    if TRITON.release < TRITON.oldest:
        reason: str | None = TRITON.unsupported("it is too old for the simulated device")
    else:
        reason = capabilities.refusal(capabilities.Feature.TRITON)
    if reason is None:
        try:
            undo.enter_context(driver.attached())
            return
        except (ImportError, AttributeError) as error:  # a public name has gone
            reason = TRITON.unsupported(str(error))
    undo.enter_context(driver.refusing(reason))
    _refusals.append(reason)
    undo.callback(_refusals.pop)


def refusal(error: BaseException) -> str | None:
    """Return why an error is due to the installed version of Triton, or None if nothing shows that it is."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    # A Triton that is refused has no driver either, which a library may ask about before it launches anything.
    if _refusals and any(str(frame.f_globals.get("__name__")).startswith("triton.") for frame in frames):
        return _refusals[-1]
    if isinstance(error, AttributeError) and frames and os.path.dirname(frames[-1].f_code.co_filename) == _FOLDER:
        return TRITON.unsupported(str(error))
    return None
