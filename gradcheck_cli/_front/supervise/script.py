"""`diagnose`: one script in one worker, with its own output live."""

import math
import os
import signal
import time
from dataclasses import replace

from ..._model.options import GIB, Limits, Options
from ..._model.paths import shown
from ..._model.records import Outcome, Result
from ..._model.verdicts import make_result
from ..._wire.messages import to_finding, to_outcome
from . import crashes
from .case_worker import unfinished
from .process import GRACE, TICK, InternalError, Interrupted, Worker, WorkerLost
from .signals import Signals

UNWIND_SECONDS = 5.0  # for an interrupted script to unwind, as it may be saving a checkpoint


def run_script(
    script: str, module: str | None, args: list[str], options: Options, signals: Signals, stdout: int
) -> tuple[Result, Worker, list[str]]:
    """The list holds the traceback of an error of our own, if one ended the run."""
    memory = options.max_memory and options.max_memory * GIB
    # The engine stops at the first step to end after the timeout. A loop that runs ops but never steps needs this.
    overall = options.timeout and 2 * options.timeout + UNWIND_SECONDS
    limits = Limits(options.timeout, memory, overall)
    worker = Worker(options.settings(options.timeout), limits, signals.stop, stdout=stdout)
    signals.workers = [worker]
    started, bugs = time.perf_counter(), []
    try:
        worker.start()
        started = time.perf_counter()
        outcome = _watch(worker, script, module, args, signals)
        seconds = time.perf_counter() - started
        _await_exit(worker, signals)
    except Interrupted:
        outcome = _with_streamed_findings(worker, unfinished("the run was interrupted"))
        seconds = time.perf_counter() - started
    except InternalError as error:
        bugs.append(str(error))
        outcome = _with_streamed_findings(worker, unfinished("gradcheck-cli itself failed on this script"))
        seconds = time.perf_counter() - started
    finally:
        worker.close()
    path = os.path.abspath(script)
    result = make_result(outcome, options, id=shown(path), file=path, name=os.path.basename(path), seconds=seconds)
    return result, worker, bugs


def _watch(worker: Worker, script: str, module: str | None, args: list[str], signals: Signals) -> Outcome:
    try:
        return to_outcome(worker.ask("watch", script=script, module=module, args=args)["outcome"])
    except WorkerLost as lost:
        return _with_streamed_findings(worker, crashes.outcome_of(lost, worker.limits, None))
    except Interrupted:
        worker.signal(signal.SIGINT)
    deadline = time.monotonic() + UNWIND_SECONDS
    while signals.count == 1 and time.monotonic() < deadline:
        try:
            return to_outcome(worker.answer(Limits())["outcome"])
        except Interrupted:
            continue
        except WorkerLost:
            break
    raise Interrupted


def _with_streamed_findings(worker: Worker, outcome: Outcome) -> Outcome:
    """Add what the script had reported before its worker was lost."""
    earlier = tuple(to_finding(message["finding"]) for message in worker.streamed)
    return replace(outcome, findings=earlier + outcome.findings)


def _await_exit(worker: Worker, signals: Signals) -> None:
    """The script's threads and exit handlers may still have work to do, such as writing logs."""
    deadline = time.monotonic() + max(worker.limits.timeout or math.inf, GRACE)
    while not signals.count and time.monotonic() < deadline and not worker.await_end(TICK):
        pass
    worker.await_end(GRACE)
