"""Triton kernels on the simulated device. Only this folder knows Triton's private APIs.

A kernel's source is rewritten to call `language`, which runs Triton's own type rules over NumPy arrays. The language
is never patched, so the same kernel can also be compiled. Others use this module, which does not import Triton.
"""

import contextlib
import os
import sys
import traceback
from collections.abc import Iterator

from ....compat import capabilities
from ....compat.patching import Patches
from ....compat.versions import TRITON
from ....hooks.imports import after_import

_entered: list[contextlib.ExitStack] = []  # only the outermost does anything
_refusals: list[str] = []  # why the imported Triton cannot be used, while it is refused
_FOLDER = os.path.dirname(__file__)


@contextlib.contextmanager
def when_imported() -> Iterator[None]:
    """Send Triton's launches to the simulated device, whether Triton was imported before or is imported later."""
    with Patches() as undo:
        if not _entered:
            # This comes before a library can ask Triton about the device. Its own functions must stay compilable.
            after_import("triton", lambda module: _attach(undo), undo, {"TRITON_INTERPRET": "0"})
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
