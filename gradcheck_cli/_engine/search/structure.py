"""How tensors are passed: with another rank, to be broadcast, twice, or with `requires_grad` the other way."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..messages import search as words
from ..util.tensors import is_inexact, plain
from .invariants import Values, hold, repaired, tensor_like
from .mutations import Dimension, Draft, Invalid, Mutation, MutationKind
from .places import Place
from .resizing import jittered
from .ties import Ties
from .variants import VariantRunner

MAX_TENSORS = 6
RANK, GRAD = "the rank", "which inputs require grad"


def structure_dimensions(runner: VariantRunner, ties: Ties) -> Iterator[Dimension]:
    tensors = [place for place in runner.example.tensors if not place.is_kept and place.value.numel()]
    arguments = [place for place in tensors if place.role == "argument"][:MAX_TENSORS]
    yield Dimension(GRAD, list(_gradients(tensors)))
    yield Dimension("one tensor passed twice", list(_twice(arguments, runner)))
    if runner.is_wary or ties.riders:  # a number that stands for some axes would no longer do so
        return
    yield Dimension(RANK, [*_batched(arguments, runner), *_unbatched(arguments, runner)])
    if len(runner.example.tensors) > 1:
        for place in arguments:
            yield Dimension(f"the broadcasting of {place.name}", list(_broadcast(place, runner)))


def _names(places: Sequence[Place], one: str, several: str) -> str:
    return f"{', '.join(place.name for place in places)} {one if len(places) == 1 else several}"


def _gradients(tensors: Sequence[Place]) -> Iterator[Mutation]:
    def flag(places: Sequence[Place], text: str, *, to: bool) -> Mutation:
        def apply(draft: Draft) -> None:
            for place in places:
                draft[place] = plain(draft.tensor(place)).clone().requires_grad_(to)

        return Mutation("grad", GRAD, text, apply, enables_grad=places[0] if to else None)

    learned = [place for place in tensors if place.is_differentiated]
    if len(learned) > 1:
        for place in learned[:MAX_TENSORS]:
            yield flag([place], f"{place.name} does not require grad", to=False)
    if len(learned) > 2:
        for place in learned[:MAX_TENSORS]:
            yield flag([other for other in learned if other is not place], f"only {place.name} requires grad", to=False)
    constants = [p for p in tensors if p.role == "argument" and is_inexact(p.value) and not p.is_differentiated]
    for place in constants[:MAX_TENSORS]:
        yield flag([place], f"{place.name} requires grad", to=True)


def _twice(arguments: Sequence[Place], runner: VariantRunner) -> Iterator[Mutation]:
    def shared(first: Place, second: Place, text: str, make: Callable[[Tensor], Tensor]) -> Mutation:
        def apply(draft: Draft) -> None:
            if draft.tensor(first).shape != draft.tensor(second).shape:
                raise Invalid
            draft.put(second, draft.values(first))
            draft[first] = plain(draft[first]).clone().requires_grad_()
            draft[second] = make(draft[first])

        return Mutation("twice", "one tensor passed twice", f"{first.name} and {second.name} are {text}", apply)

    for pair in itertools.combinations([place for place in arguments if place.is_differentiated], 2):
        if pair[0].value.shape == pair[1].value.shape and pair[0].value.dtype == pair[1].value.dtype:
            first, second = (
                pair if hold(runner.example.invariants(pair[1]), runner.example.values(pair[0])) else pair[::-1]
            )
            equal = shared(first, second, "equal", lambda tensor: tensor.detach().clone().requires_grad_())
            yield replace(shared(first, second, "the same tensor", lambda tensor: tensor), control=equal)


def _reshaping(
    kind: MutationKind,
    dimension: str,
    places: Sequence[Place],
    text: str,
    change: Callable[[Draft, Place, Values], Values],
) -> Mutation:
    """Return the mutation that applies `change` to each of the tensors.

    The invariants need no second look: whole rows are taken or stacked, and forward has to read them as such.
    """

    def apply(draft: Draft) -> None:
        for place in places:
            if draft.tensor(place).dim() != place.value.dim() or not draft[place].numel():
                raise Invalid
            draft.reserve(draft[place].numel())
            draft[place] = tensor_like(place.value, change(draft, place, draft.values(place)))

    return Mutation(kind, dimension, text, apply)


def _groups(arguments: Sequence[Place]) -> list[tuple[Place, ...]]:
    """Return the sets of arguments that may share a batch axis."""
    shaped = [place for place in arguments if place.value.dim()]
    top = max((place.value.dim() for place in shaped), default=0)
    groups = [tuple(p for p in shaped if p.value.dim() == top), tuple(shaped)]
    groups += [tuple(p for p in shaped if len(p.value) == len(place.value)) for place in shaped[:2]]
    groups += [(place,) for place in shaped[:2]]
    learned = {place for place in shaped if place.is_differentiated} or set(shaped)
    return [group for group in dict.fromkeys(groups) if learned.intersection(group)]


def _another(draft: Draft, place: Place, values: Values) -> Values:
    """Return the values for a second member of a batch."""
    if not place.is_differentiated:
        return values
    other = repaired(draft.example.invariants(place), jittered(values, values, draft.example.rng(place.name)))
    return values if other is None else other


def _batched(arguments: Sequence[Place], runner: VariantRunner) -> Iterator[Mutation]:
    """Yield the mutations that add a batch axis.

    Forward must give each member of the batch its own result, or their sum or mean.
    """
    for group in _groups(arguments):
        text = _names(group, "has", "have") + " one more axis in front"
        mutation = _reshaping(
            "rank", RANK, group, text, lambda d, p, values: np.stack([values, _another(d, p, values)])
        )
        outputs = runner.forward(mutation)
        second = outputs and runner.forward(_reshaping("rank", RANK, group, f"{text}, second member", _another))
        if outputs and second and [t.shape for t in second] == [t.shape for t in runner.outputs]:
            stacked = [torch.stack(pair) for pair in zip(runner.outputs, second, strict=True)]
            if len(outputs) == len(stacked) and all(
                any(runner.alike([output], [way]) for way in (both, both.sum(0), both.mean(0), both.flatten()))
                for output, both in zip(outputs, stacked, strict=True)
            ):
                yield mutation


def _unbatched(arguments: Sequence[Place], runner: VariantRunner) -> Iterator[Mutation]:
    """Yield the mutations that drop the first axis. Forward must treat the result as a batch of one."""
    for group in _groups(arguments):
        text = _names(group, "lacks its", "lack their") + " first axis"
        mutation = _reshaping("rank", RANK, group, text, lambda d, p, values: values[0])
        outputs = runner.forward(mutation)
        single = outputs and runner.forward(_reshaping("rank", RANK, group, f"{text}, kept", lambda d, p, v: v[:1]))
        keeps_invariants = all(hold(runner.example.invariants(p), runner.example.values(p)[:1]) for p in group)
        if (
            outputs
            and single
            and keeps_invariants
            and runner.alike(*([t.squeeze() for t in ts] for ts in (outputs, single)))
        ):
            yield replace(mutation, may_raise=True, doubt=words.NEW_FORM)


def _has_axis(other: Sequence[int], shape: Sequence[int], axis: int) -> bool:
    """Tell whether the other shape has that axis too, counted from either end."""
    return any(0 <= at < len(other) and other[at] == shape[axis] for at in (axis, axis + len(other) - len(shape)))


def _shared_axes(shape: Sequence[int], others: Sequence[Sequence[int]]) -> list[int]:
    return [axis for axis, n in enumerate(shape) if n > 1 and any(_has_axis(other, shape, axis) for other in others)]


def _broadcast(place: Place, runner: VariantRunner) -> Iterator[Mutation]:
    """Yield the mutations that leave a tensor to be broadcast. Forward must treat the smaller one as its expansion."""
    shape, dimension = place.value.shape, f"the broadcasting of {place.name}"
    others = [other.value.shape for other in runner.example.tensors if other is not place]
    shared = _shared_axes(shape, others)
    # A tensor is broadcast to one of its own rank or more. Nobody gives a norm one feature and 16 gains.
    peers = _shared_axes(shape, [other for other in others if len(other) >= len(shape)])
    cuts = {f"has size 1 along axis {axis}": (*[slice(None)] * axis, slice(1)) for axis in peers}
    drops = {
        f"is broadcast over its first {n} axes".replace("first 1 axes", "first axis"): (0,) * n for n in {1, len(shape)}
    }
    if not shared:
        return
    for text, index in (cuts | drops).items():

        def smaller(draft: Draft, _: Place, values: Values, index: tuple[int | slice, ...] = index) -> Values:
            if not hold(draft.example.invariants(place), np.broadcast_to(values[index], values.shape)):
                raise Invalid
            return np.asarray(values[index])

        def expanded(draft: Draft, _: Place, values: Values, cut: Callable[..., Values] = smaller) -> Values:
            return np.broadcast_to(cut(draft, place, values), values.shape)

        mutation = _reshaping("broadcast", dimension, [place], f"{place.name} {text}", smaller)
        control = _reshaping("broadcast", dimension, [place], f"{place.name} {text}, and is expanded", expanded)
        if (outputs := runner.forward(mutation)) is not None and runner.alike(outputs, runner.forward(control)):
            yield replace(mutation, control=control)
