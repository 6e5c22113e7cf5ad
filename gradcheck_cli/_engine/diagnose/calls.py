"""Checking a script's hand-written derivatives on the values that they really receive."""

import contextlib
import io
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ..._records import Check, Finding
from ..._settings import Monitor, Settings
from ..._waivers import matches
from .. import devices
from ..checks import CHECKS, run_checks
from ..checks.context import Examination, call_subject, isolate, signature
from ..randomness import probe_generator
from ..subject import Meter
from ..trace import hooks
from ..trace.facts import Call
from .saving import save_case

_NAMES = ("mutation", "determinism", "layout", "shared-state", "gradient", "second-order")
_CHECKS = tuple(named for named in CHECKS if named[0] in _NAMES)
EAGER_SIGNATURES = 12  # new shapes are checked at once up to here, and then at growing intervals too
MAX_SIGNATURES = 256
GROWTH = 4  # each interval is a quarter of the calls so far


@dataclass
class _Schedule:
    count: int = 0
    due: int = 1

    def tick(self) -> bool:
        self.count += 1
        return self.count >= self.due

    def served(self) -> None:
        self.due = self.count + max(1, self.count // GROWTH)


@dataclass
class _History:
    """Of one Function or custom op."""

    calls: _Schedule = field(default_factory=_Schedule)
    new_shapes: _Schedule = field(default_factory=_Schedule)
    signatures: set[Any] = field(default_factory=set)
    checked: int = 0
    status: Check | None = None
    closed: bool = False  # it has drawn an error, and a second would say nothing new


class CallChecker:
    def __init__(self, settings: Settings, monitor: Monitor, script: str) -> None:
        self.meter = Meter(_Heartbeat(monitor))
        self.notes: list[str] = []
        self._settings, self._script = settings, script
        self._histories: dict[str, _History] = {}

    def wants(self, call: Call, args: Sequence[Any]) -> bool:
        history = self._histories.setdefault(call.name, _History())
        # A collective op that one rank repeats alone would hang the others.
        if history.closed or (
            torch.distributed.is_available()
            and torch.distributed.is_initialized()
            and torch.distributed.get_world_size() > 1
        ):
            return False
        due, key = history.calls.tick(), (call.site, signature(call, args))
        if key not in history.signatures:
            if history.new_shapes.tick() or history.new_shapes.count <= EAGER_SIGNATURES:
                history.new_shapes.served()
                due = True
            if len(history.signatures) < MAX_SIGNATURES:
                history.signatures.add(key)
        if due:
            history.calls.served()
        return due

    def check(self, calls: Sequence[Call]) -> list[Finding]:
        findings: list[Finding] = []
        for call in calls:
            history = self._histories[call.name]
            if not history.closed:
                with _undisturbed(call):
                    findings += self._check(call, history)
            call.copies = call.upstream = None
        return findings

    def _check(self, call: Call, history: _History) -> Iterator[Finding]:
        subject = call_subject(call, self.meter)
        try:
            part = isolate(call, subject, probe_generator(self._settings.seed, "isolate"))
            if part is None or not all(value.isfinite().any() for value in subject.inputs if value.numel()):
                history.status = history.status or Check(
                    call.name, "inconclusive", f"{call.name} cannot be called again by itself; write a case for it"
                )
                return
            seed = self._settings.seed + history.checked
            exam = Examination(part, Settings(seed=seed), None, self._settings.ignore, self._settings.order)
            reported = list(run_checks(exam, _CHECKS))
        finally:
            subject.random.restore()
        history.checked += 1
        findings = [item for item in reported if isinstance(item, Finding)]
        status = next(item for item in reported if isinstance(item, Check) and item.name == "gradient")
        errors = [finding for finding in findings if finding.severity == "error"]
        unwaived = [
            finding for finding in errors if not any(matches(waiver, finding, None) for waiver in self._settings.ignore)
        ]
        if unwaived or (errors and status.status != "pass"):
            history.closed, history.status = (
                True,
                Check(call.name, "fail") if unwaived else Check(call.name, "skipped", "its finding is waived"),
            )
        elif history.status is None or (
            status.status == "pass"
            and (history.status.status != "pass" or (status.sensitivity or 0) > (history.status.sensitivity or 0))
        ):
            history.status = Check(
                call.name,
                status.status,
                status.reason and f"for {call.name}, {status.reason}",
                status.dtype,
                status.sensitivity,
            )
        if unwaived and self._settings.save is not None:
            self.notes.append(save_case(call, self._script, self._settings.save, self._settings.order))
        yield from findings

    def checks(self) -> Iterator[Check]:
        for name, history in self._histories.items():
            if history.status is not None:
                yield history.status
            elif not history.calls.count:
                yield Check(
                    name,
                    "inconclusive",
                    f"{name} was not checked, since the script runs on several ranks; run it on one",
                )


class _Heartbeat(Monitor):
    """Keeps the script's step as the stage that a crash is reported in."""

    def __init__(self, monitor: Monitor) -> None:
        self.alive = monitor.alive  # type: ignore[method-assign]


@contextlib.contextmanager
def _undisturbed(call: Call) -> Iterator[None]:
    """The extra calls must leave no mark on the script: no output, and no change to the Function's class."""
    owner = getattr(call.fn, "__self__", None)
    attributes = (
        {name: value for name, value in vars(owner).items() if not name.startswith("_")}
        if isinstance(owner, type)
        else {}
    )
    with contextlib.ExitStack() as undo:
        for context in (
            hooks.deaf(),
            warnings.catch_warnings(),
            np.errstate(all="ignore"),
            contextlib.redirect_stdout(io.StringIO()),
            torch.autocast("cpu", enabled=False),
        ):
            undo.enter_context(context)
        if torch.cuda.is_initialized():
            undo.enter_context(torch.autocast("cuda", enabled=False))
            undo.enter_context(devices.without_tf32())
        warnings.simplefilter("ignore")
        yield
    for name, value in attributes.items():
        setattr(owner, name, value)
