import gc
import os
import sys

import pytest

# More seeds make a slower and stricter run: TEST_SEEDS=20 pytest tests/engine
SEEDS = range(int(os.environ.get("TEST_SEEDS", "1")))


@pytest.fixture(params=SEEDS)
def seed(request):
    return request.param


@pytest.fixture
def diagnose(tmp_path, monkeypatch):
    from tests.support.training_scripts import Diagnose  # it imports the engine

    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    gc.freeze()  # the search for modules and optimisers then skips all that was there before
    yield Diagnose(tmp_path)
    gc.unfreeze()
