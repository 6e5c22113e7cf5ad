"""Keeping the collector off a program's objects in a fork, and searching them all the same."""

import contextlib
import gc
from collections.abc import Iterator

_has_frozen = False


def freeze() -> None:
    """Never collect what exists now. Only for a process that ends soon."""
    global _has_frozen
    _has_frozen = True
    gc.freeze()


@contextlib.contextmanager
def whole_heap() -> Iterator[None]:
    """Let the collector's searches see what `freeze` has set aside. None of it is collected."""
    with contextlib.ExitStack() as undo:
        if _has_frozen:
            if gc.isenabled():
                undo.callback(gc.enable)
            gc.disable()
            gc.unfreeze()
            undo.callback(gc.freeze)
        yield
