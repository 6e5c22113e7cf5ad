"""Keep one case from affecting the next: put back the process settings it changed, or else ask for a new worker."""

import builtins
import gc
import os
import resource
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import torch

from .._engine.compat.torch_modes import installed_hooks_and_modes
from .._model.frames import Owner, owner_of

Setting = tuple[Callable[[], Any], Callable[[Any], object]]

PATCHABLE = (builtins, torch, torch.Tensor, torch.autograd, torch.nn.functional, torch.nn.Module)
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGALRM, signal.SIGCHLD, signal.SIGPIPE)
LIMITS = [value for name, value in vars(resource).items() if name.startswith("RLIMIT_")]
SMALLEST_DOUBLE = 5e-324


def _attribute(owner: object, name: str) -> Setting:
    return partial(getattr, owner, name), partial(setattr, owner, name)


def _contents(owner: object, name: str) -> Setting:
    return lambda: list(getattr(owner, name)), lambda items: getattr(owner, name).__setitem__(slice(None), items)


def _set_environment(wanted: dict[str, str]) -> None:
    for name in os.environ.keys() - wanted.keys():
        del os.environ[name]
    os.environ.update(wanted)


def _determinism() -> tuple[bool, bool]:
    return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()


def _anomaly_mode() -> tuple[bool, bool]:
    return torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()


def _settings() -> Iterator[Setting]:
    yield os.getcwd, os.chdir
    yield lambda: dict(os.environ), _set_environment
    yield sys.getrecursionlimit, sys.setrecursionlimit
    yield gc.isenabled, lambda enabled: gc.enable() if enabled else gc.disable()
    yield sys.gettrace, sys.settrace
    yield sys.getprofile, sys.setprofile
    yield from (_attribute(sys, name) for name in ("stdin", "stdout", "stderr"))
    yield from (_contents(sys, "path"), _contents(sys, "argv"), _contents(warnings, "filters"))
    yield numpy.geterr, lambda modes: numpy.seterr(**modes)
    yield torch.get_default_dtype, torch.set_default_dtype
    yield torch.is_grad_enabled, torch.set_grad_enabled
    yield torch.get_num_threads, torch.set_num_threads
    yield _anomaly_mode, lambda modes: torch.set_anomaly_enabled(*modes)
    yield _determinism, lambda modes: torch.use_deterministic_algorithms(modes[0], warn_only=modes[1])
    yield lambda: SMALLEST_DOUBLE * 2 == 0, torch.set_flush_denormal
    yield from (_attribute(torch.backends.cudnn, name) for name in ("enabled", "benchmark", "deterministic"))
    yield _attribute(torch.backends.mkldnn, "enabled")


def _irreversible_state() -> tuple[object, ...]:
    """Return the settings that cannot surely be put back, so that a change in them can be noticed.

    The precision flags are among them, since their setters change one another.
    """
    backends: Any = torch.backends
    precisions = (backends, backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul)
    return (
        [owner.fp32_precision for owner in precisions],
        [(torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in ("cpu", "cuda")],
        torch.is_inference_mode_enabled(),
        torch.get_default_device(),
        installed_hooks_and_modes(),
        _has_saved_tensor_hooks(),
        [resource.getrlimit(limit) for limit in LIMITS],
        [signal.getsignal(number) for number in SIGNALS],
        signal.getitimer(signal.ITIMER_REAL) != (0, 0),
        [os.fstat(descriptor).st_ino for descriptor in (0, 1, 2)],
        [stream.closed for stream in (sys.stdin, sys.stdout, sys.stderr) if hasattr(stream, "closed")],
    )


def _has_saved_tensor_hooks() -> bool:
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


def _threads() -> set[threading.Thread]:
    """The threads that Python started. Autograd's own appear as dummies once they have run Python code."""
    return {thread for thread in threading.enumerate() if type(thread).__name__ != "_DummyThread"}


def _is_patched(owner: object, before: dict[str, object]) -> bool:
    """Whether the user's code replaced an attribute. Torch wraps a few of its own as its parts are imported."""
    now = vars(owner)
    replaced = (now.get(name) for name, value in before.items() if now.get(name) is not value)
    return not all(map(_is_own_wrapper, replaced))


def _is_own_wrapper(value: object) -> bool:
    """Whether a value is a function of torch's or ours. One from NumPy or Python was put there by the user."""
    if (code := getattr(value, "__code__", None)) is None:
        return False
    return owner_of(code.co_filename) is Owner.CHECKER or Path(code.co_filename).is_relative_to(torch.__path__[0])


class ProcessState:
    """The process as it stood once the file was imported. What the import itself set holds for all its cases."""

    def __init__(self) -> None:
        self._settings = [(read, write, read()) for read, write in _settings()]
        self._irreversible_state = _irreversible_state()
        self._threads = _threads()
        self._namespaces = [(owner, dict(vars(owner))) for owner in PATCHABLE]

    def restore(self) -> bool:
        """Put the settings back, and return whether the process is now as it was."""
        try:
            os.chdir(self._settings[0][2])  # first, since reading the folder fails if the case removed it
            for read, write, value in self._settings:
                if read() != value:
                    write(value)
            patched = any(_is_patched(owner, before) for owner, before in self._namespaces)
            return not patched and _irreversible_state() == self._irreversible_state and _threads() <= self._threads
        except Exception:  # the case broke something that reading or writing a setting needs
            return False
