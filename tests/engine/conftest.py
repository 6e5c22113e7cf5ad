import os

import pytest

# More seeds make a slower and stricter run: TEST_SEEDS=20 pytest tests/engine
SEEDS = range(int(os.environ.get("TEST_SEEDS", "1")))


@pytest.fixture(params=SEEDS)
def seed(request):
    return request.param
