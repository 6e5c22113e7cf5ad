"""Reading the extensions out of a setup.py.

It has to be run for that. It runs in a fork and in a copy of its folder, since many write files beside themselves.
"""

import functools
import json
import os
import runpy
import shutil
import sys
import traceback
from collections import deque
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch

from ...._model.paths import shown
from ...._model.settings import UsageError
from . import cache
from .build import Extension
from .headers import CUDA_VERSION

MAX_COPIED = 20_000  # files and folders. Past that, as in a data set, a folder is linked to instead
MAX_COPIED_BYTES = 2**20  # of one file
SUFFIXES = (".c", ".cc", ".cpp", ".cxx", ".cu", ".cuh")


class Package(NamedTuple):
    root: str  # the folder that its Python modules are imported from
    extensions: list[Extension]


def read(setup: str, *, has_gpu: bool) -> Package:
    """Return what a setup.py would build on a machine with a GPU, or on one with none."""
    folder = cache.path_of("setup", setup)
    with cache.locked(folder):
        shutil.rmtree(folder, ignore_errors=True)
        copy = _mirror(Path(setup).parent, folder / "tree")
        if not (child := os.fork()):
            _run(copy / Path(setup).name, folder, has_gpu=has_gpu)
        os.waitpid(child, 0)
        answer = cache.recall(folder / "answer.json")
    if not isinstance(answer, dict) or "error" in answer:
        reason = answer["error"] if isinstance(answer, dict) else "its process ended"
        raise UsageError(f"--build: {shown(setup)} failed: {reason.replace(str(folder / 'tree'), '')}")
    if not answer["extensions"]:
        advice = "" if has_gpu else "; if it has CUDA sources, add --device sim"
        raise UsageError(f"--build: {shown(setup)} gives setup() no extension in C++ or CUDA{advice}")
    return Package(answer["root"], [Extension(**fields) for fields in answer["extensions"]])


def _mirror(folder: Path, tree: Path) -> Path:
    """Copy a folder to the same path below `tree`, with links to all that lies around it."""
    for parent in reversed(folder.parents):
        (twin := tree / parent.relative_to("/")).mkdir(parents=True)
        for entry in _entries(parent)[:MAX_COPIED]:
            if not folder.is_relative_to(entry.path) and entry.name != ".git":
                (twin / entry.name).symlink_to(entry.path)
    waiting, copied = deque([folder]), 0
    while waiting:
        current = waiting.popleft()
        twin, entries = tree / current.relative_to("/"), _entries(current)
        is_foreign = current.name.startswith(".") or (current / "pyvenv.cfg").exists() or tree.is_relative_to(current)
        if current != folder and (is_foreign or copied + len(entries) > MAX_COPIED):
            twin.symlink_to(current)
            continue
        twin.mkdir()
        copied += len(entries)
        for entry in (entry for entry in entries if entry.name != ".git"):
            if entry.is_dir(follow_symlinks=False):
                waiting.append(Path(entry.path))
            elif entry.is_file() and entry.stat().st_size <= MAX_COPIED_BYTES and os.access(entry, os.R_OK):
                shutil.copy(entry, twin / entry.name)
            else:
                (twin / entry.name).symlink_to(entry.path)
    return tree / folder.relative_to("/")


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    return list(os.scandir(folder)) if os.access(folder, os.R_OK | os.X_OK) else []


def _run(setup: Path, folder: Path, *, has_gpu: bool) -> NoReturn:
    """In the fork: run the file, and write down what it gives to `setup`."""
    try:
        os.chdir(setup.parent)
        for descriptor in (0, 1, 2):
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
        sys.argv, sys.path[0:0] = [str(setup), "build_ext"], [str(setup.parent)]
        given = _stand_in(folder, has_gpu=has_gpu)
        try:
            runpy.run_path(str(setup), run_name="__main__")
            answer = _answer(given, setup.parent, folder / "tree")
        except BaseException as error:  # the user's file may raise anything
            lines = [
                line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == str(setup)
            ]
            answer = {"error": f"{type(error).__name__}: {error}" + (f" (line {lines[-1]})" if lines else "")}
        (folder / "answer.json").write_text(json.dumps(answer))
    finally:
        os._exit(0)


def _stand_in(folder: Path, *, has_gpu: bool) -> dict[str, Any]:
    """Replace `setup`, and pose as a machine with a CUDA toolkit if asked to. Returns what `setup` will be given."""
    import setuptools
    from torch.utils import cpp_extension

    given: dict[str, Any] = {}
    setuptools.setup = sys.modules["distutils.core"].setup = given.update  # type: ignore[attr-defined]

    def extension(name: str, sources: list[Any], *args: Any, **options: Any) -> Any:
        return setuptools.Extension(name, list(map(str, sources)), *args, **options)

    vars(cpp_extension).update(CUDAExtension=extension, CppExtension=extension, CUDA_HOME=None)
    torch.cuda.is_available = lambda: has_gpu
    if has_gpu:
        version = torch.version.cuda = CUDA_VERSION
        (nvcc := folder / "cuda/bin/nvcc").parent.mkdir(parents=True)
        nvcc.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {version}, V{version}.0'\n")
        nvcc.chmod(0o700)
        vars(cpp_extension)["CUDA_HOME"] = os.environ["CUDA_HOME"] = str(folder / "cuda")
        os.environ["PATH"] = f"{nvcc.parent}{os.pathsep}{os.environ.get('PATH', '')}"
    return given


def _answer(given: dict[str, Any], copy: Path, tree: Path) -> dict[str, Any]:
    real = functools.partial(_real_path, copy, tree)
    prefix = f"{given['ext_package']}." if given.get("ext_package") else ""
    extensions = []
    for one in given.get("ext_modules") or ():
        if all(str(source).endswith(SUFFIXES) for source in one.sources):
            common = [
                *(f"-D{name}" + ("" if value is None else f"={value}") for name, value in one.define_macros),
                *(f"-U{name}" for name in one.undef_macros),
                *(f"-I{real(folder)}" for folder in (*one.include_dirs, *given.get("include_dirs", ()))),
            ]
            extra = one.extra_compile_args
            host, cuda = (extra.get("cxx", []), extra.get("nvcc", [])) if isinstance(extra, dict) else (extra, extra)
            link = [*(f"-L{folder}" for folder in one.library_dirs), *one.extra_objects, *one.extra_link_args]
            link += [f"-l{name}" for name in one.libraries]
            # Python's own flags, which setuptools gives the host's compiler, switch assert off.
            flags = (["-DNDEBUG", *common, *host], [*common, *cuda], link)
            outside = ([str(flag).replace(str(tree), "") for flag in some] for some in flags)
            extensions.append(Extension(prefix + one.name, list(map(real, one.sources)), real(""), *outside))
    return {"root": real((given.get("package_dir") or {}).get("", "")), "extensions": list(map(asdict, extensions))}


def _real_path(copy: Path, tree: Path, path: object) -> str:
    """Return the user's own file for one in the copy, unless the setup.py has just made it."""
    inside = os.path.normpath(copy / str(path))
    outside = inside.removeprefix(str(tree))
    return outside if os.path.exists(outside) or not os.path.exists(inside) else inside
