"""Parameters that began alike on two ranks, and have come apart.

After a step, each rank leaves a few numbers of each parameter in the store, and looks for those of the next rank. It
never waits for them, since that rank may not be taking this step at all.
"""

import contextlib
import hashlib
import time
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...checks.protocol import CheckResult, Fault, Found, Passed, Skipped
from ...compat import torch_private
from ...hooks import distributed
from ...messages.replicas import Suspects, came_apart
from ...ranks.link import decode, encode
from ...ranks.view import REPLICA_TOLERANCE
from ...sources.modules import parameter_name, parameter_names
from ...sources.program.peers import POLL_SECONDS, Peers
from ...trace.facts import OPTIMISER_STEP
from ...util.precision import epsilon
from ...util.source import Site
from ...util.tensors import is_readable
from ..events import AfterBackward, AfterStep, BeforeBackward, BeforeRescale, BeforeStep, Event, GradientWritten
from ..watcher import Watcher
from .protocol import Rule

FIRST_STEPS, LATER_INTERVAL = 32, 16  # it compares after each of the first steps, and then at that interval
SAMPLES = 8  # elements of each tensor, beside its norm
MAX_PENDING = 64  # steps that another rank may be behind
LAST_WAIT_SECONDS = 2.0
ROUNDING_UNITS = 2  # in the last place, by which replicas in a coarse dtype may differ: one for each rank
TINY = 1e-30  # keeps elements that are all zero from dividing by zero


@dataclass
class _Roster:
    """What is kept of an optimiser's parameters, which may be gone by the time that the other rank's numbers come."""

    names: list[str]
    tolerance: Tensor
    declared: list[bool | None]  # whether each is a replica, if something says so
    replicas: Tensor | None = None  # known from the first comparison


@dataclass(frozen=True)
class _Step:
    key: str  # the same on both ranks
    number: int
    roster: _Roster
    prints: tuple[Tensor, ...]  # of the values before it, the gradients, and the values after it
    suspects: Suspects
    ranks: tuple[int, int]  # this one, and the one that it is compared with


