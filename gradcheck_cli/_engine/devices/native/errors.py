"""The ways in which building or running an extension fails, and how an error gets through C++ to Python."""

from collections import deque

from ...compat.torch_messages import text_of
from ...util.source import Site

REMEMBERED = 16  # errors that may still be on their way up
MATCHED = 100  # characters of a message, whose end may be cut off

_relayed: deque[Exception] = deque(maxlen=REMEMBERED)
_failed_checks: deque[tuple[str, Site | None]] = deque(maxlen=REMEMBERED)


class Beyond(RuntimeError):
    """The extension needs something that this machine or the simulation lacks. The message is the whole reason."""


class NoCompiler(Beyond):
    """Nothing can be built with checks on this machine."""


class CompileError(RuntimeError):
    """The source is wrong. The message is the compiler's."""

    def __init__(self, message: str, site: Site | None) -> None:
        super().__init__(message)
        self.site = site


def relay(error: Exception) -> str:
    """Remember an error that the runtime is to throw, and return its text, which is all that reaches Python."""
    _relayed.appendleft(error)
    return str(error)


def original(error: BaseException) -> BaseException:
    """Return the error that the runtime threw as this one, or else the error itself."""
    text = text_of(error) if _relayed and isinstance(error, RuntimeError) else ""
    return next((known for known in _relayed if str(known) in text), error)


def note_failed_check(text: str, site: Site | None) -> None:
    _failed_checks.appendleft((text.strip()[:MATCHED], site))


def failed_check(error: BaseException) -> Site | None:
    """Return the line of the TORCH_CHECK that an error came from, if it did come from one of an extension."""
    text = text_of(error) if _failed_checks and isinstance(error, RuntimeError) else ""
    return next((site for known, site in _failed_checks if known and known in text), None)
