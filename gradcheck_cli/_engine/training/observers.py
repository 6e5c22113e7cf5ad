"""What may take the place of the rules that judge a script, and only hears its events."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from .events import Event
from .watcher import Watcher


class Observer(Protocol):
    def installed(self) -> AbstractContextManager[None]:
        """Put its own hooks in place."""

    def on(self, event: Event) -> None:
        """Hear an event. With an observer, every round is traced in full."""

    def finish(self, script: str) -> None:
        """Hear that the script has ended, or is about to be ended."""


NewObserver = Callable[[Watcher, Callable[[], object]], Observer]  # the function stops the script
