"""How long a search may go on, and which sizes would take too long to be told from a hang."""

import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Iterator

from .mutations import Variant

LADDER_SHARE = 0.7  # of the time that the example left; the rest is for shrinking and explaining
VARIANT_SHARE = 0.03  # of the time limit, for one variant's screen. Its full check takes many times that
UNLIMITED_SECONDS = 300.0
MAX_EXPONENT = 5
MIN_SECONDS = 1e-4  # a shorter time counts as this, in the ratio of two times


class SearchBudget:
    def __init__(self, deadline: float | None, timeout: float | None) -> None:
        self._began, self._deadline = time.monotonic(), deadline
        self._allowed = VARIANT_SHARE * (timeout or UNLIMITED_SECONDS)
        self._seconds: dict[str, dict[int, float]] = defaultdict(dict)
        self.too_slow: dict[str, int] = {}  # for each size, the least length that was left out

    def is_short_of_time(self) -> bool:
        spent = time.monotonic() - self._began
        return self._deadline is not None and spent > LADDER_SHARE * (self._deadline - self._began)

    @contextlib.contextmanager
    def timing(self, variant: Variant) -> Iterator[None]:
        """Record how long the block takes, for each size that the variant sets."""
        began = time.process_time()
        yield
        for mutation in variant:
            if mutation.size and mutation.size < self.too_slow.get(mutation.dimension, math.inf):
                self._seconds[mutation.dimension].setdefault(mutation.size, time.process_time() - began)

    def affords(self, variant: Variant) -> bool:
        """Tell whether the variant's sizes are likely to be screened in time, and note one that is not.

        The estimate goes by the growth between the longest length so far and one of at most half that.
        """
        for mutation in variant:
            known = self._seconds[mutation.dimension]
            if mutation.size is None or not known or mutation.size <= (last := max(known)):
                continue
            before = max((length for length in known if 1.9 * length <= last), default=0)
            growth = math.log(max(known[last] / max(known[before], MIN_SECONDS), 1), last / before) if before else 1
            if known[last] * (mutation.size / last) ** min(max(growth, 1), MAX_EXPONENT) > self._allowed:
                self.too_slow[mutation.dimension] = min(
                    mutation.size, self.too_slow.get(mutation.dimension, mutation.size)
                )
                return False
        return True
