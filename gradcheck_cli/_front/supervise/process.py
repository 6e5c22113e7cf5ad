"""A worker as the front sees it: one command at a time, watched for crashes, hangs and memory use."""

import math
import os
import selectors
import signal
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import psutil

from ..._model.options import Limits
from ..._model.settings import Settings, UsageError
from ..._wire import processes, stacks
from ..._wire.channel import Channel, Heartbeat
from ..._wire.messages import Message
from .capture import Capture
from .hosts import Host, SharedFiles, take_early

TICK = 0.05  # seconds between looks at the worker; at memory speed it can gain some 100 MB in one
DESCENDANT_TICKS = 20  # listing a worker's descendants reads every process on the machine, so it is done less often
GRACE = 2.0  # seconds for a worker to write its stacks, or to run its exit handlers
LONGEST_TICK = 1.0  # a longer gap means that the front itself was suspended, which is no silence of the worker's


class Interrupted(Exception):
    """The user asked the run to stop."""


class InternalError(Exception):
    """A fault of gradcheck-cli itself. The message is the worker's traceback."""


@dataclass
class WorkerLost(Exception):
    """The worker crashed or had to be killed before it answered."""

    code: Literal["crash", "timeout", "out-of-memory"]
    stage: str
    stack: list[stacks.Frame]
    status: int | None = None  # of a crash: the exit status, or minus the signal; None for a KeyboardInterrupt
    memory: int = 0


