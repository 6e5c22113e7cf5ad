"""Checking a running program's hand-written derivatives on the values that they really receive."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from ...._model import waivers
from ...._model.records import CheckStatus, Finding
from ...._model.settings import Monitor, Settings
from ...call.repeatable import Meter
from ...call.targets import isolate
from ...checks.runner import CheckReport
from ...repro.calls import save_case
from ...repro.scripts import Script
from ...trace.calls import signature, take_sample
from ...trace.facts import Call, Sample
from ...trace.graph import BackwardPass
from ...trace.live import LiveTracer
from ...util.randomness import probe_generator
from ...util.trees import tensors_in
from ..history import History, check_part, gradient_status, has_other_ranks
from ..isolation import repeating
from ..modules import is_buffer
from ..schedule import Schedule, Turns
from .cancelling import Cancellations
from .delayed import DelayedGradients
from .peers import CallsOnRanks

MAX_SPARE_BYTES = 2**28  # between two backward passes, for the copies of calls that are not due
_UNREACHED = "no backward pass with finite gradients reached a sampled call"
_UNCOMPARED = (
    "{name} leaves a parameter's gradient to other code, and that could not be checked: it takes an optimiser's step, "
    "and a forward of torch ops"
)
_CAN_CANCEL = ("wrong-gradient", "backward-missing")


@dataclass
class _History(History):
    schedule: Schedule = field(default_factory=Schedule)
    turns: Turns = field(default_factory=Turns)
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
        self.meter = Meter(_KeepingStage(self._tracer.monitor))
        self._settings, self._report, self._script = settings, report, script
        self._waive = waive or (lambda finding: waivers.waive(finding, settings.ignore, None))
        self._histories: dict[Hashable, _History] = {}
        self._cancellations = Cancellations(self.meter, settings.seed)
        self.delayed = DelayedGradients(self.meter, self._found_at_step)
        self._on_ranks = CallsOnRanks()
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
        if history.final is not None:
            return None
        is_due = history.schedule.is_due((call.site, signature(call, args, floats=False)))  # schedules change those
        if has_other_ranks():
            turn, communicates = history.turns.next(), call.callee.identity in self._on_ranks.communicating
            wanted = turn or (is_due and not communicates)
            return replace(take_sample(call, args, kwargs, tracked), turn=turn) if wanted else None
        if is_due:
            return take_sample(call, args, kwargs, tracked)
        # The error of a call that is due may cancel against that of one that is not.
        owes = self.delayed.enabled and call.callee.identity in self.delayed.deferred
        if history.checked and not self._cancellations.any_seen and not owes:
            return None
        self._spare_bytes += sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(args, kwargs))
        if self._spare_bytes > MAX_SPARE_BYTES:
            return None
        return replace(take_sample(call, args, kwargs, tracked), spare=True)

    @contextlib.contextmanager
    def during(self, graph: BackwardPass) -> Iterator[None]:
        due = self._histories and any(note and note.sample and not note.sample.spare for note in graph.notes.values())
        is_alone = not has_other_ranks()  # both of these run other nodes again, and those may launch collectives
        with contextlib.ExitStack() as undo:
            if due and is_alone:
                undo.enter_context(self._cancellations.following(graph))
            if is_alone and self.delayed.enabled and graph.accumulates and (due or self.delayed.deferred):
                undo.enter_context(self.delayed.following(graph))
            yield

    def reached(self, samples: Sequence[Sample]) -> None:
        for sample in samples:
            history = self._histories[sample.call.callee.identity]
            if not sample.spare and history.final is None:
                self._check(sample, history)
        self._cancellations.forget_samples()
        self._spare_bytes = 0

    def _check(self, sample: Sample, history: _History) -> None:
        tally, deferred = self._examine(sample, self._settings.seed + history.checked)
        if tally is None:
            return
        present = [f for f in tally.findings if (f.code, f.evidence.get("input")) not in deferred]
        findings = [finding for finding in present if not self._cancels(sample, finding)]
        cancelled, latest = len(findings) < len(present), gradient_status(tally)
        if (cancelled or deferred) and latest.status == "skipped":  # no input was left to measure
            latest = CheckStatus("gradient", "pass")
        history.record(latest, findings)
        history.cancels |= cancelled
        self._found(sample, findings)

    def _found_at_step(self, sample: Sample, finding: Finding) -> None:
        finding, history = self._waive(finding), self._histories[sample.call.callee.identity]
        if history.final is not None and history.final.status == "fail":
            return
        failed = finding.severity == "error"
        history.final = CheckStatus(history.name, "fail") if failed else history.final
        history.waived |= not failed
        if finding.code == "backward-missing":
            self._found(sample, [finding])
        else:  # a saved call would lack the code that writes the gradient
            self._report(finding)

    def _found(self, sample: Sample, findings: Sequence[Finding]) -> None:
        can_save = sample.call.callee.identity not in self._on_ranks.communicating
        if (
            self._settings.save
            and self._script
            and can_save
            and any(finding.severity == "error" for finding in findings)
        ):
            self._saved.append(save_case(sample, self._script, self._settings.save))
        for finding in findings:
            self._report(finding)

    def _examine(self, sample: Sample, seed: int) -> tuple[CheckReport | None, set[tuple[str, str]]]:
        """The set has the code and the input of each finding that is left to the step."""
        deferred: set[tuple[str, str]] = set()

        def excuse(finding: Finding) -> Finding:
            """As after a waiver, the runner goes on to the inputs whose error does not cancel."""
            if self._cancels(sample, finding):
                return replace(finding, severity="waived")
            if self.delayed.defer(sample, finding, leaves.get(name := finding.evidence.get("input", ""))):
                deferred.add((finding.code, name))
                return replace(finding, severity="waived")
            return self._waive(finding)

        with repeating(sample, self.meter) as subject:
            if has_other_ranks():
                return self._on_ranks.check(sample, subject, seed, self._waive), deferred
            leaves = {slot.name: leaf for slot in subject.slots for leaf, copy in sample.leaves if copy is slot.tensor}
            part = isolate(sample, subject, probe_generator(seed, "isolate"), is_buffer)
            return check_part(part, seed, 1 + sample.twice, excuse), deferred

    def _cancels(self, sample: Sample, finding: Finding) -> bool:
        return finding.code in _CAN_CANCEL and self._cancellations.cancels(sample, finding.evidence.get("input", ""))

    def checks(self) -> list[CheckStatus]:
        """One for each Function and custom op that was called with gradients on."""
        return [self._status(identity, history) for identity, history in self._histories.items()]

    def _status(self, identity: Hashable, history: _History) -> CheckStatus:
        status, deferred = history.status(), self.delayed.deferred.get(identity)
        if status and status.status == "pass" and deferred and deferred.findings and not deferred.matches:
            return CheckStatus(history.name, "inconclusive", _UNCOMPARED.format(name=history.name))
        return status or CheckStatus(history.name, "skipped", _UNREACHED)

    def notes(self) -> Iterator[str]:
        yield from self._saved
        for identity, history in self._histories.items():
            if self._status(identity, history).status != "pass":
                continue
            if (deferred := self.delayed.deferred.get(identity)) and deferred.matches:
                yield f"{history.name} returns no gradient for a parameter, and what the step gets for it is right"
            if history.cancels:
                yield f"{history.name} is wrong by itself, but its error cancels before it reaches a parameter"
            if history.unresolved:
                yield f"{history.unresolved} of the {history.checked} checks of {history.name} were inconclusive"


class _KeepingStage(Monitor):
    """Keeps the script's step as the stage that a crash is reported in."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    def alive(self) -> None:
        self._monitor.alive()
