"""Which programs of one launch have touched each element of a storage.

Programs run one after another, and accesses are numbered as they happen. So an access is another program's if its
number is below that of the running program's first, and it is enough to keep the first of each sort for each element.
"""

from dataclasses import dataclass

import numpy as np

from ....util.precision import Array

_NEVER = np.iinfo(np.int32).max

Conflict = tuple[int, int]  # an element, and the number of the earlier access to it


@dataclass
class Clock:
    now: int = -1
    start: int = 0  # the running program's first access
    horizon: int = 0  # a lock or a counter orders the running program after the accesses below this


class Shadow:
    """The accesses so far to one storage. Each method notes another, and returns its conflict with an earlier one."""

    def __init__(self, size: int, clock: Clock) -> None:
        self._size, self._clock = size, clock
        self._first: dict[str, Array] = {}
        self._last: dict[str, Array] = {}
        self._loads: list[tuple[Array, int]] = []  # most storages are only read, so these wait for a write

    def load(self, index: Array, *, is_volatile: bool) -> Conflict | None:
        if is_volatile:  # polling a flag
            self._acquire(index)
            return None
        self._loads.append((index, self._clock.now))
        if not self._first:
            return None
        if "store" in self._last:  # what it has stored itself, other programs can only have stored too
            index = index[self._last["store"][index] < self._clock.start]
        return self._conflict(index, "change", "atomic")

    def store(self, index: Array, changes: Array) -> Conflict | None:
        self._note_loads()
        changed = index[changes]
        conflict = self._conflict(changed, "store", "atomic", "load")
        self._note_first("store", index, self._clock.now)
        self._note_first("change", changed, self._clock.now)
        self._note_last("store", index)
        if "release" in self._last:
            self._note_last("release", index[self._last["release"][index] >= 0])
        return conflict

    def update(self, index: Array, changes: Array, *, synchronises: bool) -> Conflict | None:
        self._note_loads()
        if synchronises:
            self._acquire(index)
            self._note_last("release", index)
        changed = index[changes]
        self._note_first("atomic", changed, self._clock.now)
        return self._conflict(changed, "store", "load")

    def _acquire(self, index: Array) -> None:
        if "release" in self._last:
            released = self._last["release"][index]
            latest = int(released[released < self._clock.start].max(initial=-1))
            self._clock.horizon = max(self._clock.horizon, latest + 1)

    def _note_loads(self) -> None:
        for index, number in self._loads:
            self._note_first("load", index, number)
        self._loads.clear()

    def _note_first(self, sort: str, index: Array, number: int) -> None:
        if (first := self._first.get(sort)) is None:
            first = self._first[sort] = np.full(self._size, _NEVER, np.int32)
        first[index] = np.minimum(first[index], number)

    def _note_last(self, sort: str, index: Array) -> None:
        if sort not in self._last:
            self._last[sort] = np.full(self._size, -1, np.int32)
        self._last[sort][index] = self._clock.now

    def _conflict(self, index: Array, *sorts: str) -> Conflict | None:
        if not index.size:
            return None
        for sort in sorts:
            if sort in self._first and (numbers := self._first[sort][index]).min() < self._clock.start:
                unordered = (numbers < self._clock.start) & (numbers >= self._clock.horizon)
                if unordered.any():
                    return int(index[lane := unordered.argmax()]), int(numbers[lane])
        return None