class Worker:
    """Owns a host process, and through it one worker at a time.

    `stdout` is where a script's live output goes. Without it all output is captured, and stdin is empty.
    Our own environment overrides `variables`, and `own_variables` override that.
    """

    def __init__(
        self,
        settings: Settings,
        limits: Limits,
        stop: threading.Event,
        *,
        variables: Mapping[str, str] | None = None,
        own_variables: Mapping[str, str] | None = None,
        stdout: int | None = None,
    ) -> None:
        self.limits, self.stop = limits, stop
        self.environment: dict[str, str] = {}
        self.output = Capture()
        self.streamed: list[Message] = []
        self.variant: str | None = None  # the one that a search is trying
        self.variants_done = 0
        self.has_searched = False
        self.before_stacks: Callable[[], None] = lambda: None  # called when it has passed a limit
        self.companions: list[Worker] = []  # the ranks that it holds the store for, which end with it
        self._settings, self._variables, self._stdout = (
            settings,
            {**(variables or {}), **os.environ, **(own_variables or {})},
            stdout,
        )
        self._host: Host | None = None
        self._process: psutil.Process | None = None
        self._preload: list[str] = []
        self._baseline = self._descendant_memory = 0
        early = take_early(self._variables) if stdout is None else None
        self._files = early.files if early else SharedFiles()
        self.heartbeat = Heartbeat(self._files.heartbeat.fileno())
        if early:
            self._connect(early)

    @property
    def alive(self) -> bool:
        return self._process is not None

    def _connect(self, host: Host) -> None:
        self._host, self._channel = host, Channel(host.incoming, host.outgoing)
        self._selector = selectors.DefaultSelector()
        self._selector.register(host.incoming, selectors.EVENT_READ)
        if output := host.process.stdout:
            os.set_blocking(output.fileno(), False)
            self._selector.register(output, selectors.EVENT_READ)

    def start(self) -> None:
        """Replace the worker with one that has run none of the user's code."""
        self.retire()
        if self._host is None:
            self._connect(Host(self._files, self._variables, self._stdout))
        self.heartbeat.announce("start")
        self.has_searched = False
        try:
            started = self.ask("start", Limits(), settings=self._settings, preload=self._preload)
            self._process = psutil.Process(started["pid"])
            self.environment |= self.ask("prepare", Limits(), is_script=self._stdout is not None)["environment"]
        except WorkerLost as lost:
            text = f"the worker ended with status {lost.status} before it ran any case\n{self.output.take()}"
            raise InternalError(text) from None
        self._baseline = 0
        self._baseline = self.memory()
        self.output.take()

    def ask(self, kind: str, limits: Limits | None = None, **fields: object) -> Message:
        self.send(kind, **fields)
        return self.answer(limits or self.limits)

    def send(self, kind: str, **fields: object) -> None:
        self._files.stacks.truncate(0)
        self.variant = None
        self._descendant_memory = 0
        with suppress(BrokenPipeError):  # the host's death is noticed while waiting for the answer
            self._channel.send(kind, **fields)

    def answer(self, limits: Limits) -> Message:
        message = self._watch(limits)
        self._drain()
        self._preload = list(dict.fromkeys([*self._preload, *message.get("lazy", ())]))
        stage = self.heartbeat.stage
        if message["kind"] == "ended":
            self._process = None
            raise WorkerLost("crash", stage, self._stack(), message["status"])
        if message["kind"] == "interrupted":
            self.kill()
            raise WorkerLost("crash", stage, [stacks.Frame(*frame) for frame in message["stack"]])
        if message["kind"] == "refused":
            raise UsageError(message["text"])
        if message["kind"] == "bug":
            self.kill()
            raise InternalError(message["text"])
        return message

    def _watch(self, limits: Limits) -> Message:
        silence = elapsed = 0.0
        ticks, beats, looked = 0, self.heartbeat.count, time.monotonic()
        while (message := self._poll()) is None:
            if self.stop.is_set():
                raise Interrupted
            if (now := time.monotonic()) - looked < TICK:
                continue
            gap = min(now - looked, LONGEST_TICK)
            elapsed, silence = elapsed + gap, silence + gap if self.heartbeat.count == beats else 0.0
            ticks, beats, looked = ticks + 1, self.heartbeat.count, now
            if limits.memory and ticks % DESCENDANT_TICKS == 0:
                self._measure_descendants()
            if limits.memory and (used := self.memory()) > limits.memory:
                raise WorkerLost("out-of-memory", self.heartbeat.stage, self._end_with_stack(), memory=used)
            if silence > (limits.timeout or math.inf) or elapsed > (limits.overall or math.inf):
                raise WorkerLost("timeout", self.heartbeat.stage, self._end_with_stack())
        return message

    def _poll(self) -> Message | None:
        """Wait a tick at most for a message, and keep the output flowing meanwhile."""
        if self._host is None:
            return {"kind": "ended", "status": -signal.SIGKILL}
        inbox = self._channel.inbox
        closed = False
        if not inbox:
            for key, _ in self._selector.select(TICK):
                if key.fd == self._channel.incoming:
                    closed = not self._channel.fill()
                else:
                    self._drain()
        while inbox and inbox[0]["kind"] in ("found", "trying"):
            if (message := inbox.popleft())["kind"] == "found":
                self.streamed.append(message)
            else:
                self.variant, self.variants_done = message["variant"], message["done"]
                self.has_searched = True
        if inbox:
            return inbox.popleft()
        if closed or self._host.process.poll() is not None:
            return {"kind": "ended", "status": self._end_host()}
        return None

    def _drain(self) -> None:
        if self._host and self._host.process.stdout:
            self.output.drain(self._host.process.stdout.fileno())

    def memory(self) -> int:
        """The bytes that the worker and its descendants have taken since it started.

        Pages of libraries and other mapped files are left out, since the system can drop them.
        """
        with suppress(psutil.Error):
            if self._process:
                usage = self._process.memory_info()
                return int(usage.rss - getattr(usage, "shared", 0)) + self._descendant_memory - self._baseline
        return 0

    def _measure_descendants(self) -> None:
        """Measure the memory of the processes that the user's code started, less what they share with the worker."""
        self._descendant_memory = 0
        if self._host is None:
            return
        for member in processes.descendants(self._host.process.pid):
            with suppress(psutil.Error):
                if member != self._process:
                    self._descendant_memory += member.memory_full_info().uss

    def _stack(self) -> list[stacks.Frame]:
        return stacks.parse(os.pread(self._files.stacks.fileno(), 1 << 20, 0).decode(errors="replace"))

    def _end_with_stack(self) -> list[stacks.Frame]:
        self.before_stacks()
        with suppress(psutil.Error):
            if self._process:
                self._process.send_signal(stacks.DUMP_AND_EXIT)
        if not self.await_end(GRACE):
            self.kill()
        return self._stack()

    def signal(self, number: int) -> None:
        """Signal the worker and what it started, as a terminal would."""
        with suppress(OSError):
            if process := self._process:
                os.killpg(process.pid, number)

    def await_end(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while self.alive and time.monotonic() < deadline:
            if (message := self._poll()) and message["kind"] == "ended":
                self._drain()
                self._process = None
        return not self.alive

    def retire(self) -> None:
        """Let an idle worker run its exit handlers, and end it."""
        if self.alive:
            self.send("stop")
            if not self.await_end(GRACE):
                self.kill()

    def kill(self) -> None:
        if self.alive:
            self.signal(signal.SIGKILL)
            if not self.await_end(GRACE):
                self._end_host()

    def _end_host(self) -> int:
        assert self._host is not None
        self._drain()
        self.signal(signal.SIGKILL)
        self._process = None
        if self._host.process.poll() is None:
            processes.kill_descendants(self._host.process.pid)
        self._selector.close()
        status = self._host.end()
        self._host = None
        return status

    def abandon(self) -> None:
        """End the worker and its host, whatever they are doing. The next `start` begins afresh."""
        for companion in self.companions:
            companion.abandon()
        self.kill()
        if self._host is not None:
            self._end_host()

    def close(self) -> None:
        self.abandon()
        for companion in self.companions:
            companion.close()
        self._files.close()
