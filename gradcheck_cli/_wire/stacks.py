"""Where a process was when it died: the worker leaves its stacks in a file, and the front reads them."""

import faulthandler
import itertools
import os
import re
import signal
from collections.abc import Iterable
from typing import NamedTuple, NoReturn

from .._model.frames import Owner, is_machinery, owner_of
from .._model.records import MAX_LOCATIONS, Location

# Asks for the stacks and then ends the process. Schedulers and training scripts have their own uses for SIGUSR1 and 2.
DUMP_AND_EXIT = signal.SIGVTALRM

FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")
_DISTRIBUTED = re.compile(r"/torch/(distributed|nn/parallel)/|/_engine/ranks/")
THREAD = re.compile(r"^(?=(?:Current thread|Thread) 0x)", re.MULTILINE)


class Frame(NamedTuple):
    file: str
    line: int
    function: str


def dump_on_exit(descriptor: int) -> None:
    """Write the stacks to `descriptor` before any crash or exit that Python can see."""
    faulthandler.enable(descriptor)
    for number in (DUMP_AND_EXIT, signal.SIGTERM, signal.SIGALRM):
        faulthandler.register(number, descriptor, chain=True)
    leave = os._exit

    def _exit(status: int) -> NoReturn:
        try:
            faulthandler.dump_traceback(descriptor)
        finally:
            leave(status)

    def discard() -> None:
        """Keep a forked process, such as a DataLoader's, from writing stacks. Its end is not the worker's."""
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), descriptor, inheritable=False)

    os._exit = _exit
    os.register_at_fork(after_in_child=discard)


def parse(dump: str) -> list[Frame]:
    """The stack, innermost frame first, of the thread that was in the user's code."""
    threads = sorted(THREAD.split(dump), key=lambda text: not text.startswith("Current"))
    stacks = [
        [Frame(_unescape(file), int(line), _unescape(function)) for file, line, function in FRAME.findall(text)]
        for text in threads
    ]
    stacks = [stack for stack in stacks if any(_is_reportable(frame.file) for frame in stack)]
    # On a device, backward runs on a thread of its own while the caller waits.
    return min(stacks, key=lambda stack: stack[0].function == "_engine_run_backward", default=[])


def _unescape(text: str) -> str:
    return ESCAPE.sub(lambda match: chr(min(int(match[1][1:], 16), 0x10FFFF)), text)


def locate(stack: Iterable[Frame], role: str) -> tuple[Location, ...]:
    """The innermost lines of the user's own code, or failing that of the libraries that it called."""
    places = list(dict.fromkeys((frame.file, frame.line) for frame in stack if _is_reportable(frame.file)))
    places = [(file, line) for file, line in places if owner_of(file) is Owner.USER] or places
    return tuple(
        Location.at(file, line, "called from here" if depth else role)
        for depth, (file, line) in enumerate(places[:MAX_LOCATIONS])
    )


def is_waiting(stack: Iterable[Frame]) -> bool:
    """Whether it was inside torch.distributed or a backward pass of torch's own, or in none of the user's code."""
    frames = list(stack)
    inner = list(itertools.takewhile(lambda frame: not _is_reportable(frame.file), frames))
    in_backward = [frame.function for frame in inner[:1]] == ["_engine_run_backward"]
    return not frames or in_backward or any(_DISTRIBUTED.search(frame.file) for frame in inner)


def _is_reportable(file: str) -> bool:
    """Whether a report can point into this file. The `<string>` that starts a worker has no line to show."""
    return not (file.startswith("<") or is_machinery(file))
