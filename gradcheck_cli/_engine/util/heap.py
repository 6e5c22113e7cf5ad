"""Searching all of Python's objects."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def whole_heap() -> Iterator[None]:
    """Let the collector's searches see frozen objects too, as all of the program's are in a fork. None is collected."""
    with contextlib.ExitStack() as undo:
        if gc.get_freeze_count():
            if gc.isenabled():
                undo.callback(gc.enable)
            gc.disable()
            gc.unfreeze()
            undo.callback(gc.freeze)
        yield
