"""One rank's share of a call, and which of its inputs and outputs are one value with those of other ranks."""

import fnmatch
import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..base.randomness import probe_generator
from ..base.tensors import is_dense, laid_out_like
from ..subject.observation import Observation, random_upstream
from ..subject.subject import Subject
from .dtensors import Holders
from .link import Link, encode


@dataclass(frozen=True, eq=False)
class Share:
    link: Link
    seen: Observation
    subject: Subject  # that of `seen`, perhaps with some values held
    shared: Mapping[str, Holders] = field(default_factory=dict)  # by the name of an input or an output
    counts_each: bool = False  # a shared output counts once for each of its holders

    def holders(self, name: str) -> Holders:
        return self.shared.get(name, (self.link.rank,))

    @property
    def outputs(self) -> list[str]:
        return [output.name for output in self.seen.forward.outputs]

    def sharing(self, more: Mapping[str, Holders]) -> "Share":
        return replace(self, shared={**more, **self.shared})


def is_named(name: str, pattern: str) -> bool:
    """Brackets are part of names, and a container's name stands for all that is in it."""
    literal = pattern.replace("[", "[[]")
    return any(fnmatch.fnmatchcase(name, literal + rest) for rest in ("", "[[]*", ".*"))


def with_first_values(link: Link, subject: Subject, names: Collection[str]) -> Subject | str:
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


def own_upstream(share: Share, seed: int) -> list[Tensor]:
    """Random, and the same on the ranks that share an output."""
    pairs = zip(share.outputs, share.seen.evaluation.outputs, strict=True)
    return [random_upstream([t], probe_generator(seed, f"{name} of {share.holders(name)}"))[0] for name, t in pairs]


def alike(link: Link, named: Mapping[str, Sequence[Tensor | None]]) -> dict[str, Holders]:
    """For each name, the ranks that hold exactly this rank's tensors under it, if there are others."""
    digests = link.exchange({name: _digest(tensors) for name, tensors in named.items()})
    mine = digests[link.rank]
    holders = {name: tuple(r for r in link.members if digests[r].get(name) == mine[name]) for name in named}
    return {name: ranks for name, ranks in holders.items() if mine[name] and len(ranks) > 1}


def _digest(tensors: Sequence[Tensor | None]) -> str | None:
    dense = [tensor for tensor in tensors if tensor is not None and is_dense(tensor) and tensor.numel()]
    with torch.no_grad():
        return hashlib.blake2b(encode(dense)).hexdigest() if len(dense) == len(tensors) else None
