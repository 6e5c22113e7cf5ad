"""Checking a running program's hand-written derivatives on the values that they really receive."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from ..._model import waivers
from ..._model.records import CheckStatus, Finding
from ..._model.settings import Monitor, Settings
from ..base.randomness import probe_generator
from ..base.trees import tensors_in
from ..checks.runner import Tally
from ..subject.parts import isolate
from ..subject.subject import Meter
from ..trace.calls import signature, take_sample
from ..trace.facts import Call, Sample
from ..trace.graph import BackwardPass
from .cancelling import Cancellations
from .history import History, check_part, gradient_status, has_other_ranks
from .isolation import repeating
from .modules import is_buffer
from .saving import save_case
from .schedule import Schedule
from .scripts import Script
from .tracer import LiveTracer

MAX_SPARE_BYTES = 2**28  # between two backward passes, for the copies of calls that are not due
_UNREACHED = "no backward pass with finite gradients reached a sampled call"
_CAN_CANCEL = ("wrong-gradient", "backward-missing")


@dataclass
class _History(History):
    schedule: Schedule = field(default_factory=Schedule)
    cancels: bool = False


class Sampler:
    """Inside `with sampler:`, some calls of each Function and custom op are checked once a backward has reached them.

    It may be entered again, inside itself or later, and goes on from where it was.
    """

    def __init__(
        self,
        settings: Settings,
        tracer: LiveTracer | None = None,
        *,
        report: Callable[[Finding], None],
        waive: Callable[[Finding], Finding] | None = None,
        script: Script | None = None,
    ) -> None:
        """`waive` replaces the waivers of `settings`. Calls are saved only if there is a `script` to import from."""
        self._tracer = tracer or LiveTracer(Monitor())
        self._tracer.listener = self
        self.meter = Meter(_Heartbeat(self._tracer.monitor))
        self._settings, self._report, self._script = settings, report, script
        self._waive = waive or (lambda finding: waivers.waive(finding, settings.ignore, None))
        self._histories: dict[Hashable, _History] = {}
        self._cancellations = Cancellations(self.meter, settings.seed)
        self._saved: list[str] = []
        self._spare_bytes = self._depth = 0
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> "Sampler":
        if not self._depth:
            self._undo.enter_context(self._tracer.active())
        self._depth += 1
        return self

    def __exit__(self, *error: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._undo.close()

    def take(
        self, call: Call, args: Sequence[Any], kwargs: Mapping[str, Any], tracked: Sequence[Tensor]
    ) -> Sample | None:
        if (history := self._histories.get(call.callee.identity)) is None:
            history = self._histories[call.callee.identity] = _History(call.name)
        if history.final is None and has_other_ranks():
            reason = f"{call.name} was not checked, since the script runs on several ranks; run it on one"
            history.final = CheckStatus(call.name, "inconclusive", reason)
        if history.final is not None:
            return None
        if history.schedule.is_due((call.site, signature(call, args, floats=False))):  # schedules change those
            return take_sample(call, args, kwargs, tracked)
        # The error of a call that is due may cancel against that of one that is not.
        if history.checked and not self._cancellations.any_seen:
            return None
        self._spare_bytes += sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(args, kwargs))
        if self._spare_bytes > MAX_SPARE_BYTES:
            return None
        return replace(take_sample(call, args, kwargs, tracked), spare=True)

    def during(self, graph: BackwardPass) -> contextlib.AbstractContextManager[None]:
        due = self._histories and any(note and note.sample and not note.sample.spare for note in graph.notes.values())
        return self._cancellations.following(graph) if due else contextlib.nullcontext()

    def reached(self, samples: Sequence[Sample]) -> None:
        for sample in samples:
            history = self._histories[sample.call.callee.identity]
            if not sample.spare and history.final is None:
                self._check(sample, history)
        self._cancellations.forget_samples()
        self._spare_bytes = 0

    def _check(self, sample: Sample, history: _History) -> None:
        tally = self._examine(sample, self._settings.seed + history.checked)
        findings = [finding for finding in tally.findings if not self._cancels(sample, finding)]
        cancelled, latest = len(findings) < len(tally.findings), gradient_status(tally)
        if cancelled and latest.status == "skipped":  # no input was left to measure
            latest = CheckStatus("gradient", "pass")
        history.record(latest, findings)
        history.cancels |= cancelled
        if self._settings.save and self._script and any(finding.severity == "error" for finding in findings):
            self._saved.append(save_case(sample, self._script, self._settings.save))
        for finding in findings:
            self._report(finding)

    def _examine(self, sample: Sample, seed: int) -> Tally:
        def excuse(finding: Finding) -> Finding:
            """As after a waiver, the runner goes on to the inputs whose error does not cancel."""
            return replace(finding, severity="waived") if self._cancels(sample, finding) else self._waive(finding)

        with repeating(sample, self.meter) as subject:
            part = isolate(sample, subject, probe_generator(seed, "isolate"), is_buffer)
            return check_part(part, seed, 1 + sample.twice, excuse)

    def _cancels(self, sample: Sample, finding: Finding) -> bool:
        return finding.code in _CAN_CANCEL and self._cancellations.cancels(sample, finding.evidence.get("input", ""))

    def checks(self) -> list[CheckStatus]:
        """One for each Function and custom op that was called with gradients on."""
        return [h.status() or CheckStatus(h.name, "skipped", _UNREACHED) for h in self._histories.values()]

    def notes(self) -> Iterator[str]:
        yield from self._saved
        for history in self._histories.values():
            if (status := history.status()) is None or status.status != "pass":
                continue
            if history.cancels:
                yield f"{history.name} is wrong by itself, but its error cancels before it reaches a parameter"
            if history.unresolved:
                yield f"{history.unresolved} of the {history.checked} checks of {history.name} were inconclusive"


class _Heartbeat(Monitor):
    """Keeps the script's step as the stage that a crash is reported in."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    def alive(self) -> None:
        self._monitor.alive()
