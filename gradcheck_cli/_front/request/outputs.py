"""Where the reports go. Every path is tried before the run starts, and every file is written atomically."""

import os
import secrets
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..._model.options import FORMATS
from ..._model.paths import absolute, shown
from ..._model.settings import UsageError
from ..._model.wording import nearest

EXTENSIONS = {
    ".json": "json",
    ".xml": "junit",
    ".html": "html",
    ".htm": "html",
    ".txt": "text",
    ".log": "text",
    ".patch": "patch",
    ".diff": "patch",
}
# What a slip of the arguments would otherwise overwrite.
PROTECTED_EXTENSIONS = (".py", ".toml", ".pt", ".pth", ".npy", ".npz", ".safetensors")
LINE_FORMATS = {"text", "github"}  # the only ones that can share a stream


@dataclass(frozen=True)
class Destination:
    format: str
    path: str | None  # None is stdout


def plan(specs: Sequence[str], format: str | None, folder: Path) -> list[Destination]:
    """Where each report goes, given --output and --format. Relative paths start from `folder`."""
    outputs = list(dict.fromkeys(_parse(spec, format, folder) for spec in specs))
    if not outputs:
        outputs.append(Destination(format or "text", None))
    if format and all(output.format != format for output in outputs):
        outputs.append(Destination(format, None))
    _check_stdout([output.format for output in outputs if output.path is None])
    _check_paths([output.path for output in outputs if output.path])
    if any(output.format == "github" for output in outputs) and (summary := _job_summary()):
        outputs.append(Destination("summary", summary))
    return outputs


def _check_stdout(formats: Sequence[str]) -> None:
    if len(formats) > 1 and not set(formats) <= LINE_FORMATS:
        raise UsageError(f"--output: {' and '.join(formats)} cannot both go to stdout")


def _check_paths(paths: Sequence[str]) -> None:
    real_paths = [os.path.realpath(path) for path in paths]
    for path, real in zip(paths, real_paths, strict=True):
        if real_paths.count(real) > 1 and not _is_device(path):
            raise UsageError(f"--output: two reports would both be written to {shown(path)}")
        _check_writable(path)


def _job_summary() -> str | None:
    """The file of GitHub's job summary, if it can be written. A container may inherit only the variable."""
    path = os.environ.get("GITHUB_STEP_SUMMARY", "")
    return path if os.access(path if os.path.exists(path) else os.path.dirname(path), os.W_OK) else None


def _parse(spec: str, format: str | None, folder: Path) -> Destination:
    prefix, colon, path = spec.partition(":")
    if colon and prefix.lower() in FORMATS:
        format = prefix.lower()
    elif colon and prefix.isalpha():
        advice = nearest(prefix, FORMATS) or f"; choose from {', '.join(FORMATS)}, or write ./{spec} for a path"
        raise UsageError(f"--output {spec}: there is no format {prefix!r}{advice}")
    else:
        path = spec
    if not path:
        raise UsageError(f"--output {spec!r} names no file; - stands for stdout")
    if path in ("-", "/dev/stdout"):
        return Destination(format or "text", None)
    if path.endswith(os.sep) or os.path.isdir(absolute(path, folder)):
        raise UsageError(f"--output: {path} is a folder; name a file in it")
    extension = os.path.splitext(path)[1].lower()
    if extension in PROTECTED_EXTENSIONS:
        raise UsageError(f"--output: a report is never written to a {extension} file such as {path}")
    if (format := format or EXTENSIONS.get(extension)) is None:
        raise UsageError(f"--output {spec}: the name does not tell the format; write FORMAT:{spec}, or add --format")
    return Destination(format, absolute(path, folder))


def _is_device(path: str) -> bool:
    """Whether a path is a pipe or a device. It is written in place, since a rename would replace it."""
    return os.path.exists(path) and (not os.path.isfile(path) or path.startswith(("/dev/fd/", "/dev/std", "/proc/")))


def _sibling(path: str) -> str:
    return os.path.join(os.path.dirname(path), f".gradcheck-{secrets.token_hex(6)}.tmp")


def _check_writable(path: str) -> None:
    real = os.path.realpath(path)
    try:
        with suppress(FileNotFoundError):
            os.stat(path)
            if not os.access(path, os.W_OK):
                raise UsageError(f"--output: {shown(path)} cannot be written: it is read-only")
        if not _is_device(path):
            Path(probe := _sibling(real)).touch(exist_ok=False)
            os.remove(probe)
    except OSError as error:
        folder = os.path.dirname(real)
        reason = error.strerror if os.path.isdir(folder) else f"there is no folder {shown(folder)}"
        raise UsageError(f"--output: {shown(path)} cannot be written: {reason}") from None


def write(path: str, text: str) -> None:
    if _is_device(path) or path == _job_summary():  # which holds what the step wrote before
        with open(path, "a", encoding="utf-8") as stream:
            stream.write(text)
        return
    real = os.path.realpath(path)
    draft = _sibling(real)
    try:
        with open(draft, "x", encoding="utf-8", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            shutil.copymode(real, draft)
        os.replace(draft, real)
    finally:
        with suppress(FileNotFoundError):
            os.remove(draft)
