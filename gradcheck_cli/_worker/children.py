"""Following the processes that a script starts to train in. Each keeps a log in a folder of the front's."""

import contextlib
import functools
import itertools
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from multiprocessing import reduction
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn

from .. import _engine
from .._model.ranks import GRACE_SECONDS
from .._model.records import Outcome
from .._model.settings import Settings
from .._wire import children, stacks
from .._wire.channel import Channel, Heartbeat
from .leaving import flush_files
from .monitor import ChannelMonitor

# Workers of a DataLoader, a pool or a manager are no part of the training.
_LEFT_ALONE = ("multiprocessing.pool", "multiprocessing.managers", "concurrent.", "torch.")
POLL_SECONDS = 0.02
_LAUNCHER = "torch.multiprocessing.spawn"


@dataclass(frozen=True)
class ChildPlan:
    folder: str
    script: str
    module: str | None
    settings: Settings
    monitor: ChannelMonitor | None  # the parent's, which only a forked child has
    heartbeat: Any  # a descriptor, or what multiprocessing makes of one

    def __reduce__(self) -> tuple[Any, ...]:
        return ChildPlan, (self.folder, self.script, self.module, self.settings, None, reduction.DupFd(self.heartbeat))


@contextlib.contextmanager
def following(plan: ChildPlan) -> Iterator[None]:
    """Watch each process that the script starts to train in, and end the run if one of them ends it."""
    start, join, numbers = BaseProcess.start, BaseProcess.join, itertools.count()
    followed: dict[BaseProcess, int] = {}
    started, pid = time.monotonic(), os.getpid()

    def starting(process: Any) -> None:
        target = process._target if type(process).run is BaseProcess.run else type(process)
        module = str(getattr(getattr(target, "func", target), "__module__", ""))
        if os.getpid() != pid or (module != _LAUNCHER and module.startswith(_LEFT_ALONE)):
            return start(process)
        timeout = plan.settings.timeout and max(plan.settings.timeout - (time.monotonic() - started), 1e-3)
        own, number = replace(plan, settings=replace(plan.settings, timeout=timeout)), next(numbers)
        with _engine.Patches() as patches:
            patches.replace(process, "run", functools.partial(_run, own, number, module == _LAUNCHER, process))
            start(process)
        followed[process] = number
        return None

    def joining(process: BaseProcess, timeout: float | None = None) -> None:
        join(process, timeout)
        if os.getpid() == pid and process in followed and process.exitcode is not None:
            children.writer(plan.folder, number := followed.pop(process)).send("ended", status=process.exitcode)
            if children.read(plan.folder, number).ends_the_run:
                _end(plan.folder, followed, join)
                _engine.stop_watching()

    with _engine.Patches() as patches:
        patches.replace(BaseProcess, "start", starting)
        patches.replace(BaseProcess, "join", joining)
        yield


def _end(folder: str, followed: dict[BaseProcess, int], join: Callable[..., None]) -> None:
    """End the other ranks. They get some time to end by themselves, and then leave their stacks."""
    deadline = time.monotonic() + GRACE_SECONDS
    for process, number in followed.items():
        if children.read(folder, number).rank is None:
            continue
        join(process, max(deadline - time.monotonic(), 0))
        if process.exitcode is None and process.pid:
            os.kill(process.pid, stacks.DUMP_AND_EXIT)
            join(process, GRACE_SECONDS)
        children.writer(folder, number).send("ended", status=process.exitcode)
    followed.clear()


def _run(plan: ChildPlan, number: int, is_rank: bool, process: BaseProcess) -> None:
    log = children.writer(plan.folder, number)
    log.send("started", pid=os.getpid())
    stacks.dump_on_exit(children.stack_descriptor(plan.folder, number))
    monitor = plan.monitor or ChannelMonitor(log, Heartbeat(plan.heartbeat.detach()))
    monitor.turn_to(log)
    if is_rank:
        monitor.joined(number)
    try:
        run, leave = functools.partial(type(process).run, process), functools.partial(_leave, plan.folder, number, log)
        outcome, error = _engine.watch_child(run, plan.script, plan.module, plan.settings, monitor, leave)
    except Exception:
        log.send("bug", text=traceback.format_exc())
        sys.exit(1)
    log.send("outcome", outcome=outcome)
    if error is not None:
        raise error


def _leave(folder: str, number: int, log: Channel, outcome: Outcome) -> NoReturn:
    """End a process that is stopped. The other ranks would take that for an error to handle, so they end first."""
    flush_files()
    log.send("outcome", outcome=outcome)
    deadline, is_rank = time.monotonic() + GRACE_SECONDS, children.read(folder, number).rank is not None
    while is_rank and (busy := _busy_ranks(folder)):
        if time.monotonic() > deadline:
            for pid in busy:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, stacks.DUMP_AND_EXIT)
            break
        time.sleep(POLL_SECONDS)
    os._exit(0)


def _busy_ranks(folder: str) -> list[int]:
    """Return the processes of the ranks that have no outcome yet."""
    return [
        child.pid for child in children.read_all(folder) if child.rank is not None and child.is_running and child.pid
    ]
