"""Which calls of a Function to check. It counts calls and never reads the clock, so a run can be repeated exactly."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from ..util.source import Site
from ..util.trees import named_leaves
from .facts import Call

EAGER = 12  # new kinds of call are checked at once up to here, and then at growing intervals
GROWTH = 4  # each interval is a quarter of the count so far, and each step in size a quarter of the size
COSTLY_GROWTH = 3  # after a costly check, the next repeat is at this many times the count so far...
COSTLY_GAP = 24  # ...and is only glanced at, until there have been this many more calls
MAX_REMEMBERED = 4096  # kinds of one Function


class CallKind(NamedTuple):
    """Equal for two calls of a Function that most likely take the same path through forward and backward."""

    switches: tuple[bool | str | None, ...]  # the arguments that choose a mode
    options: tuple[Hashable, ...]  # integers, callbacks, dtypes, and which tensors require grad
    site: Site | None
    shapes: tuple[tuple[int, ...], ...]
    floats: tuple[float, ...]


def kind_of(call: Call, args: Sequence[Any], kwargs: Mapping[str, Any]) -> CallKind:
    switches: list[bool | str | None] = []
    options: list[Hashable] = [call.autocast]
    shapes, floats = [], []
    for value in _flat((*args, *kwargs.values())):
        if isinstance(value, Tensor):
            options.append((value.dtype, value.requires_grad, value.dim()))
            shapes.append(() if value.is_nested else tuple(value.shape))
        elif value is None or type(value) in (bool, str):
            switches.append(value)
        elif type(value) is float:
            floats.append(value)
        else:
            options.append(value if isinstance(value, int) else getattr(value, "__code__", type(value).__qualname__))
    return CallKind(tuple(switches), tuple(options), call.site, tuple(shapes), tuple(floats))


def _flat(values: Sequence[Any]) -> Sequence[Any]:
    """Open the containers among the values. This runs for every call, and most have none."""
    if any(isinstance(value, list | tuple | dict) for value in values):
        return [leaf for _, leaf in named_leaves(values)]
    return values


@dataclass
class _Intervals:
    """Picks the first few of a series of events, and then ever fewer."""

    eager: int = 0
    count: int = 0
    due: int = 1

    def tick(self) -> bool:
        self.count += 1
        return self.count >= self.due or self.count <= self.eager

    def served(self) -> None:
        self.due = self.count + max(1, self.count // GROWTH)


@dataclass
class _Novelties:
    """Picks among the keys that it has not met before."""

    met: set[int] = field(default_factory=set)
    intervals: _Intervals = field(default_factory=lambda: _Intervals(EAGER))

    def is_new(self, key: Hashable) -> bool:
        if hash(key) in self.met:
            return False
        if len(self.met) < MAX_REMEMBERED:
            self.met.add(hash(key))
        return True

    def picks(self, key: Hashable) -> bool:
        if picked := self.is_new(key) and self.intervals.tick():
            self.intervals.served()
        return picked


class Schedule:
    """Picks the calls of one Function: new options, shapes and numbers, sizes beyond those so far, a few repeats."""

    def __init__(self, *, repeats: bool = True) -> None:
        """Without `repeats`, it picks at most one call of each kind."""
        self._calls = _Intervals() if repeats else None
        self._options, self._shapes, self._floats, self._anything = (_Novelties() for _ in range(4))
        self._ranges: dict[tuple[int, int], tuple[float, float]] = {}  # of the picked lengths, by tensor and axis
        self._put_offs = self._latest_put_off = self._per_step = 0  # how many, and the count at the latest and first
        self._glances_until = 0
        self.is_glance = False  # the call that was due last is only a repeat, soon after a costly check

    def is_due(self, kind: CallKind, *, generous: bool = False, occasion: Hashable = None) -> bool:
        """Count one more call, and tell whether to check it.

        While the caller can be `generous`, every new kind is due, and again on each `occasion`, such as a test.
        """
        reasons = [
            self._calls is not None and self._calls.tick(),
            self._options.picks((kind.switches, kind.options)),
            self._shapes.picks(kind._replace(floats=())),
            self._floats.picks(kind),
            generous and self._anything.is_new((kind, occasion)),
            self.widens(kind),
        ]
        if not any(reasons):
            return False
        if self._calls is not None:
            self._calls.served()
            self.is_glance = self._calls.count < self._glances_until and not any(reasons[1:])
        for axis, length in _lengths(kind).items():
            low, high = self._ranges.get(axis, (length, length))
            self._ranges[axis] = min(low, length), max(high, length)
        return True

    def put_off_repeats(self, *, was_glance: bool) -> None:
        """Hear that a check was costly, or would have been. What is new is still due at once."""
        if self._calls is None:
            return
        count = self._calls.count
        self._put_offs += count != self._latest_put_off
        self._latest_put_off, self._per_step = count, self._per_step or max(count, 1)
        # Checks come at the end of a step. Without this, each would be of the step's last call, and so of one layer.
        earlier = self._put_offs % self._per_step
        due = COSTLY_GROWTH * count - earlier
        if not was_glance:
            self._glances_until = max(due, count + COSTLY_GAP - earlier)
        self._calls.due = min(due, self._glances_until)

    def widens(self, kind: CallKind, factor: float = 1 + 1 / GROWTH) -> bool:
        """Tell whether some axis is longer or shorter, by that factor, than in every call that was picked."""
        for axis, length in _lengths(kind).items():
            low, high = self._ranges.get(axis, (math.inf, -1))
            if length > factor * high or factor * length < low:
                return True
        return False


def _lengths(kind: CallKind) -> dict[tuple[int, int], int]:
    return {(i, axis): length for i, shape in enumerate(kind.shapes) for axis, length in enumerate(shape)}


class Turns:
    """The calls that every rank samples. They go by their number alone, since shapes differ from rank to rank."""

    def __init__(self) -> None:
        self._calls, self._due = 0, 1

    def next(self) -> int:
        """Count one more call. Returns its number if it is a turn, and otherwise 0."""
        self._calls += 1
        if self._calls < self._due:
            return 0
        self._due = self._calls + 1 + self._calls // 2
        return self._calls
