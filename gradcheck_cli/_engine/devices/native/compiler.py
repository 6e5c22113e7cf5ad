"""The compiler that checked builds need, and its flags."""

import functools
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any, NamedTuple

import torch

from . import cache
from .errors import NoCompiler

OLDEST_GCC = 11  # the first whose callbacks tell a volatile access from a plain one
FOLDER = Path(__file__).parent
INCLUDE = FOLDER / "include"
TORCH = Path(torch.__file__).parent
ENCODING: dict[str, Any] = {"encoding": "utf-8", "errors": "surrogateescape"}  # other encodings pass through unchanged

# The sanitisers' own libraries are never linked: their callbacks are the runtime's.
WATCHING = (
    *("-fsanitize=thread", "-fsanitize=bounds", "-U__SANITIZE_THREAD__"),
    *("--param=tsan-instrument-func-entry-exit=0", "--param=tsan-distinguish-volatile=1"),
    *("-O0", "-g1", "-fno-omit-frame-pointer"),  # the build takes longer than the checks, and each line stays itself
    *("-fPIC", "-w", "-fwrapv", "-fno-strict-aliasing", "-fopenmp", "-fexceptions", "-fnon-call-exceptions"),
)
CXX_FLAGS = (
    *WATCHING,
    *("-std=gnu++20", "-fpermissive", "-ftrack-macro-expansion=0", "-fno-gnu-unique"),
    "-fno-elide-constructors",  # or there is no callback for a struct, such as at::Half, that a call takes or gives
    "--param=ggc-min-heapsize=1500000",  # kilobytes. Collecting garbage would take a third of the time
    "-DPYBIND11_NAMESPACE=pybind11",  # which is then not hidden, since each source becomes a library of its own
)
SYSTEM_INCLUDES = tuple(
    f"-isystem{folder}"
    for folder in (INCLUDE, TORCH / "include", TORCH / "include/torch/csrc/api/include", sysconfig.get_path("include"))
)
TORCH_LIBRARIES = (f"-L{TORCH / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python", f"-Wl,-rpath,{TORCH / 'lib'}")


class Failed(Exception):
    """The compiler or the linker refused. The message is all that it printed."""


class Compiler(NamedTuple):
    command: tuple[str, ...]
    identity: str  # of the compiler, its flags, torch and Python

    def run(self, *arguments: object, given: str | None = None) -> subprocess.CompletedProcess[str]:
        """Run it on some arguments, with `given` as its input. Its messages are in English, since they are read."""
        command = [*self.command, *map(str, arguments)]
        variables = os.environ | {"LC_ALL": "C"}
        done = subprocess.run(command, input=given or "", capture_output=True, env=variables, cwd="/", **ENCODING)
        if done.returncode:
            raise Failed(done.stderr)
        return done


@functools.cache
def find() -> Compiler:
    """Return the compiler, or raise `NoCompiler` with what to install."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise NoCompiler(
            f"C++ and CUDA sources are built with checks on x86-64 Linux only, and this is {platform.system()} on "
            f"{platform.machine()}; run it in an x86-64 Linux container that has g++"
        )
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        raise NoCompiler(
            "building an extension needs Python's headers; install them, as with `apt install python3-dev`"
        )
    commands = [command for command in (tuple(shlex.split(os.environ.get("CXX", ""))), ("g++",)) if command]
    for command in commands:
        if (version := _gcc_version(command)) and int(version.partition(".")[0]) >= OLDEST_GCC:
            if shutil.which("addr2line") is None:
                raise NoCompiler("naming the lines of an extension needs addr2line; install binutils")
            parts = (command, version, torch.__version__, SYSTEM_INCLUDES, CXX_FLAGS, sys.version, platform.libc_ver())
            return Compiler(command, repr(parts))
    raise NoCompiler(
        f"building C++ and CUDA sources with checks needs g++ {OLDEST_GCC} or newer, and there is none; "
        "install it, as with `apt install g++`, or name it in CXX"
    )


@functools.cache
def own_files(*patterns: str) -> tuple[str, ...]:
    """Return the hashes of some files of this folder, for the key of what is built from them."""
    return tuple(cache.digest(file) for pattern in patterns for file in sorted(FOLDER.glob(pattern)))


def _gcc_version(command: tuple[str, ...]) -> str | None:
    try:
        macros = Compiler(command, "").run("-x", "c++", "-dM", "-E", "-").stdout
    except (OSError, Failed):
        return None
    version = re.search(r'#define __VERSION__ "(\d.*)"', macros)
    return version[1] if version and "__clang__" not in macros else None
