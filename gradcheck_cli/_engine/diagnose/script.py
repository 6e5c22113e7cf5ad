"""Running a script or a module as `python` would, under the rules."""

import importlib.util
import os
import sys
import types

from ..._model.records import Outcome
from ..._model.settings import Monitor, Settings
from ..base import source
from ..base.randomness import seed_all
from ..live.scripts import CommandLine, Script
from .session import Session


def watch(path: str, args: list[str], settings: Settings, monitor: Monitor, module: str | None = None) -> Outcome:
    """It takes over the process, as a script does. With `module`, the file runs under that name as with `python -m`."""
    script = Script(os.path.abspath(path), module)
    sys.argv[:] = [script.path if module else path, *args]
    if settings.save is not None and args:
        sys.argv = CommandLine(sys.argv, script)
    sys.path.insert(0, script.import_folder)
    seed_all(settings.seed)
    session = Session(settings, monitor, script)
    with session.watching():
        _execute(script)
    return session.outcome


def _execute(script: Script) -> None:
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = script.path
    if script.module is not None:
        main.__spec__ = spec = source.enter(importlib.util.find_spec, script.module)  # this imports its packages
        main.__package__, main.__loader__ = script.module.rpartition(".")[0], spec.loader if spec else None
    with open(script.path, "rb") as file:
        code = compile(file.read(), script.path, "exec", dont_inherit=True)
    source.enter(exec, code, vars(main))
