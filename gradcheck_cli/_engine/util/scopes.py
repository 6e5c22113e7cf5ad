"""The type of a context that can be entered any number of times."""

import contextlib
from collections.abc import Callable
from typing import Any

Scope = Callable[[], contextlib.AbstractContextManager[Any]]  # each call makes a fresh context manager
