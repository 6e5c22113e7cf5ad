"""Running a script or a module as `python` would, under the rules."""

import importlib.util
import os
import sys
import types
from collections.abc import Callable
from typing import NoReturn

from ..._model.records import Outcome
from ..._model.settings import Monitor, Settings
from ..compat import torch_functions
from ..hooks import aliases, intercept
from ..repro.scripts import CommandLine, Script
from ..util import source
from ..util.randomness import seed_all
from .observers import NewObserver
from .session import Leave, Session

_running: list[Session] = []


def watch(
    path: str,
    args: list[str],
    settings: Settings,
    monitor: Monitor,
    module: str | None = None,
    leave: Leave | None = None,
    observer: NewObserver | None = None,
) -> Outcome:
    """Run a script under the rules, and return the outcome.

    It takes over the process, as a script does. With `module`, the file runs under that name as with `python -m`.
    If the script has to be stopped, `leave` gets the outcome instead.
    """
    script = Script(os.path.abspath(path), module)
    sys.argv[:] = [script.path if module else path, *args]
    if settings.save is not None and args:
        sys.argv = CommandLine(sys.argv, script)
    sys.path.insert(0, script.import_folder)
    seed_all(settings.seed)
    _running.append(session := Session(settings, monitor, script, leave, observer))
    try:
        with session.watching():
            _execute(script)
    finally:
        _running.pop()
    return session.outcome


def watch_child(
    run: Callable[[], None],
    path: str,
    module: str | None,
    settings: Settings,
    monitor: Monitor,
    leave: Leave,
    observer: NewObserver | None,
) -> tuple[Outcome, BaseException | None]:
    """Run a process that the script has started under the rules, and return its outcome and its error.

    A forked one goes on with its parent's session.
    """
    intercept.adopt_fork()
    session = _running[-1] if _running else Session(settings, monitor, Script(path, module), None, observer)
    session.leave = leave
    intercept.install()
    with aliases.rebound(torch_functions.hand_written_functions()), session.watching():
        source.enter(run)
    return session.outcome, session.error


def stop_watching() -> NoReturn:
    """End the script, since the processes that it trains in have ended early."""
    _running[-1].halt()


def _execute(script: Script) -> None:
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = script.path
    if script.module is not None:
        main.__spec__ = spec = source.enter(importlib.util.find_spec, script.module)  # this imports its packages
        main.__package__, main.__loader__ = script.module.rpartition(".")[0], spec.loader if spec else None
    with open(script.path, "rb") as file:
        code = compile(file.read(), script.path, "exec", dont_inherit=True)
    source.enter(exec, code, vars(main))
