"""What a case prints, kept within bounds."""

import os
from contextlib import suppress

HEAD_BYTES = 1000
TAIL_BYTES = 3000
CHUNK_BYTES = 1 << 20  # the most that a pipe can hold, so one read empties it


class Capture:
    """The beginning and the end of a stream, however long it grows."""

    def __init__(self) -> None:
        self._kept = b""
        self._dropped = 0

    def drain(self, descriptor: int) -> None:
        with suppress(BlockingIOError):
            self.add(os.read(descriptor, CHUNK_BYTES))

    def add(self, chunk: bytes) -> None:
        self._kept += chunk
        if (excess := len(self._kept) - HEAD_BYTES - TAIL_BYTES) > 0:
            self._kept = self._kept[:HEAD_BYTES] + self._kept[-TAIL_BYTES:]
            self._dropped += excess

    def take(self) -> str:
        """Return what was printed since the last call, and forget it."""
        gap = f"\n[{self._dropped:,} bytes left out]\n".encode() if self._dropped else b""
        text = (self._kept[:HEAD_BYTES] + gap + self._kept[HEAD_BYTES:]).decode(errors="backslashreplace")
        self._kept, self._dropped = b"", 0
        return text
