"""`diagnose`: finding the faults of a training loop while it runs.

The `watcher` hooks torch and emits `events`, the `rules` turn those into faults, and the `runner` reports them.
Others use `watch`, which does all that around a script, and `watching`, which does it around a block.
"""

from . import events
from .block import watching
from .observers import NewObserver
from .script import stop_watching, watch, watch_child
from .watcher import Watcher

__all__ = ["NewObserver", "Watcher", "events", "stop_watching", "watch", "watch_child", "watching"]
