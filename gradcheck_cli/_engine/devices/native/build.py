"""Building an extension with checks: its sources in parallel, and one library that joins them."""

import functools
import os
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from ...._model.paths import shown
from . import cache, compiler, headers, parts
from .compiler import TORCH_LIBRARIES, Compiler, Failed
from .errors import Beyond, CompileError
from .parts import Part, Source
from .preprocessed import quoted

JOB_BYTES = 2 * 2**30  # that one compiler may take
TICK = 0.5  # seconds between signs of life
_WITH_VALUE = re.compile(r"-[DUI]|-isystem|-include")
_TOOLKIT = re.compile(r"-l(?:cu|nv|c10_cuda|torch_cuda)")  # libraries that the stand-ins replace
_DROPPED_MACROS = re.compile(r"Py_LIMITED_API|_GLIBCXX_USE_CXX11_ABI|TORCH_TARGET_VERSION|TORCH_STABLE_ONLY")

Progress = Callable[[str], None]


@dataclass(frozen=True)
class Extension:
    """What `load` or a setup.py asks to have built. Its paths are absolute, but for those inside flags."""

    name: str
    sources: Sequence[str]
    folder: str  # that a path in a flag is relative to
    host_flags: Sequence[str] = ()
    cuda_flags: Sequence[str] = ()
    link_flags: Sequence[str] = ()

    @property
    def has_cuda(self) -> bool:
        return any(source.endswith((".cu", ".cuh")) for source in self.sources)


class Built(NamedTuple):
    name: str
    path: str
    runtime: str
    files: tuple[str, ...]  # the user's, that its lines are in
    has_thread_locals: bool
    notes: tuple[str, ...]
    gap: str | None  # why a source was left out, if one was


def build(extension: Extension, progress: Progress) -> Built:
    """Return the extension's library, from the cache as far as that goes.

    Raises:
        CompileError: a source is wrong.
        Beyond: it cannot be built here.
    """
    tool = compiler.find()
    if missing := next((path for path in extension.sources if not os.path.isfile(path)), None):
        raise CompileError(f"there is no source {shown(missing)}", None)
    sources = [_source(extension, path) for path in dict.fromkeys(extension.sources)]
    found = {source: parts.find(tool, source) for source in sources}
    try:
        made = _build_all(tool, [source for source in sources if found[source] is None], progress)
        built = [found[source] or made[source] for source in sources]
        path = _joined(tool, extension, built)
    except OSError as error:
        raise Beyond(f"{extension.name} cannot be built in {cache.root()}: {error.strerror}") from None
    if made:
        cache.prune()
    facts = [part.facts for part in built]
    notes = [f"left out of {extension.name}: {one.gap}" for one in facts if one.gap]
    if any(one.has_serial_regions for one in facts):
        notes.append(f"the OpenMP regions of {extension.name} ran on one thread, but for `parallel for` loops")
    files = tuple(sorted({file for one in facts for file in one.files}))
    has_thread_locals = any(one.has_thread_locals for one in facts)
    gap = next((one.gap for one in facts if one.gap), None)
    return Built(extension.name, str(path), str(parts.runtime(tool)), files, has_thread_locals, tuple(notes), gap)


def _source(extension: Extension, path: str) -> Source:
    is_cuda = path.endswith((".cu", ".cuh"))
    flags = list(_normalised(extension.cuda_flags if is_cuda else extension.host_flags))
    directives = [f"#define TORCH_EXTENSION_NAME {extension.name.rpartition('.')[2]}"]
    includes = []
    for flag, value in flags:
        name, equals, definition = value.partition("=")
        if flag in ("-D", "-U") and not _DROPPED_MACROS.match(name):
            directives.append(f"#undef {name.partition('(')[0]}")
            directives += [f"#define {name} {definition if equals else 1}"] if flag == "-D" else []
        elif flag == "-include":
            directives.append(f'#include "{value}"')
        elif flag in ("-I", "-isystem") and not _is_supplied(folder := os.path.join(extension.folder, value)):
            includes.append(os.path.normpath(folder))
    words = [flag for flag, _ in flags]
    target = () if is_cuda else tuple(word for word in words if re.match(r"-m(?:arch=|avx|fma|f16c|ss?se|bmi)", word))
    has_openmp = any(word.endswith("-fopenmp") for word in words)
    return Source(path, tuple(directives), tuple(includes), target, has_openmp)


