"""A sound program never fails, and a twin that is wrong by more than the stated sensitivity never passes."""

import pytest

from tests.support.gallery import summary
from tests.support.random_programs import judge

MORE = [pytest.param(number, marks=pytest.mark.thorough) for number in range(8, 60)]


@pytest.mark.parametrize("number", [*range(8), *MORE, 273, 310, 402, 617, 1075, 1081, 1546, 1923])
def test_sound_and_tampered(number, seed):
    sound, twin = judge(60 * seed + number)
    if sound is None:
        pytest.skip("it overflows")
    assert sound.verdict != "fail", summary(sound)
    assert twin is None or twin.verdict != "pass", summary(twin)
