"""The file that `diagnose -m` would run, found without importing any of the user's code."""

import importlib.util
import os
import pkgutil
import sys
from importlib.machinery import ModuleSpec, PathFinder

from ..._model.settings import UsageError
from ..._model.wording import nearest


def find(name: str) -> tuple[str, str]:
    """The file and the full name of a module, or of a package's `__main__`."""
    if os.sep in name or (name.endswith(".py") and os.path.isfile(name)):
        raise UsageError(f"-m takes a module's name, such as package.train, and {name} is a path")
    if not all(parts := name.split(".")):
        raise UsageError(f"-m takes a module's full name, such as package.train, and not {name!r}")
    spec, folders = None, [os.getcwd()]
    for depth, part in enumerate(parts):
        spec = PathFinder.find_spec(part, folders) if depth else _top_level(part)
        if spec is None:
            known = [".".join([*parts[:depth], module.name]) for module in pkgutil.iter_modules(folders)]
            missing = ".".join(parts[: depth + 1])
            raise UsageError(
                f"there is no module {missing} here or among the installed packages{nearest(missing, known)}"
            )
        folders = list(spec.submodule_search_locations or ())
    if folders:
        if (spec := PathFinder.find_spec("__main__", folders)) is None:
            raise UsageError(f"{name} is a package with no __main__.py; name a module in it")
        name += ".__main__"
    if spec is None or not (spec.origin or "").endswith(".py"):
        raise UsageError(f"{name} has no Python source to run")
    return str(spec.origin), name


def _top_level(name: str) -> ModuleSpec | None:
    """Find a top-level module as `python -m` does, in the working folder first.

    An editable install may answer with a finder of its own.
    """
    spec = PathFinder.find_spec(name, [os.getcwd(), *sys.path])
    return spec if spec and spec.origin else importlib.util.find_spec(name) or spec
