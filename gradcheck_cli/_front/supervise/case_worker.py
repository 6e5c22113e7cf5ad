"""Cases run one by one in a worker, which is replaced whenever it has to be."""

import threading
import time
from dataclasses import dataclass, replace

from ..._model.options import Options
from ..._model.records import CheckStatus, Location, Outcome, Result
from ..._model.settings import UsageError
from ..._model.verdicts import make_result
from ..._wire.messages import Source, to_outcome
from . import crashes
from .attempts import FIRST, Attempt
from .case_ranks import CaseRanks
from .group import RANK_VARIABLES
from .hosts import CASE_VARIABLES
from .process import InternalError, Interrupted, Worker, WorkerLost

LEFTOVER_SHARE = 0.25  # of the memory cap: what earlier cases may leave behind before the worker is replaced

# Parallel workers keep torch's thread count, which fixes its rounding, so their idle threads must not spin.
PARALLEL_VARIABLES = {"OMP_WAIT_POLICY": "PASSIVE"}


@dataclass(frozen=True)
class Listing:
    """What a source holds, or else the failure of its import."""

    source: Source
    file: str
    cases: dict[str, tuple[str, int] | None]  # where each is defined
    failure: Result | None = None
    ranks: int | None = None  # to run each case on

    def id(self, name: str) -> str:
        return f"{self.source.label}::{name}"


class CaseWorker:
    """Loads sources and runs their cases. `bugs` collects the tracebacks of our own errors."""

    def __init__(self, options: Options, stop: threading.Event, *, parallel: bool = False) -> None:
        limits = options.case_limits()
        variables = CASE_VARIABLES | PARALLEL_VARIABLES if parallel else CASE_VARIABLES
        self.worker = Worker(options.settings(limits.timeout), limits, stop, variables=variables)
        rank_variables = CASE_VARIABLES | RANK_VARIABLES
        self._ranks = CaseRanks(
            self.worker, lambda: Worker(options.settings(limits.timeout), limits, stop, variables=rank_variables)
        )
        self.bugs: list[str] = []
        self._options = options
        self._loaded: Source | None = None
        self._loaded_memory = 0
        self._used = False

    def holds(self, source: Source) -> bool:
        return self._loaded == source and self.worker.alive

    def start(self) -> None:
        """Make sure of a running worker that has run none of the user's code."""
        if self._used or not self.worker.alive:
            self._loaded = None
            self._ranks.release()
            self.worker.start()
            self._used = False

    def load(self, source: Source) -> Listing:
        """Import a source into a worker that was just started."""
        started, file = time.perf_counter(), source.path or source.label
        self._used = True
        try:
            answer = self.worker.ask("load", source=source)
        except WorkerLost as lost:
            outcome = crashes.outcome_of(lost, self.worker.limits, None)
        except InternalError as error:
            outcome = self._internal_error(error)
        else:
            if answer["kind"] == "loaded":
                self.worker.environment |= answer["environment"]
                self.worker.output.take()
                self._loaded, self._loaded_memory = source, self.worker.memory()
                return Listing(source, answer["file"], answer["cases"], ranks=answer["ranks"])
            outcome = to_outcome(answer["outcome"])
        return Listing(source, file, {}, self._result(outcome, source.label, file, None, time.perf_counter() - started))

    def run(self, listing: Listing, name: str, attempt: Attempt = FIRST) -> Result:
        if not self.holds(listing.source):
            self.start()
            if failure := self.load(listing.source).failure:
                return replace(failure, id=listing.id(name), name=name)
        started = time.perf_counter()
        outcome, seconds = self._examine(listing, name, attempt)
        if (again := attempt.after(outcome, self.worker.variant, self.worker.has_searched)) is not None:
            self._loaded = None
            return replace(self.run(listing, name, again), seconds=round(time.perf_counter() - started, 6))
        result = self._result(outcome, listing.id(name), listing.file, name, seconds or time.perf_counter() - started)
        leftover = self.worker.memory() - self._loaded_memory
        if outcome.needs_new_process or leftover > LEFTOVER_SHARE * (self.worker.limits.memory or 0):
            self._loaded = None
        return result

    def _examine(self, listing: Listing, name: str, attempt: Attempt) -> tuple[Outcome, float | None]:
        place = listing.cases[name]
        definition = Location.at(place[0], place[1], "the case is defined here") if place else None
        try:
            if listing.ranks:
                return self._ranks.examine(listing.source, listing.ranks, name, definition)
            answer = self.worker.ask(
                "examine", name=name, avoid=attempt.avoid, lost=attempt.lost, is_wary=attempt.suspect is not None
            )
        except WorkerLost as lost:
            return crashes.outcome_of(lost, self.worker.limits, definition), None
        except InternalError as error:
            return self._internal_error(error), None
        except Interrupted:
            return unfinished("the run was interrupted"), None
        except UsageError as error:
            return unfinished(str(error)), None
        return to_outcome(answer["outcome"]), answer.get("seconds")

    def _internal_error(self, error: InternalError) -> Outcome:
        self.bugs.append(str(error))
        return unfinished("gradcheck-cli itself failed on this case")

    def _result(self, outcome: Outcome, id: str, file: str, name: str | None, seconds: float) -> Result:
        result = make_result(outcome, self._options, id=id, file=file, name=name, seconds=seconds)
        output = self.worker.output.take()
        return replace(result, output=output) if result.verdict == "fail" else result


def unfinished(reason: str) -> Outcome:
    """The outcome of a case or script that was cut short through no fault of its own."""
    return Outcome(checks=(CheckStatus("gradient", "inconclusive", reason),), needs_new_process=True)
