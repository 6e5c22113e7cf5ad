"""Doing a piece of work in a fresh Python process, which is started once and has its own context on the device."""

import atexit
import contextlib
import functools
import gc
import os
import pickle
import subprocess
import sys
import threading
from typing import Any, TypeVar

import torch

from ..._model.settings import Monitor
from .. import devices
from ..hooks import canary, intercept
from . import gaps, shipping
from .link import Listener, Lost, Reporter, Work, give_way, silence

T = TypeVar("T")

START_SECONDS = 300.0  # to import torch and start the device's driver
_BOOTSTRAP = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(sys.argv[1])"

_helpers: dict[tuple[int, str], "subprocess.Popen[bytes]"] = {}  # by our own process and the device
_in_use = threading.Lock()


def run(work: Work[T], device: str, monitor: Monitor) -> T:
    request = (list(sys.path), dict(os.environ), os.getcwd(), torch.get_default_dtype(), shipping.dumps(work))
    key = os.getpid(), device
    with _in_use:
        process = _helpers[key] = _helpers.get(key) or _start(device)
        assert process.stdin is not None and process.stdout is not None
        try:
            with contextlib.suppress(BrokenPipeError):  # its end shows when we listen
                pickle.dump(request, process.stdin)
                process.stdin.flush()
            result: T
            result, is_broken = Listener(process.stdout, START_SECONDS).result(monitor, process.kill).content
        except (Lost, KeyboardInterrupt):
            _end(_helpers.pop(key))
            raise
        if is_broken:
            _end(_helpers.pop(key))
    return result


def _start(device: str) -> "subprocess.Popen[bytes]":
    command = [sys.executable, "-c", _BOOTSTRAP, device, *sys.path]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    atexit.register(_end, process)
    return process


def _end(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    with contextlib.suppress(BrokenPipeError), process:  # this closes its pipes and waits
        pass


def serve(device_name: str) -> None:
    """Answer requests from standard input until the program closes it."""
    requests, reporter = os.fdopen(os.dup(0), "rb"), Reporter(os.fdopen(os.dup(1), "wb"))
    silence()
    give_way()
    canary.require_support()
    intercept.install()
    device = devices.resolve(device_name)
    with devices.backend_of(device).scope(device), contextlib.suppress(EOFError):
        while True:
            sys.path[:], environment, folder, dtype, copied = pickle.load(requests)
            os.environ.clear()
            os.environ.update(environment)
            os.chdir(folder)
            torch.set_default_dtype(dtype)
            reporter.answer(functools.partial(_do, copied))
            gc.collect()
            devices.backend_of(device).give_back()


def _do(copied: bytes, monitor: Monitor) -> tuple[Any, bool]:
    """Return the work's result, and whether a kernel has failed and left the device unusable."""
    work, modules = shipping.loads(copied)
    with gaps.with_only(modules):
        return work(monitor), devices.any_is_broken()
