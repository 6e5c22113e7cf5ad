"""The workers that are the ranks of a case file with `RANKS`."""

from collections.abc import Callable

from ..._model.ranks import merged
from ..._model.records import Location, Outcome
from ..._wire.messages import Message, Source, to_outcome
from . import crashes
from .group import together
from .process import Worker, WorkerLost

WAIT_AFTER_A_LOSS = 0.5  # seconds for the other ranks to come to the place where they miss it


class CaseRanks:
    """Runs a case on one worker for each rank.

    `host` has imported the file by itself. It holds the store where the ranks meet, so that the store outlives any
    rank.
    """

    def __init__(self, host: Worker, new_worker: Callable[[], Worker]) -> None:
        self._host, self._new_worker = host, new_worker
        self._loaded: Source | None = None

    def release(self) -> None:
        """End the ranks, because their host is about to be replaced."""
        self._loaded = None
        for worker in self._host.companions:
            worker.kill()

    def examine(
        self, source: Source, size: int, name: str, definition: Location | None
    ) -> tuple[Outcome, float | None]:
        self._host.companions += [self._new_worker() for _ in range(size - len(self._host.companions))]
        workers, was_loaded, self._loaded = self._host.companions[:size], self._loaded == source, None
        if not was_loaded and (failure := self._load(workers, source)):
            return failure, None
        answers = self._ask_all(
            workers, lambda worker: worker.ask("examine", name=name, avoid=(), lost=(), is_wary=False)
        )
        outcome = self._merged(workers, answers, definition)
        if not outcome.needs_new_process:
            self._loaded = source
        return outcome, next((answer.get("seconds") for answer in answers if isinstance(answer, dict)), None)

    def _load(self, workers: list[Worker], source: Source) -> Outcome | None:
        for worker in workers:
            worker.kill()
        for started in together(workers, Worker.start, lambda _: False):
            started.result()
        port = self._host.ask("open_store")["port"]

        def load(worker: Worker) -> Message:
            worker.ask("join", rank=workers.index(worker), size=len(workers), port=port)
            return worker.ask("load", source=source)

        answers = self._ask_all(workers, load)
        if all(isinstance(answer, dict) and answer["kind"] == "loaded" for answer in answers):
            for worker in workers:
                worker.output.take()
            return None
        return self._merged(workers, answers, None)

    def _ask_all(self, workers: list[Worker], ask: Callable[[Worker], Message]) -> list[Message | WorkerLost]:
        futures = together(workers, ask, _ends_its_process, WAIT_AFTER_A_LOSS)
        errors = [future.exception() for future in futures]
        for error in errors:
            if error and not isinstance(error, WorkerLost):
                raise error
        return [e if isinstance(e, WorkerLost) else f.result() for e, f in zip(errors, futures, strict=True)]

    def _merged(
        self, workers: list[Worker], answers: list[Message | WorkerLost], definition: Location | None
    ) -> Outcome:
        outcomes, timed_out = {}, any(isinstance(one, WorkerLost) and one.code == "timeout" for one in answers)
        for rank, (worker, answer) in enumerate(zip(workers, answers, strict=True)):
            if isinstance(answer, WorkerLost):
                outcomes[rank] = crashes.outcome_on_rank(answer, worker.limits, definition, timed_out=timed_out)
            else:
                outcomes[rank] = to_outcome(answer["outcome"]) if "outcome" in answer else Outcome()
            lines = worker.output.take().splitlines()
            self._host.output.add("".join(f"[rank {rank}] {line}\n" for line in lines).encode(errors="replace"))
        return merged(outcomes)


def _ends_its_process(answer: Message) -> bool:
    """Whether a rank answered that its import failed. The other ranks may then be waiting for it."""
    return "outcome" in answer and "seconds" not in answer
