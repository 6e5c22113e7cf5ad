"""Starting the process that imports torch and forks the workers.

That import takes longer than a small run, so `run` begins it before it has read its options. This file therefore
imports little.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from typing import IO

from ..._model.frames import PACKAGE

# A fixed hash seed keeps the order of sets, and so the report, the same from run to run.
CASE_VARIABLES = {"PYTHONHASHSEED": "0"}
# The package's folder is on the path only for this import: in a checkout it also holds `ops` and `cases`.
BOOTSTRAP = """\
import sys
sys.path[:] = [sys.argv.pop(1), *filter(None, sys.path)]
import gradcheck_cli
del sys.path[0]
from gradcheck_cli._worker.host import main
main()
"""


class SharedFiles:
    """What a worker writes to without being asked: its heartbeat, and its stacks as it ends."""

    def __init__(self) -> None:
        self.heartbeat: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
        self.stacks: IO[bytes] = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115

    def close(self) -> None:
        self.heartbeat.close()
        self.stacks.close()


class Host:
    """`stdout` is where live output goes. Without it all output comes through a pipe, and stdin is empty."""

    def __init__(self, files: SharedFiles, variables: Mapping[str, str], stdout: int | None = None) -> None:
        self.files, self.variables = files, variables
        (commands, self.outgoing), (self.incoming, events) = os.pipe(), os.pipe()
        passed = (commands, events, files.heartbeat.fileno(), files.stacks.fileno())
        captured = stdout is None
        self.process = subprocess.Popen(
            [sys.executable, "-u", "-c", BOOTSTRAP, os.path.dirname(PACKAGE), *map(str, passed)],
            stdin=subprocess.DEVNULL if captured else None,
            stdout=subprocess.PIPE if captured else stdout,
            stderr=subprocess.STDOUT if captured else None,
            env=variables,
            pass_fds=passed,
            start_new_session=True,  # signals from the terminal reach the front alone, which decides what follows
        )
        os.close(commands)
        os.close(events)

    def end(self) -> int:
        """Kill it, and return its exit status."""
        self.process.kill()
        status = self.process.wait()
        os.close(self.incoming)
        os.close(self.outgoing)
        if self.process.stdout:
            self.process.stdout.close()
        return status


_early: list[Host] = []


@contextlib.contextmanager
def head_start() -> Iterator[None]:
    """Start a host for cases now, for `take_early` to hand out."""
    with contextlib.suppress(OSError):  # it will happen again, where it is reported
        _early.append(Host(SharedFiles(), CASE_VARIABLES | dict(os.environ)))
    try:
        yield
    finally:
        _drop_early()


def take_early(variables: Mapping[str, str]) -> Host | None:
    """Return the host that has a head start, if it has these variables. If not, it is of no use."""
    if _early and _early[0].variables == variables:
        return _early.pop()
    _drop_early()
    return None


def _drop_early() -> None:
    while _early:
        host = _early.pop()
        host.end()
        host.files.close()
