"""Doing a piece of work in a fork, which sees the program's memory as it is and cannot change it."""

import contextlib
import faulthandler
import importlib
import os
import random
import signal
import stat
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, NoReturn, TypeVar

import torch

from ..._model.settings import Monitor
from ..compat import torch_modes, torch_private, torch_transforms
from ..compat.patching import Patches
from ..hooks import intercept
from ..util import heap
from ..util.randomness import RandomState
from .link import Listener, Lost, Reporter, Work, give_way, silence

T = TypeVar("T")

# A lock that another thread held at the fork stays held in the child. Such a child never begins, and is made again.
START_SECONDS = (1.0, 2.0, 4.0, 8.0, 16.0)

_is_possible = sys.platform == "linux"  # elsewhere, system libraries that torch loads do not survive a fork
_forking = threading.Lock()  # so that no child inherits another thread's pipe, or a half-imported module


class Unusable(Exception):
    """A fork of this process cannot run autograd, as once that has started threads for a device."""


def is_possible() -> bool:
    return _is_possible


def run(work: Work[T], monitor: Monitor) -> T:
    global _is_possible
    for seconds in START_SECONDS:
        try:
            return _attempt(work, monitor, seconds)
        except Lost as lost:
            if lost.has_begun:
                raise
            if not lost.has_hung:
                _is_possible = False
                break
    raise Unusable


def _attempt(work: Work[T], monitor: Monitor, seconds: float) -> T:
    child, pipe = _fork(work)

    def kill() -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(child, signal.SIGKILL)

    with pipe:
        try:
            message = Listener(pipe, seconds).result(monitor, kill)
        finally:
            with contextlib.suppress(ChildProcessError):  # the program has its children reaped for it
                os.waitpid(child, 0)
    with _forking, torch_modes.untraced():
        for name in message.imported:
            importlib.import_module(name)
    result: T = message.content
    return result


def _fork(work: Work[Any]) -> tuple[int, IO[bytes]]:
    warnings.filterwarnings("ignore", ".*fork", DeprecationWarning, __name__)  # of the deadlock that `run` handles
    python_state = random.getstate()  # Python seeds a child afresh
    with _forking:
        reading, writing = os.pipe()
        try:
            child = os.fork()
        except OSError:  # there is no room for a second process of this size
            os.close(reading)
            os.close(writing)
            raise Unusable from None
        if not child:
            _be_the_child(work, writing, python_state)
        os.close(writing)
    return child, os.fdopen(reading, "rb")


def _be_the_child(work: Work[Any], descriptor: int, python_state: Any) -> NoReturn:
    """Leave the program's objects, handlers and files alone, and never return into its code."""
    try:
        _forking.release()  # the search for a patch forks again
        heap.freeze()  # or the finalisers of the program's garbage would run here too, and might delete its files
        streams = sys.stdout, sys.stderr  # noqa: F841  # kept, since closing one would write out its buffer again
        silence()
        give_way()
        _let_go_of_files()
        _revive_thread_pools()
        faulthandler.disable()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        torch.set_num_threads(1)  # OpenMP's threads are gone
        random.setstate(python_state)
        intercept.adopt_fork()
        _try_the_locks()
        Reporter(os.fdopen(descriptor, "wb")).answer(work)
    finally:
        os._exit(0)


def _let_go_of_files() -> None:
    """A fork shares the position in each open file. Read from one of our own, and write to nothing."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # the listing's own is closed by now
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                continue
            if not os.lstat(link := f"/proc/self/fd/{descriptor}").st_mode & stat.S_IRUSR:  # it is only for writing
                own = os.open(os.devnull, os.O_WRONLY)
            else:
                own = os.open(link, os.O_RDONLY)
                os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(own, descriptor)
            os.close(own)


def _revive_thread_pools() -> None:
    """The threads of the program's pools are gone, so give each task a new one."""
    submit = ThreadPoolExecutor.submit
    Patches().replace(
        ThreadPoolExecutor, "submit", lambda _, *task, **options: submit(ThreadPoolExecutor(1), *task, **options)
    )


def _try_the_locks() -> None:
    """Use the generators and autograd, which hangs or raises now if it would later."""
    RandomState().restore()
    with (
        intercept.suspended(),
        torch_modes.untraced(),
        torch_transforms.outside_transforms(),
        torch_private.outside_the_running_pass(),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        torch.ones((), device="cpu", requires_grad=True).neg().backward()
