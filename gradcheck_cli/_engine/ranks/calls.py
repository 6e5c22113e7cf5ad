"""One hand-written call that communicates, repeated by itself on all the ranks that made it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from ..._model.records import Finding
from ..call.isolating import IsBuffer, Unrepeatable, isolate
from ..call.repeatable import Meter, RepeatableCall
from ..call.targets import Target
from ..hooks.distributed import is_dtensor, mesh_ranks
from ..messages import ranks as wording
from ..trace.facts import Sample
from ..util.randomness import probe_generator
from ..util.trees import tensors_in
from .dtensors import Holders, unwrapped, whole
from .link import Link
from .lockstep import Collective, alone, in_step
from .measuring import JointVerdict, measure
from .view import RankView, alike


@dataclass(frozen=True)
class DistributedCall:
    """This rank's share of a call."""

    target: Target
    share: RankView  # with what the placements of its DTensors declare
    launched: Sequence[Collective]
    sample: Sample


def isolate_alone(
    sample: Sample, subject: RepeatableCall, seed: int, is_buffer: IsBuffer
) -> Target | Unrepeatable | Holders:
    """Repeat the call on this rank alone. For one that needs other ranks, return those that it first asks for."""
    if meshes := [mesh_ranks(t) for t in tensors_in(sample.args, sample.kwargs) if is_dtensor(t)]:
        return tuple(sorted({rank for mesh in meshes for rank in mesh}))
    with alone() as attempts:
        target = isolate(sample, subject, probe_generator(seed, "isolate"), is_buffer)
    return tuple(sorted(attempts[0].ranks)) if attempts else target


def isolate_together(
    link: Link, sample: Sample, subject: RepeatableCall, seed: int, is_buffer: IsBuffer
) -> DistributedCall | Unrepeatable:
    """Repeat the call on all its ranks. Each gets its share, or each gets the reason that there is none."""
    with in_step(link) as stretch:
        plain = unwrapped(subject)
        with torch.no_grad():
            sample = replace(
                sample, upstream=tuple(None if given is None else whole(given) for given in sample.upstream)
            )
        target = isolate(sample, plain, probe_generator(seed + link.rank, "isolate"), is_buffer)
    problem = Unrepeatable.UNEVEN if stretch.refused else target if isinstance(target, Unrepeatable) else None
    if problems := [name for name in link.exchange(problem and problem.name).values() if name]:
        return Unrepeatable[problems[0]]
    assert isinstance(target, Target)
    own = [one for one in stretch.launched if one.place and not plain.wrapped]  # not those that make its DTensors
    names = (*plain.names, *(output.name for output in target.run.forward.outputs))
    declared = {name: holders for name in names if (holders := plain.holders_of(name))}
    return DistributedCall(
        target, RankView(link, target.run, target.run.subject, declared, call=target.call), own, sample
    )


def readings(call: DistributedCall) -> Iterator[RankView]:
    """Yield the ways in which the program may mean the call, the likeliest first.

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
    if any_out:  # averaging over the ranks, as DDP does, undoes a backward that counts a shared output for each of them
        ways += [(any_in, True, True), (False, True, True)]
    for with_inputs, with_outputs, each in dict.fromkeys(ways):
        more = (inputs if with_inputs else {}) | (outputs if with_outputs else {})
        yield replace(share.sharing(more), counts_each=each)


def judge_call(call: DistributedCall, meter: Meter, seed: int, *, any_reading: bool) -> JointVerdict:
    """Judge the call's backward under the likeliest reading, or with `any_reading` under the first that passes."""
    first, *others = readings(call)
    if not any_reading:
        return measure(first, meter, seed)
    verdicts = []
    for share in (first, *others):
        verdicts.append(joint := measure(share, meter, seed, explains=False))
        if joint.verdict in ("pass", "skipped"):
            return joint
    return next((joint for joint in verdicts if not joint.fails), None) or measure(first, meter, seed)


def finding_for(call: DistributedCall, ruling: JointVerdict) -> Finding:
    link = call.share.link
    if ruling.finding is None:
        return wording.outputs_apart(call.target, ruling.name, ruling.rank, ruling.apart or 0.0)
    assert call.target.call is not None
    finding = wording.advised(ruling.finding, ruling.rank, ruling.factor, len(link.members), partial=ruling.is_partial)
    copy = _given_a_copy(call)
    return wording.in_call(
        finding, call.target.call, [one.mention for one in call.launched], copy.mention if copy else None
    )


def _given_a_copy(call: DistributedCall) -> Collective | None:
    """Find a collective that writes to a tensor which was made on its own line, so that nothing can read the result."""
    for one in (one for one in call.launched if one.name in ("all_reduce", "reduce", "broadcast")):
        for op in (op for op in call.target.run.trace.ops if op.site == one.site and op.name != one.name):
            made = {fact.key for fact in op.results} - {fact.key for fact in op.operands}
            if made & set(one.storages) and op.name in ("contiguous", "clone", "to", "float", "reshape", "flatten"):
                return one
    return None
