"""Merging the statuses of one check."""

import itertools

import pytest

from gradcheck_cli._model.records import CheckStatus
from gradcheck_cli._model.statuses import Among, merge

SHARP, BLUNT = (CheckStatus("gradient", "pass", sensitivity=value) for value in (1e-4, 1e-2))
SKIPPED, FAILED = CheckStatus("gradient", "skipped", "nothing there"), CheckStatus("gradient", "fail")
NOISY = CheckStatus("gradient", "inconclusive", "too noisy")
GUESSED = CheckStatus("gradient", "inconclusive", "declare it", assume=("symmetric:a",))


@pytest.mark.parametrize(
    ("statuses", "among", "expected"),
    [
        *(((SHARP, SKIPPED, NOISY, GUESSED, FAILED), among, FAILED) for among in Among),
        *(((SHARP, GUESSED), among, GUESSED) for among in Among),
        *(((SHARP, BLUNT), among, BLUNT) for among in Among),
        ((SHARP, SKIPPED), Among.PARTS, SKIPPED),
        ((SHARP, SKIPPED), Among.PLACES, SHARP),
        ((SHARP, NOISY), Among.PLACES, NOISY),
        ((SHARP, NOISY), Among.REPEATS, SHARP),
    ],
)
def test_the_result_in_any_order(statuses, among, expected):
    assert {merge(order, among) for order in itertools.permutations(statuses)} == {expected}
