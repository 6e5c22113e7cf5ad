"""Built files, kept between runs. An entry is a folder that is whole or is made again."""

import contextlib
import fcntl
import functools
import hashlib
import json
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import platformdirs

MAX_BYTES = 3 * 2**30  # the precompiled header of one torch takes a sixth of it
IN_USE_SECONDS = 3600  # an entry that was used since may still be needed by another process
SEAL = "checksums.json"
_CHUNK = 2**24

_confirmed: set[Path] = set()  # the entries that this process has found whole


@functools.cache
def root() -> Path:
    """Return the cache's folder, or one of this user's among the temporary files if that cannot be written to."""
    spare = Path(tempfile.gettempdir(), f"gradcheck-cli-{os.getuid()}")
    for folder in (platformdirs.user_cache_path("gradcheck-cli"), spare):
        with contextlib.suppress(OSError):
            if folder.is_absolute():
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                if folder is not spare or folder.lstat().st_uid == os.getuid():
                    (folder / "extensions").mkdir(mode=0o700, exist_ok=True)
                    if os.access(folder / "extensions", os.W_OK):
                        return (folder / "extensions").resolve()
    return Path(tempfile.mkdtemp(prefix="gradcheck-cli-")).resolve()


def path_of(kind: str, *key: object) -> Path:
    return root() / f"{kind}-{hashlib.sha256(repr(key).encode(errors='backslashreplace')).hexdigest()[:24]}"


def digest(file: str | Path) -> str:
    """Return a hash of a file's content, which is empty if it cannot be read."""
    try:
        return hashlib.sha256(Path(file).read_bytes()).hexdigest()
    except OSError:
        return ""


def is_whole(folder: Path) -> bool:
    """Tell whether an entry is as it was made, and if so note that it is in use."""
    try:
        if folder not in _confirmed and json.loads((folder / SEAL).read_bytes()) != _checksums(folder):
            return False
        os.utime(folder)
    except (OSError, ValueError):
        return False
    _confirmed.add(folder)
    return True


def entry(folder: Path, make: Callable[[Path], object]) -> Path:
    """Return an entry, which `make` fills first if need be. Of several processes, one makes it and the others wait."""
    if not is_whole(folder):
        with locked(folder):
            if not is_whole(folder):
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                make(folder)
                (folder / SEAL).write_text(json.dumps(_checksums(folder)))
                _confirmed.add(folder)
    return folder


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    with open(folder.with_suffix(".lock"), "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def remember(file: Path, value: object) -> None:
    with tempfile.NamedTemporaryFile("w", dir=root(), delete=False) as draft:
        json.dump(value, draft)
    os.replace(draft.name, file)


def recall(file: Path) -> object:
    """Return what was remembered there, or None."""
    try:
        os.utime(file)
        return json.loads(file.read_bytes())
    except (OSError, ValueError):
        return None


def prune() -> None:
    """Delete what was used longest ago, until the cache is within its size."""
    with contextlib.suppress(FileNotFoundError):  # another process is at it too
        paths = [path for path in root().iterdir() if path.suffix != ".lock"]
        total = 0
        for used, path in sorted(((path.lstat().st_mtime, path) for path in paths), reverse=True):
            total += sum(file.lstat().st_size for file in (path, *path.rglob("*")))
            if total > MAX_BYTES and used < time.time() - IN_USE_SECONDS:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
                path.with_suffix(".lock").unlink(missing_ok=True)


def _checksums(folder: Path) -> dict[str, int]:
    files = (file for file in folder.rglob("*") if file.is_file() and file != folder / SEAL)
    return {str(file.relative_to(folder)): _checksum(file) for file in files}


def _checksum(file: Path) -> int:
    checksum = 0
    with file.open("rb") as stream:
        while chunk := stream.read(_CHUNK):
            checksum = zlib.crc32(chunk, checksum)
    return checksum
