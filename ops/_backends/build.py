"""Compiling the native kernels at first use, and keeping the result for later processes."""

import atexit
import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import uuid
import zlib
from contextlib import suppress
from pathlib import Path

import platformdirs
import torch

from .fallback import warn

BUILD_WAIT_SECONDS = 4.5

_SOURCES = Path(__file__).with_name("csrc")
_FLAGS = "-std=c++17 -O3 -fno-exceptions -fno-rtti -fvisibility=hidden -fPIC -shared -pthread -pipe"
_INSTRUCTION_SETS = {"AVX512": "-mavx512f -mavx512vl -mavx512bw -mavx512dq -mf16c", "AVX2": "-mavx2 -mf16c"}
# The shell does the renaming, so a build that outlasts this process still lands, and lands whole or not at all.
_SCRIPT = """
draft=$1 stem=$2; shift 2
{ "$@" -o "$draft" && sum=$(cksum < "$draft") && mv -f "$draft" "$stem-${sum%%[!0-9]*}.so"; } 2> "$draft.log"
status=$?
[ $status = 0 ] || mv -f "$draft.log" "$stem.log"
rm -f "$draft" "$draft.log"
exit $status
"""
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))

# Python warns of a child process whose handle is dropped while it runs.
_builds: list[subprocess.Popen[bytes]] = []


class Loader:
    """The kernels for this processor: from the cache, or from a build that may end long after the first call."""

    def __init__(self, wait: float = BUILD_WAIT_SECONDS) -> None:
        self._wait, self._is_started = wait, False
        self._library: ctypes.CDLL | None = None
        self._build: subprocess.Popen[bytes] | None = None  # while it runs
        self._stem = Path()

    def library(self) -> ctypes.CDLL | None:
        """None while there is none, which is said once. Only the first call waits."""
        if self._library is None and (self._build is not None or not self._is_started):
            try:
                (self._look_again if self._is_started else self._start)()
            except (OSError, ValueError) as error:
                self._build = None
                warn(str(error))
        return self._library

    def _start(self) -> None:
        self._is_started = True
        if os.name != "posix":
            raise OSError("the C++ kernels are built on Linux and macOS only")
        compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
        command = [*compiler, *_FLAGS.split(), *_instruction_flags()]
        self._stem = _cache_folder() / f"kernels-{_fingerprint(command)}"
        with suppress(OSError):  # it is whole and cannot be loaded, as from a folder that is mounted noexec
            self._library = _load(self._stem)
        if self._library is not None:
            return
        if shutil.which(command[0]) is None:
            raise OSError(f"there is no C++ compiler {command[0]!r} to build the kernels; install one, or set CXX")
        self._stem = _writable(self._stem.parent) / self._stem.name
        self._build = _compile(command, self._stem)
        with suppress(subprocess.TimeoutExpired):
            self._build.wait(self._wait)
        self._look_again()
        if self._build is not None:
            warn("the C++ kernels are still being built, and will be used as soon as they are ready")

    def _look_again(self) -> None:
        # A forked process is told 0 at once, since the build is not its child. It goes on looking for the file.
        if self._build is None or (status := self._build.poll()) is None:
            return
        self._library = _load(self._stem)
        if self._library is not None:
            self._build = None
        elif status:
            raise OSError(f"the C++ compiler could not build the kernels; its messages are in {self._stem}.log")


def _load(stem: Path) -> ctypes.CDLL | None:
    """A library's name ends in its checksum. One that is cut short would load, and kill the process when it is used."""
    for path in sorted(stem.parent.glob(f"{stem.name}-*.so")):
        with suppress(FileNotFoundError):
            if path.name == f"{stem.name}-{_cksum(path.read_bytes())}.so":
                return ctypes.CDLL(str(path))
        with suppress(OSError):
            path.unlink()
    return None


def _cksum(data: bytes) -> int:
    """What POSIX's command of that name prints. Its CRC is zlib's with every bit order turned round."""
    length = len(data).to_bytes((len(data).bit_length() + 7) // 8, "little")
    return int(f"{zlib.crc32((data + length).translate(_MIRRORED), 0xFFFFFFFF):032b}"[::-1], 2)


def _instruction_flags() -> list[str]:
    """Follow torch's choice for this processor, which ATEN_CPU_CAPABILITY can lower."""
    return _INSTRUCTION_SETS.get(torch.backends.cpu.get_cpu_capability(), "").split()


def _fingerprint(command: list[str]) -> str:
    """Machines that share a home folder must not load each other's builds."""
    digest = hashlib.sha256(repr((command, sys.platform, platform.machine(), platform.libc_ver())).encode())
    for source in sorted(_SOURCES.iterdir()):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:20]


def _cache_folder() -> Path:
    with suppress(RuntimeError):  # the home folder is unknown
        if (folder := platformdirs.user_cache_path("gradcheck-cli")).is_absolute():
            return folder
    return _temporary_folder()


def _writable(folder: Path) -> Path:
    """`folder`, or a temporary one if it cannot be written to."""
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    return _temporary_folder()


def _temporary_folder() -> Path:
    """A private folder that lasts as long as this process."""
    folder = tempfile.mkdtemp(prefix="gradcheck-cli-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _compile(command: list[str], stem: Path) -> subprocess.Popen[bytes]:
    """Processes that race here each build their own draft."""
    draft = stem.with_suffix(f".{uuid.uuid4().hex}.part")
    arguments = ["/bin/sh", "-c", _SCRIPT, "sh", str(draft), str(stem), *command, str(_SOURCES / "kernels.cpp")]
    nowhere = subprocess.DEVNULL
    _builds.append(subprocess.Popen(arguments, stdin=nowhere, stdout=nowhere, stderr=nowhere))
    return _builds[-1]
