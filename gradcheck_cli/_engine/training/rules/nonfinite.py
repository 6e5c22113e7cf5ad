"""A loss or a gradient that turns NaN or Inf, other than by an overflow that loss scaling deals with."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor
from torch.amp import GradScaler

from ...._model.records import Finding
from ...checks.protocol import CheckResult, Fault, Found, Inconclusive, Passed
from ...messages.kernels import from_kernel
from ...messages.nonfinite import nonfinite_finding
from ...messages.training import stepped_on_overflow
from ...sources.modules import parameter_name
from ...trace.facts import NonFiniteOrigin
from ...trace.finite import all_finite, is_bad
from ...util import source
from ...util.source import Site
from ..events import AfterBackward, BeforeBackward, BeforeScale, Event, GradientsTaken
from ..scalers import constant_factors, has_float16, upstream_factors
from ..watcher import Watcher
from .protocol import NO_BACKWARD, REPEATS, Rule

# A GradScaler halves its scale at each overflow. One that is still there at this scale was never an overflow.
MIN_LOSS_SCALE = 2.0**-4
MIN_OWN_SCALE = 2.0**7  # a smaller factor is taken for the weight of a loss, until it is seen to back off
MAX_BACKOFF = 0.75  # of the scale, that is left after an overflow. A weight on a schedule falls more slowly
MAX_UNANSWERED = 64  # passes that overflow while the scale stays as it is: more than one step accumulates


class _Overflow(NamedTuple):
    """A gradient that is not finite, from a pass under loss scaling."""

    finding: Finding  # to report if it turns out to be no overflow
    scale: float
    scaler: GradScaler | None  # None if the program scales the loss itself
    route: int  # the same for passes that the program came to in the same way
    updates: int  # that the scalers had had
    was_returned: bool  # by `torch.autograd.grad`, so a later loss may be made from it


class NonFiniteRule(Rule):
    """Reports the first NaN or Inf. Under loss scaling it must reach a step, or not yield to a lower scale."""

    name = "finite"
    codes = ("non-finite",)
    halts = True
    each_round = (BeforeScale, BeforeBackward, AfterBackward, GradientsTaken)

    def __init__(self, watcher: Watcher) -> None:
        super().__init__(watcher)
        self._any_finite = False  # whether a pass or a step has had only finite gradients
        self._is_checked = False  # the gradients that the next step takes have been looked at
        self._in_grad: NonFiniteOrigin | None = None  # where a NaN or Inf began in the latest call of `grad`
        self._factors: list[Tensor] = []  # of the loss of the running pass, or of its upstream gradient
        self._route = 0  # by which the program came to that pass, where an overflow makes that matter
        self._min_own_scale = MIN_OWN_SCALE
        self._overflow: _Overflow | None = None  # the latest
        self._unanswered: list[_Overflow] = []  # those that only a lower scale would show to be overflows
        self._skipped: set[float] = set()  # the scales that have overflowed since the last step on finite gradients
        self._any_step = False  # on finite gradients

    def on(self, event: Event) -> Iterator[Fault]:
        if isinstance(event, BeforeScale):
            if not ((overflow := self._current_overflow()) and overflow.was_returned):
                yield from self._in_losses(event.losses)
        elif isinstance(event, BeforeBackward):
            self._is_checked, self._in_grad = False, None
            self._factors = constant_factors(event.call.roots) + upstream_factors(event.upstream)
            if event.call.accumulates and event.scaler is None and not self._current_overflow():
                yield from self._in_losses(event.call.roots)
        elif isinstance(event, AfterBackward):
            may_matter = self._unanswered or event.nonfinite or not event.call.accumulates
            self._route = source.route() if self._factors and may_matter else 0
            self._drop_answered()
            yield from self._after_backward(event) if event.call.accumulates else self._after_grad(event)
        elif isinstance(event, GradientsTaken):
            yield from self._at_step(event)

    def _current_overflow(self) -> _Overflow | None:
        """Return the overflow for which a GradScaler is going to skip the coming step."""
        overflow = self._overflow
        return overflow if overflow and overflow.scaler and overflow.updates == self.watcher.scalers.updates else None

    def _in_losses(self, losses: Sequence[Tensor]) -> Iterator[Fault]:
        ledger = self.watcher.ledger
        for loss in filter(is_bad, losses):
            if self._unanswered:  # that came first, and an update by hand may have applied it
                yield Fault(self._unanswered[0].finding)
                return
            origin = ledger.taints.of(loss)
            finding = nonfinite_finding(origin, "the loss", fallback=ledger.fact(loss).provenance.site)
            yield Fault(from_kernel(finding, origin, self.watcher.kernel_log))

    def _after_backward(self, event: AfterBackward) -> Iterator[Fault]:
        self._is_checked = True
        if event.nonfinite is None:
            self._any_finite = True
            if not self.watcher.parameters.any_optimiser:
                self._stepped()
        elif (overflow := self._current_overflow()) is None or overflow.scaler is not event.scaler:
            yield from self._judge(self._in_gradient(*event.nonfinite, event.site), event)

    def _after_grad(self, event: AfterBackward) -> Iterator[Fault]:
        """Look at what `torch.autograd.grad` returns if it is scaled. Otherwise the program may yet mask a NaN."""
        self._in_grad = next(iter(event.call.graph.incoming.values()), None)
        if event.scaler is None or all_finite(event.returned):
            self._any_finite = True
            return
        finding = nonfinite_finding(self._in_grad, "a gradient that grad() returns", fallback=event.site)
        yield from self._judge(finding, event)

    def _in_gradient(self, leaf: Tensor, origin: NonFiniteOrigin | None, fallback: Site | None) -> Finding:
        name = parameter_name(leaf)
        finding = nonfinite_finding(origin, f"the gradient of {name}", fallback=fallback, names=(name,))
        return from_kernel(finding, origin, self.watcher.kernel_log)

    def _judge(self, finding: Finding, event: AfterBackward) -> Iterator[Fault]:
        """Report a gradient that is not finite, unless it may be an overflow of loss scaling."""
        # A pass may carry on from a scaled one, as the second stage of a pipeline does.
        scaler = event.scaler or self.watcher.scalers.in_use
        scale = self._scale_of(scaler)
        may_overflow = scale >= MIN_LOSS_SCALE if scaler else scale >= self._min_own_scale and has_float16(event.call)
        if not may_overflow:
            yield Fault(finding)
            return
        updates = self.watcher.scalers.updates
        overflow = _Overflow(finding, scale, scaler, self._route, updates, was_returned=not event.call.accumulates)
        self._overflow = self._current_overflow() or overflow
        self._skipped.add(scale)
        if event.scaler is None:
            self._unanswered.append(overflow)
        if len(self._unanswered) > MAX_UNANSWERED:
            yield Fault(self._unanswered.pop(0).finding)

    def _scale_of(self, scaler: GradScaler | None) -> float:
        """Return a scaler's scale, or with None the largest factor of the latest loss, and 0 if it has none."""
        return scaler.get_scale() if scaler else max(map(float, self._factors), default=0.0)

    def _drop_answered(self) -> None:
        """Forget the overflows to which the program has answered with a lower scale."""
        waiting = [overflow for overflow in self._unanswered if not self._is_answered(overflow)]
        if len(waiting) < len(self._unanswered):
            self._min_own_scale = MIN_LOSS_SCALE
        self._unanswered = waiting

    def _is_answered(self, overflow: _Overflow) -> bool:
        if overflow.scaler is None and overflow.route != self._route:  # the latest loss is another one
            return False
        return 0 < self._scale_of(overflow.scaler) <= MAX_BACKOFF * overflow.scale

    def _at_step(self, event: GradientsTaken) -> Iterator[Fault]:
        """Look at the gradients of a step if they may have overflowed, or if no finished pass has made them."""
        if self.watcher.scalers.is_stepping:
            if not self._current_overflow():  # a fused optimiser is called anyway, and skips the step itself
                self._stepped()
        elif (self._is_checked and not self._skipped) or all_finite([p.grad for p in event.parameters]):
            self._stepped()
        else:
            yield Fault(self._in_step(next(p for p in event.parameters if is_bad(p.grad)), event.site))

    def _in_step(self, leaf: Tensor, step: Site | None) -> Finding:
        """Return the finding for a step that is about to take a gradient that is not finite."""
        if self._unanswered:
            return self._unanswered[-1].finding
        if self._skipped and (overflow := self._overflow):
            return stepped_on_overflow(overflow.finding, step) if overflow.scaler else overflow.finding
        assert leaf.grad is not None
        origin = self._in_grad or self.watcher.ledger.taints.of(leaf.grad)
        for graph in self.watcher.passes:  # the step is taken from a hook
            origin = next((found for reached, found in graph.nonfinite_leaves if reached is leaf), origin)
        return self._in_gradient(leaf, origin, step)

    def _stepped(self) -> None:
        self._any_step = True
        if not self._current_overflow():  # or another optimiser may still step on it
            self._skipped.clear()

    def finish(self) -> CheckResult:
        self._drop_answered()
        if self._unanswered:
            return Found.of(self._unanswered[0].finding)
        if self._overflow and self._skipped and (len(self._skipped) >= REPEATS or not self._any_step):
            which = "the last steps" if self._any_step else "every step"
            return Inconclusive(f"loss scaling skipped {which}, since {self._overflow.finding.message}; run more steps")
        return Passed() if self._any_finite else NO_BACKWARD
