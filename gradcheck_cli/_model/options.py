"""The options of a run, checked in one place whether they come from flags, pyproject.toml or Python."""

import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from .codes import CODES
from .declarations import parse_declaration
from .paths import absolute, shown
from .ranks import MAX_RANKS
from .settings import Settings, UsageError
from .waivers import INCONCLUSIVE
from .wording import nearest, nearest_or_all

GIB = 2**30
DEFAULT_TIMEOUT = 300.0  # long enough for a file to compile a C++ extension as it is imported
DEFAULT_MEMORY_SHARE = 0.75
DEFAULT_SEARCH_BUDGET = 200
CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")

FORMATS = ("text", "json", "junit", "github", "html", "patch")
FLOATING = ("float16", "bfloat16", "float32", "float64")
DTYPE_ALIASES = {
    **{"half": "float16", "float": "float32", "double": "float64", "cfloat": "complex64", "cdouble": "complex128"},
    **{"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64", "long": "int64", "int": "int32"},
}


@dataclass(frozen=True)
class Limits:
    timeout: float | None = None  # seconds without a heartbeat
    memory: float | None = None  # bytes beyond what a worker holds before it imports the user's code
    overall: float | None = None  # seconds for a script, however busy


@dataclass(frozen=True)
class Options:
    targets: tuple[str, ...] = ()
    device: str = "cpu"
    dtype: str | None = None
    order: int = 1
    seed: int = 0
    timeout: float | None = None
    max_memory: float | None = None  # GiB
    format: str | None = None
    output: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    assume: tuple[str, ...] = ()
    strict: bool = False
    jobs: int = 1
    shard: tuple[int, int] | None = None
    keyword: str | None = None
    steps: int | None = None
    ranks: int | None = None
    save: str | None = None
    compile: str | None = None
    search: bool = False
    search_budget: int = DEFAULT_SEARCH_BUDGET
    build: tuple[str, ...] = ()
    variables: Mapping[str, str] = field(default_factory=dict)  # for a script, on top of our own environment

    def __post_init__(self) -> None:
        if self.build and self.device not in ("cpu", "sim"):
            raise UsageError(f"--build builds for the devices cpu and sim; for {self.device}, install the package")

    def settings(self, timeout: float | None) -> Settings:
        return Settings(
            device=self.device,
            dtype=self.dtype,
            order=self.order,
            seed=self.seed,
            ignore=self.ignore,
            assume=self.assume,
            timeout=timeout,
            steps=self.steps,
            save=self.save,
            compile=self.compile,
            search=self.search_budget if self.search else 0,
            build=self.build,
        )

    def case_limits(self) -> Limits:
        memory = self.max_memory * GIB if self.max_memory else DEFAULT_MEMORY_SHARE * machine_memory()
        return Limits(self.timeout or DEFAULT_TIMEOUT, memory)


def machine_memory() -> int:
    """In bytes, and no more than the container allows."""
    sizes = [psutil.virtual_memory().total]
    for path in CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            sizes.append(int(Path(path).read_text()))
    return min(sizes)


def parse_options(values: Mapping[str, object], where: Callable[[str], str]) -> dict[str, Any]:
    """The values that were given, in their normal form. `where` names the flag or key in an error."""
    result = {}
    for key, value in values.items():
        try:
            if value is not None:
                result[key] = PARSERS[key](value)
        except ValueError as error:
            raise UsageError(f"{where(key)}: {error}") from None
    return result


def dtype_name(text: str) -> str:
    name = text.strip().lower().removeprefix("torch.")
    return DTYPE_ALIASES.get(name, name)


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"expected text, not {value!r}")
    if "\0" in value:
        raise ValueError(f"{value!r} holds a null character")
    return value


def _texts(value: object) -> tuple[str, ...]:
    return tuple(map(_text, value)) if isinstance(value, list | tuple) else (_text(value),)


def _paths(value: object) -> tuple[str, ...]:
    for text in (texts := _texts(value)):
        try:
            os.fsencode(text)
        except UnicodeError:
            raise ValueError(f"{text!r} cannot be a file name in this locale; set PYTHONUTF8=1") from None
    return texts


