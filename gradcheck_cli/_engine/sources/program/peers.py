"""Checking a running program's calls when it has other ranks, which may or may not come to the same call."""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from ...call.isolating import Unrepeatable
from ...call.repeatable import Meter, RepeatableCall
from ...checks.protocol import Context
from ...checks.runner import run_checks
from ...hooks import distributed
from ...messages import functions as words
from ...messages.assumptions import UNREPEATABLE
from ...ranks.blame import Reached
from ...ranks.calls import DistributedCall, isolate_together
from ...ranks.checks import RankCalls, RankChecks
from ...ranks.dtensors import Holders
from ...ranks.link import Link
from ...trace.schedule import Turns
from ...util.trees import named_leaves
from ..jobs import CheckedCall, Job, leaves_a_gradient_to_others
from ..modules import is_buffer
from ..repeating import repeating
from ..sampler import CallSampler, FunctionLog

PATIENCE_SECONDS = 20.0  # for the other ranks, which have just been through the same backward pass
POLL_SECONDS = 0.002
MAX_MISSES = 2  # in a row, after which nobody waits for that Function again
MAX_ELEMENTS = 2**24  # of all ranks' inputs and outputs together, which the leader holds in float64


class Peers:
    """The store of the program's own process group, under a prefix of ours."""

    def __init__(self) -> None:
        self._group: object = None
        self._stores: tuple[Any, ...] = ()  # the program's own is held too, since it may be the server

    @property
    def store(self) -> Any:
        """The last one that there was, once the group is gone."""
        if distributed.world_size() > 1 and (group := distributed.default_store()) is not self._group:
            prefix = f"gradcheck/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
            self._group, self._stores = group, (distributed.connect(group, prefix), group)
        return self._stores[0]

    def meet(self, topic: str, ranks: Holders) -> Link | None:
        """Wait for these ranks to come to the same topic. Either all of them get a link, or none does."""
        store, key = self.store, f"{topic} {ranks}"
        is_last, deadline = store.add(key, 1) == len(ranks), time.monotonic() + PATIENCE_SECONDS
        while not is_last and not store.check([f"{key} met"]) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        has_met = store.compare_set(f"{key} met", "", str(is_last)) == b"True"
        return Link(store, key, distributed.rank(), ranks) if has_met else None


class CallsOnRanks:
    def __init__(self, sampler: CallSampler, meter: Meter) -> None:
        self.communicating: set[Hashable] = set()
        self._sampler, self._meter = sampler, meter
        self._peers, self._misses = Peers(), Counter[Hashable]()
        self._turns: dict[Hashable, Turns] = defaultdict(Turns)
        self._world_wide: set[Hashable] = set()  # the Functions that use more than the first group that they ask for

    def turn(self, identity: Hashable, is_due: bool) -> tuple[int, bool]:
        """Count one more call. Returns its turn or 0, and whether to sample it."""
        turn = self._turns[identity].next()
        return turn, bool(turn) or (is_due and identity not in self.communicating)

    def check(self, log: FunctionLog, job: Job) -> CheckedCall | None:
        """Check a call, alone or with its other ranks. None if it needs them, and this is not one of their turns."""
        sample = job.sample
        if any(callable(leaf) for _, leaf in named_leaves((sample.args, sample.kwargs))):
            return CheckedCall.in_doubt(words.RUNS_CODE)
        checked = self._sampler.check(log, replace(job, has_other_ranks=True))
        if not checked.needs_ranks:
            return checked
        with repeating(sample, self._meter) as subject:  # only this process has the group's connections
            return self._with_others(log, job, subject, checked.needs_ranks)

    def _with_others(self, log: FunctionLog, job: Job, subject: RepeatableCall, ranks: Holders) -> CheckedCall | None:
        sample = job.sample
        identity = sample.call.callee.identity
        self.communicating.add(identity)
        if not sample.turn or self._misses[identity] >= MAX_MISSES:
            return None
        ranks = tuple(range(distributed.world_size())) if identity in self._world_wide else ranks
        if (link := self._peers.meet(f"{sample.call.name} {sample.turn}", ranks)) is None:
            self._misses[identity] += 1
            return CheckedCall.in_doubt(words.MISSED)
        self._misses[identity] = 0
        seed = link.exchange(self._sampler.seed(log))[link.members[0]]
        call = isolate_together(link, sample, subject, seed, is_buffer)
        if call is Unrepeatable.UNEVEN:
            self._world_wide.add(identity)
        if isinstance(call, Unrepeatable):
            return CheckedCall.in_doubt(UNREPEATABLE[call])
        return self._together(job, call, link, seed)

    def _together(self, job: Job, call: DistributedCall, link: Link, seed: int) -> CheckedCall:
        target, run = call.target, call.target.run
        size = sum(tensor.numel() for tensor in (*run.subject.inputs, *run.evaluation.outputs))
        if sum(link.exchange(size).values()) > MAX_ELEMENTS:
            return CheckedCall.in_doubt(words.TOO_LARGE)
        if any(link.exchange(leaves_a_gradient_to_others(target, call.sample)).values()):
            return CheckedCall.in_doubt(words.DEFERS)
        reached = [Reached(target, call)]
        checks = RankChecks(call.share, call.launched, reached, self._meter, job.waive)
        context = Context(target, RankCalls(target, link, reached), seed, assume=job.settings.assume, source="program")
        return CheckedCall.of(run_checks(checks.specs(), context, job.waive))
