"""An index that has no dimensions only because `squeeze` met a single element."""

from collections.abc import Iterator

from ...checks.protocol import CheckResult, Fault, Passed
from ...messages.operands import index_finding
from ..events import AfterBackward, Event
from .protocol import Rule


class SqueezedIndices(Rule):
    name = "runs"
    each_round = (AfterBackward,)

    def on(self, event: Event) -> Iterator[Fault]:
        pending = self.watcher.doubtful_indices
        while pending and isinstance(event, AfterBackward):
            yield Fault(index_finding(*pending.popitem()[1], self.watcher))

    def finish(self) -> CheckResult:
        return Passed()
