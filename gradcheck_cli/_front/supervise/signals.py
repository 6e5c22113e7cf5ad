"""Signals become a request to stop, so that the workers are ended and the report is still written."""

import os
import signal
import threading
from collections.abc import Sequence
from typing import Any

from .process import Worker


class Signals:
    """Turns signals into the event `stop`. `number` is the first that came, and `count` how many have."""

    def __init__(self) -> None:
        self.stop = threading.Event()
        self.number: int | None = None
        self.count = 0
        self.workers: Sequence[Worker] = ()
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "Signals":
        for number in (signal.SIGINT, signal.SIGTERM):
            self._previous[number] = signal.signal(number, self._stop)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # `nohup` means to outlive the terminal
            self._previous[signal.SIGHUP] = signal.signal(signal.SIGHUP, self._stop)
        self._previous[signal.SIGTSTP] = signal.signal(signal.SIGTSTP, self._suspend)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _stop(self, number: int, frame: object) -> None:
        self.number = self.number or number
        self.count += 1
        if not self.stop.is_set():
            self.stop.set()

    def _suspend(self, number: int, frame: object) -> None:
        """Suspend the workers along with this process. They have sessions of their own, so Ctrl-Z misses them."""
        workers = [one for worker in self.workers for one in (worker, *worker.companions)]
        for worker in workers:
            worker.signal(signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        for worker in workers:
            worker.signal(signal.SIGCONT)
