"""Every Triton kernel that the script launches compiles, stays inside its arguments, and does not race."""

from collections.abc import Iterator

from ...checks.kernels import MAX_ASSEMBLED, hazards, rejections
from ...checks.protocol import CheckResult, Fault, Found, Inconclusive, Passed
from ...devices.sim import Unsimulated
from ..events import AfterBackward, BeforeBackward, BeforeScale, Event
from .protocol import Rule


class Kernels(Rule):
    name = "kernels"
    codes = ("kernel-compile",)
    each_round = (BeforeScale, BeforeBackward, AfterBackward)
    _compiled = 0
    _doubt: Inconclusive | None = None

    @property
    def applies(self) -> bool:
        return bool(self.watcher.kernel_log.launches)

    def on(self, event: Event) -> Iterator[Fault]:
        return self._news()

    def _news(self) -> Iterator[Fault]:
        kernel_log = self.watcher.kernel_log
        if not kernel_log.launches:
            return
        launches, assembled = list(kernel_log.launches.values())[self._compiled :], MAX_ASSEMBLED - self._compiled
        self._compiled = len(kernel_log.launches)
        try:
            yield from map(Fault, rejections(launches, assembled, self.watcher.monitor.alive))
        except Unsimulated as error:
            self._doubt = Inconclusive(str(error))
        yield from map(Fault, hazards(kernel_log))
        for launch in kernel_log.launches.values():
            launch.hazards.clear()

    def finish(self) -> CheckResult:
        return Found(faults) if (faults := tuple(self._news())) else self._doubt or Passed()
