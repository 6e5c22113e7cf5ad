"""How a worker tells the front of the engine's progress."""

import os

from .._model.records import Finding
from .._model.settings import Monitor
from .._wire.channel import Channel, Heartbeat


class ChannelMonitor(Monitor):
    """Passes the engine's progress and findings on to the front."""

    def __init__(self, channel: Channel, heartbeat: Heartbeat) -> None:
        self._channel, self._heartbeat, self._pid = channel, heartbeat, os.getpid()
        self._modules: set[str] = set()
        self._is_child = False

    def turn_to(self, log: Channel) -> None:
        """Report to that log from now on, as a process that the script has started does."""
        self._channel, self._pid, self._is_child = log, os.getpid(), True

    def stage(self, name: str) -> None:
        self._heartbeat.announce(name)

    def alive(self) -> None:
        self._heartbeat.beat()

    def trying(self, variant: str | None, done: int = 0) -> None:
        if os.getpid() == self._pid:
            self._channel.send("trying", variant=variant, done=done)

    def found(self, finding: Finding) -> None:
        if os.getpid() == self._pid:
            self._channel.send("found", finding=finding)

    def joined(self, rank: int) -> None:
        if self._is_child and os.getpid() == self._pid:
            self._channel.send("joined", rank=rank)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """Give a sign of life for each new module, as an import hook that finds nothing.

        A long import is no hang while it keeps reaching new modules.
        """
        if name not in self._modules:
            self._modules.add(name)
            self._heartbeat.beat()
