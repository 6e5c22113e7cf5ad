"""The two ways between the front and a worker: messages on pipes, and a heartbeat in shared memory."""

import json
import mmap
import os
from collections import deque
from contextlib import suppress

from .messages import Message, encode

HEARTBEAT_BYTES = 256
COUNTER_BYTES = 8


class Channel:
    """Sends and receives JSON messages, one a line.

    It is not stdout, so nothing that the user prints can pass for a result.
    """

    def __init__(self, incoming: int, outgoing: int) -> None:
        self.incoming, self.outgoing = incoming, outgoing
        self.inbox: deque[Message] = deque()
        self._partial = bytearray()

    def send(self, kind: str, **fields: object) -> None:
        # The leading newline ends whatever a killed worker left half written.
        data = memoryview(b"\n" + encode({"kind": kind, **fields}) + b"\n")
        while data:
            data = data[os.write(self.outgoing, data) :]

    def fill(self) -> bool:
        """Read once into the inbox. False means that the other end has closed."""
        chunk = os.read(self.incoming, 1 << 16)
        self._partial += chunk
        if b"\n" in chunk:
            *lines, self._partial = self._partial.split(b"\n")
            for line in filter(None, lines):
                with suppress(ValueError):
                    message = json.loads(line)
                    if isinstance(message, dict) and "kind" in message:
                        self.inbox.append(message)
        return bool(chunk)

    def receive(self) -> Message | None:
        while not self.inbox:
            if not self.fill():
                return None
        return self.inbox.popleft()


class Heartbeat:
    """A counter and the name of the current stage. Writing costs no system call, and both outlive a crash."""

    def __init__(self, descriptor: int) -> None:
        os.ftruncate(descriptor, HEARTBEAT_BYTES)
        self._memory = mmap.mmap(descriptor, HEARTBEAT_BYTES)
        self.descriptor, self._beats = descriptor, 0

    def beat(self) -> None:
        self._beats += 1
        self._memory[:COUNTER_BYTES] = self._beats.to_bytes(COUNTER_BYTES, "little")

    def announce(self, stage: str) -> None:
        room = HEARTBEAT_BYTES - COUNTER_BYTES
        self._memory[COUNTER_BYTES:] = stage.encode(errors="replace")[:room].ljust(room, b"\0")
        self.beat()

    @property
    def count(self) -> bytes:
        return self._memory[:COUNTER_BYTES]

    @property
    def stage(self) -> str:
        return self._memory[COUNTER_BYTES:].rstrip(b"\0").decode(errors="ignore")
