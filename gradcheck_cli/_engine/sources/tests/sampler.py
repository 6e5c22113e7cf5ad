"""Checking hand-written calls at the moment that they are made, while their settings, mocks and closures still hold.

No backward pass has to reach a call, since it gets upstream gradients of ours.
"""

import contextlib
import functools
import time
import traceback
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ...._model import waivers
from ...._model.frames import Owner, owner_of
from ...._model.functions import FunctionRecord
from ...._model.records import CheckStatus, Finding, Outcome
from ...._model.settings import Settings
from ...call.repeatable import Meter, OutOfTime
from ...call.targets import isolate
from ...checks.runner import CheckReport
from ...compat import torch_private
from ...compat.bugs import surfacing
from ...trace.calls import autocast_on, callee_of, kept_on_context, signature, take_sample
from ...trace.facts import Call, Callee, Sample
from ...trace.graph import node_of
from ...trace.interceptor import CallInterceptor, PendingCall
from ...trace.ledger import Ledger
from ...util import source
from ...util.randomness import probe_generator
from ...util.source import Site
from ...util.tensors import is_inexact
from ...util.trees import named_leaves, tensors_in
from ..history import History, check_part, gradient_status, has_other_ranks
from ..isolation import lending, repeating, unobserved
from ..modules import is_buffer
from ..provisos import provisos
from ..roles import is_only_written, keeping_symmetry, symmetrises_as_torch_does, with_twins_tied
from ..schedule import Allowance

# However quick the program is, the checks may take this long in all, and this long for each Function.
FREE_SECONDS, OWN_SECONDS = 5.0, 2.0

_NOT_FINITE = "its calls had NaN or Inf among their values or gradients"
_SYMMETRIC = "a symmetric matrix among its inputs was moved in symmetric directions only"
_TWINS = "two of its inputs were equal, and backward is right only if they move together"
_AS_TORCH = "forward reads one triangle of a matrix that it assembles, and backward symmetrises as torch's own does"
_TOO_SLOW = CheckStatus(
    "gradient", "inconclusive", "a check ran out of time; raise --gradcheck-seconds, or test it on smaller inputs"
)


@dataclass
class _Function:
    """A Function or custom op that the program has called."""

    history: History
    defined: Site | None
    allowance: Allowance
    meter: Meter = field(default_factory=Meter)
    findings: dict[Hashable, Finding] = field(default_factory=dict)
    notes: dict[str, None] = field(default_factory=dict)
    test: str | None = None  # the first to reach it with gradients on
    calls: int = 0  # with gradients on
    is_searched: bool = False
    obstacle: str | None = None  # what last kept a call from being checked


