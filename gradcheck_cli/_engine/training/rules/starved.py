"""A parameter in an optimiser that a cut keeps from ever getting a gradient."""

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from ...checks.protocol import CheckResult, Fault, Found, Passed
from ...compat import torch_private
from ...messages.training import starved_parameters
from ...messages.untrained import under_no_grad_note
from ...sources.modules import parameter_name, parameter_names
from ...trace.facts import Cut
from ...util.source import Site
from ..events import AfterBackward, AfterStep, BeforeBackward, Event, OptimiserSeen
from ..watcher import Watcher
from .protocol import Rule

MAX_SUSPECTS = 256


@dataclass(eq=False)
class _Starving:
    """A parameter that has had no gradient yet."""

    bit: int
    cut: Cut | None = None  # between it and a loss
    state: tuple[int, int | None] | None = None  # its storage and the last write to that, at the last step


class StarvedParameters(Rule):
    name = "graph"
    each_round = (AfterBackward, AfterStep)

    def __init__(self, watcher: Watcher) -> None:
        super().__init__(watcher)
        self._known: dict[int, weakref.ref[Tensor]] = {}
        self._waiting: dict[int, _Starving] = {}
        self._learning = 0  # the bits of those that have had a gradient
        self._suspects: dict[_Starving, str] = {}  # with their names, since they may be gone by the end

    def on(self, event: Event) -> Iterable[Fault]:
        if isinstance(event, OptimiserSeen):
            for parameter in event.parameters:
                self._expect(parameter)
        elif self._waiting and isinstance(event, BeforeBackward) and event.call.accumulates:
            self._note_cuts(event.call.roots, event.call.graph.leaves)
        elif self._waiting and isinstance(event, AfterStep):
            self._stepped(event.parameters)
        elif isinstance(event, AfterBackward) and event.has_stepped:  # with no gradient, no hook steps its optimiser
            self._stepped([tensor for key in self._waiting if (tensor := self._known[key]()) is not None])
        return ()

    def _expect(self, parameter: Tensor) -> None:
        """Begin to wait for a parameter's first gradient, unless it is known already.

        A parameter that an earlier optimiser has trained may rest under a later one.
        """
        if (key := id(parameter)) not in self._known:
            self._known[key] = weakref.ref(parameter, lambda _: self._forget(key))
            self._waiting[key] = _Starving(self.watcher.parameters.bit(parameter))

    def _forget(self, key: int) -> None:
        del self._known[key]
        self._waiting.pop(key, None)

    def _note_cuts(self, losses: Sequence[Tensor], leaves: Sequence[Tensor]) -> None:
        lineages = [self.watcher.ledger.fact(loss).lineage for loss in losses]
        cuts = [
            cut for lineage in lineages for cut in (*lineage.cuts, lineage.ended) if cut and not cut.cause.by_design
        ]
        if not cuts:
            return
        copies = self._lasting_copies(leaves)
        cuts = [cut for cut in cuts if cut not in copies]
        for entry in [entry for entry in self._waiting.values() if entry.cut in copies]:
            entry.cut = None
            self._suspects.pop(entry, None)
        cuts.sort(key=lambda cut: cut.usage.straight_through)  # a gradient goes round those
        for entry in list(self._waiting.values()):
            entry.cut = next((cut for cut in cuts if cut.sources & entry.bit), entry.cut)

    def _lasting_copies(self, leaves: Sequence[Tensor]) -> set[Cut]:
        """Return the cuts by which these leaves were copied from parameters in an earlier round.

        The fault is then that nothing steps the copies.
        """
        ledger = self.watcher.ledger
        lineages = (ledger.fact(leaf).lineage for leaf in leaves if isinstance(leaf, nn.Parameter))
        return {cut for lineage in lineages for cut in lineage.cuts if cut.round < ledger.dependence.round}

    def _stepped(self, parameters: Sequence[Tensor]) -> None:
        names = None
        for tensor in parameters:
            if (entry := self._waiting.get(id(tensor))) is None:
                continue
            if tensor.grad is not None or self._was_written(entry, tensor):
                if tensor.grad is not None:
                    self._learning |= entry.bit
                del self._waiting[id(tensor)]
                self._suspects.pop(entry, None)
            elif (
                entry.cut
                and tensor.requires_grad
                and entry not in self._suspects
                and len(self._suspects) < MAX_SUSPECTS
            ):
                names = parameter_names() if names is None else names
                self._suspects[entry] = parameter_name(tensor, names)

    def _was_written(self, entry: _Starving, tensor: Tensor) -> bool:
        """Whether the script has written to a parameter since the last step.

        One that it updates by itself, as a moving average, is not waiting for a gradient.
        """
        write = self.watcher.ledger.writes.get(key := torch_private.storage_key(tensor))
        before, entry.state = entry.state, (key, write.serial if write else None)
        return before is not None and entry.state not in (before, (before[0], None))

    def finish(self) -> CheckResult:
        by_site: dict[Site | None, tuple[Cut, list[str]]] = {}
        for entry, name in self._suspects.items():
            assert entry.cut is not None
            by_site.setdefault(entry.cut.site, (entry.cut, []))[1].append(name)
        meant = [(cut, names) for cut, names in by_site.values() if self._may_be_frozen(cut)]
        passed = Passed(notes=tuple(under_no_grad_note(names, cut.cause.switch or cut.site) for cut, names in meant))
        faults = tuple(Fault(starved_parameters(*group)) for group in by_site.values() if group not in meant)
        return Found(faults, passed) if faults else passed

    def _may_be_frozen(self, cut: Cut) -> bool:
        """Whether a cut looks like a backbone or a teacher that is frozen on purpose.

        It is a block of no_grad, other parameters learn, and none of those lies behind it.
        """
        is_block = cut.cause.no_grad and cut.cause.via != "sample"
        return is_block and bool(self._learning) and not cut.sources & self._learning
