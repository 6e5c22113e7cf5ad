"""Checking a running program's calls when it has other ranks, which may or may not come to the same call."""

import os
import time
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch

from ...._model.records import CheckStatus, Finding
from ...call.repeatable import RepeatableCall
from ...call.targets import Target
from ...checks.runner import CheckReport
from ...hooks import distributed
from ...messages.ranks import UNEVEN
from ...ranks.blame import as_on
from ...ranks.calls import DistributedCall, finding_for, isolate_alone, isolate_together, judge_call
from ...ranks.dtensors import Holders
from ...ranks.followers import check_call_in_turn
from ...ranks.link import Link
from ...ranks.lockstep import alone
from ...trace.facts import Sample
from ...util.trees import named_leaves
from ..history import check_part
from ..modules import is_buffer

PATIENCE_SECONDS = 20.0  # for the other ranks, which have just been through the same backward pass
POLL_SECONDS = 0.002
MAX_MISSES = 2  # in a row, after which nobody waits for that Function again
MAX_ELEMENTS = 2**24  # of all ranks' inputs and outputs together, which the leader holds in float64

_MISSED = "it communicates, and the other ranks did not come to the same call under diagnose; write a case for it"
_RUNS_CODE = "it is given code to run, which may hold a parallel module that cannot be run again; check it on one rank"
_DEFERS = "it returns no gradient for a parameter, and what the step gets instead is compared only on one rank"
_TOO_LARGE = "its inputs and outputs on all ranks are too large to gather on one; write a smaller case for it"

Waive = Callable[[Finding], Finding]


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
        """Either all of them get a link, or none does."""
        store, key = self.store, f"{topic} {ranks}"
        is_last, deadline = store.add(key, 1) == len(ranks), time.monotonic() + PATIENCE_SECONDS
        while not is_last and not store.check([f"{key} met"]) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        has_met = store.compare_set(f"{key} met", "", str(is_last)) == b"True"
        return Link(store, key, distributed.rank(), ranks) if has_met else None


class CallsOnRanks:
    def __init__(self) -> None:
        self.communicating: set[Hashable] = set()
        self._peers, self._misses = Peers(), Counter[Hashable]()
        self._world_wide: set[Hashable] = set()  # the Functions that use more than the first group that they ask for

    def check(self, sample: Sample, subject: RepeatableCall, seed: int, waive: Waive) -> CheckReport | None:
        """None for a call that communicates, if this is not one of the turns that all ranks take."""
        identity = sample.call.callee.identity
        if any(callable(leaf) for _, leaf in named_leaves((sample.args, sample.kwargs))):
            return _unsure(_RUNS_CODE)
        part = isolate_alone(sample, subject, seed, is_buffer)
        if not isinstance(part, tuple):
            with alone():
                return _unsure(_DEFERS) if _defers(part, sample) else check_part(part, seed, 1 + sample.twice, waive)
        self.communicating.add(identity)
        if not sample.turn or self._misses[identity] >= MAX_MISSES:
            return None
        ranks = tuple(range(distributed.world_size())) if identity in self._world_wide else part
        if (link := self._peers.meet(f"{sample.call.name} {sample.turn}", ranks)) is None:
            self._misses[identity] += 1
            return _unsure(_MISSED)
        self._misses[identity] = 0
        call = isolate_together(link, sample, subject, seed, is_buffer)
        if call == UNEVEN:
            self._world_wide.add(identity)
        return _unsure(call) if isinstance(call, str) else _check_together(call, link, seed, waive)


def _check_together(call: DistributedCall, link: Link, seed: int, waive: Waive) -> CheckReport:
    run, meter = call.target.run, call.target.run.subject.meter
    size = sum(tensor.numel() for tensor in (*run.subject.inputs, *run.evaluation.outputs))
    if sum(link.exchange(size).values()) > MAX_ELEMENTS:
        return _unsure(_TOO_LARGE)
    if any(link.exchange(_defers(call.target, call.sample)).values()):
        return _unsure(_DEFERS)
    findings = check_call_in_turn(call, meter, seed, waive).findings
    if errors := [one for some in link.exchange(findings).values() for one in some if one.severity == "error"]:
        return CheckReport([CheckStatus("gradient", "skipped", "an earlier check failed")], errors[:1])
    ruling = judge_call(call, meter, seed, any_reading=True)
    if not ruling.fails:
        return CheckReport([ruling.status], findings)
    finding = waive(as_on(link, ruling.rank, finding_for(call, ruling)))
    status = ruling.status if finding.severity == "error" else CheckStatus("gradient", "skipped")
    return CheckReport([status], [*findings, finding])


def _defers(target: Target | str, sample: Sample) -> bool:
    """A fused layer returns None for its weight, and writes that gradient by other means."""
    if isinstance(target, str):
        return False
    parameters = {id(copy) for leaf, copy in sample.leaves if isinstance(leaf, torch.nn.Parameter)}
    slots = (slot for slot in target.run.subject.slots if slot.differentiable)
    pairs = zip(slots, target.run.evaluation.gradients, strict=True)
    return any(gradient is None and id(slot.tensor) in parameters for slot, gradient in pairs)


def _unsure(reason: str) -> CheckReport:
    return CheckReport([CheckStatus("gradient", "inconclusive", reason)])
