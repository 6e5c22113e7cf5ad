"""Each entry of the gallery as a test."""

import pytest
from conformance_gallery import ENTRIES, train


@pytest.mark.parametrize("name", ENTRIES)
def test_entry(name):
    train(name)
