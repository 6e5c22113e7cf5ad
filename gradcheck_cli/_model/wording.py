"""Phrases that several messages share."""

import difflib
from collections.abc import Iterable, Sequence


def nearest(word: str, choices: Iterable[str]) -> str:
    """The end of a message that suggests what was meant, or nothing if no choice is near."""
    by_folded = {choice.casefold(): choice for choice in choices}
    matches = difflib.get_close_matches(word.casefold(), by_folded, n=1)
    return f"; did you mean {by_folded[matches[0]]}?" if matches else ""


def nearest_or_all(word: str, choices: Iterable[str]) -> str:
    known = list(choices)
    return nearest(word, known) or f"; choose from {', '.join(known)}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(words: Sequence[str]) -> str:
    """Return "a, b and c"."""
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