class CallSampler:
    """Inside `with sampler:`, some calls of each Function and custom op are checked as soon as they have returned.

    It may be entered again, inside itself or later, and goes on from where it was. The `timeout` of its settings is
    for all the checks of one Function.
    """

    def __init__(self, settings: Settings) -> None:
        self.test = ""  # what the program is running now, for the report
        self.device = "cpu"  # or the last other one that a checked call ran on
        self.bug: str | None = None  # the traceback of our first error, which must not reach the program
        self._settings = settings
        self._functions: dict[Hashable, _Function] = {}
        self._depth, self._started = 0, time.perf_counter()
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> "CallSampler":
        if not self._depth:
            self._undo.enter_context(CallInterceptor(self._around).active())
        self._depth += 1
        return self

    def __exit__(self, *error: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._undo.close()

    def _around(self, heard: PendingCall, proceed: Callable[[], Any]) -> Any:
        """The program's own call comes first, so that it is the one to raise, to warn and to fill caches."""
        sample = self._guarded(self._take, heard)
        returned = proceed()
        if sample is not None:
            self._guarded(self._check, heard, sample, returned)
        return returned

    def _guarded(self, work: Callable[..., Any], *args: Any) -> Any:
        try:
            return work(*args)
        except Exception:
            self.bug = self.bug or traceback.format_exc()
            return None

    def _function(self, callee: Callee) -> _Function:
        if callee.identity not in self._functions:
            allowance = Allowance(self._settings.timeout or float("inf"))
            self._functions[callee.identity] = _Function(History(callee.name), source.defined_at(callee.fn), allowance)
        return self._functions[callee.identity]

    def _is_ahead_of_the_program(self) -> bool:
        """Whether the checks have taken longer than the program's own work so far."""
        spent = sum(function.allowance.spent for function in self._functions.values())
        return spent > max(FREE_SECONDS, time.perf_counter() - self._started - spent)

    def _take(self, heard: PendingCall) -> Sample | None:
        function = self._function(heard.callee)
        with torch_private.untraced():
            if not heard.is_differentiated or source.is_entered():  # there, `check` is at work on it
                return None
            function.calls += 1
            function.test = function.test or self.test
            if function.history.final is not None or function.allowance.is_spent:
                return None
            if function.allowance.spent > OWN_SECONDS and self._is_ahead_of_the_program():
                return None
            if obstacle := _obstacle(heard):
                function.obstacle = obstacle
                return None
            call = Call(heard.callee, source.here(), (), autocast=autocast_on(heard.tracked[0].device))
            if not function.allowance.is_due(_kind(call, heard), self.test, _size(heard)):
                return None
            self.device = next((str(t.device) for t in heard.tracked if t.is_cuda or t.is_mps), self.device)
            ledger = Ledger(lambda leaf: 0)
            facts = tuple(ledger.fact(arg) if isinstance(arg, Tensor) else None for arg in heard.args)
            return take_sample(replace(call, arguments=facts), heard.args, heard.kwargs, heard.tracked)

    def _check(self, heard: PendingCall, sample: Sample, returned: Any) -> None:
        function = self._functions[heard.callee.identity]
        with torch_private.untraced():
            outputs = [tensor for tensor in tensors_in([returned]) if is_inexact(tensor)]
            numbers = tuple(tensor.output_nr if tensor.requires_grad else None for tensor in outputs)
            node = next(filter(None, map(node_of, outputs)), None)
            call = replace(sample.call, backward=heard.backward, output_numbers=numbers, kept=kept_on_context(outputs))
        if node is None:
            function.obstacle = "none of its outputs is differentiable"
            return
        with function.allowance.spending() as seconds, surfacing(), unobserved():
            function.meter.deadline = time.monotonic() + seconds
            with lending(replace(sample, call=call), heard.args, heard.kwargs) as lent:
                try:
                    tally = self._examine(lent, node, function)
                except OutOfTime:
                    tally = CheckReport([_TOO_SLOW])
        if tally is None:
            function.obstacle = _NOT_FINITE
            return
        if time.monotonic() > function.meter.deadline and gradient_status(tally).status in ("inconclusive", "skipped"):
            function.allowance.outlasted_by(_size(heard))
            tally = replace(tally, statuses=[_TOO_SLOW])
        self._record(function, tally, self.test)
        # A call that passed only within a proviso has preconditions that its values do not show.
        is_plain = gradient_status(tally).status == "pass" and not tally.findings and not function.notes
        if is_plain and not function.is_searched and (outcome := self._search(replace(sample, call=call))):
            function.is_searched = True
            function.notes |= dict.fromkeys(outcome.notes)
            if outcome.findings:
                fails = any(finding.severity == "error" for finding in outcome.findings)
                status = CheckStatus("gradient", "fail") if fails else gradient_status(tally)
                self._record(function, CheckReport([status], list(outcome.findings)), self.test)

    def _search(self, sample: Sample) -> Outcome | None:
        """What a search around the call adds, if there was one. The search lies in a layer above this."""
        return None

    def _examine(self, sample: Sample, node: torch_private.Node, function: _Function) -> CheckReport | None:
        """Twin arguments, such as the two halves of a symmetric product, may have to stay equal."""
        tally = self._within_provisos(sample, node, function)
        tied = with_twins_tied(sample) if _fails(tally) else None
        if tied and (together := self._within_provisos(tied, node, function)) and not _fails(together):
            function.notes[_TWINS] = None
            return together
        return tally

    def _within_provisos(self, sample: Sample, node: torch_private.Node, function: _Function) -> CheckReport | None:
        seed = self._settings.seed + function.history.checked
        check = functools.partial(check_part, seed=seed, order=self._settings.order, waive=self._waive)
        with repeating(sample, function.meter) as subject:
            target = isolate(
                sample,
                subject,
                probe_generator(seed, "isolate"),
                lambda fact: is_only_written(subject, sample, fact) or is_buffer(fact),
            )
            if isinstance(target, str):
                return check(target)
            if not target.run.is_finite:
                return None
            tally = check(target := keeping_symmetry(target))
            if target.run.subject.symmetric:
                function.notes[_SYMMETRIC] = None
            if not _fails(tally):
                return tally
            if symmetrises_as_torch_does(target):
                function.notes[_AS_TORCH] = None
                others = [finding for finding in tally.findings if finding.code != "wrong-gradient"]
                return CheckReport([CheckStatus("gradient", "pass")], others)
            for proviso in provisos(target, seed):
                if not _fails(within := check(proviso.target)):
                    allows = {sample.call.output_numbers[index] or 0: test for index, test in proviso.allows.items()}
                    fail = functools.partial(self._record, function, tally, self.test)
                    node.register_prehook(functools.partial(self._guarded, _enforce, allows, fail))
                    function.notes[proviso.note] = None
                    return within
            return tally

    def _record(self, function: _Function, tally: CheckReport, test: str) -> None:
        if function.history.final is not None:
            return
        passed = function.history.checked - function.history.unresolved
        evidence = {"test": test, "calls that passed": passed} if passed else {"test": test}
        function.history.record(gradient_status(tally), tally.findings)
        for finding in tally.findings:
            named = replace(finding, evidence={**evidence, **finding.evidence})
            function.findings.setdefault((finding.code, finding.severity), named)

    def _waive(self, finding: Finding) -> Finding:
        return waivers.waive(finding, self._settings.ignore, None)

    def records(self) -> list[FunctionRecord]:
        """One for each Function and custom op that was called, and for each other one that the user's files define."""
        operators = (Callee(name, fn, name) for name, fn in torch_private.differentiable_operators().items())
        for callee in (*map(callee_of, torch_private.hand_written_functions()), *operators):
            if (site := source.defined_at(callee.fn)) and owner_of(site.file) is Owner.USER:
                self._function(callee)
        return [_as_record(function) for function in self._functions.values()]


def _fails(tally: CheckReport | None) -> bool:
    return tally is not None and gradient_status(tally).status == "fail"


def _enforce(
    allows: Mapping[int, Callable[[Tensor], bool]], fail: Callable[[], None], upstream: Sequence[Tensor | None]
) -> None:
    with torch_private.untraced(), torch.no_grad():
        given = [(test, gradient) for number, test in allows.items() if (gradient := upstream[number]) is not None]
        if not all(torch_private.is_transformed(gradient) or test(gradient) for test, gradient in given):
            fail()


def _obstacle(heard: PendingCall) -> str | None:
    if has_other_ranks():
        return "it was called on several ranks"
    if torch_private.is_compiled_region() or torch_private.is_being_recorded() or torch_private.is_profiling():
        return "it was called only while torch was compiling, tracing or counting ops"
    if torch_private.in_transform() or any(map(torch_private.is_transformed, tensors_in(heard.args, heard.kwargs))):
        return "it was called only inside vmap or another transform"
    return None


def _size(heard: PendingCall) -> int:
    with torch_private.untraced():
        return sum(tensor.numel() for tensor in heard.tracked)


def _kind(call: Call, heard: PendingCall) -> tuple[Any, ...]:
    """Equal for calls that most likely take the same path. A function or an object among the arguments chooses one."""
    values = (*heard.args, *heard.kwargs.values())
    others = (leaf for _, leaf in named_leaves(values) if not isinstance(leaf, Tensor))
    kinds = tuple(leaf if type(leaf) in (bool, int, str) else getattr(leaf, "__code__", type(leaf)) for leaf in others)
    return signature(call, values), kinds, call.autocast


def _as_record(function: _Function) -> FunctionRecord:
    history, site = function.history, function.defined
    status = history.status()
    if status is None and function.calls:
        status = CheckStatus(history.name, "inconclusive", function.obstacle or "each call with gradients on raised")
    return FunctionRecord(
        history.name,
        site.file if site else "",
        site.line if site else 0,
        status
        and replace(
            status, name="gradient", reason=status.reason and status.reason.removeprefix(f"for {history.name}, ")
        ),
        tuple(function.findings.values()),
        tuple(function.notes),
        function.test,
        function.calls,
        history.checked,
        history.unresolved,
        function.meter.calls,
        function.allowance.spent,
    )
