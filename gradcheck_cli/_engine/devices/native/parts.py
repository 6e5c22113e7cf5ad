"""Building one source into a library of its own.

nvcc keeps each file's device code apart, so two files may each have their own function of one name. A library that
binds its own functions first does the same.
"""

import json
import os
import re
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

from ...._model.paths import shown
from . import cache, diagnostics, headers, preprocessed
from .compiler import FOLDER, SYSTEM_INCLUDES, TORCH_LIBRARIES, WATCHING, Compiler, Failed, own_files
from .errors import Beyond
from .rewrite import Rewritten, rewrite

LIBRARY, FACTS = "part.so", "facts.json"
_MORE_OF_TORCH = {
    "torch/csrc/autograd/custom_function.h": r"\btorch\s*::\s*autograd\b",
    "torch/utils.h": r"\btorch\s*::\s*(?:AutoGradMode|NoGradGuard)\b",
    "torch/csrc/Exceptions.h": r"\bwrap_pybind_function",
}
# What the runtime stands in for.
_WRAPPED = """
memcpy memmove memset malloc calloc realloc aligned_alloc posix_memalign _Znwm _Znam _ZnwmSt11align_val_t __assert_fail
pthread_mutex_lock pthread_mutex_unlock GOMP_parallel GOMP_critical_start GOMP_critical_end GOMP_critical_name_start
GOMP_critical_name_end GOMP_atomic_start GOMP_atomic_end omp_get_thread_num omp_get_num_threads omp_get_max_threads
omp_set_lock omp_unset_lock __cxa_guard_acquire __cxa_guard_release _ZN3c106detail14torchCheckFailEPKcS2_jS2_
_ZN3c106detail14torchCheckFailEPKcS2_jRKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE
_ZN3c106detail23torchInternalAssertFailEPKcS2_jS2_S2_
_ZN3c106detail23torchInternalAssertFailEPKcS2_jS2_RKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE
"""
_LINKING = ("-shared", "-Wl,-Bsymbolic-functions", *(f"-Wl,--wrap={name}" for name in _WRAPPED.split()))


class Source(NamedTuple):
    """A file, and those of its flags that decide what it means."""

    path: str
    directives: tuple[str, ...]  # of -D and -U. On the command line they could void the precompiled header
    includes: tuple[str, ...]
    target: tuple[str, ...]  # -m flags, which choose the host's instructions
    has_openmp: bool

    @property
    def is_cuda(self) -> bool:
        return self.path.endswith((".cu", ".cuh"))

    @property
    def is_c(self) -> bool:
        return self.path.endswith(".c")


@dataclass(frozen=True)
class Facts:
    files: Sequence[str] = ()  # the user's, that its lines are in
    has_thread_locals: bool = False
    has_serial_regions: bool = False
    gap: str | None = None  # why it has no library


class Part(NamedTuple):
    folder: Path
    facts: Facts


def find(compiler: Compiler, source: Source) -> Part | None:
    """Return the part if it has been built from the files as they are now."""
    match cache.recall(_record_of(compiler, source)):
        case {"read": dict(read), "part": str(name)}:
            is_current = all(cache.digest(file) == digest for file, digest in read.items())
            if is_current and cache.is_whole(cache.root() / name):
                return _part_in(cache.root() / name)
    return None


def build(compiler: Compiler, source: Source) -> Part:
    """Build a part. Raises `CompileError` if the source is wrong, and records a gap of ours in the part."""
    if not source.is_c:
        headers.prepare(compiler, source.target)
    started = time.time()
    try:
        text = _preprocess(compiler, source, [])
    except Failed as failed:
        if isinstance(error := diagnostics.error_of(str(failed), source.path, None), Beyond):
            return Part(Path(), Facts(gap=str(error)))
        raise error from None
    if "/torch/csrc/stable/" in text:  # its tensors hand out their pointers inside torch's own library
        return Part(Path(), Facts(gap=f"{shown(source.path)} uses torch's stable ABI, which cannot be simulated"))
    read, files = preprocessed.users_files(text)
    digests = {file: cache.digest(file) for file in read}
    is_settled = all(os.path.getmtime(file) <= started for file in read)  # else one was saved while it was read
    rewritten = _rewritten(source, text)

    def make(folder: Path) -> None:
        facts = Facts(files, rewritten.has_thread_locals, rewritten.has_serial_regions)
        try:
            _compile(compiler, source, rewritten.text, folder)
        except Failed as failed:
            error = diagnostics.error_of(str(failed), source.path, files)
            was_killed = ": error: " not in str(failed)
            if was_killed or not isinstance(error, Beyond):
                raise error from None
            facts = Facts(files, gap=str(error))
        (folder / FACTS).write_text(json.dumps(asdict(facts)))

    folder = cache.entry(cache.path_of("part", compiler.identity, source.target, _LINKING, rewritten.text), make)
    if is_settled:
        cache.remember(_record_of(compiler, source), {"read": digests, "part": folder.name})
    return _part_in(folder)


