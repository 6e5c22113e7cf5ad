"""Varying a case that passes until it fails, and saying what the failure needs."""

from collections.abc import Callable
from typing import Any

from ..._model.records import Outcome
from ..._model.settings import Monitor, Settings
from ..sources.case import build_and_check
from .calls import search_around
from .outcome import searched

__all__ = ["examine", "search_around"]


def examine(build: Callable[[], Any], name: str | None, settings: Settings, monitor: Monitor) -> Outcome:
    """Build a case, check it and search around it. The caller's generators and tensors are left as they were."""
    return build_and_check(build, name, settings, monitor, searched)
