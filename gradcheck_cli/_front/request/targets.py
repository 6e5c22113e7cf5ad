"""From the targets that a user names to the files and modules that a worker loads."""

import fnmatch
import glob
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ..._model.paths import absolute, shown
from ..._model.settings import UsageError
from ..._model.wording import nearest
from ..._wire.messages import Input, Source

OPS = {
    "roi": "Fast R-CNN max pooling over boxes",
    "psroi": "R-FCN position-sensitive average pooling",
    "maxpool": "max pooling in which the last of equal maxima wins",
    "mask-pair": "SiamMask's selection and resizing of paired masks",
    "ce3d": "3-D cross-entropy over occupied and sampled empty voxels",
}
EXTENSIONS = {  # examples that are compiled, and no part of `all`
    "psroi-cuda": "a CUDA extension; add --device sim or --device cuda",
    "maxpool-cpp": "a C++ extension for the CPU",
}
BUNDLED = {
    **{op: f"gradcheck_cli.cases.{op.replace('-', '_')}_cases" for op in OPS | EXTENSIONS},
    **{f"{op}-faults": f"gradcheck_cli.cases.{op.replace('-', '_')}_faults" for op in OPS | EXTENSIONS},
}
PATTERNS = ("case_*.py", "*_cases.py")
FOREIGN_FOLDERS = ("__pycache__", "node_modules", "site-packages")
MODULE_TARGET = re.compile(r"([^\W\d]\w*(?:\.\w+)*)::?(\w+(?:\.\w+)*)")

HOW_TO_WRITE_A_CASE = """\
A case is a function named case_* that takes nothing and returns a callable and its arguments:

    def case_tanh():
        return torch.tanh, (torch.randn(4, 5, requires_grad=True),)

With no case, name a function: `run file.py::name --input 4x10`. For a training script, use `diagnose`."""


def resolve(targets: Sequence[str], inputs: Sequence[Input], folder: Path) -> list[Source]:
    """Turn targets into sources, one for each file, however often and in whatever form it was named."""
    sources: dict[str, Source] = {}
    for target in targets:
        for source in _sources(target, folder):
            key = source.module or os.path.realpath(source.path or "")
            sources[key] = _merged(sources[key], source) if key in sources else source
    if inputs and (whole := next((source for source in sources.values() if source.whole), None)):
        raise UsageError(
            f"--input gives arguments to one callable, and {whole.label} does not name one; "
            "write file.py::name or package.module:name"
        )
    return [replace(source, inputs=tuple(inputs)) for source in sources.values()]


def require_script(script: str) -> None:
    """Refuse a target of `diagnose` that is not a readable script."""
    if os.path.isdir(script):
        raise UsageError(f"{script} is a folder; diagnose takes a script")
    if not os.path.isfile(script):
        if os.path.basename(script).startswith(("python", "torchrun")) and not script.endswith(".py"):
            raise UsageError(f"leave out {script}: write `gradcheck-cli diagnose SCRIPT [ARG...]`")
        folder = os.path.dirname(script)
        names = os.listdir(folder or os.curdir) if os.access(folder or os.curdir, os.R_OK | os.X_OK) else []
        scripts = [os.path.join(folder, name) for name in names if name.endswith(".py")]
        raise UsageError(f"there is no script {script}{nearest(script, scripts)}")
    if script.endswith(".ipynb"):
        raise UsageError(f"{script} is a notebook; make a script of it with `jupyter nbconvert --to script`")
    if not os.access(script, os.R_OK):
        raise UsageError(f"{script} cannot be read: permission denied")


def _merged(first: Source, second: Source) -> Source:
    names = tuple(dict.fromkeys(first.names + second.names))
    return replace(first, names=names, whole=first.whole or second.whole, required=first.required or second.required)