class Replicas(Rule):
    name = "replicas"
    each_round = (BeforeBackward, AfterBackward, BeforeStep, AfterStep)

    def __init__(self, watcher: Watcher) -> None:
        super().__init__(watcher)
        self._hooks, self._peers = watcher.ranks, Peers()
        self._pending, self._posted = deque[_Step](maxlen=MAX_PENDING), deque[str]()
        self._rosters = weakref.WeakKeyDictionary[torch.optim.Optimizer, _Roster]()
        self._before: tuple[Tensor, ...] = ()
        self._suspects, self._gradients = Suspects(), frozenset[int]()
        self._place, self._launched = (0, 0), 0  # collectives so far and steps since the last; those before backward
        self._has_found = self._has_compared = False

    @property
    def applies(self) -> bool:
        return self._hooks.any_other

    def on(self, event: Event) -> Iterator[Fault]:
        if not self.applies or distributed.world_size() == 1:
            return
        if isinstance(event, BeforeBackward):
            self._launched = self._hooks.collectives.total()
        elif isinstance(event, AfterBackward):
            self._suspects = replace(self._suspects, backward=event.site, rescaled=None)
            leaves = event.call.graph.leaves if self.watcher.pace.is_whole else ()
            self._gradients = frozenset(torch_private.storage_key(p.grad) for p in leaves if p.grad is not None)
        elif isinstance(event, BeforeRescale | GradientWritten):
            if self._gradients & (event.storages if isinstance(event, BeforeRescale) else {event.storage}):
                self._suspects = replace(self._suspects, rescaled=event.site)
        elif isinstance(event, BeforeStep) and _is_due(event.step):
            self._before = _prints(event.parameters), _prints([p.grad for p in event.parameters])
            self._suspects = replace(self._suspects, written=self._last_write(event.parameters))
        elif isinstance(event, AfterStep):
            with contextlib.suppress(torch.distributed.DistError):  # the rank that held the store has gone
                self._post(event)
                if _is_due(event.step):
                    yield from self._compare()

    def _last_write(self, parameters: Sequence[Tensor]) -> Site | None:
        writes = (self.watcher.ledger.writes.get(torch_private.storage_key(p)) for p in parameters)
        return next((op.site for op in writes if op and op.name not in (OPTIMISER_STEP, "broadcast")), None)

    def _group(self, parameters: Sequence[Tensor]) -> tuple[int, ...]:
        held = set(map(id, parameters))
        for wrapper in self._hooks.wrappers:
            if any(id(parameter) in held for parameter in wrapper.parameters()):
                return tuple(torch.distributed.get_process_group_ranks(wrapper.process_group))
        return tuple(range(distributed.world_size()))

    def _post(self, event: AfterStep) -> None:
        """Leave this step's numbers for the previous rank, and queue them for comparison with the next one's.

        Steps are matched by the collectives so far, since ranks with uneven inputs take different numbers of steps.
        """
        hooks, rank, group = self._hooks, distributed.rank(), self._group(event.parameters)
        launched = hooks.collectives[group]
        self._place = launched, self._place[1] + 1 if launched == self._place[0] else 0
        if not _is_due(event.step):
            return
        shapes = hashlib.blake2b(str([tuple(p.shape) for p in event.parameters]).encode(), digest_size=8).hexdigest()
        key, prints = f"{shapes} {self._place}", (*self._before, _prints(event.parameters))
        if rank != group[0]:
            self._posted.append(f"{key} on {rank}")
            self._peers.store.set(self._posted[-1], encode(prints))
            if len(self._posted) > MAX_PENDING:
                self._peers.store.delete_key(self._posted.popleft())
        if rank != group[-1] and not self._has_found:
            peer, reduced = group[group.index(rank) + 1], hooks.collectives.total() > self._launched
            suspects = replace(
                self._suspects, reduced=reduced, bypassed=hooks.bypassed, unsynced=hooks.unsynced, step=event.site
            )
            self._pending.append(_Step(key, event.step, self._roster(event, peer), prints, suspects, (rank, peer)))
        hooks.bypassed = None

    def _compare(self) -> Iterator[Fault]:
        for step in list(self._pending):
            if not self._has_found and self._peers.store.check([key := f"{step.key} on {step.ranks[1]}"]):
                while self._pending.popleft() is not step:
                    pass
                yield from self._judge(step, decode(self._peers.store.get(key)))

    def _roster(self, event: AfterStep, peer: int) -> _Roster:
        if (roster := self._rosters.get(event.optimiser)) and len(roster.names) == len(event.parameters):
            return roster
        wrapped = {
            id(parameter): name not in wrapper.parameters_to_ignore
            for wrapper in self._hooks.wrappers
            for name, parameter in wrapper.module.named_parameters()
        }

        def declared(parameter: Tensor) -> bool | None:
            if distributed.is_dtensor(parameter):
                return distributed.is_replicated_on(parameter, peer)
            return False if getattr(parameter, "tensor_model_parallel", False) else wrapped.get(id(parameter))

        names = parameter_names()
        roster = self._rosters[event.optimiser] = _Roster(
            [parameter_name(parameter, names) for parameter in event.parameters],
            torch.tensor(
                [max(REPLICA_TOLERANCE, ROUNDING_UNITS * epsilon(p.dtype)) for p in event.parameters], device="cpu"
            ),
            list(map(declared, event.parameters)),
        )
        return roster

    def _judge(self, step: _Step, theirs: Sequence[Tensor]) -> Iterator[Fault]:
        roster = step.roster
        before, gradients, after = (_gaps(a, b) for a, b in zip(step.prints, theirs, strict=True))
        if roster.replicas is None:
            roster.replicas = self._replicas(step, before <= roster.tolerance)
            self._has_compared |= bool(roster.replicas.any())
        if apart := (roster.replicas & (after > roster.tolerance)).nonzero().flatten().tolist():
            self._has_found, first = True, apart[0]
            if before[first] > roster.tolerance[first]:
                when = "before"
            else:
                when = "gradient" if gradients[first] > REPLICA_TOLERANCE else "step"
            names = [roster.names[index] for index in apart]
            yield Fault(came_apart(names, step.number, step.ranks, float(after[first]), when, step.suspects))

    def _replicas(self, step: _Step, alike: Tensor) -> Tensor:
        """Return which parameters are meant to be equal on both ranks.

        To begin alike is not enough: so do shards that start at one constant, and so may the stages of a pipeline.
        """
        samples = step.prints[0][:, 1:]
        likely = ((samples != samples[:, :1]).any(1) | alike.all()) & (not self._hooks.in_pairs)
        pairs = zip(step.roster.declared, likely.tolist(), strict=True)
        return alike & torch.tensor([guess if known is None else known for known, guess in pairs], device="cpu")

    def finish(self) -> CheckResult:
        deadline, faults = time.monotonic() + LAST_WAIT_SECONDS, list[Fault]()
        with contextlib.suppress(torch.distributed.DistError):
            while self._pending and not self._has_found and time.monotonic() < deadline:
                faults += self._compare()
                time.sleep(POLL_SECONDS)
        if faults:
            return Found(tuple(faults))
        return Passed() if self._has_compared else Skipped("no parameter began alike on two ranks")


def _is_due(step: int) -> bool:
    return step < FIRST_STEPS or step % LATER_INTERVAL == 0


def _prints(tensors: Sequence[Tensor | None]) -> Tensor:
    """Summarise each tensor in a row that holds its norm and some of its elements."""
    rows = []
    with torch.no_grad():
        for tensor in tensors:
            local = None if tensor is None else distributed.local_shard(tensor)
            if local is None or not is_readable(local) or not local.numel():
                rows.append(torch.zeros(1 + SAMPLES, device="cpu"))
                continue
            flat = local.reshape(-1).abs() if local.is_complex() else local.reshape(-1)
            chosen = [index * (len(flat) - 1) // (SAMPLES - 1) for index in range(SAMPLES)]
            rows.append(torch.cat([flat.float().norm()[None], flat[chosen].float()]).cpu())
    return torch.stack(rows).float()


def _gaps(ours: Tensor, theirs: Tensor) -> Tensor:
    """Return how far apart each row of two summaries is, relative to its norm or to its elements.

    A NaN counts as no gap, since it is another rule's matter.
    """
    gaps, sizes = (ours - theirs).abs(), torch.maximum(ours.abs(), theirs.abs())
    return torch.maximum(
        gaps[:, 0] / sizes[:, 0], gaps[:, 1:].amax(1) / sizes[:, 1:].amax(1).clamp(min=TINY)
    ).nan_to_num(0)
