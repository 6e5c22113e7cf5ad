"""The one sampler of running code: which calls of each Function are checked, and what the checks have come to."""

import contextlib
import functools
import itertools
import time
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ..._model.functions import SECOND_BACKWARD, Excused, FunctionRecord, OutputUse, combined
from ..._model.records import CheckStatus
from ..._model.settings import Monitor, Settings
from ..._model.statuses import Among, merge
from ..call.isolating import Calls, Unrepeatable
from ..call.repeatable import Meter, Raised
from ..call.targets import Target
from ..checks import CHECKS
from ..checks.protocol import Context, Proviso, Waive
from ..checks.runner import CheckReport, run_checks
from ..compat import torch_private
from ..compat.bugs import OWN_CODE
from ..devices import is_foreign
from ..hooks.distributed import world_size
from ..messages.assumptions import UNREPEATABLE
from ..trace.facts import Callee, Sample
from ..trace.graph import node_of
from ..trace.schedule import CallKind, Schedule, kind_of
from ..util import source
from ..util.tensors import is_readable

# Work is counted and never timed. These give a second of it, roughly, on one core of a usual machine.
CALLS_PER_SECOND = 1500
OPS_PER_SECOND = 100_000
ELEMENTS_PER_SECOND = 50_000_000
LATE_WIDENING = 2.0  # once its work is used up, a Function is still checked at a size this far from all so far...
OVERDRAFT = 2.0  # ...until it has had this many times its share
MAX_MODES = 256  # of one Function, whose outputs are followed


@dataclass
class FunctionLog:
    """One Function or custom op that the program has called."""

    record: FunctionRecord
    meter: Meter
    schedule: Schedule = field(default_factory=Schedule)
    work: float = 0.0  # that its checks have taken, in nominal seconds
    uses: dict[str, OutputUse] = field(default_factory=dict)  # by mode
    calls: int = 0

    @property
    def is_closed(self) -> bool:
        """Whether it has failed, or has nothing left to check but what is waived."""
        return self.record.status is not None and self.record.status.status in ("fail", "skipped")

    def add(self, **shown: Any) -> None:
        """Add some fields of a record to what is known."""
        self.record = combined(self.record, FunctionRecord(self.record.name, "", 0, **shown))

    def current(self) -> FunctionRecord:
        return replace(self.record, uses=tuple(self.uses.values()), calls=self.calls, repeats=self.meter.calls)


