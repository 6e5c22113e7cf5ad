"""A loss or a gradient that turns NaN or Inf, other than by a GradScaler's overflow."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from ...checks.protocol import CheckResult, Fault, Inconclusive, Passed
from ...messages.kernels import from_kernel
from ...messages.nonfinite import nonfinite_finding
from ...sources.modules import parameter_name
from ...trace.finite import is_bad
from ..events import AfterBackward, BeforeBackward, BeforeScale, Event
from .protocol import NO_BACKWARD, Rule

# A GradScaler halves its scale at each overflow. One that is still there at this scale was never an overflow.
MIN_LOSS_SCALE = 2.0**-4


class NonFiniteRule(Rule):
    name = "finite"
    codes = ("non-finite",)
    halts = True
    _any_finite = False  # whether a backward pass has left only finite gradients
    _overflow: str | None = None  # what the first one under a scaler was

    def on(self, event: Event) -> Iterator[Fault]:
        if isinstance(event, BeforeScale):
            yield from self._in_losses(event.losses)
        elif isinstance(event, BeforeBackward) and event.call.accumulates and event.scaler is None:
            yield from self._in_losses(event.call.roots)
        elif isinstance(event, AfterBackward):
            yield from self._in_gradients(event)

    def _in_losses(self, losses: Sequence[Tensor]) -> Iterator[Fault]:
        ledger = self.watcher.ledger
        for loss in filter(is_bad, losses):
            origin = ledger.taints.of(loss)
            finding = nonfinite_finding(origin, "the loss", fallback=ledger.fact(loss).provenance.site)
            yield Fault(from_kernel(finding, origin, self.watcher.kernel_log))

    def _in_gradients(self, event: AfterBackward) -> Iterator[Fault]:
        if event.nonfinite is None:
            self._any_finite = True
            return
        overflows = event.scaler is not None and event.scaler.get_scale() >= MIN_LOSS_SCALE
        if overflows and self._overflow is not None:
            return
        leaf, origin = event.nonfinite
        name = parameter_name(leaf)
        finding = nonfinite_finding(origin, f"the gradient of {name}", fallback=event.site, names=(name,))
        if overflows:
            self._overflow = finding.message
        else:
            yield Fault(from_kernel(finding, origin, self.watcher.kernel_log))

    def finish(self) -> CheckResult:
        if self._any_finite:
            return Passed()
        if self._overflow is not None:
            return Inconclusive(f"the GradScaler skipped every step, since {self._overflow}; run more steps")
        return NO_BACKWARD
