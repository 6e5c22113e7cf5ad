"""A term of the loss that depends on parameters, but was cut from the graph and so trains nothing."""

from collections.abc import Iterator

from ...checks.protocol import CheckResult, Fault, Passed
from ...messages.training import lost_term
from ..events import BeforeBackward, Event, TraceResumed
from .protocol import NO_BACKWARD, Rule


class LossTerms(Rule):
    name = "graph"
    codes = ("graph-cut",)
    _looked = _resumed = False

    def on(self, event: Event) -> Iterator[Fault]:
        self._resumed |= isinstance(event, TraceResumed)
        if not isinstance(event, BeforeBackward):
            return
        resumed, self._resumed = self._resumed, False
        self._looked, call = True, event.call
        if resumed:  # what is left from a skimmed round would pass for a value of this one
            return
        if not call.accumulates or call.has_upstream:  # then its roots are no sum of loss terms
            return
        terms = [term for root in call.roots for term in self.watcher.ledger.fact(root).lineage.terms]
        if not terms:
            return
        # The backward pass reaches the tensors behind these cuts anyway.
        reached = {note.detached for note in call.graph.notes.values() if note and note.detached}
        reported = set()
        for cut, added_at in terms:
            if cut not in reached and added_at not in reported and self.watcher.parameters.any_trainable(cut.sources):
                reported.add(added_at)
                others = [other for other in cut.usage.beside if self.watcher.parameters.any_trainable(other.sources)]
                yield Fault(lost_term([cut, *others], added_at))

    def finish(self) -> CheckResult:
        return Passed() if self._looked else NO_BACKWARD