def _sources(target: str, folder: Path) -> list[Source]:
    """What one target names, tried in this order: a bundled op, a file, a folder, a glob and a name in a module."""
    if not target.strip():
        raise UsageError("a target is empty; is a shell variable unset?")
    if target == "all":
        return [Source(op, module=BUNDLED[op]) for op in OPS]
    base, names = _split(target, folder)
    path = absolute(base, folder)
    if base in BUNDLED:
        return [_bundled(base, path, names)]
    if os.path.isfile(path):
        return [_file(path, names)]
    if not names and os.path.isdir(path):
        return _folder(path, base)
    if not names and (found := _globbed(base, folder)):
        return found
    if (match := MODULE_TARGET.fullmatch(target)) and not match[1].endswith(".py"):
        return [Source(match[1], module=match[1], names=(match[2],), whole=False)]
    raise UsageError(_unknown(base, path, folder))


def _split(target: str, folder: Path) -> tuple[str, tuple[str, ...]]:
    """Split `base::name` into its base and its one name. A path that exists stays whole, whatever is in it."""
    base, separator, name = target.rpartition("::")
    if not separator or os.path.exists(absolute(target, folder)):
        return target, ()
    if not name:
        raise UsageError(f"{target} has no name after the ::")
    return base, (name,)


def _bundled(op: str, path: str, names: tuple[str, ...]) -> Source:
    if not names and os.path.isdir(path) and any(case_files(path)):
        raise UsageError(f"{op} is both a bundled target and a folder with cases; write ./{op} for the folder")
    return Source(op, module=BUNDLED[op], names=names, whole=not names)


def _globbed(pattern: str, folder: Path) -> list[Source]:
    if not glob.has_magic(pattern):
        return []
    matches = sorted(glob.glob(pattern, root_dir=folder, recursive=True))
    return [source for match in matches for source in _sources(os.path.join(os.curdir, match), folder)]


def _file(path: str, names: tuple[str, ...]) -> Source:
    if not path.lower().endswith(".py"):
        raise UsageError(f"{shown(path)} is not a Python file; cases live in files that end in .py")
    if not os.access(path, os.R_OK):
        raise UsageError(f"{shown(path)} cannot be read: permission denied")
    return Source(shown(path), path, names=names, whole=not names)


def _folder(path: str, target: str) -> list[Source]:
    if not (files := list(case_files(path))):
        raise UsageError(f"no file below {target} is named {' or '.join(PATTERNS)}\n\n{HOW_TO_WRITE_A_CASE}")
    return [Source(shown(file), file, required=False) for file in files]


def is_case_file(name: str) -> bool:
    return not name.startswith(".") and any(fnmatch.fnmatchcase(name, pattern) for pattern in PATTERNS)


def case_files(root: str) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise UsageError(f"{shown(error.filename)} cannot be searched for cases: {error.strerror}")

    seen = set()
    for folder, folders, files in os.walk(root, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not _is_foreign(os.path.join(folder, name)))
        yield from (os.path.join(folder, name) for name in sorted(files) if is_case_file(name))


def _is_foreign(folder: str) -> bool:
    """Whether a folder is hidden or an environment, and so holds other people's files."""
    name = os.path.basename(folder)
    environment = any(os.path.exists(os.path.join(folder, mark)) for mark in ("pyvenv.cfg", "conda-meta"))
    return environment or name.startswith(".") or name in FOREIGN_FOLDERS


def _unknown(target: str, path: str, folder: Path) -> str:
    file, _, name = target.rpartition(":")
    if file.endswith(".py") and os.path.isfile(absolute(file, folder)):
        return f"a name in a file takes two colons: {file}::{name}"
    try:
        neighbours = [os.path.join(os.path.dirname(target), name) for name in os.listdir(os.path.dirname(path))]
    except OSError:
        neighbours = []
    neighbours = [name for name in neighbours if name.endswith(".py") or os.path.isdir(absolute(name, folder))]
    if re.match(r"\d+(x\d|:|$)|\w*=", target):
        return f"there is no target {target}; if that is an argument, it needs an --input of its own"
    if target.endswith(".py") or os.sep in target:
        return f"there is no file or folder {target}{nearest(target, neighbours)}"
    advice = nearest(target, ["all", *BUNDLED, *neighbours]) or "; `gradcheck-cli list` shows the bundled ones"
    return f"there is no target {target}{advice}"
