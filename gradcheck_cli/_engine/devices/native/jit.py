"""Standing in for the build behind `torch.utils.cpp_extension.load` and `load_inline`."""

import functools
import inspect
import linecache
import os
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from . import cache, registry
from .build import Extension, Progress, build, split
from .errors import Beyond, CompileError, NoCompiler
from .loaded import activate, module_of
from .preprocessed import quoted

NEEDS_SIM = "it builds CUDA sources, and this machine has no GPU; run it with --device sim, which stands in for one"


def compile_and_load(original: Callable[..., Any], given: dict[str, Any], progress: Progress, *, is_sim: bool) -> Any:
    """Do what `_jit_compile` does with those arguments. What is for the CPU alone can fall back on torch's build."""
    extension = _extension(given)
    if extension.has_cuda and not is_sim and not torch.cuda.is_available():
        raise Beyond(NEEDS_SIM)
    if given.get("is_standalone") or (extension.has_cuda and not is_sim):
        return original(**given)
    try:
        built = build(extension, progress)
        if built.gap and not extension.has_cuda:
            raise Beyond(built.gap)
        if given["is_python_module"]:
            return module_of(built)
        activate(built)
    except (Beyond, CompileError, ImportError) as error:
        if extension.has_cuda:
            registry.notes.append(f"{extension.name} could not be built: {error}")
            raise
        return _unchecked(original, given, error)
    torch.ops.load_library(built.path)
    return built.path


def _unchecked(original: Callable[..., Any], given: dict[str, Any], error: Exception) -> Any:
    try:
        loaded = original(**given)
    except Exception:
        if isinstance(error, CompileError | NoCompiler):
            raise error from None
        raise
    registry.notes.append(f"torch built {given['name']}, so its accesses were not watched: {error}")
    return loaded


def _extension(given: dict[str, Any]) -> Extension:
    includes = [f"-I{os.path.abspath(folder)}" for folder in given["extra_include_paths"] or ()]
    return Extension(
        given["name"],
        [os.path.abspath(source) for source in given["sources"]],
        os.getcwd(),
        [*split(given["extra_cflags"]), *includes],
        [*split(given["extra_cuda_cflags"]), *includes],
        split(given["extra_ldflags"]),
    )


def inline(original: Callable[..., Any], given: dict[str, Any]) -> Any:
    """Do what `load_inline` does, with the sources charged to the lines of the Python file that holds them."""
    files = _calling_files()
    for key in ("cpp_sources", "cuda_sources"):
        texts = [given[key]] if isinstance(given[key], str) else given[key] or []
        given[key] = [_with_its_lines(text, files) for text in texts]
    # A folder for each text, so that a line of a report still shows what was built, whatever else has that name.
    folder = cache.path_of("inline", *(given[key] for key in ("name", "cpp_sources", "cuda_sources", "functions")))
    folder.mkdir(exist_ok=True)
    os.utime(folder)
    with cache.locked(folder):
        return original(**given | {"build_directory": str(folder)})


def _calling_files() -> list[str]:
    frames = inspect.getouterframes(sys._getframe(1), 0)
    return [file for file in dict.fromkeys(frame.filename for frame in frames) if os.path.isfile(file)]


def _with_its_lines(text: str, files: list[str]) -> str:
    """Put `#line` before a source of which most lines stand, in their order, in one of the files."""
    lines = [(index, line.strip()) for index, line in enumerate(text.split("\n")) if line.strip()]
    for file in files:
        numbers = _numbers_of(file)
        starts = Counter(number - index for index, line in lines for number in numbers.get(line, ()) if number > index)
        for start, votes in starts.most_common(1):
            if 2 * votes > len(lines):
                return f"#line {start} {quoted(os.path.abspath(file))}\n{text}"
    return text


@functools.lru_cache(maxsize=8)
def _numbers_of(file: str) -> dict[str, list[int]]:
    numbers: dict[str, list[int]] = {}
    for number, line in enumerate(linecache.getlines(file), 1):
        numbers.setdefault(line.strip(), []).append(number)
    return numbers
