"""What an explanation needs of the runner."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from ..._model.records import Finding
from ..call.repeatable import RepeatableCall
from ..call.targets import Target
from ..messages.trials import Trial

Remedy = Callable[[RepeatableCall], RepeatableCall]


class Trials(Protocol):
    @property
    def trial(self) -> Callable[[Target, Finding, Remedy], Trial]:
        """Return the function that applies a remedy for a finding, and runs the checks again."""

    @property
    def whole(self) -> Target:
        """Return the whole case."""

    @property
    def reference(self) -> Callable[..., Any] | None:
        """Return what the whole case should equal."""

    def has_drawn(self, target: Target, *codes: str) -> bool:
        """Tell whether an earlier check has found an error with one of these codes in the target."""

    def rng(self, purpose: str) -> np.random.Generator:
        """Return a generator that gives the same numbers for the same purpose and seed."""