def _normalised(flags: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield each flag with its value, however the two were spaced."""
    words = iter(flags)
    for word in words:
        if match := _WITH_VALUE.match(word):
            yield match[0], word[match.end() :].strip() or next(words, "")
        else:
            yield word, ""


def _is_supplied(folder: str) -> bool:
    """Tell whether a folder holds torch's headers or a CUDA toolkit's, which would hide their stand-ins."""
    return any(os.path.isfile(os.path.join(folder, name)) for name in ("cuda_runtime.h", "ATen/ATen.h", "torch/all.h"))


def _build_all(tool: Compiler, sources: Sequence[Source], progress: Progress) -> dict[Source, Part]:
    if not sources:
        return {}
    is_first = not all((headers.folder_for(tool, source.target) / cache.SEAL).exists() for source in sources)
    with ThreadPoolExecutor(_jobs()) as pool:
        runtime = pool.submit(parts.runtime, tool)
        futures = {source: pool.submit(parts.build, tool, source) for source in sources}
        try:
            while waiting := [source for source in sources if not futures[source].done()]:
                what = f"{os.path.basename(waiting[0].path)} ({len(sources) - len(waiting) + 1} of {len(sources)})"
                progress(f"building {what}" + (", and once for this torch its headers" if is_first else ""))
                pending: list[Future[Part]] = list(futures.values())
                for done in wait(pending, TICK, FIRST_EXCEPTION).done:
                    done.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
    runtime.result()
    return {source: future.result() for source, future in futures.items()}


def _jobs() -> int:
    """As many compilers as there are cores and memory for, or what MAX_JOBS says, as for torch's own builds."""
    if (given := os.environ.get("MAX_JOBS", "")).isdecimal() and int(given):
        return int(given)
    return max(1, min(len(os.sched_getaffinity(0)), psutil.virtual_memory().available // 2 // JOB_BYTES))


def _joined(tool: Compiler, extension: Extension, built: Sequence[Part]) -> Path:
    """Return a library that needs every part. What a part with a gap would have defined says so when it is called."""
    libraries = [part.folder / parts.LIBRARY for part in built if not part.facts.gap]
    gap = next((part.facts.gap for part in built if part.facts.gap), None)
    if gap and not libraries:
        raise Beyond(gap)
    flags = [flag for flag in extension.link_flags if not _TOOLKIT.match(flag)]
    flags = [re.sub(r"^-L\s*(.+)", lambda m: f"-L{os.path.join(extension.folder, m[1])}", flag) for flag in flags]
    flags = [flag if flag.startswith("-") else os.path.join(extension.folder, flag) for flag in flags]
    name = f"{extension.name.rpartition('.')[2]}.so"
    inputs = ("-shared", "-Wl,--no-as-needed", *libraries, parts.runtime(tool), *TORCH_LIBRARIES, "-lgomp", *flags)

    def make(folder: Path) -> None:
        link = functools.partial(tool.run, "-fPIC", "-x", "c++", "-", "-x", "none", *inputs, "-o", folder / name)
        try:
            checking = ("-Wl,--no-allow-shlib-undefined,--warn-unresolved-symbols,--no-demangle",) if gap else ()
            undefined = set(re.findall(r"undefined reference to `(?!_?Py)(\w+)'", link(*checking).stderr))
            if gap and undefined:
                link(given=_stubs(sorted(undefined), gap))
        except Failed as failed:
            raise CompileError(str(failed).strip().splitlines()[0], None) from None

    contents = [cache.digest(flag) for flag in flags if not flag.startswith("-")]
    return cache.entry(cache.path_of("library", tool.identity, name, inputs, contents, gap), make) / name


def _stubs(symbols: Sequence[str], gap: str) -> str:
    body = f"{{ gradcheck::unbuilt({quoted(gap)}); }}"
    lines = (f'void stub_{i}() asm("{symbol}"); void stub_{i}() {body}' for i, symbol in enumerate(symbols))
    return "\n".join(["namespace gradcheck { void unbuilt(const char*); }", *lines])


def split(flags: Sequence[str] | None) -> list[str]:
    """Return the words of flags that `load` was given. It passes them through a shell."""
    return shlex.split(" ".join(map(str, flags or ())))
