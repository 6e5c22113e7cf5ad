"""One rank's share of a call, and which of its inputs and outputs are one value with those of other ranks."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from ..call.repeatable import RepeatableCall
from ..call.traced_run import TracedRun, random_upstream
from ..trace.facts import Call
from ..util.precision import epsilon, norm
from ..util.randomness import probe_generator
from ..util.tensors import describe, is_dense, laid_out_like, to_array
from .dtensors import Holders
from .link import Link, sendable

REPLICA_TOLERANCE = 1e-5  # relative; replicas that are summed in another order differ by less
SKETCH_SUMS = 16


@dataclass(frozen=True, eq=False)
class RankView:
    link: Link
    run: TracedRun
    subject: RepeatableCall  # that of `seen`, perhaps with some values held
    shared: Mapping[str, Holders] = field(default_factory=dict)  # by the name of an input or an output
    counts_each: bool = False  # a shared output counts once for each of its holders
    call: Call | None = None  # if this is the share of one hand-written call

    def holders(self, name: str) -> Holders:
        return self.shared.get(name, (self.link.rank,))

    @property
    def outputs(self) -> list[str]:
        return [output.name for output in self.run.forward.outputs]

    def sharing(self, more: Mapping[str, Holders]) -> "RankView":
        return replace(self, shared={**more, **self.shared})


def with_first_values(link: Link, subject: RepeatableCall, names: Collection[str]) -> RepeatableCall | str:
    """The named inputs take the first rank's values. Returns the name of one that cannot, on every rank."""
    mine = {slot.name: value for slot, value in zip(subject.slots, subject.values, strict=True) if slot.name in names}
    forms = link.exchange({name: (str(value.dtype), value.shape) for name, value in mine.items()})
    first = link.members[0]
    for name in sorted({name for form in forms.values() for name in form}):
        if any(form.get(name) != forms[first].get(name) for form in forms.values()):
            return str(name)
    given = link.exchange(mine if link.rank == first else None)[first]
    pairs = zip(subject.slots, subject.values, strict=True)
    return replace(subject, values=tuple(laid_out_like(v, given[s.name]) if s.name in mine else v for s, v in pairs))


def own_upstream(share: RankView, seed: int) -> list[Tensor]:
    """Random, and the same on the ranks that share an output."""
    pairs = zip(share.outputs, share.run.evaluation.outputs, strict=True)
    return [random_upstream([t], probe_generator(seed, f"{name} of {share.holders(name)}"))[0] for name, t in pairs]


def alike(link: Link, named: Mapping[str, Sequence[Tensor | None]]) -> dict[str, Holders]:
    """For each name, the ranks that hold this rank's tensors under it up to rounding, if there are others."""
    sketches = link.exchange({name: list(map(_sketch, tensors)) for name, tensors in named.items()})
    found = {}
    for name in named:
        groups: dict[int, list[int]] = {}  # by their first rank, so that every rank forms the same ones
        for rank, own in sketches.items():
            if name in own and all(own[name]):
                first = next((r for r in groups if _agree(sketches[r][name], own[name])), rank)
                groups.setdefault(first, []).append(rank)
        for ranks in groups.values():
            if link.rank in ranks and len(ranks) > 1:
                found[name] = tuple(ranks)
    return found


@sendable
@dataclass(frozen=True)
class _Sketch:
    """Sums of its elements under random signs. Two sketches lie about as far apart as their tensors."""

    form: str
    sums: tuple[float, ...]
    rounding: float


def _sketch(tensor: Tensor | None) -> _Sketch | None:
    if tensor is None or not is_dense(tensor) or not tensor.numel():
        return None
    values = to_array(tensor)
    signed = values * probe_generator(0, "sketch").choice((-1.0, 1.0), len(values))
    sums = tuple(float(signed[start::SKETCH_SUMS].sum()) for start in range(SKETCH_SUMS))
    rounding = max(REPLICA_TOLERANCE, 2 * epsilon(tensor.dtype)) * norm(values)
    return _Sketch(describe(tensor.shape, tensor.dtype), sums, rounding)


def _agree(ours: Sequence[_Sketch], theirs: Sequence[_Sketch]) -> bool:
    pairs = zip(ours, theirs, strict=True)
    return all(a.form == b.form and math.dist(a.sums, b.sums) <= a.rounding < math.inf for a, b in pairs)
