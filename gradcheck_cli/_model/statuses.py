"""Merging the statuses of one check, from several calls, ranks, rules or processes."""

import enum
from collections.abc import Iterable
from dataclasses import replace

from .records import CheckStatus

_BY_WEIGHT = ("pass", "skipped", "inconclusive", "fail")


class Among(enum.Enum):
    """What the statuses are of, which decides those that count."""

    PARTS = enum.auto()  # each had to be looked at, so all count
    PLACES = enum.auto()  # ranks or calls; one that had nothing for the check to look at does not count
    REPEATS = enum.auto()  # calls of one Function; one that was too noisy does not count beside a sharp pass


def merge(statuses: Iterable[CheckStatus], among: Among) -> CheckStatus:
    """Return the status that stands for all: a failure, else a doubt, else a skip, else the least sensitive pass."""
    kept = _those_that_count(list(statuses), among)
    worst = max(kept, key=_weight)
    if worst.status != "inconclusive":
        return worst
    doubts = [status for status in kept if status.status == "inconclusive"]
    assume = tuple(dict.fromkeys(one for doubt in doubts for one in doubt.assume))
    if not all(doubt.functions for doubt in doubts):
        return replace(worst, functions=(), assume=assume)
    functions = tuple(dict.fromkeys(name for doubt in doubts for name in doubt.functions))
    return replace(worst, functions=functions, assume=assume)


def merge_by_name(statuses: Iterable[CheckStatus], among: Among) -> tuple[CheckStatus, ...]:
    """Return one status for each check, in the order in which the checks first appear."""
    by_name: dict[str, list[CheckStatus]] = {}
    for status in statuses:
        by_name.setdefault(status.name, []).append(status)
    return tuple(merge(group, among) for group in by_name.values())


def _those_that_count(statuses: list[CheckStatus], among: Among) -> list[CheckStatus]:
    if among is Among.PLACES:
        return [status for status in statuses if status.status != "skipped"] or statuses
    if among is Among.REPEATS and any(status.status == "pass" and status.sensitivity for status in statuses):
        return [status for status in statuses if status.status != "inconclusive" or status.assume]
    return statuses


def _weight(status: CheckStatus) -> tuple[int, bool, float]:
    return _BY_WEIGHT.index(status.status), bool(status.assume), status.sensitivity or 0.0
