"""Several workers driven as one, each of them a rank."""

import signal
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import TypeVar

from ..._wire import stacks
from .process import GRACE, Worker

T = TypeVar("T")
RANK_VARIABLES = {"OMP_NUM_THREADS": "1"}  # as under torchrun


def together(
    workers: Sequence[Worker], work: Callable[[Worker], T], ends_all: Callable[[T], bool], grace: float = GRACE
) -> list["Future[T]"]:
    """Run `work` on all workers at once, and return its futures when all have ended.

    Once it has raised on one, or returned what `ends_all` accepts, the others have `grace` seconds left. Those that are
    still busy then write their stacks and are ended.
    """
    with ThreadPoolExecutor(len(workers)) as threads:
        try:
            futures = [threads.submit(work, worker) for worker in workers]
            busy = set(futures)
            while busy and not any(f.exception() or ends_all(f.result()) for f in futures if f not in busy):
                busy = wait(busy, return_when=FIRST_COMPLETED).not_done
            for number, seconds in ((stacks.DUMP_AND_EXIT, grace), (signal.SIGKILL, GRACE)):
                busy = wait(busy, seconds).not_done
                for worker in (worker for worker, future in zip(workers, futures, strict=True) if future in busy):
                    worker.signal(number)
        except BaseException:  # such as pytest-timeout's; the threads end with their workers
            for worker in workers:
                worker.signal(signal.SIGKILL)
            raise
    return futures
