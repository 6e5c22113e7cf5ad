"""The engine: everything that imports torch and calls the user's code. Others use only what `__all__` lists."""

import contextlib
import platform

import torch

from .._model.records import CheckStatus, Outcome
from . import devices
from .compat.patching import Patches
from .hooks import intercept
from .messages.errors import load_failure
from .ranks import meeting
from .ranks.link import Link
from .search import SearchingSampler as CallSampler
from .search import examine
from .sources.case.ranks import examine_on_rank
from .training import stop_watching, watch, watch_child, watching
from .util.trees import map_tensors

__all__ = [
    "CallSampler",
    "Link",
    "Patches",
    "environment",
    "examine",
    "examine_on_rank",
    "import_outcome",
    "map_tensors",
    "meeting",
    "prepare",
    "stop_watching",
    "watch",
    "watch_child",
    "watching",
]

_for_good = contextlib.ExitStack()


def prepare(device: str) -> None:
    """Set up a process before it imports the user's code, which may bind `Function.apply` or call `.cuda()`."""
    intercept.install()
    resolved = devices.resolve(device)
    _for_good.enter_context(devices.backend_of(resolved).scope(resolved))
    devices.backend_of(resolved).warm_up(resolved)


def environment(device: str) -> dict[str, str]:
    resolved = devices.resolve(device)
    versions = {"torch": str(torch.__version__), "python": platform.python_version()}
    return versions | devices.backend_of(resolved).environment(resolved)


def import_outcome(error: BaseException, file: str, device: str) -> Outcome:
    """For a file that raised as it was imported."""
    if reason := devices.backend_of(devices.resolve(device)).refusal(error):
        return Outcome(checks=(CheckStatus("load", "inconclusive", reason),), needs_new_process=True)
    return Outcome(findings=(load_failure(error, file),), needs_new_process=True)
