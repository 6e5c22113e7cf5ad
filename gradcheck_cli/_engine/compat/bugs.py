"""Telling our own errors from the user's.

Our hooks run in the middle of the user's call, so their errors travel up through the user's frames, where they may be
caught or wrapped. Each hook therefore runs inside `OWN_CODE`, which keeps the error until `raise_pending` is called.
"""

import contextlib
from collections.abc import Iterator
from typing import NoReturn

from .torch_messages import is_device_error, is_out_of_memory, is_peer_error
from .versions import Unsupported

_pending: list[Exception] = []
_depth = 0  # of the `surfacing` blocks that are open


class _OwnCode:
    __slots__ = ()

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and not has_earlier_cause(error):
            _pending.append(error)


OWN_CODE = _OwnCode()


def has_earlier_cause(error: Exception) -> bool:
    """Whether the error may surface in any code, and so says nothing against the code that raised it.

    The stack or the memory was used up, a kernel had failed on a device, or another rank has gone.
    """
    if isinstance(error, RecursionError):
        return True
    return is_out_of_memory(error) or is_device_error(error) or is_peer_error(error)


def refuse(message: str) -> NoReturn:
    """Raise `Unsupported`, so that it ends the case or script even if the user's code catches it."""
    error = Unsupported(message)
    if _depth:
        _pending.append(error)
    raise error from None


def raise_pending() -> None:
    """Raise the first error that our own code has had, if there is one."""
    if _pending:
        raise _pending[0]


def forget(kind: type[Exception]) -> None:
    """Drop the errors of a kind that passed through our own code, but were no fault of it."""
    _pending[:] = [error for error in _pending if not isinstance(error, kind)]


@contextlib.contextmanager
def surfacing() -> Iterator[None]:
    """Wrap a whole case or script, so that it ends with our first error whatever became of that on the way."""
    global _depth
    _depth += 1
    try:
        yield
    finally:
        _depth -= 1
        try:
            raise_pending()
        finally:
            _pending.clear()
