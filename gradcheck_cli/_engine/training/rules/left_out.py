"""A tensor that gets gradients and never changes, where something shows that it was meant to be trained."""

import itertools
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor, nn
from torch.optim.optimizer import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from ...checks.protocol import CheckResult, Fault, Found, Passed
from ...compat import torch_nodes, torch_private
from ...messages.untrained import Why, left_out, left_out_note
from ...sources.modules import parameter_name
from ...trace.dependence import sources_of
from ...trace.facts import Op, site_of
from ...trace.live import BackwardCall
from ...util.source import Site
from ..events import AfterBackward, Event, GradientsTaken, OptimiserSeen, ParameterMade, RequiresGradSet
from ..gradients import Accumulation, are_empty, is_freed, sizes
from ..homes import Home, find_homes
from ..parameters import parameters_of
from ..watcher import Watcher
from .protocol import REPEATS, OptimiserRule

MAX_SEARCHES = 8  # of all live modules, each of which takes a while


class _Moment(NamedTuple):
    serial: int
    site: Site | None


@dataclass(eq=False)
class _Suspect:
    value: tuple[int, float | None]  # its version and size
    use: Site | None
    deposit: Accumulation  # the latest that reached it
    follows_trained: bool  # its layer's input depends on parameters of an optimiser
    steps: set[int] = field(default_factory=set)  # the first few at which it got a gradient
    missed: int = 0  # the steps that had nothing, straight after a pass that reached it
    missed_by: _Moment | None = None  # when the optimiser of those steps was built
    cleared: bool = False  # it has changed, or joined an optimiser


class _LeftOut(NamedTuple):
    name: str
    why: Why | None  # None if it may well be meant
    made: Site | None
    optimiser: Site | None
    tensor: weakref.ref[Tensor]
    in_module: bool = False  # so `name` is its path there, and no mere description


