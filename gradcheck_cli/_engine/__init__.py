"""The engine: everything that imports torch and calls the user's code. Others use only what `__all__` lists.

Each way in first confirms that the installed torch still works as the checks assume, and raises `Unsupported` if not.
What `run` does not need is imported by the way in that does, since a small run is mostly imports.
"""

import contextlib
import functools
import os
import platform
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from .._model.records import CheckStatus, Outcome
from .._model.settings import Monitor, Settings
from .compat.capabilities import Feature, explaining_failed_imports
from .compat.patching import Patches
from .compat.versions import TORCH, TRITON

with explaining_failed_imports():
    from . import devices, search
    from .compat.torch_modes import installed_hooks_and_modes
    from .devices import kernels, native
    from .hooks import canary, intercept
    from .messages.errors import load_failure
    from .ranks import meeting
    from .ranks.link import Link
    from .sources.case import beside_threads
    from .util.signatures import signature_of
    from .util.trees import map_tensors

if TYPE_CHECKING:
    from .sources.tests.calls import CallsInTests
    from .training import NewObserver

__all__ = [
    "Link",
    "Patches",
    "calls_in_tests",
    "environment",
    "examine",
    "examine_in_program",
    "examine_on_rank",
    "import_outcome",
    "installed_hooks_and_modes",
    "map_tensors",
    "meeting",
    "prepare",
    "signature_of",
    "stop_watching",
    "watch",
    "watch_child",
    "watching",
]

_WATCHING = (Feature.TRAINING, Feature.RANKS)  # a script may join other ranks at any time
_for_good = contextlib.ExitStack()


def prepare(settings: Settings, monitor: Monitor, *, is_script: bool = False) -> None:
    """Set up a process before it imports the user's code, which may bind `Function.apply` or call `.cuda()`.

    A script starts the device itself, when it is ready to. On the CPU it also keeps torch's own builds of extensions,
    unless it is asked otherwise, since a checked build would slow its training.
    """
    canary.require_support()
    intercept.install()
    resolved = devices.resolve(settings.device)
    backend = devices.backend_of(resolved)
    _for_good.enter_context(backend.scope(resolved))
    native.progress.listener, native.progress.prints = monitor.stage, is_script
    if backend.is_host and (settings.build or not is_script) and os.environ.get(native.SWITCH) != "0":
        _for_good.enter_context(native.building(is_sim=False))
    if settings.build:
        _for_good.enter_context(native.from_setups(settings.build, is_sim=not backend.is_host))
    if not is_script:
        backend.warm_up(resolved)


def environment(device: str) -> dict[str, str]:
    """Return the versions and the hardware for a report's header."""
    resolved = devices.resolve(device)
    versions = {"torch": str(torch.__version__), "python": platform.python_version()}
    return versions | devices.backend_of(resolved).environment(resolved)


def import_outcome(error: BaseException, file: str, device: str) -> Outcome:
    """Return the outcome of a file that raised as it was imported."""
    if reason := devices.backend_of(devices.resolve(device)).refusal(error):
        return Outcome(checks=(CheckStatus("load", "inconclusive", reason),), needs_new_process=True)
    return Outcome(findings=(load_failure(error, file),), needs_new_process=True)


def _begin(*features: Feature) -> Callable[[Outcome], Outcome]:
    """Confirm that a piece of work is supported. Return what adds the notes on untested versions to its outcome."""
    canary.require_support(*features)
    launches = kernels.launch_count()

    def with_notes(outcome: Outcome) -> Outcome:
        triton_notes = TRITON.notes() if kernels.launch_count() > launches else ()
        return replace(outcome, notes=(*outcome.notes, *native.notes(), *TORCH.notes(), *triton_notes))

    return with_notes


def examine(build: Callable[[], Any], name: str | None, settings: Settings, monitor: Monitor) -> Outcome:
    """Build a case and check it, in this process."""
    return _begin()(search.examine(build, name, settings, monitor))


examine_in_program = functools.partial(beside_threads.examine_in_a_program, examine)


def examine_on_rank(build: Callable[[], Any], name: str, settings: Settings, monitor: Monitor, link: Link) -> Outcome:
    """Build a case and check it, together with the other ranks."""
    with_notes = _begin(Feature.RANKS)
    from .sources.case import ranks

    return with_notes(ranks.examine_on_rank(build, name, settings, monitor, link))


def _observer(settings: Settings) -> "NewObserver | None":
    from .compare import SideRecorder

    return functools.partial(SideRecorder, settings.side) if settings.side else None


def watch(
    path: str,
    args: list[str],
    settings: Settings,
    monitor: Monitor,
    module: str | None = None,
    leave: Callable[[Outcome], NoReturn] | None = None,
) -> Outcome:
    """Run a script under the rules, or as one side of a comparison."""
    with_notes = _begin(*_WATCHING)
    from . import training

    return with_notes(training.watch(path, args, settings, monitor, module, leave, _observer(settings)))


def watch_child(
    run: Callable[[], None],
    path: str,
    module: str | None,
    settings: Settings,
    monitor: Monitor,
    leave: Callable[[Outcome], NoReturn],
) -> tuple[Outcome, BaseException | None]:
    """Watch a process that a script has started."""
    with_notes = _begin(*_WATCHING)
    from . import training

    outcome, error = training.watch_child(run, path, module, settings, monitor, leave, _observer(settings))
    return with_notes(outcome), error


@contextlib.contextmanager
def watching(settings: Settings, finished: Callable[[Outcome], None], *, seeds: bool) -> Iterator[None]:
    """Watch a block of the running program, and call `finished` with its outcome."""
    with_notes = _begin(*_WATCHING)
    from . import training

    with training.watching(settings, lambda outcome: finished(with_notes(outcome)), seeds=seeds):
        yield


def stop_watching() -> NoReturn:
    from . import training

    training.stop_watching()


def calls_in_tests(settings: Settings) -> "CallsInTests":
    """Return what checks the calls that a test session makes."""
    canary.require_support()
    from .sources.tests.calls import CallsInTests

    return CallsInTests(settings, search.search_around)
