"""One case, from its function to its outcome. Others use `build_and_check` and `examiner`."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ...._model.case import Case
from ...._model.frames import Owner, owner_of
from ...._model.records import CheckStatus, Finding, Outcome
from ...._model.settings import Monitor, Settings
from ...._model.waivers import accept, is_used, unused_waiver
from ... import devices
from ...call.repeatable import Meter
from ...compat import torch_private
from ...compat.bugs import surfacing
from ...hooks import compiling, intercept
from ...messages.cases import too_deep
from ...trace.recorder import Recorder
from ...util import source
from ...util.randomness import RandomState, seed_all
from ...util.trees import TooDeep
from .examiner import Examined, Examiner
from .loading import Unusable, load_case

Sequel = Callable[[Examiner, Examined], Outcome]  # what more to do with a case once it has been checked


def build_and_check(
    build: Callable[[], Any],
    name: str | None,
    settings: Settings,
    monitor: Monitor,
    sequel: Sequel,
    examiner: Callable[..., Examiner] = Examiner,
) -> Outcome:
    """Build a case and check it. The caller's generators and tensors are left as they were."""
    device = devices.resolve(settings.device)
    backend, meter = (
        devices.backend_of(device),
        Meter(monitor, settings.timeout and time.monotonic() + settings.timeout),
    )
    with surfacing(), contextlib.ExitStack() as undo:
        undo.callback(intercept.install())
        undo.callback(RandomState(devices=[device, *devices.in_use()]).restore)
        for scope in (
            torch_private.keeping_pending_cuda_seed(),
            backend.scope(device),
            backend.exact_arithmetic(),
            np.errstate(all="ignore"),
            torch.inference_mode(False),
        ):
            undo.enter_context(scope)
        eager = undo.enter_context(compiling.eagerly())
        outcome = _examine(build, examiner(name, settings, meter, device), sequel)
    ran_eagerly = [compiling.NOTE] if eager.used and not settings.compile else []
    notes = (*outcome.notes, *ran_eagerly, *backend.notes, *backend.notes_on_checks)
    return replace(outcome, calls=meter.calls, notes=notes, needs_new_process=devices.any_is_broken())


def _examine(build: Callable[[], Any], examiner: Examiner, sequel: Sequel) -> Outcome:
    trace, device = Recorder(), examiner.device
    if examiner.settings.compile:
        compiling.require_backend(examiner.settings.compile)
    seed_all(examiner.settings.seed)
    examiner.meter.monitor.stage("load")
    try:
        case = load_case(build, trace, devices.backend_of(device))
        if case.skip is not None:
            return Outcome(skip=case.skip)
        with devices.backend_of(device).exact_arithmetic():  # building the case may have switched it off
            outcome = _with_own_waivers(sequel(examiner, examiner.check(case, trace)), case, examiner.name)
    except Unusable as unusable:
        if isinstance(unusable.reason, str):
            return Outcome(checks=(CheckStatus("load", "inconclusive", unusable.reason),))
        outcome = Outcome((CheckStatus("load", "fail"),), (unusable.reason,))
    except TooDeep as error:
        outcome = Outcome((CheckStatus("load", "fail"),), (too_deep(error),))
    return replace(outcome, findings=tuple(_with_own_line(finding, build) for finding in outcome.findings))


def _with_own_line(finding: Finding, build: Callable[[], Any]) -> Finding:
    """A finding about a library's code still needs a line of the user's, for an annotation to land on."""
    if any(owner_of(place.file) is Owner.USER for place in finding.locations):
        return finding
    own = source.locations([(source.returns_at(build), "the case is returned here")])
    return replace(finding, locations=(*finding.locations[:2], *own))


def _with_own_waivers(outcome: Outcome, case: Case, name: str | None) -> Outcome:
    """Accept the doubts that the case itself waives, and warn of its waivers that a complete check had no use for."""
    is_complete = all(status.status in ("pass", "skipped") for status in outcome.checks)
    outcome = replace(outcome, checks=tuple(accept(status, case.ignore, name) for status in outcome.checks))
    if not is_complete:
        return outcome
    unused = [waiver for waiver in case.ignore if not is_used(waiver, outcome, name)]
    return replace(outcome, findings=(*outcome.findings, *map(unused_waiver, unused)))
