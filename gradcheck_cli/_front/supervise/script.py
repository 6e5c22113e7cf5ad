"""`diagnose`: one script in one worker for each rank, with its own output live."""

import contextlib
import functools
import math
import os
import signal
import tempfile
import time
from dataclasses import replace

from ..._model.options import GIB, Limits, Options
from ..._model.paths import shown
from ..._model.ranks import GRACE_SECONDS, merged
from ..._model.records import Outcome, Result
from ..._model.settings import Side
from ..._model.verdicts import make_result
from ..._wire import launcher, stacks
from ..._wire.messages import Message, to_finding, to_outcome
from . import crashes, script_children
from .case_worker import unfinished
from .group import RANK_VARIABLES, together
from .process import GRACE, TICK, InternalError, Interrupted, Worker, WorkerLost
from .signals import Signals

UNWIND_SECONDS = 5.0  # for an interrupted script to unwind, as it may be saving a checkpoint

Ending = Outcome | WorkerLost


def run_script(
    script: str,
    module: str | None,
    args: list[str],
    options: Options,
    signals: Signals,
    stdout: int,
    side: Side | None = None,
) -> tuple[Result, Worker, list[str]]:
    """Run a script under `diagnose`. Return its result, its first worker and the tracebacks of our own errors."""
    run = _Run({"script": script, "module": module, "args": args, "side": side}, options, signals, stdout)
    with contextlib.closing(run.first), tempfile.TemporaryDirectory(prefix="gradcheck-") as folder:
        try:
            outcome = run.outcome(folder)
        except Interrupted:
            outcome = _interrupted()
        except InternalError as error:
            outcome = run.failed(error)
        finally:
            run.first.abandon()  # before the folder goes
    path = os.path.abspath(script)
    result = make_result(outcome, options, id=shown(path), file=path, name=os.path.basename(path), seconds=run.seconds)
    return result, run.first, run.bugs


def _interrupted() -> Outcome:
    return unfinished("the run was interrupted")


