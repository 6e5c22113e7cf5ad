import pytest

from gradcheck_cli._engine.compat import capabilities
from gradcheck_cli._engine.hooks import canary


@pytest.fixture
def unprobed():
    """The process is as if it had not yet looked at torch, both during the test and after it."""

    def forget():
        for cached in (capabilities.refusal, canary._refusal, canary._refusal_by_canary):
            cached.cache_clear()

    forget()
    yield
    forget()