class CallSampler:
    def __init__(self, settings: Settings, monitor: Monitor, allowance: float | None = None) -> None:
        """`allowance` is the work for each Function, in nominal seconds. With none, the schedule alone decides."""
        self.logs: dict[Hashable, FunctionLog] = {}
        self._settings, self._monitor, self._allowance = settings, monitor, allowance

    def log_of(self, callee: Callee) -> FunctionLog:
        if callee.identity not in self.logs:
            site = source.defined_at(callee.fn)
            record = FunctionRecord(callee.name, site.file if site else "", site.line if site else 0)
            self.logs[callee.identity] = FunctionLog(record, Meter(self._monitor))
        return self.logs[callee.identity]

    def is_due(self, log: FunctionLog, kind: CallKind, occasion: Hashable = None) -> bool:
        """Tell whether to check this call. The first half of an allowance goes to every new kind, in every test."""
        allowance = self._allowance
        if log.is_closed:
            return False
        if allowance is None:
            return log.schedule.is_due(kind)
        if log.work > allowance and not (
            log.work <= OVERDRAFT * allowance and log.schedule.widens(kind, LATE_WIDENING)
        ):
            return False
        occasion = occasion if log.work < allowance / 4 else None
        return log.schedule.is_due(kind, generous=log.work < allowance / 2, occasion=occasion)

    def follow(self, log: FunctionLog, kind: CallKind, outputs: Sequence[Tensor]) -> None:
        """Note how the program uses a call that has just returned these floating outputs, while that may matter."""
        node = next(filter(None, map(node_of, outputs)), None)
        if node is None or log.is_closed:
            return
        if not log.record.checked or any(finding.cause == SECOND_BACKWARD for finding in log.record.findings):
            node.register_prehook(functools.partial(_note_pass, log, itertools.count()))
        numbers = {i: output.output_nr for i, output in enumerate(outputs) if output.requires_grad}
        if len(numbers) < 2 or len(log.uses) > MAX_MODES:
            return
        mode = mode_of(kind)
        if mode not in log.uses or not numbers.keys() <= set(log.uses[mode].nonzero):
            node.register_prehook(functools.partial(_note_use, log, mode, numbers))

    def context(self, log: FunctionLog, target: Target, **settings: Any) -> Context:
        """Return the context for one more check of the Function, with a seed of its own."""
        seed = self.seed(log)
        return Context(target, Calls(target, seed), seed, assume=self._settings.assume, **settings)

    def seed(self, log: FunctionLog) -> int:
        return self._settings.seed + log.record.checked

    def check(self, log: FunctionLog, sample: Sample, context: Context, waive: Waive) -> CheckReport:
        """Apply the checks to an isolated call, and count their work."""
        run, calls, started = context.whole.run, log.meter.calls, time.perf_counter()
        report = run_checks(CHECKS, context, waive)
        elements = sum(tensor.numel() for tensor in (*run.subject.inputs, *run.evaluation.outputs))
        each = 1 / CALLS_PER_SECOND + len(run.trace.ops) / OPS_PER_SECOND + elements / ELEMENTS_PER_SECOND
        log.work += each * (log.meter.calls - calls)
        mode = mode_of(kind_of(sample.call, sample.args, sample.kwargs))
        known = {(excused.mode, excused.outputs) for excused in log.record.excused}
        excused = tuple(_excused(mode, one, waive) for one in report.provisos if (mode, one.outputs) not in known)
        log.add(excused=excused, seconds=time.perf_counter() - started)
        return report

    def record(self, log: FunctionLog, report: CheckReport) -> None:
        """Add one checked call to what is known of its Function."""
        status = overall(report.statuses)
        unresolved = int(status.status == "inconclusive")
        log.add(
            status=status, findings=tuple(report.findings), notes=tuple(report.notes), checked=1, unresolved=unresolved
        )


def mode_of(kind: CallKind) -> str:
    return repr(kind.switches)


def overall(statuses: Sequence[CheckStatus]) -> CheckStatus:
    """Return the status of a call: that of its gradient, unless some check has failed or is in doubt."""
    telling = (one for one in statuses if one.name == "gradient" or one.status in ("fail", "inconclusive"))
    return replace(merge(telling, Among.PARTS), name="gradient")


def not_repeatable(why: Unrepeatable) -> CheckReport:
    return in_doubt(UNREPEATABLE[why])


def in_doubt(reason: str) -> CheckReport:
    return CheckReport([CheckStatus("gradient", "inconclusive", reason)])


def has_other_ranks() -> bool:
    """Tell whether there are other ranks, which a collective that one rank repeats alone would leave waiting."""
    return world_size() > 1


def _excused(mode: str, proviso: Proviso, waive: Waive) -> Excused:
    """Explain the fault now, while the call can still be repeated."""
    finding = proviso.fault.finding
    with contextlib.suppress(Raised):
        finding = proviso.fault.explain() if proviso.fault.explain else finding
    return Excused(mode, proviso.outputs, proviso.declarations, proviso.is_declared, waive(finding))


def _note_pass(log: FunctionLog, passes: Iterator[int], upstream: Sequence[Tensor | None]) -> None:
    if next(passes):
        log.add(is_run_twice=True)


def _note_use(log: FunctionLog, mode: str, numbers: Mapping[int, int], upstream: Sequence[Tensor | None]) -> None:
    use = log.uses.get(mode, OutputUse(mode))
    with OWN_CODE, torch_private.untraced(), torch.no_grad():
        given = {i: gradient for i, number in numbers.items() if (gradient := upstream[number]) is not None}
        nonzero = {i for i, gradient in given.items() if i in use.nonzero or not _is_known_zero(gradient)}
    log.uses[mode] = OutputUse(mode, tuple({*use.sent, *given}), tuple({*use.nonzero, *nonzero}))


def _is_known_zero(gradient: Tensor) -> bool:
    """Look at its values only where that neither waits for another rank nor ends up in somebody's graph."""
    can_look = is_readable(gradient) and not is_foreign(gradient) and not torch_private.is_being_recorded()
    return can_look and not gradient.any()
