"""One hand-written call that communicates, repeated by itself on all the ranks that made it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from ..._model.records import Finding
from ..call.repeatable import Meter, RepeatableCall
from ..call.targets import Target, isolate
from ..hooks.distributed import is_dtensor, mesh_ranks
from ..messages import ranks as wording
from ..trace.facts import Sample, TensorInfo
from ..util.randomness import probe_generator
from ..util.trees import tensors_in
from .dtensors import Holders, unwrapped, whole
from .link import Link
from .lockstep import Collective, alone, in_step
from .measuring import Ruling, measure
from .view import RankView, alike

IsBuffer = Callable[[TensorInfo], bool]


@dataclass(frozen=True)
class DistributedCall:
    """This rank's share of a call."""

    target: Target
    share: RankView  # with what the placements of its DTensors declare
    launched: Sequence[Collective]
    sample: Sample


def isolate_alone(sample: Sample, subject: RepeatableCall, seed: int, is_buffer: IsBuffer) -> Target | str | Holders:
    """As `isolate`, except that for a call that needs other ranks it gives those that it first asks for."""
    if meshes := [mesh_ranks(t) for t in tensors_in(sample.args, sample.kwargs) if is_dtensor(t)]:
        return tuple(sorted({rank for mesh in meshes for rank in mesh}))
    with alone() as attempts:
        target = isolate(sample, subject, probe_generator(seed, "isolate"), is_buffer)
    return tuple(sorted(attempts[0].ranks)) if attempts else target


def isolate_together(
    link: Link, sample: Sample, subject: RepeatableCall, seed: int, is_buffer: IsBuffer
) -> DistributedCall | str:
    """All ranks get their shares, or all get the reason that there are none."""
    with in_step(link) as stretch:
        plain = unwrapped(subject)
        with torch.no_grad():
            sample = replace(
                sample, upstream=tuple(None if given is None else whole(given) for given in sample.upstream)
            )
        target = isolate(sample, plain, probe_generator(seed + link.rank, "isolate"), is_buffer)
    problem = target if isinstance(target, str) else None if target.run.is_finite else wording.NOT_FINITE
    problems = [one for one in link.exchange(wording.UNEVEN if stretch.refused else problem).values() if one]
    if problems or isinstance(target, str):
        return str(problems[0])
    own = [one for one in stretch.launched if one.place and not plain.wrapped]  # not those that make its DTensors
    names = (*plain.names, *(output.name for output in target.run.forward.outputs))
    declared = {name: holders for name in names if (holders := plain.holders_of(name))}
    return DistributedCall(target, RankView(link, target.run, target.run.subject, declared), own, sample)


def readings(call: DistributedCall) -> Iterator[RankView]:
    """The ways in which the program may mean the call, the likeliest first.

    A value that is the same on several ranks, and whose gradient is too, may be one value that they share.
    """
    share, run = call.share, call.target.run
    real = call.sample.upstream if len(call.sample.upstream) == len(share.outputs) else run.upstream
    given = zip(share.outputs, run.evaluation.outputs, real, strict=True)
    taken = zip(run.subject.names, run.subject.inputs, run.evaluation.gradients, strict=True)
    outputs = alike(share.link, {name: (value, upstream) for name, value, upstream in given})
    inputs = alike(share.link, {name: (value, gradient) for name, value, gradient in taken})
    any_in, any_out = map(any, zip(*share.link.exchange((bool(inputs), bool(outputs))).values(), strict=True))
    ways = [(i, o, False) for o in (any_out, False) for i in (any_in, False)]
    # Averaging over the ranks, as DDP does, undoes a backward that counts a shared output once for each of them.
    for with_inputs, with_outputs, each in dict.fromkeys(
        [*ways, *[(any_in, True, True), (False, True, True)] * any_out]
    ):
        more = (inputs if with_inputs else {}) | (outputs if with_outputs else {})
        yield replace(share.sharing(more), counts_each=each)


def judge_call(call: DistributedCall, meter: Meter, seed: int, *, any_reading: bool) -> Ruling:
    first, *others = readings(call)
    if not any_reading:
        return measure(first, meter, seed)
    rulings = []
    for share in (first, *others):
        rulings.append(ruling := measure(share, meter, seed, explains=False))
        if ruling.status.status in ("pass", "skipped"):
            return ruling
    return next((ruling for ruling in rulings if not ruling.fails), None) or measure(first, meter, seed)


def finding_for(call: DistributedCall, ruling: Ruling) -> Finding:
    link = call.share.link
    if ruling.finding is None:
        return wording.outputs_apart(call.target, ruling.name, ruling.rank, ruling.apart or 0.0)
    finding = wording.advised(ruling.finding, ruling.rank, ruling.factor, len(link.members), partial=ruling.is_partial)
    assert call.target.call is not None
    copy = _given_a_copy(call)
    return wording.in_call(
        finding, call.target.call, [one.mention for one in call.launched], copy.mention if copy else None
    )


def _given_a_copy(call: DistributedCall) -> Collective | None:
    """One that works in place on a tensor that was made on its own line, so that nothing can read the result."""
    for one in (one for one in call.launched if one.name in ("all_reduce", "reduce", "broadcast")):
        for op in (op for op in call.target.run.trace.ops if op.site == one.site and op.name != one.name):
            made = {fact.key for fact in op.results} - {fact.key for fact in op.operands}
            if made & set(one.storages) and op.name in ("contiguous", "clone", "to", "float", "reshape", "flatten"):
                return one
    return None
