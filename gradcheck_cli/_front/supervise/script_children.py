"""The processes that a script has started to train in, as ranks of its one outcome."""

import signal
import time
from contextlib import suppress
from dataclasses import replace

import psutil

from ..._model.options import Limits
from ..._model.ranks import joined, merged
from ..._model.records import Outcome
from ..._wire import children, stacks
from . import crashes
from .case_worker import unfinished
from .process import GRACE, TICK, WorkerLost


def end_with_stacks(folder: str) -> None:
    """Make the script's ranks that still run write their stacks and exit, and wait until they have."""
    running = [child for child in children.read_all(folder) if child.rank is not None and child.is_running]
    processes = []
    for child in running:
        with suppress(psutil.Error):
            (process := psutil.Process(child.pid)).send_signal(stacks.DUMP_AND_EXIT)
            processes.append(process)
    deadline = time.monotonic() + GRACE
    for process in processes:
        with suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(TICK)


def with_children(own: Outcome, folder: str, limits: Limits, bugs: list[str], timed_out: bool) -> Outcome:
    """Combine a script's `own` outcome with those of the processes that it started to train in.

    A script that has not trained itself is no rank, and adds only what else went wrong in it.
    """
    outcomes: dict[int, Outcome] = {}
    for child in children.read_all(folder):
        if child.bug:
            bugs.append(child.bug)
        if child.rank is not None:
            outcomes[child.rank] = joined(outcomes.get(child.rank, Outcome()), _outcome_of(child, limits, timed_out))
    if not outcomes:
        return own
    if children.has_trained(own):
        free_rank = min(set(range(len(outcomes) + 1)) - outcomes.keys())
        return merged({free_rank: own, **outcomes})
    outcome = merged(outcomes)
    is_explained = any(finding.code == "timeout" for finding in outcome.findings)
    findings = tuple(finding for finding in own.findings if not (finding.code == "timeout" and is_explained))
    return joined(outcome, Outcome(tuple(check for check in own.checks if check.name != "backward"), findings))


def _outcome_of(child: children.Child, limits: Limits, timed_out: bool) -> Outcome:
    if child.outcome is not None:
        return child.outcome
    if child.bug:
        outcome = replace(unfinished("gradcheck-cli itself failed on this script"), broke_off=True)
    elif child.status == -signal.SIGTERM or (child.status is None and not timed_out):
        outcome = unfinished(f"rank {child.rank} was ended before it had finished")
    else:
        lost = WorkerLost("crash", "", child.stack, -stacks.DUMP_AND_EXIT if child.status is None else child.status)
        outcome = crashes.outcome_on_rank(lost, limits, None, timed_out=timed_out)
    return replace(outcome, findings=child.found + outcome.findings)
