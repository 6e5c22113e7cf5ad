"""The two ends of the pipe from an isolated process: signs of life, and then one result."""

import concurrent.futures
import contextlib
import os
import pickle
import sys
import traceback
from collections.abc import Callable
from time import monotonic  # bound now, since a test may mock the clock
from typing import IO, Any, Literal, NamedTuple, TypeVar

from ..._model.settings import Monitor, UsageError
from . import shipping
from .gaps import Uncopyable

T = TypeVar("T")
Work = Callable[[Monitor], T]

# A call of the user's code counts as hung after this long, or after this many times the slowest so far.
HANG_SECONDS, HANG_FACTOR = 30.0, 20
FIRST_CALL_SECONDS = 600.0  # it may have to compile a kernel
BEAT_SECONDS = 0.25
# torch imports these on first use, in a second or two. A parent imports them for all later forks.
LAZY_IMPORTS = ("sympy", "torch.fx.experimental.symbolic_shapes", "torch._dynamo")


class Lost(Exception):
    """The process ended or hung before it had a result."""

    def __init__(self, *, has_hung: bool, has_begun: bool) -> None:
        self.has_hung, self.has_begun = has_hung, has_begun


class Message(NamedTuple):
    kind: Literal["begun", "importing", "alive", "done", "refused", "uncopyable", "bug"]
    content: Any = None
    imported: tuple[str, ...] = ()


class Reporter(Monitor):
    """The isolated end."""

    is_apart = True

    def __init__(self, pipe: IO[bytes]) -> None:
        self._pipe, self._last = pipe, 0.0

    def send(self, message: Message) -> None:
        pickle.dump(shipping.dumps_plain(message), self._pipe)
        self._pipe.flush()

    def alive(self) -> None:
        if (now := monotonic()) - self._last > BEAT_SECONDS:
            self._last = now
            self.send(Message("alive"))

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """Give a sign of life for each new module, as an import hook that finds nothing."""
        self.send(Message("importing"))

    def answer(self, work: Work[Any]) -> None:
        """Do the work, and send its result or our own error."""
        self._last = 0.0
        self.send(Message("begun"))
        sys.meta_path.insert(0, self)
        try:
            result = work(self)
            self.send(Message("done", result, tuple(name for name in LAZY_IMPORTS if name in sys.modules)))
        except UsageError as error:
            self.send(Message("refused", str(error)))
        except Uncopyable as error:
            self.send(Message("uncopyable", str(error)))
        except Exception:
            self.send(Message("bug", traceback.format_exc()))
        finally:
            sys.meta_path.remove(self)


class Listener:
    """The program's end. It reads in a thread, so that it can give up on a process that hangs."""

    def __init__(self, pipe: IO[bytes], start_seconds: float) -> None:
        """`start_seconds` is how long the other end may take to begin."""
        self._pipe, self._patience = pipe, start_seconds
        self._heard, self._has_begun, self._slowest = monotonic(), False, 0.0

    def result(self, monitor: Monitor, kill: Callable[[], None]) -> Message:
        """Wait for the last message. `kill` ends the process, and with it the pipe."""
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            reading = thread.submit(self._read)
            try:
                while not concurrent.futures.wait([reading], BEAT_SECONDS).done:
                    monitor.alive()
                    if monotonic() - self._heard > self._patience:
                        raise Lost(has_hung=True, has_begun=self._has_begun)
            except BaseException:
                kill()
                raise
        if (message := reading.result()) is None:
            raise Lost(has_hung=False, has_begun=self._has_begun)
        return _unless_an_error(message)

    def _read(self) -> Message | None:
        with contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                message: Message = pickle.loads(pickle.load(self._pipe))
                if message.kind not in ("begun", "importing", "alive"):
                    return message
                self._hear(message)
        return None

    def _hear(self, message: Message) -> None:
        now = monotonic()
        if message.kind == "begun":
            self._has_begun, self._patience = True, FIRST_CALL_SECONDS
        elif message.kind == "alive":
            self._slowest = max(self._slowest, now - self._heard)
            self._patience = max(HANG_SECONDS, HANG_FACTOR * self._slowest)
        self._heard = now


def _unless_an_error(message: Message) -> Message:
    if message.kind == "refused":
        raise UsageError(message.content)
    if message.kind == "uncopyable":
        raise Uncopyable(message.content)
    if message.kind == "bug":
        raise RuntimeError(f"in an isolated process:\n{message.content}")
    return message


def silence() -> None:
    """Send what this process prints nowhere, and let it read nothing that was meant for the program."""
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(nowhere, descriptor)
    sys.stdout = sys.stderr = os.fdopen(nowhere, "w", encoding="utf-8", errors="replace")


def give_way() -> None:
    """Ask Linux to end this process, and not the program, should memory run out."""
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")
