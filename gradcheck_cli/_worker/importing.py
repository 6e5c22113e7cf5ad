"""Import a user's file as `python file.py` would, and find its cases."""

import importlib
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType

import torch

from .._model.frames import is_machinery
from .._model.ranks import MAX_RANKS
from .._model.settings import UsageError
from .._model.wording import nearest
from .._wire.messages import Source
from .arguments import BareCase, bare_case, case_of_class

RELATIVE_IMPORT = re.compile(rb"^[ \t]*from[ \t]+(\.+)[\w.]*[ \t]+import\b", re.MULTILINE)


def load(source: Source) -> ModuleType:
    sys.argv = [source.path or source.label]
    if source.module is not None:
        return _import_module(source.module)
    assert source.path is not None
    return _import_file(Path(source.path))


def _import_module(name: str) -> ModuleType:
    if not name.startswith("gradcheck_cli."):
        sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            raise UsageError(f"there is no module {error.name} here or among the installed packages") from None
        raise


def _import_file(path: Path) -> ModuleType:
    code = path.read_bytes()
    packages = _packages(path, code)
    roots = [path.resolve().parent, *(package.parent for package in packages[:1])]
    sys.path[:0] = map(str, roots)
    sys.path.append(os.getcwd())
    parent = None
    for package in packages:
        parent = _execute(package.name, package / "__init__.py", parent, package)
    return _execute(path.stem, path, parent)


def _packages(path: Path, code: bytes) -> list[Path]:
    """The packages around a file, outermost first. A relative import shows a package that has no `__init__.py`."""
    depth = max(map(len, RELATIVE_IMPORT.findall(code)), default=0)
    packages: list[Path] = []
    for folder in list(path.parents)[:-1]:
        if len(packages) >= depth and not (folder / "__init__.py").is_file():
            break
        packages.insert(0, folder)
    return packages


def _execute(name: str, path: Path, parent: ModuleType | None, folder: Path | None = None) -> ModuleType:
    """Import one file from its source, since cached bytecode can miss an edit made within the same second."""
    qualified = (f"{parent.__name__}." if parent else "") + name.replace(".", "_")
    while qualified in sys.modules:
        if getattr(sys.modules[qualified], "__file__", None) == str(path):
            return sys.modules[qualified]
        qualified += "_"  # a file named like a module in use, such as `random.py`, must not replace it
    if folder and not path.is_file():
        spec: ModuleSpec | None = ModuleSpec(qualified, None, is_package=True)
    else:
        spec = importlib.util.spec_from_file_location(qualified, path, loader=SourceFileLoader(qualified, str(path)))
    assert spec is not None
    spec.submodule_search_locations = [str(folder)] if folder else None
    module = sys.modules[qualified] = importlib.util.module_from_spec(spec)
    if spec.origin:
        exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
    if parent:
        setattr(parent, name, module)
    return module


def builders(module: ModuleType, source: Source) -> dict[str, Callable[[], object]]:
    """The functions that build the wanted cases, by name."""
    cases = {
        name: value
        for name, value in vars(module).items()
        if name.startswith("case_") and callable(value) and not isinstance(value, type | torch.nn.Module)
    }
    chosen: dict[str, Callable[[], object]] = dict(cases) if source.whole else {}
    for name in source.names:
        if name in cases and source.inputs:
            raise UsageError(f"{source.label}::{name} is a case and makes its own arguments; leave out --input")
        chosen[name] = cases[name] if name in cases else _bare_callable(module, name, source, list(cases))
    return chosen


def ranks_of(module: ModuleType, source: Source) -> int | None:
    """Return the number of ranks that a file asks for with `RANKS`, if it does.

    A list of that name is the file's own, such as the numbers of dimensions to try.
    """
    if not isinstance(ranks := vars(module).get("RANKS"), int | float | str):
        return None
    if type(ranks) is not int or not 1 <= ranks <= MAX_RANKS:
        raise UsageError(f"RANKS in {source.label} is {ranks!r:.40}, and must be a whole number from 1 to {MAX_RANKS}")
    return ranks


def _bare_callable(module: ModuleType, name: str, source: Source, cases: list[str]) -> Callable[[], object]:
    if "(" in name:
        raise UsageError(
            f"a target is a name, and {name} is a call. Write a case:\n\n{case_of_class(name.split('(')[0])}"
        )
    value: object = module
    for part in name.split("."):
        if not hasattr(value, part):
            known = [*cases, *(key for key in dir(value) if not key.startswith("_"))]
            raise UsageError(f"{source.label} has nothing named {name}{nearest(part, known)}")
        value = getattr(value, part)
    if not callable(value):
        raise UsageError(f"{name} in {source.label} is a {type(value).__name__}, which cannot be called")
    return bare_case(value, name, source.inputs)


def defined_at(builder: Callable[..., object]) -> tuple[str, int] | None:
    """Where a case, or the bare callable, is defined."""
    if isinstance(builder, partial | BareCase):
        return defined_at(builder.fn if isinstance(builder, BareCase) else builder.func)
    code = getattr(inspect.unwrap(getattr(builder, "forward", builder)), "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code and not is_machinery(code.co_filename) else None