def _device(value: object) -> str:
    name = _text(value).strip().lower()
    if not re.fullmatch(r"cpu|mps|sim|cuda(:[0-9]+)?", name):
        raise ValueError(f"there is no device {value!r}; choose from cpu, cuda, cuda:N, mps, sim")
    return name


def _dtype(value: object) -> str:
    if (name := dtype_name(_text(value))) not in FLOATING:
        raise ValueError(f"{value!r} is not a floating dtype; choose from {', '.join(FLOATING)}")
    return name


def _format(value: object) -> str:
    if (name := _text(value).strip().lower()) not in FORMATS:
        raise ValueError(f"there is no format {value!r}{nearest_or_all(name, FORMATS)}")
    return name


def _backend(value: object) -> str:
    """Only the process that has imported the user's file knows which ones are registered."""
    if not re.fullmatch(r"\w[\w.-]*", name := _text(value).strip()):
        raise ValueError(f"expected the name of a torch.compile backend, such as aot_eager or inductor, not {value!r}")
    return name


def _integer(low: int, high: float = math.inf) -> Callable[[object], int]:
    def parse(value: object) -> int:
        if not isinstance(value, int) or isinstance(value, bool) or not low <= value <= high:
            span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
            raise ValueError(f"expected a whole number {span}, not {value!r}")
        return value

    return parse


def _positive(value: object) -> float:
    if not isinstance(value, int | float) or isinstance(value, bool) or not value > 0:
        raise ValueError(f"expected a number above 0, not {value!r}")
    return float(min(value, 1e12))  # `inf` lifts a limit, and this still fits every clock and counter


def _flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"expected true or false, not {value!r}")
    return value


def _waivers(value: object) -> tuple[str, ...]:
    waivers = []
    for text in _texts(value):
        code, colon, name = (part.strip() for part in text.partition(":"))
        if code not in CODES and code != INCONCLUSIVE:
            advice = "; give each code on its own" if "," in code else nearest(code, [*CODES, INCONCLUSIVE])
            raise ValueError(f"there is no code {code!r}{advice or '; `gradcheck-cli explain` lists them'}")
        if colon and not name:
            raise ValueError(f"{text!r} has no name after the colon")
        waivers.append(code + colon + name)
    return tuple(waivers)


def _declarations(value: object) -> tuple[str, ...]:
    return tuple(map(parse_declaration, _texts(value)))


def _shard(value: object) -> tuple[int, int]:
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", _text(value))
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise ValueError(f"expected I/N with I from 1 to N, such as 2/4, not {value!r}")
    return int(match[1]), int(match[2])


def _folder(value: object) -> str:
    path = existing = os.path.abspath(os.path.expanduser(_text(value)))
    while not os.path.lexists(existing):
        existing = os.path.dirname(existing)
    if not os.path.isdir(existing) or not os.access(existing, os.W_OK | os.X_OK):
        raise ValueError(f"{existing} is not a folder that can be written to")
    return path


def setup_files(paths: Sequence[str], folder: Path) -> tuple[str, ...]:
    """Return the files that `--build` names, from that folder. A package's folder stands for its setup.py."""
    files = [os.path.realpath(absolute(path, folder)) for path in paths]
    files = [os.path.join(file, "setup.py") if os.path.isdir(file) else file for file in files]
    for file in files:
        if not file.endswith(".py") or not os.path.isfile(file):
            what = "is not a Python file" if os.path.isfile(file) else "does not exist"
            raise UsageError(f"--build takes a package's setup.py, and {shown(file)} {what}")
    return tuple(files)


PARSERS: dict[str, Callable[[object], object]] = {
    "targets": _paths,
    "device": _device,
    "dtype": _dtype,
    "order": _integer(1, 2),
    "seed": _integer(0, 2**32 - 1),
    "timeout": _positive,
    "max_memory": _positive,
    "format": _format,
    "output": _paths,
    "ignore": _waivers,
    "assume": _declarations,
    "strict": _flag,
    "jobs": _integer(1, 1024),
    "shard": _shard,
    "keyword": _text,
    "steps": _integer(1),
    "ranks": _integer(1, MAX_RANKS),
    "save": _folder,
    "compile": _backend,
    "search": _flag,
    "build": _paths,
    "search_budget": _integer(1),
}
