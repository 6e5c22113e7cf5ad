"""Keeping edited code from running for ever, and from acting outside its process."""

import contextlib
import functools
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NoReturn

from ..compat import bugs
from ..compat.patching import Patches

LONGEST = 20.0  # seconds of the processor, after which an edit is taken to have made a loop endless
# Python's audit events for what changes a file, starts a process or reaches the network, by how they begin.
_ACTS = (
    *("os.chmod", "os.chown", "os.link", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.symlink", "os.truncate"),
    *("os.exec", "os.fork", "os.kill", "os.posix_spawn", "os.spawn", "os.system", "subprocess.", "shutil.", "socket."),
)
_is_contained = ContextVar("is_contained", default=False)


class Stopped(Exception):
    """The edited code ran too long, or was about to act on the outside."""


@contextlib.contextmanager
def contained(seconds: float = LONGEST) -> Iterator[None]:
    _listen()
    token = _is_contained.set(True)
    try:
        with _time_limit(seconds), Patches() as patches:
            patches.replace(sys, "dont_write_bytecode", True)  # or an import would count as a write to a file
            yield
    finally:
        _is_contained.reset(token)
        bugs.forget(Stopped)  # an edit may be stopped inside our code, as when that looks up a kernel's line


@functools.cache
def _listen() -> None:
    sys.addaudithook(_audit)


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if not _is_contained.get():
        return
    if event.startswith(_ACTS):
        raise Stopped
    if event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR):
        raise Stopped


@contextlib.contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    def interrupt(*_: object) -> NoReturn:
        raise Stopped

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    earlier = signal.signal(signal.SIGPROF, interrupt)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, earlier)
