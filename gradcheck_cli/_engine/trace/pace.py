"""Which rounds of a running program are traced in full. A round ends with a backward pass, and most are skimmed."""

import contextlib
from collections.abc import Hashable, Iterator

FIRST_STEPS = 32
LATER_STEPS = 4  # in each later stretch: enough to see what one step leaves to the next
MAX_ROUNDS_PER_STEP = 16  # a stretch ends even if the program rarely steps, or never
GROWTH = 2  # each gap is half of the rounds so far
SHAPE_SHARE = 0.05  # of all rounds, the most that new shapes may have traced
MAX_INNER_OPS = 2000  # in one round. Functions that run more, as solvers do, make any stretch a short one
MAX_KNOWN = 2**14


class TraceSchedule:
    """Chooses the rounds to trace: the first steps, a few at growing intervals, and a few after anything new."""

    def __init__(self) -> None:
        self.skims, self.may_skim = False, True
        self.is_whole = True  # whether this round has been traced from its start
        self.known: set[tuple[str, Hashable, int]] = set()  # each op of each line, with each size of its result
        self.inner_ops = 0  # that this round has traced inside hand-written calls
        self._lines: set[Hashable] = set()
        self._rounds = self._steps = self._due = self._shape_rounds = 0
        self._start, self._length = (0, 0), FIRST_STEPS

    def wake(self) -> None:
        """Trace from here on, for a few steps."""
        if self.skims or self._left() < LATER_STEPS:
            self.skims, self._start, self._length = False, (self._rounds + 1, self._steps + 1), LATER_STEPS

    def meet(self, name: str, line: Hashable, size: int) -> None:
        """Note an op that is not `known`, and wake the trace if its line is new, or sometimes its size."""
        if len(self.known) >= MAX_KNOWN:
            return
        self.known.add((name, line, size))
        if (name, line) not in self._lines:
            self._lines.add((name, line))
            self.wake()
        elif self.skims and self._shape_rounds <= SHAPE_SHARE * self._rounds:
            self._shape_rounds += LATER_STEPS
            self.wake()

    @contextlib.contextmanager
    def skimming(self) -> Iterator[None]:
        """Skim a part of a traced round."""
        self.skims = True
        try:
            yield
        finally:
            self.skims = False

    def next_round(self, steps: int) -> None:
        """Begin a round after `steps` optimiser steps, and decide whether to skim it."""
        self._rounds, self._steps = self._rounds + 1, steps
        if self.inner_ops > MAX_INNER_OPS:
            self._length = LATER_STEPS
        self.inner_ops = 0
        if self.skims and self._rounds >= self._due:
            self.skims, self._start, self._length = False, (self._rounds, steps), LATER_STEPS
        elif self.may_skim and not self.skims and self._left() <= 0:
            gap = max(self._rounds // GROWTH, FIRST_STEPS * self.traced_rounds // self._length)
            self.skims, self._due = True, self._rounds + gap
        self.is_whole = not self.skims

    @property
    def traced_rounds(self) -> int:
        """How many rounds of the current stretch of tracing have ended."""
        return self._rounds - self._start[0]

    def _left(self) -> int:
        """How many more steps the current stretch of tracing lasts."""
        rounds, steps = self._rounds - self._start[0], self._steps - self._start[1]
        return self._length - min(rounds, max(steps, rounds // MAX_ROUNDS_PER_STEP))
