"""Watching a block of a program that is already running, such as a notebook's cell."""

import contextlib
from collections.abc import Callable, Iterator

from ..._model.records import Outcome
from ..._model.settings import Monitor, Settings
from ..compat import torch_functions
from ..hooks import aliases, intercept
from ..util.randomness import seed_all
from .session import Session


@contextlib.contextmanager
def watching(settings: Settings, finished: Callable[[Outcome], None], *, seeds: bool) -> Iterator[None]:
    """`finished` is called once every hook is gone, and before an error of the block's own goes on its way."""
    if seeds:
        seed_all(settings.seed)
    session = Session(settings, Monitor())
    with contextlib.ExitStack() as undo:
        undo.callback(intercept.install())
        undo.enter_context(aliases.rebound(torch_functions.hand_written_functions()))
        with session.watching():
            yield
    finished(session.outcome)
    if session.error is not None:
        raise session.error
