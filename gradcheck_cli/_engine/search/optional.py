"""Arguments that may be None: passing one that the example leaves out, and leaving out one that it passes."""

import itertools
import math
import typing
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch

from .mutations import Dimension, Draft, Invalid, Mutation, setting
from .places import Place
from .screen import Screen
from .variants import VariantRunner

MAX_SHAPES = 24
MAX_ACCEPTED = 6
_BINARY = "it passes with a tensor of zeros and ones, which may be all that the code is meant for"

Axes = tuple[tuple[Place, int], ...]  # a shape, as the axes of other tensors, so that it follows their sizes


def optional_dimensions(runner: VariantRunner, screen: Screen) -> Iterator[Dimension]:
    for place in runner.example.places:
        if place.is_kept or place.role not in ("argument", "default"):
            continue
        offers_none = place.parameter.default is None or type(None) in typing.get_args(place.parameter.annotation)
        if place.is_tensor and offers_none:
            yield Dimension(place.name, [setting(place, None)], branches=True)
        elif place.value is None and not runner.is_wary and (mutations := list(_supplies(place, runner, screen))):
            yield Dimension(place.name, mutations, branches=True)


def _supplies(place: Place, runner: VariantRunner, screen: Screen) -> Iterator[Mutation]:
    """Yield the best constant to pass for an argument that is None, and then the best tensor that requires grad.

    Forward takes many things that were never meant, so one that passes speaks for all of them.
    """
    numbers, shapes = _numbers_and_shapes(place, runner)
    scalars = _accepted(runner, (replace(setting(place, number), kind="supply") for number in numbers))
    floats = _accepted(runner, _tensors(place, shapes, "floats"))
    masks = _accepted(runner, _tensors(place, shapes, "mask"))
    if not (candidates := (floats or masks) + scalars):
        return
    chosen = _best(screen, candidates)
    if chosen in floats and screen.of((chosen,)) != "sound":
        binary = _accepted(runner, _tensors(place, shapes, "zeros and ones"))
        if any(screen.of((mutation,)) == "sound" for mutation in binary):
            chosen = replace(chosen, doubt=_BINARY)
    yield chosen
    if floats:
        learned = [mutation for mutation in _tensors(place, shapes, "learned") if _has_effect(runner, mutation)]
        if learned:
            yield _best(screen, learned[:MAX_ACCEPTED])


def _numbers_and_shapes(place: Place, runner: VariantRunner) -> tuple[list[float], list[Axes]]:
    """Return the numbers and the shapes of tensors to try for an argument, as far as its annotation allows them."""
    annotation = place.parameter.annotation
    kinds = {annotation, *typing.get_args(annotation)} & {torch.Tensor, float, int, bool}
    numbers = [value for value in (0.5, 2, 1, 0, True, False) if type(value) in (kinds or {float, int})]
    if kinds and torch.Tensor not in kinds:
        return numbers, []
    return numbers, list(itertools.islice(_shapes(runner), MAX_SHAPES))


def _accepted(runner: VariantRunner, mutations: Iterator[Mutation]) -> list[Mutation]:
    """Return the first few mutations that forward takes and does not ignore."""
    return list(itertools.islice((mutation for mutation in mutations if _has_effect(runner, mutation)), MAX_ACCEPTED))


def _tensors(place: Place, shapes: list[Axes], kind: str) -> Iterator[Mutation]:
    return (_tensor(place, axes, kind) for axes in shapes)


def _has_effect(runner: VariantRunner, mutation: Mutation) -> bool:
    return runner.forward(mutation) is not None and not runner.ignores(mutation)


def _best(screen: Screen, mutations: list[Mutation]) -> Mutation:
    """Return a mutation that passes, or else one that gets through backward."""
    order = {"sound": 0, "raises": 2, "invalid": 3}
    return min(mutations, key=lambda mutation: order.get(screen.of((mutation,)), 1))


def _shapes(runner: VariantRunner) -> Iterator[Axes]:
    """Yield the shapes that an optional tensor may have.

    They are the arguments' shapes with axes left out, and their rows against each other's, as scores of attention have.
    """
    tensors = [place for place in runner.example.tensors if place.role == "argument"]
    owned = [tuple((place, axis) for axis in range(place.value.dim())) for place in tensors]
    found = [
        part for axes in owned for count in range(len(axes), 0, -1) for part in itertools.combinations(axes, count)
    ]
    found += [(*ours[:-1], theirs[row]) for ours in owned for theirs in owned if len(theirs) > 1 for row in (-2, 0)]
    by_shape = {tuple(place.value.shape[axis] for place, axis in axes): axes for axes in reversed(found)}
    return (axes for axes in found if axes in by_shape.values())


_DRAWS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "floats": lambda uniform: 0.25 + 0.7 * uniform,
    "learned": lambda uniform: 0.25 + 0.7 * uniform,
    "zeros and ones": lambda uniform: (uniform < 0.7).astype(float),
    "mask": lambda uniform: uniform < 0.7,
}


def _tensor(place: Place, axes: Axes, kind: str) -> Mutation:
    """Return the mutation that passes a random tensor of this kind and shape."""

    def apply(draft: Draft) -> None:
        if (like := next((draft[p] for p in draft.tensors if p.is_differentiated), None)) is None:
            raise Invalid
        # Axes are counted from the end, so that they outlast a new batch axis.
        shape = [
            draft[p].shape[axis - p.value.dim()]
            if draft[p] is not None and draft[p].dim() >= p.value.dim() - axis
            else 1
            for p, axis in axes
        ]
        draft.reserve(math.prod(shape))
        uniform = draft.example.rng(place.name).random(shape)
        uniform[..., :1] /= 2  # so no row of a mask is all False, or all True
        uniform[..., 1:2] = uniform[..., 1:2] / 4 + 0.75
        tensor = torch.from_numpy(_DRAWS[kind](uniform)).to(like.device, torch.bool if kind == "mask" else like.dtype)
        draft[place] = tensor.requires_grad_(kind == "learned")

    shape = tuple(p.value.shape[axis] for p, axis in axes)
    what = {"mask": "a mask", "zeros and ones": "a tensor of zeros and ones"}.get(kind, "a tensor")
    text = f"{place.name} is {what} of shape {shape}" + (" that requires grad" if kind == "learned" else "")
    return Mutation("supply", place.name, text, apply, enables_grad=place if kind == "learned" else None)
