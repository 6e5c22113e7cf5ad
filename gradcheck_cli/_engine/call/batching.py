"""One call made on a batch of samples: by a loop, and by torch.vmap."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ..trace.facts import Sample
from ..trace.symmetry import is_symmetric
from ..util import source
from ..util.precision import epsilon
from ..util.tensors import is_inexact
from ..util.trees import map_tensors, named_leaves, tensors_in
from .isolating import call_subject
from .repeatable import RepeatableCall
from .targets import Target

SAMPLES = 3
MAX_APART = 4
MIN_SPREAD = 2.0**-5  # the share by which the elements of a sample are varied...
SPREAD_ROUNDINGS = 32  # ...or this many times the dtype's epsilon, if that is more
Variety = Literal["elements", "scale", "none"]  # what differs between the samples


@dataclass(frozen=True)
class Batching:
    dims: Mapping[int, int]  # for each mapped slot, the dimension that holds the samples

    def describe(self, subject: RepeatableCall) -> str:
        return ", ".join(f"{subject.slots[i].name} along dimension {dim}" for i, dim in self.dims.items())


def mappable(subject: RepeatableCall) -> list[int]:
    """Return the slots that vmap can map, which are those of positional arguments."""
    given = set(map(id, tensors_in(subject.args)))
    return [i for i, slot in enumerate(subject.slots) if id(slot.tensor) in given]


def batchings(subject: RepeatableCall, written: Sequence[int], *, apart: bool) -> Iterator[Batching]:
    """Yield the ways to batch the call, the commonest first.

    An argument that the call writes to is always mapped, or the samples would share it.
    """
    every = mappable(subject)
    moving = [i for i in every if subject.slots[i].differentiable] or every[:1]
    last = {i: subject.values[i].dim() for i in every}
    if apart:
        choices = [moving, *([i] for i in moving[:MAX_APART]), every, *([i] for i in every[:MAX_APART])]
    else:
        choices = [moving, every]
    done = []
    for chosen in choices:
        slots = sorted({*chosen, *written})
        for dims in (
            dict.fromkeys(slots, 0),
            {i: last[i] for i in slots},
            {i: min(1, last[i]) for i in slots},
            {i: last[i] * (n % 2) for n, i in enumerate(slots)},
        ):
            if dims and dims not in done:
                done.append(dims)
                yield Batching(dims)


def samples_of(subject: RepeatableCall, rng: np.random.Generator, variety: Variety) -> dict[int, list[Tensor]]:
    """Draw the samples of each argument. They differ, so that a mix-up shows, and most likely stay in its domain."""
    return {
        i: [
            subject.values[i] if variety == "none" else _varied(subject, i, n, rng, variety == "elements")
            for n in range(SAMPLES)
        ]
        for i in mappable(subject)
    }


def _varied(subject: RepeatableCall, slot: int, n: int, rng: np.random.Generator, elements: bool) -> Tensor:
    value = subject.values[slot]
    if value.element_size() == 1 and is_inexact(value):
        return value
    if not is_inexact(value) or not (subject.slots[slot].differentiable or _has_fractions(value)):
        # Labels and masks stay valid in another order. Offsets, boxes and tables of indices need not.
        is_mask = bool(((value == 0) | (value == 1)).all())
        is_labels = value.dim() == 1 and not is_inexact(value) and not bool((value[1:] >= value[:-1]).all())
        return value.roll(n, -1) if elements and value.dim() and (is_mask or is_labels) else value
    spread = max(MIN_SPREAD, SPREAD_ROUNDINGS * epsilon(value.dtype)) if elements else 0.0
    factors = torch.from_numpy(np.asarray(1 - spread * rng.uniform(0, 1, tuple(value.shape))))
    if is_symmetric(value):
        factors = (factors + factors.mT) / 2
    return value * (factors * (1 - n / 5)).to(value.dtype.to_real()).to(value.device)


def _has_fractions(value: Tensor) -> bool:
    return value.is_complex() or bool((value.nan_to_num(0, 0, 0).frac() != 0).any())


def batched(
    target: Target, samples: Mapping[int, Sequence[Tensor]], batching: Batching, written: Sequence[int]
) -> tuple[RepeatableCall, RepeatableCall]:
    """Return the call as a loop over the samples, and under vmap.

    Both return the call's tensors, and then the arguments that it writes to.
    """
    assert target.call is not None
    subject = target.run.subject
    places = {id(slot.tensor): i for i, slot in enumerate(subject.slots)}
    slots = [places[id(tensor)] for tensor in tensors_in(subject.args)]
    dims = tuple(batching.dims.get(i) for i in slots)

    def one(args: Sequence[Any], kwargs: Mapping[str, Any], tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        own = {slot: t.clone() if slot in written else t for slot, t in zip(slots, tensors, strict=True)}
        stand_in = {id(tensor): own[slot] for tensor, slot in zip(tensors_in(args), slots, strict=True)}
        returned = source.enter(subject.fn, *map_tensors(args, lambda t: stand_in.get(id(t), t)), **kwargs)
        results = {name: leaf for name, leaf in named_leaves(returned, "output") if isinstance(leaf, Tensor)}
        return results | {subject.slots[slot].name: own[slot] for slot in written}

    def loop(*args: Any, **kwargs: Any) -> dict[str, Tensor]:
        runs = []
        for n in range(SAMPLES):
            subject.random.restore()  # as randomness="same" has it
            pairs = zip(tensors_in(args), dims, strict=True)
            runs.append(one(args, kwargs, [t if dim is None else t.select(dim, n).contiguous() for t, dim in pairs]))
        return {name: torch.stack([run[name] for run in runs]) for name in runs[0]}

    def mapped(*args: Any, **kwargs: Any) -> Any:
        function: Callable[..., Any] = torch.vmap(lambda *given: one(args, kwargs, given), dims, randomness="same")
        return function(*tensors_in(args))

    stacks = {
        id(subject.slots[i].tensor): torch.stack(list(samples[i]), dim).requires_grad_(subject.slots[i].differentiable)
        for i, dim in batching.dims.items()
    }
    sample = Sample(target.call, map_tensors(subject.args, lambda t: stacks.get(id(t), t)), subject.kwargs, ())
    subject.random.restore()
    base = call_subject(sample, subject.meter, live=True)
    return base.calling(loop), base.calling(mapped)