def runtime(compiler: Compiler) -> Path:
    """Return the runtime's library, which is built first if need be."""

    def make(folder: Path) -> None:
        flags = ("-std=gnu++20", "-O2", "-fPIC", "-shared", "-Wl,-Bsymbolic", "-fno-semantic-interposition")
        frames = ("-fno-omit-frame-pointer", "-fno-optimize-sibling-calls")  # it finds its callers by these
        try:
            compiler.run(
                *flags,
                *frames,
                *SYSTEM_INCLUDES,
                FOLDER / "runtime/runtime.cpp",
                "-o",
                folder / "runtime.so",
                *TORCH_LIBRARIES,
            )
        except Failed as failed:
            raise diagnostics.error_of(str(failed), "the runtime", ()) from None

    return (
        cache.entry(cache.path_of("runtime", compiler.identity, own_files("runtime/*", "**/abi.h")), make)
        / "runtime.so"
    )


def _record_of(compiler: Compiler, source: Source) -> Path:
    """The file that says which part the source last became, and from which files."""
    return cache.path_of("inputs", compiler.identity, own_files("*.py", "include/**/*.*"), source)


def _part_in(folder: Path) -> Part:
    return Part(folder, Facts(**json.loads((folder / FACTS).read_bytes())))


def _preprocess(compiler: Compiler, source: Source, first: Sequence[str]) -> str:
    """Return the source with its headers and macros written out. `first` are more directives to put before it."""
    directives = [*source.directives, *first, "#include <assert.h>", f'#include "{source.path}"\n']
    if source.is_cuda:
        directives.insert(0, "#include <gradcheck/device/device.h>")
    if not source.has_openmp:
        directives.insert(0, "#undef _OPENMP")
    prelude = ("-include", headers.folder_for(compiler, source.target) / headers.PRELUDE, "-fpch-preprocess")
    language = ("-x", "c") if source.is_c else (*prelude, "-x", "c++")
    flags = (*_flags(compiler, source), *(f"-I{folder}" for folder in source.includes), *language)
    return compiler.run(*flags, "-E", "-", given="\n".join(directives)).stdout


def _flags(compiler: Compiler, source: Source) -> list[str]:
    if source.is_c:
        return [*WATCHING, *source.target, *SYSTEM_INCLUDES]
    return headers.flags(headers.folder_for(compiler, source.target), source.target)


def _rewritten(source: Source, text: str) -> Rewritten:
    return rewrite(text, is_c=source.is_c, is_cuda=source.is_cuda, has_openmp=source.has_openmp)


def _compile(compiler: Compiler, source: Source, text: str, folder: Path) -> None:
    """Compile with as little of torch as will do, since all of it takes five times as long."""

    def compile_with(first: Sequence[str]) -> None:
        given = _rewritten(source, _preprocess(compiler, source, first)).text if first else text
        language = "cpp-output" if source.is_c else "c++-cpp-output"
        compiler.run(*_flags(compiler, source), "-x", language, "-c", "-", "-o", folder / "part.o", given=given)

    try:
        compile_with([f"#include <{header}>" for header, sign in _MORE_OF_TORCH.items() if re.search(sign, text)])
    except Failed as failed:
        if source.is_c or not diagnostics.may_need_whole_torch(str(failed)):
            raise
        compile_with([f"#define {headers.WHOLE_TORCH}"])
    compiler.run(*_LINKING, folder / "part.o", "-o", folder / LIBRARY)
    (folder / "part.o").unlink()
