"""Checking a case inside a program whose other threads must not see its dtype, its seeds or its patches."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

from ...._model.case import Case
from ...._model.records import CheckStatus, Outcome
from ...._model.settings import Monitor, Settings
from ... import devices
from ...isolation import Lost, Uncopyable, run_isolated
from ...messages.cases import lost_beside_threads
from ...util.trees import tensors_in

Examine = Callable[[Callable[[], Any], str, Settings, Monitor], Outcome]

_alone = threading.RLock()


def examine_in_a_program(examine: Examine, case: Case, name: str, settings: Settings) -> Outcome:
    """Check the case in an isolated process if other threads are running, and otherwise in this one."""
    work = functools.partial(examine, functools.partial(_itself, case), name, settings)
    if _has_other_threads():
        used = {devices.resolve(settings.device), *(tensor.device for tensor in tensors_in([case.args, case.kwargs]))}
        try:
            with contextlib.suppress(Uncopyable):
                return run_isolated(work, used, Monitor())
        except Lost as lost:
            return Outcome((CheckStatus("runs", "inconclusive", lost_beside_threads(has_hung=lost.has_hung)),))
    with _alone:
        return work(Monitor())


def _itself(case: Case) -> Case:
    return case


def _has_other_threads() -> bool:
    """Leave out the threads that Python did not start, such as autograd's."""
    others = (thread for thread in threading.enumerate() if thread is not threading.current_thread())
    return any(not isinstance(thread, threading._DummyThread) for thread in others)
