"""Whose file is this? The one classifier behind every line that a report points at."""

import contextlib
import enum
import functools
import importlib.util
import os
import sysconfig
from collections.abc import Iterable
from pathlib import Path, PurePath

PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
FRAMEWORKS = ("torch", "numpy", "triton")


class Owner(enum.Enum):
    """A report prefers a line of the user's to one of a library's, and never points into a framework or at us."""

    USER = enum.auto()
    LIBRARY = enum.auto()  # an installed package, or a bundled op
    FRAMEWORK = enum.auto()  # torch, NumPy, Triton and Python's own library
    CHECKER = enum.auto()


def _prefixes(folders: Iterable[str]) -> tuple[str, ...]:
    forms = (os.path.abspath, os.path.realpath)
    return tuple({os.path.join(form(folder), "") for folder in folders for form in forms})


def _folders_of(package: str) -> list[str]:
    """Found without importing the package, which the front must not do."""
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):
        return []
    return list(spec.submodule_search_locations or ()) if spec else []


_CHECKER = tuple(prefix + "_" for prefix in _prefixes([PACKAGE]))
_FRAMEWORK = _prefixes(folder for package in FRAMEWORKS for folder in _folders_of(package))
_STANDARD = _prefixes([sysconfig.get_path("stdlib")])
_BUNDLED_OPS = _prefixes(_folders_of("gradcheck_cli.ops"))
_BUNDLED_CASES = _prefixes(_folders_of("gradcheck_cli.cases"))
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")


@functools.cache
def owner_of(file: str) -> Owner:
    if file.startswith(_CHECKER):
        return Owner.CHECKER
    if file.startswith((*_FRAMEWORK, "<frozen")):
        return Owner.FRAMEWORK
    if file.startswith(_BUNDLED_CASES):
        return Owner.USER
    if file.startswith(_BUNDLED_OPS) or any(part in file for part in _INSTALLED):
        return Owner.LIBRARY
    if file.startswith(_STANDARD):
        return Owner.FRAMEWORK
    return Owner.LIBRARY if _is_recorded(PurePath(file)) else Owner.USER


def _is_recorded(file: PurePath) -> bool:
    """Whether an installer put the file into a folder of another name, as `pip install --target` does."""
    return file.is_absolute() and any(file.relative_to(top).as_posix() in _recorded_in(top) for top in file.parents)


@functools.cache
def _recorded_in(folder: PurePath) -> frozenset[str]:
    files: set[str] = set()
    with contextlib.suppress(OSError, ValueError):
        for record in Path(folder).glob("*.dist-info/RECORD"):
            files.update(line.partition(",")[0] for line in record.read_text(encoding="utf-8").splitlines())
    return frozenset(files)


def is_machinery(file: str) -> bool:
    """Whether the file is a framework's or ours, so that no finding may point into it."""
    return owner_of(file) in (Owner.FRAMEWORK, Owner.CHECKER)
