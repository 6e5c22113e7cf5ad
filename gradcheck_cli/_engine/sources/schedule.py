"""Which calls of a Function to check: the first few, each new shape, and then ever fewer."""

import contextlib
import math
import time
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

EAGER_SIGNATURES = 12  # new shapes are checked at once up to here, and then at growing intervals too
MAX_SIGNATURES = 256
GROWTH = 4  # each interval is a quarter of the calls so far


@dataclass
class _Intervals:
    count: int = 0
    due: int = 1

    def tick(self) -> bool:
        self.count += 1
        return self.count >= self.due

    def served(self) -> None:
        self.due = self.count + max(1, self.count // GROWTH)


@dataclass
class Schedule:
    _calls: _Intervals = field(default_factory=_Intervals)
    _new_shapes: _Intervals = field(default_factory=_Intervals)
    _signatures: set[Hashable] = field(default_factory=set)

    def is_due(self, signature: Hashable) -> bool:
        """Counts one more call."""
        due = self._calls.tick()
        if signature not in self._signatures:
            if self._new_shapes.tick() or self._new_shapes.count <= EAGER_SIGNATURES:
                self._new_shapes.served()
                due = True
            if len(self._signatures) < MAX_SIGNATURES:
                self._signatures.add(signature)
        if due:
            self._calls.served()
        return due


@dataclass
class Turns:
    """The calls that every rank samples. They go by their number alone, since shapes differ from rank to rank."""

    _calls: int = 0
    _due: int = 1

    def next(self) -> int:
        """The number of this call if it is one, and otherwise 0."""
        self._calls += 1
        if self._calls < self._due:
            return 0
        self._due = self._calls + 1 + self._calls // 2
        return self._calls


@dataclass
class Allowance:
    """The time for one Function's checks in a test session, spread so that the last tests still get some.

    In the first quarter, each test has each of its signatures checked. In the second, only signatures that no test
    has had are. After that, new ones are checked at growing intervals.
    """

    seconds: float
    spent: float = 0.0
    largest: float = math.inf  # the size of a call that is still worth trying, in elements
    _new_signatures: _Intervals = field(default_factory=_Intervals)
    _last_test: dict[int, str] = field(default_factory=dict)  # by the hash of a signature

    @property
    def is_spent(self) -> bool:
        return self.spent >= self.seconds

    def is_due(self, signature: Hashable, test: str, size: int) -> bool:
        if size > self.largest:
            return False
        last, self._last_test[hash(signature)] = self._last_test.get(hash(signature)), test
        if last is not None:
            return last != test and self.spent < self.seconds / 4
        if due := self._new_signatures.tick() or self.spent < self.seconds / 2:
            self._new_signatures.served()
        return due

    def outlasted_by(self, size: int) -> None:
        self.largest = size / 2

    @contextlib.contextmanager
    def spending(self) -> Iterator[float]:
        """Yields the seconds for one check, which leave something for a smaller call later."""
        started = time.perf_counter()
        try:
            yield min(self.seconds / 2, self.seconds - self.spent)
        finally:
            self.spent += time.perf_counter() - started
