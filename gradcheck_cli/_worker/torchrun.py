"""Under the user's own torchrun each rank has a front of its own, and they meet in the store of torchrun's agent."""

import contextlib
import json
import math
import os
import threading
import time
from collections.abc import Iterator

import torch

from .. import _engine
from .._model.ranks import GRACE_SECONDS
from .._wire import stacks
from .._wire.messages import Message, encode

POLL_SECONDS = 0.1
WATCH_SECONDS = 1.0
LAST_WAIT_SECONDS = 3 * GRACE_SECONDS  # after one rank has broken off: the others end, leave their stacks and report
_BROKE_OFF = "broke off"


def _key(name: object) -> str:
    return f"gradcheck/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/outcome/{name}"


@contextlib.contextmanager
def ending_with_the_others() -> Iterator[None]:
    """End this rank, leaving its stack, soon after another has broken off. It might else wait for ever."""
    done = threading.Event()

    def watch() -> None:
        with contextlib.suppress(torch.distributed.DistError):
            store = _engine.meeting.launchers_store()
            while not done.wait(WATCH_SECONDS) and not store.check([_key(_BROKE_OFF)]):
                pass
            if not done.wait(GRACE_SECONDS):
                os.kill(os.getpid(), stacks.DUMP_AND_EXIT)

    (thread := threading.Thread(target=watch, name="gradcheck", daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join(WATCH_SECONDS)


def hand_in(outcome: Message, rank: int) -> list[Message | None]:
    """Leave this rank's outcome in the store.

    Rank 0 gets back that of each rank that has one, and the others nothing.
    """
    keys = [_key(other) for other in range(int(os.environ["WORLD_SIZE"]))]
    with contextlib.suppress(torch.distributed.DistError):  # torchrun is already ending the run
        store, deadline = _engine.meeting.launchers_store(), math.inf
        store.set(keys[rank], encode(outcome))
        if outcome["broke_off"]:
            store.set(_key(_BROKE_OFF), b"yes")
        while not store.check(keys if rank == 0 else [keys[rank]]) and time.monotonic() < deadline:
            if deadline == math.inf and store.check([_key(_BROKE_OFF)]):
                deadline = time.monotonic() + LAST_WAIT_SECONDS
            time.sleep(POLL_SECONDS)
        if rank == 0:
            return [json.loads(store.get(key)) if store.check([key]) else None for key in keys]
    return [outcome, *[None] * (len(keys) - 1)] if rank == 0 else []