class LeftOut(OptimiserRule):
    def __init__(self, watcher: Watcher) -> None:
        super().__init__(watcher)
        self._serials, self._searches = itertools.count(), 0
        self._suspects, self._reached = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._made, self._frozen, self._thawed = (WeakIdKeyDictionary() for _ in range(3))  # the latest moment of each
        self._built: weakref.WeakKeyDictionary[Optimizer, _Moment] = weakref.WeakKeyDictionary()
        self._verdicts: dict[_Suspect, _LeftOut] = {}
        self._newborn: list[tuple[_Moment, _Suspect, weakref.ref[Tensor]]] = []  # made since the last step
        self._last_step: int | None = None  # its serial
        self._rebuilt: Counter[Site | None] = Counter()  # the steps at which a line made parameters, used them once
        self._rebuilt_verdicts: dict[Site | None, tuple[_Suspect, _LeftOut]] = {}
        self._optimisers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        # The latest loss owes nothing to any optimiser's parameters, not even across a cut.
        self._misses_optimisers = False

    def on(self, event: Event) -> Iterable[Fault]:
        if isinstance(event, OptimiserSeen):
            self._optimisers.add(event.optimiser)
            if event.built:
                self._built.setdefault(event.optimiser, self._now(event))
            for suspect in filter(None, map(self._suspects.get, event.parameters)):
                suspect.cleared = True
        elif isinstance(event, ParameterMade):
            self._made[event.parameter] = self._now(event)
        elif isinstance(event, RequiresGradSet):
            (self._thawed if event.thawed else self._frozen)[event.parameter] = self._now(event)
            if event.thawed:
                self.watcher.pace.meet("a thaw", event.site, 0)
        elif isinstance(event, AfterBackward) and event.call.accumulates:
            self._note(event.call, event.step)
        elif isinstance(event, GradientsTaken):
            self._step(event)
        return ()

    def _now(self, event: Event) -> _Moment:
        return _Moment(next(self._serials), event.site)

    def _trained(self) -> set[int]:
        return {id(parameter) for optimiser in self._optimisers for parameter in parameters_of(optimiser)}

    def _is_cut(self, call: BackwardCall, leaves: Sequence[Tensor]) -> bool:
        """Whether a cut before this loss keeps a parameter from ever getting a gradient.

        To have been copied once is no cut.
        """
        fact = self.watcher.ledger.fact
        copied = sources_of(fact(leaf) for leaf in leaves if isinstance(leaf, nn.Parameter))
        reached = sources_of(map(fact, self._reached.keys()))
        return self.watcher.parameters.any_trainable(sources_of(map(fact, call.roots)) & ~copied & ~reached)

    def _is_twin(self, leaves: Sequence[Tensor]) -> bool:
        """Whether an optimiser holds a copy of the network that got the gradients, such as its target network."""
        shapes = sorted(leaf.shape for leaf in leaves if isinstance(leaf, nn.Parameter))
        return any(shapes == sorted(p.shape for p in parameters_of(optimiser)) for optimiser in self._optimisers)

    def _note(self, call: BackwardCall, step: int) -> None:
        """Record the leaves outside every optimiser to which a backward pass has given a gradient."""
        deposit = self.watcher.gradients.latest
        assert deposit is not None
        trained, leaves = self._trained(), call.graph.all_leaves()
        self._misses_optimisers = trained.isdisjoint(map(id, leaves)) and (
            self._is_twin(leaves) or not self._is_cut(call, leaves)
        )
        found: list[tuple[Tensor, Op | None]] = []
        for leaf, use in _leaves_with_uses(call):
            if id(leaf) in trained:
                self._reached[leaf] = True
            elif is_freed(leaf):  # it is a gathered copy of parameters that are trained in shards
                continue
            elif self.watcher.gradients.of(leaf) and not (leaf in self._suspects and self._suspects[leaf].cleared):
                found.append((leaf, use))
        for (leaf, use), value in zip(found, _values([leaf for leaf, _ in found]), strict=True):
            if leaf not in self._suspects:
                self._add_suspect(leaf, _Suspect(value, site_of(use), deposit, self._follows_trained(use)))
            suspect = self._suspects[leaf]
            suspect.cleared, suspect.deposit = suspect.cleared or value != suspect.value, deposit
            if len(suspect.steps) < REPEATS:
                suspect.steps.add(step)

    def _follows_trained(self, use: Op | None) -> bool:
        inputs = (info for info in use.operands if info.provenance.name != "parameter") if use else ()
        return self.watcher.parameters.any_trainable(sources_of(inputs))

    def _add_suspect(self, leaf: Tensor, suspect: _Suspect) -> None:
        self._suspects[leaf] = suspect
        made = self._made.get(leaf)
        if made and self._last_step is not None and made.serial > self._last_step:
            self._newborn.append((made, suspect, weakref.ref(leaf)))

    def _step(self, event: GradientsTaken) -> None:
        self._count_rebuilt(event)
        latest = self.watcher.gradients.latest
        if self._misses_optimisers and are_empty(event.parameters):
            for leaf, suspect in self._suspects.items():
                if suspect.deposit is latest and isinstance(leaf, nn.Parameter):
                    suspect.missed, suspect.missed_by = suspect.missed + 1, self._built.get(event.optimiser)
        ripe = [
            (leaf, suspect)
            for leaf, suspect in self._suspects.items()
            if len(suspect.steps) == REPEATS and not suspect.cleared and suspect not in self._verdicts
        ]
        if ripe and self._searches < MAX_SEARCHES:
            self._searches += 1
            homes = find_homes(self._trained())
            for leaf, suspect in ripe:
                self._verdicts[suspect] = self._judge(leaf, homes, event.optimiser)

    def _count_rebuilt(self, event: GradientsTaken) -> None:
        """Count, for each line, the steps before which it made parameters that were used and then left alone.

        A layer that forward builds is like that. A copy for an inner loop is not, since it is read or changed.
        """
        newborn, self._newborn, self._last_step = self._newborn, [], next(self._serials)
        alive = [(made, suspect, leaf) for made, suspect, reference in newborn if (leaf := reference()) is not None]
        changed = {
            suspect
            for (_, suspect, _), value in zip(alive, _values([leaf for *_, leaf in alive]), strict=True)
            if value != suspect.value
        }
        idle = {
            made.site: (suspect, reference)
            for made, suspect, reference in newborn
            if not (suspect.cleared or suspect in changed or suspect.deposit.read_elsewhere)
        }
        self._rebuilt.update(idle.keys())
        for site, (suspect, reference) in idle.items():
            if self._rebuilt[site] == REPEATS:
                built = self._built.get(event.optimiser, _Moment(0, None))
                verdict = _LeftOut("a parameter", Why.REBUILT, site, built.site, reference)
                self._rebuilt_verdicts[site] = suspect, verdict

    def _judge(self, leaf: Tensor, homes: dict[int, Home], stepping: Optimizer) -> _LeftOut:
        """Decide whether something shows that the leaf was meant to be trained, and by which optimiser."""
        home = homes.get(id(leaf))
        optimiser = self._optimiser_of(home) or stepping
        why = self._why_by_home(leaf, home)
        if why is None and home and home.model and home.kind == "parameter" and not home.resting:
            why = self._why_by_optimiser(leaf, optimiser, home)
            why = why or (Why.AFTER_TRAINED if self._suspects[leaf].follows_trained else None)
        elif why is None and home and self._suspects[leaf].follows_trained and _is_untrained(leaf, home):
            trains_a_model = any(one.model for one in homes.values())  # and not an image, through a fixed network
            why = Why.AFTER_TRAINED if trains_a_model else None
        built, made = self._built.get(optimiser), (self._thawed if why is Why.THAWED else self._made).get(leaf)
        site = made.site if made else self.watcher.ledger.fact(leaf).provenance.site
        name = home.name if home else parameter_name(leaf, {})
        return _LeftOut(name, why, site, built and built.site, weakref.ref(leaf), in_module=home is not None)

    def _optimiser_of(self, home: Home | None) -> Optimizer | None:
        """Return the latest optimiser that holds a parameter of the model in which a tensor lives."""
        if home is None:
            return None
        holders = [one for one in self._built if not home.model.isdisjoint(map(id, parameters_of(one)))]
        return max(holders, key=lambda one: self._built[one].serial, default=None)

    def _why_by_optimiser(self, leaf: Tensor, optimiser: Optimizer, home: Home) -> Why | None:
        """Return how the optimiser of a model came to miss this parameter of it, if that looks like an accident."""
        built, made, thawed = self._built.get(optimiser), self._made.get(leaf), self._thawed.get(leaf)
        if built and made and made.serial > built.serial:
            return Why.LATE
        # One that was frozen only for a while, as for an attack, is just put back as it was.
        if built and thawed and thawed.serial > built.serial > self._frozen.get(leaf, _Moment(-1, None)).serial:
            return Why.THAWED
        if self._has_orphan_like(leaf, optimiser, home):
            return Why.ORPHANS
        if home.has_trained_sibling and not all(group["params"] for group in optimiser.param_groups):
            return Why.EMPTY_GROUP
        return None

    def _why_by_home(self, leaf: Tensor, home: Home | None) -> Why | None:
        """Return why `parameters()` does not find the leaf, if the place where it lives looks like an accident."""
        is_parameter = isinstance(leaf, nn.Parameter)
        if not is_parameter and (leaf in self.watcher.coordinates or self._is_read(leaf)):
            return None  # an input that is differentiated, as in a physics-informed network
        if home is None:
            return Why.LOOSE if is_parameter or leaf.numel() == 1 else None
        # A loss network has parameters that nobody trains, but no plain tensor that asks for a gradient.
        if home.resting or (not home.model and (is_parameter or home.kind == "buffer")):
            return None
        return {"buffer": Why.BUFFER, "container": Why.CONTAINER, "attribute": Why.ATTRIBUTE}.get(home.kind)

    def _is_read(self, leaf: Tensor) -> bool:
        return leaf in self.watcher.gradients.read

    def _has_orphan_like(self, leaf: Tensor, optimiser: Optimizer, home: Home) -> bool:
        """Whether the optimiser holds a parameter of the same shape that the model has lost, and no pass reaches."""
        model = home.model
        return any(
            other.shape == leaf.shape and other.requires_grad and id(other) not in model and other not in self._reached
            for other in parameters_of(optimiser)
        )

    def finish(self) -> CheckResult:
        groups: dict[tuple[Why, Site | None], list[tuple[_Suspect, _LeftOut]]] = defaultdict(list)
        plausible = []
        for suspect, verdict in (*self._verdicts.items(), *self._rebuilt_verdicts.values()):
            leaf = verdict.tensor()
            if suspect.cleared or (leaf is not None and _values([leaf]) != [suspect.value]):
                continue
            if suspect.missed >= REPEATS - 1 and verdict.why in (None, Why.LOOSE, Why.AFTER_TRAINED):
                verdict = verdict._replace(why=Why.ORPHANS, optimiser=suspect.missed_by and suspect.missed_by.site)
            if verdict.why is not None:
                place = verdict.optimiser if verdict.why.is_about_optimiser else verdict.made
                groups[verdict.why, place].append((suspect, verdict))
            elif verdict.in_module:
                plausible.append(verdict.name)
        findings = []
        for (why, _), group in groups.items():
            suspect, first = min(group, key=lambda pair: _order(pair[1].name))
            names = sorted((verdict.name for _, verdict in group), key=_order)
            findings.append(Fault(left_out(names, why, first.made, first.optimiser, suspect.use)))
        passed = Passed(notes=(left_out_note(sorted(plausible, key=_order)),) if plausible else ())
        return Found(tuple(findings), passed) if findings else passed


def _is_untrained(leaf: Tensor, home: Home) -> bool:
    """Whether a parameter of a separate network is as it was initialised. A fixed network gets loaded or copied."""
    return home.kind == "parameter" and home.is_training and torch_private.version(leaf) == 1


def _leaves_with_uses(call: BackwardCall) -> Iterator[tuple[Tensor, Op | None]]:
    """Yield each leaf that a backward pass reached, with an op that used it."""
    for graph in (call.graph, *call.graph.inner):
        for child, node in graph.consumers.items():
            if type(child) is torch_nodes.LEAF_NODE:
                yield child.variable, graph.op(node)


def _order(name: str) -> str:
    """Return a key that sorts a layer's weight before its bias."""
    return name.removesuffix("weight")


def _values(leaves: Sequence[Tensor]) -> list[tuple[int, float | None]]:
    """Return each leaf's version and size, which together show a change. A write through `.data` keeps the version."""
    return list(zip(map(torch_private.version, leaves), sizes(leaves), strict=True))
