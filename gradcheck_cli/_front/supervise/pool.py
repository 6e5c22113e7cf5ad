"""A whole run: which cases are this machine's, and which worker takes each."""

import os
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..._model.options import Options
from ..._model.records import Result
from ..._model.settings import UsageError
from ..._wire.messages import Source
from ..request.targets import HOW_TO_WRITE_A_CASE
from .case_worker import CaseWorker, Listing
from .process import TICK, Interrupted


@dataclass
class SourceQueue:
    """The cases of one source: those chosen, those still waiting, and their results."""

    source: Source
    position: int
    claimed: bool = False
    listing: Listing | None = None
    problem: str | None = None
    matched: int = 0  # cases that -k lets through, in all shards
    chosen: list[str] = field(default_factory=list)
    waiting: deque[str] = field(default_factory=deque)
    results: dict[str, Result] = field(default_factory=dict)
    workers: int = 0
    closed: bool = False  # to further workers, since a second import of it failed

    @property
    def known(self) -> bool:
        return self.listing is not None or self.problem is not None

    @property
    def is_imported(self) -> bool:
        return self.listing is not None and not self.listing.failure

    @property
    def is_empty(self) -> bool:
        return self.listing is not None and self.is_imported and not self.listing.cases

    @property
    def has_backlog(self) -> bool:
        return len(self.waiting) >= self.workers > 0 and not self.closed


class WorkerPool:
    """Runs the cases of many sources on several workers, each driven by its own thread.

    Results keep the order of the targets, whoever ran them.
    """

    def __init__(self, sources: Sequence[Source], options: Options, stop: threading.Event, *, list_only: bool) -> None:
        self.queues = [SourceQueue(source, position) for position, source in enumerate(sources)]
        self.jobs = [CaseWorker(options, stop, parallel=options.jobs > 1) for _ in range(options.jobs)]
        self.current = "importing torch"
        self.error: BaseException | None = None
        self._options, self._stop, self._list_only = options, stop, list_only
        self._lock = threading.Condition()
        self._threads = [threading.Thread(target=self._drive, args=(job,)) for job in self.jobs]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def wait(self, seconds: float) -> bool:
        """Wait up to `seconds`, and say whether every job has ended."""
        if running := [thread for thread in self._threads if thread.is_alive()]:
            running[0].join(seconds)
        return not running

    @property
    def activity(self) -> str:
        """What was started last, and how far the searches and builds have come."""
        workers = [job.worker for job in self.jobs if job.worker.variant is not None]
        searches = (f"  search {worker.variants_done}/{self._options.search_budget}" for worker in workers)
        builds = (f"  {stage}" for job in self.jobs if (stage := job.worker.heartbeat.stage).startswith("building "))
        return self.current + "".join((*searches, *builds))

    @property
    def done(self) -> int:
        return sum(len(queue.results) for queue in self.queues)

    @property
    def total(self) -> int:
        return sum(len(queue.chosen) for queue in self.queues)

    def results(self) -> list[Result]:
        results = []
        for queue in self.queues:
            if queue.listing and queue.listing.failure:
                results.append(queue.listing.failure)
            results += [queue.results[name] for name in queue.chosen if name in queue.results]
        return results

    def problems(self) -> list[str]:
        """Why some or all of what was asked for could not run."""
        problems = [queue.problem for queue in self.queues if queue.problem]
        if empty := self._wrongly_empty():
            problems.append(f"no cases in {', '.join(source.label for source in empty)}\n\n{HOW_TO_WRITE_A_CASE}")
        if not problems and all(queue.is_imported and not queue.matched for queue in self.queues):
            problems.append(f"no case has {self._options.keyword!r} in its id; `gradcheck-cli list TARGET` shows them")
        return list(dict.fromkeys(problems))

    def _wrongly_empty(self) -> list[Source]:
        """The sources that should have had a case. One that was only found in a folder need not, unless none has."""
        empty = [queue.source for queue in self.queues if queue.is_empty]
        if len(empty) == len(self.queues):
            return empty
        return [source for source in empty if source.required]

    def _drive(self, job: CaseWorker) -> None:
        try:
            if job in self.jobs[: os.cpu_count()]:  # the others import torch only once there is work for them
                job.start()
            while queue := self._next_queue():
                if self._open(job, queue):
                    self._work(job, queue)
            if not self._stop.is_set():
                job.worker.retire()
        except Interrupted:
            pass
        except BaseException as error:
            self.error = self.error or error
            self._stop.set()
        finally:
            job.worker.close()

    def _next_queue(self) -> SourceQueue | None:
        """Choose a source to work on: one not yet opened, or else the one with most cases left for each worker."""
        with self._lock:
            while not self._stop.is_set():
                if queue := next((queue for queue in self.queues if not queue.claimed), None):
                    queue.claimed = True
                    return queue
                if backlog := [queue for queue in self.queues if queue.has_backlog]:
                    queue = max(backlog, key=lambda queue: len(queue.waiting) / queue.workers)
                    queue.workers += 1
                    return queue
                if all(queue.known for queue in self.queues):
                    break
                self._lock.wait(TICK)
        return None

    def _open(self, job: CaseWorker, queue: SourceQueue) -> bool:
        """Import a source into a fresh worker, and say whether its cases can run there."""
        first = not queue.known
        self.current = queue.source.label
        job.start()
        if not first and not queue.waiting:
            return False
        try:
            listing = job.load(queue.source)
        except UsageError as error:
            queue.problem = str(error)
            return False
        if first:
            self._choose(queue, listing)
        elif listing.failure:
            queue.closed = True
        return not listing.failure

    def _choose(self, queue: SourceQueue, listing: Listing) -> None:
        """Queue the cases of a source that -k and --shard select."""
        names = [name for name in listing.cases if (self._options.keyword or "") in listing.id(name)]
        queue.matched = len(names)
        if self._options.shard:
            # Dealt out in turn by name, from a start that moves with the file, so that small files spread too.
            index, count = self._options.shard
            mine = {name for turn, name in enumerate(sorted(names), queue.position) if turn % count == index - 1}
            names = [name for name in names if name in mine]
        with self._lock:
            queue.chosen, queue.workers, queue.listing = names, 1, listing
            if not self._list_only:
                queue.waiting.extend(names)
            self._lock.notify_all()

    def _work(self, job: CaseWorker, queue: SourceQueue) -> None:
        assert queue.listing is not None
        while not self._stop.is_set():
            with self._lock:
                if not queue.waiting:
                    return
                name = queue.waiting.popleft()
            self.current = queue.listing.id(name)
            queue.results[name] = job.run(queue.listing, name)