class _Run:
    """One run of a script, on one worker or on one for each rank.

    With --ranks, the first worker runs no script. Like torchrun's agent, it holds the store of the ranks.
    """

    def __init__(self, command: Message, options: Options, signals: Signals, stdout: int) -> None:
        memory = options.max_memory and options.max_memory * GIB
        # The engine stops at the first step to end after the timeout. A loop that runs ops but never steps needs this.
        overall = options.timeout and 2 * options.timeout + UNWIND_SECONDS
        self._limits, settings = Limits(options.timeout, memory, overall), options.settings(options.timeout)
        new_worker = functools.partial(
            Worker, settings, self._limits, signals.stop, stdout=stdout, own_variables=options.variables
        )
        self.first = new_worker()
        self.first.companions = [new_worker(variables=RANK_VARIABLES) for _ in range(options.ranks or 0)]
        self.bugs: list[str] = []
        self._waiting: list[Worker] = []  # their scripts are stopped, and stand still until they are ended
        self.seconds = 0.0
        self._command, self._signals, self._workers = command, signals, self.first.companions or [self.first]
        signals.workers = [self.first]

    def failed(self, error: Exception) -> Outcome:
        self.bugs.append(str(error))
        return replace(unfinished("gradcheck-cli itself failed on this script"), broke_off=True)

    def outcome(self, folder: str) -> Outcome:
        for started in together([self.first, *self.first.companions], Worker.start, lambda _: False):
            started.result()
        if self.first.companions:
            port = self.first.ask("open_store")["port"]
            for rank, worker in enumerate(self._workers):
                worker.ask("pose", rank=rank, size=len(self._workers), port=port)
        folders = {worker: tempfile.mkdtemp(dir=folder) for worker in self._workers}
        began = time.perf_counter()
        watched = together(self._workers, lambda worker: self._watch(worker, folders[worker]), _breaks, GRACE_SECONDS)
        endings = [future.result() for future in watched]
        self.seconds = time.perf_counter() - began
        has_ranks = len(endings) > 1 or launcher.torchrun_rank() is not None
        for worker in self._waiting:
            worker.signal(signal.SIGKILL)
        for worker in self._workers:
            self._await_exit(worker, briefly=has_ranks and any(map(_breaks, endings)))
        timed_out = any(isinstance(ending, WorkerLost) and ending.code == "timeout" for ending in endings)
        outcomes = {}
        for rank, (worker, ending) in enumerate(zip(self._workers, endings, strict=True)):
            own = self._as_outcome(worker, ending, has_ranks=has_ranks, timed_out=timed_out)
            outcomes[rank] = script_children.with_children(own, folders[worker], self._limits, self.bugs, timed_out)
        if launcher.torchrun_rank() is not None and not self._signals.count:
            return self._with_other_ranks(outcomes[0])
        return merged(outcomes) if self.first.companions else outcomes[0]

    def _watch(self, worker: Worker, folder: str) -> Ending:
        worker.before_stacks = functools.partial(self._end_others, worker, folder)
        try:
            answer = worker.ask("watch", folder=folder, **self._command)
            if answer.get("is_waiting"):
                self._waiting.append(worker)
            return to_outcome(answer["outcome"])
        except WorkerLost as lost:
            return lost
        except InternalError as error:
            return _with_streamed_findings(worker, self.failed(error))
        except Interrupted:
            worker.signal(signal.SIGINT)
        deadline = time.monotonic() + UNWIND_SECONDS
        while self._signals.count == 1 and time.monotonic() < deadline:
            try:
                return to_outcome(worker.answer(Limits())["outcome"])
            except Interrupted:
                continue
            except (WorkerLost, InternalError):
                break
        worker.kill()
        return _with_streamed_findings(worker, replace(_interrupted(), broke_off=True))

    def _end_others(self, worker: Worker, folder: str) -> None:
        """Make the other ranks write their stacks and exit. This rank's end would wake them from their waits."""
        for other in self._workers:
            if other is not worker:
                other.signal(stacks.DUMP_AND_EXIT)
        script_children.end_with_stacks(folder)

    def _as_outcome(self, worker: Worker, ending: Ending, *, has_ranks: bool, timed_out: bool) -> Outcome:
        """Turn the way that a worker ended into an outcome. `timed_out` says whether any rank timed out."""
        if not isinstance(ending, WorkerLost):
            return ending
        if not has_ranks:
            return _with_streamed_findings(worker, crashes.outcome_of(ending, self._limits, None))
        return _with_streamed_findings(worker, crashes.outcome_on_rank(ending, self._limits, None, timed_out=timed_out))

    def _await_exit(self, worker: Worker, *, briefly: bool) -> None:
        """Wait for a worker to exit. The script's threads and exit handlers may still be writing logs."""
        deadline = time.monotonic() + (0 if briefly else max(self._limits.timeout or math.inf, GRACE))
        while not self._signals.count and time.monotonic() < deadline and not worker.await_end(TICK):
            pass
        worker.await_end(GRACE)

    def _with_other_ranks(self, own: Outcome) -> Outcome:
        """Merge this rank's outcome with those of torchrun's other ranks, by way of its agent's store.

        It takes a new worker, since the script's may have crashed.
        """
        self.first.kill()
        self.first.start()
        try:
            shares = self.first.ask("hand_in", Limits(), outcome=own)["outcomes"]
        except Interrupted:
            return own
        silent = unfinished("a rank did not report; run diagnose on every rank")
        return merged({rank: to_outcome(one) if one else silent for rank, one in enumerate(shares)}) if shares else own


def _breaks(ending: Ending) -> bool:
    return isinstance(ending, WorkerLost) or ending.broke_off


def _with_streamed_findings(worker: Worker, outcome: Outcome) -> Outcome:
    """Add what the script had reported before its worker was lost."""
    earlier = tuple(to_finding(message["finding"]) for message in worker.streamed)
    return replace(outcome, findings=earlier + outcome.findings)
