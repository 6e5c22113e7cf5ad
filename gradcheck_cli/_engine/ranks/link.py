"""Messages between ranks: JSON and the bytes of tensors, through a store."""

import dataclasses
import json
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..._model.records import CheckStatus, Finding, Location, Picture
from ..compat import torch_modes
from ..util.precision import dtype_name

T = TypeVar("T")
CHUNK_BYTES = 2**22  # a TCPStore takes 8 MiB at most
PATIENCE = timedelta(days=1)  # it is for whoever started the ranks to end a wait

_RECORDS: dict[str, type] = {cls.__name__: cls for cls in (CheckStatus, Finding, Location, Picture)}


def sendable(cls: type[T]) -> type[T]:
    """Let a dataclass be part of a message."""
    _RECORDS[cls.__name__] = cls
    return cls


def encode(message: object) -> bytes:
    blocks: list[bytes] = []

    def plain(value: Any) -> object:
        if isinstance(value, Tensor):
            flat = value.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
            blocks.append(flat.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes())
            return {"$tensor": (dtype_name(value.dtype), value.shape, len(blocks[-1]))}
        return {"$record": type(value).__name__, **vars(value)} if dataclasses.is_dataclass(value) else value.item()

    with torch_modes.untraced():
        return b"".join([json.dumps(message, default=plain).encode(), b"\n", *blocks])


def decode(data: bytes) -> Any:
    """Lists come back as tuples, and tensors on the CPU."""
    text, _, blocks = data.partition(b"\n")
    start = 0

    def rebuilt(fields: dict[str, Any]) -> object:
        nonlocal start
        if "$tensor" in fields:
            name, shape, size = fields["$tensor"]
            block, dtype, start = bytearray(blocks[start : start + size]), getattr(torch, name), start + size
            return torch.frombuffer(block, dtype=dtype).view(shape).clone() if size else torch.empty(shape, dtype=dtype)
        fields = {key: _tuples(value) for key, value in fields.items()}
        return _RECORDS[fields.pop("$record")](**fields) if "$record" in fields else fields

    with torch_modes.untraced():
        return _tuples(json.loads(text, object_hook=rebuilt))


def _tuples(value: object) -> object:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


class Link:
    """One stream of messages for each pair of ranks. Ranks go by their numbers in the world."""

    def __init__(self, store: Any, prefix: str, rank: int, members: Sequence[int]) -> None:
        """The connection to the store must be its own."""
        store.set_timeout(PATIENCE)
        self.rank, self.members = rank, tuple(members)
        self._store, self._prefix = store, prefix
        self._counts: Counter[tuple[int, int]] = Counter()

    @property
    def others(self) -> list[int]:
        return [member for member in self.members if member != self.rank]

    def _next_key(self, sender: int, receiver: int) -> str:
        self._counts[sender, receiver] += 1
        return f"{self._prefix}/{sender}/{receiver}/{self._counts[sender, receiver]}"

    def send(self, receivers: Sequence[int], message: object) -> None:
        data = encode(message)
        for receiver in receivers:
            for start in range(0, len(data) + 1, CHUNK_BYTES):  # the last chunk is never full
                self._store.set(self._next_key(self.rank, receiver), b"." + data[start : start + CHUNK_BYTES])

    def receive(self, sender: int) -> Any:
        chunks: list[bytes] = []
        while not chunks or len(chunks[-1]) == CHUNK_BYTES:
            chunks.append(self._store.get(key := self._next_key(sender, self.rank))[1:])
            self._store.delete_key(key)
        return decode(b"".join(chunks))

    def exchange(self, message: object) -> dict[int, Any]:
        """Every member's message, on every member."""
        self.send(self.others, message)
        return {m: decode(encode(message)) if m == self.rank else self.receive(m) for m in self.members}

    def gather(self, message: object, root: int) -> dict[int, Any]:
        """Every member's message on the root, and nothing on the others."""
        if self.rank != root:
            self.send([root], message)
            return {}
        return {m: decode(encode(message)) if m == root else self.receive(m) for m in self.members}
