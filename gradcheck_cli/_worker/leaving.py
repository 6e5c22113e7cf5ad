"""Ending a script's process with none of its code run: no `finally`, no exit handler and no finaliser."""

import contextlib
import gc
import io

_FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


def flush_files() -> None:
    """Write out what the script has printed and logged so far, as the end of Python would."""
    for file in gc.get_objects():
        if type(file) in _FILES:
            with contextlib.suppress(OSError, ValueError):  # it is closed, or its reader has gone
                file.flush()
