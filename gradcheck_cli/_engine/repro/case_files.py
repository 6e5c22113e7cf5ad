"""The one writer of case files, and the statements by which such a file finds the user's code again."""

import contextlib
import itertools
import os
import re
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

_MODULES = ("dataclasses", "importlib", "runpy", "sys")  # imported if the file uses them
_TEMPLATE = '''"""{title}"""

{modules}from pathlib import Path

import torch

from gradcheck_cli import Case

HERE = Path(__file__).resolve().parent
{preamble}


def case_{stem}():
    stored = torch.load(Path(__file__).with_suffix(".pt"), weights_only=True)
{body}
'''


@dataclass(frozen=True)
class SavedCase:
    name: str
    title: str
    preamble: str  # makes the user's code available
    body: Sequence[str]  # the lines of the case, which find the tensors in `stored`
    stored: Any


def write_case(case: SavedCase, folder: str) -> Path:
    """Write the case and its tensors. No file is overwritten, not even one that another worker is writing."""
    stem = re.sub(r"\W+", "_", case.name, flags=re.ASCII).strip("_").lower() or "call"
    body = textwrap.indent("\n".join(case.body), "    ")
    modules = "".join(f"import {name}\n" for name in _MODULES if f"{name}." in case.preamble + body)
    title = case.title.replace("\\", "\\\\").replace('"', '\\"')
    text = _TEMPLATE.format(title=title, modules=modules, preamble=case.preamble, stem=stem, body=body)
    Path(folder).mkdir(parents=True, exist_ok=True)
    suffixes = itertools.chain([""], (f"_{number}" for number in itertools.count(2)))
    while True:
        path = Path(folder, f"case_{stem}{next(suffixes)}.py")
        if not path.exists():
            with contextlib.suppress(FileExistsError), path.with_suffix(".pt").open("xb") as file:
                torch.save(case.stored, file)
                path.write_text(text, encoding="utf-8")
                return path


def on_the_path(roots: Iterable[str], folder: str) -> str:
    """Return the statements that let a case in `folder` import from these folders."""
    return "".join(f"sys.path.insert(0, {_from_case(root, folder)})\n" for root in dict.fromkeys(roots))


def importing(module: str) -> str:
    """Return the statement that makes a module's names available to `looked_up`."""
    return f"original = vars(importlib.import_module({module!r}))"


def running(file: str, folder: str) -> str:
    """Return the statement that makes a file's names available to `looked_up`, where it cannot be imported by name."""
    return f"original = runpy.run_path({_from_case(file, folder)})"


def looked_up(name: str) -> str:
    """Return the expression for a dotted name in the module or file that `importing` or `running` loads."""
    first, dot, rest = name.partition(".")
    return f"original[{first!r}]{dot}{rest}"


def import_root(module: str, file: str) -> Path:
    """Return the folder from which the module in this file is imported by that name."""
    path = Path(file).resolve()
    return path.parents[min(module.count(".") + (path.stem == "__init__"), len(path.parents) - 1)]


def _from_case(path: str, folder: str) -> str:
    """Return an expression for the path that holds in any checkout."""
    relative = Path(os.path.relpath(os.path.realpath(path), os.path.realpath(folder))).as_posix()
    return f"str((HERE / {relative!r}).resolve())"
