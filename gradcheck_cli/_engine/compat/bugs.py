"""Telling our own errors from the user's.

Our hooks run in the middle of the user's call, so their errors travel up through the user's frames, where they may be
caught or wrapped. Each hook therefore runs inside `OWN_CODE`, which keeps the error until `raise_pending` is called.
"""

import contextlib
from collections.abc import Iterator

from .torch_messages import is_peer_error
from .torch_private import is_device_error, is_out_of_memory

_pending: list[Exception] = []


class _OwnCode:
    __slots__ = ()

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # Whoever used up the stack or the memory is at fault, and not the code that happened to ask for the last of it.
        # Nor is the first call to wait for a device at fault for a kernel that failed there, or any call for a
        # rank that has gone.
        if isinstance(error, Exception) and not (
            isinstance(error, RecursionError)
            or is_out_of_memory(error)
            or is_device_error(error)
            or is_peer_error(error)
        ):
            _pending.append(error)


OWN_CODE = _OwnCode()


def raise_pending() -> None:
    if _pending:
        raise _pending[0]


@contextlib.contextmanager
def surfacing() -> Iterator[None]:
    """Wrap a whole case or script, so that it ends with our first error whatever became of that on the way."""
    try:
        yield
    finally:
        try:
            raise_pending()
        finally:
            _pending.clear()
