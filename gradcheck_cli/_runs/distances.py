"""How far apart two sketches, two sets of rows or two batches of tokens are."""

from collections import Counter

import numpy as np

from .logs import DEAD, LIVE, Array, Rows

MAX_QUERIES = 256  # rows that are looked for among the other side's
SAME_INPUT = 0.02  # the relative distance within which a row of data is the same one, in whatever dtype


def norm(values: Array | None) -> float:
    return 0.0 if values is None else float(np.linalg.norm(values))


def distance(first: Array | None, second: Array | None) -> float:
    """What is missing counts as zeros."""
    return norm(first - second) if first is not None and second is not None else norm(first) + norm(second)


def gap(first: Array | None, second: Array | None) -> float:
    """Return the distance, relative to the larger of the two."""
    return distance(first, second) / (max(norm(first), norm(second)) or 1.0)


def factor(first: Array, second: Array) -> float:
    """Return the number by which the first has to be multiplied to come closest to the second."""
    return float(np.vdot(first, second) / (np.vdot(first, first) or 1.0))


def row_gap(first: Rows | None, second: Rows | None) -> float | None:
    """Return how far the rows that matter are from the nearest on the other side, or None if they cannot be paired.

    A row matters if a gradient came to it. With no gradient, the side that has fewer rows has no padding.
    """
    if first is None or second is None or first.width != second.width:
        return None
    queries = [(own.signatures[own.states == LIVE], other) for own, other in ((first, second), (second, first))]
    if not any(len(rows) for rows, _ in queries):
        fewer, more = sorted((first, second), key=lambda rows: len(rows.signatures))
        queries = [(fewer.signatures, more)]
    gaps = [norm(_nearest(some, other.signatures)) / (norm(some) or 1.0) for some, other in _spread(queries)]
    return max(gaps, default=None)


def _spread(queries: list[tuple[Array, Rows]]) -> list[tuple[Array, Rows]]:
    usable = [(rows, other) for rows, other in queries if len(rows) and len(other.signatures)]
    return [(rows[np.unique(np.linspace(0, len(rows) - 1, MAX_QUERIES).astype(int))], other) for rows, other in usable]


def _nearest(queries: Array, rows: Array) -> Array:
    queries, rows = queries.astype(float), rows.astype(float)
    closest = (np.square(rows).sum(1) - 2 * queries @ rows.T).argmin(1)
    return np.asarray(np.linalg.norm(queries - rows[closest], axis=1))


def are_the_same_rows(first: Rows, second: Rows) -> bool:
    """Whether each row of data is on the other side too, but for one that may be padding."""
    for rows, other in _spread(
        [(np.unique(first.signatures, axis=0), second), (np.unique(second.signatures, axis=0), first)]
    ):
        typical = norm(rows) / np.sqrt(len(rows))
        if np.count_nonzero(_nearest(rows, other.signatures) > SAME_INPUT * typical) > (len(rows) > 1):
            return False
    return True


def are_the_same_tokens(first: Array, second: Array) -> bool:
    """Whether each token that matters is on the other side as often, but for one that may be padding."""
    for own, other in ((first, second), (second, first)):
        lacking = Counter(own[own[:, 1] != DEAD, 0].tolist()) - Counter(other[:, 0].tolist())
        if len(lacking) > 1:
            return False
    return True
