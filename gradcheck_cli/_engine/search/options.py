"""The other values of a case's options, and of its modules' mode."""

import enum
import math
import typing
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from .hints import Hints
from .mutations import Dimension, Mutation, setting
from .places import Place
from .ties import Ties
from .variants import VariantRunner

REDUCTIONS = ("none", "sum", "mean")


def option_dimensions(runner: VariantRunner, ties: Ties, hints: Hints) -> Iterator[Dimension]:
    for place in runner.example.places:
        if place.is_kept or place.is_tensor or place.is_constant:
            continue
        if place.role == "mode":
            yield Dimension((mutation := _mode(place)).dimension, [mutation], branches=not runner.ignores(mutation))
        elif values := [v for v in dict.fromkeys(_others(place, runner, ties, hints)) if v != place.value or v is None]:
            yield Dimension(place.name, [setting(place, value) for value in values], branches=True)


def _mode(place: Place) -> Mutation:
    owner = place.name.removesuffix("'").removesuffix("training").rstrip(".") or "the module"
    text = f"{owner} is in {'eval' if place.value else 'training'} mode"
    return replace(setting(place, not place.value), dimension=f"the mode of {owner}", text=text)


def _others(place: Place, runner: VariantRunner, ties: Ties, hints: Hints) -> Iterator[Any]:
    """Yield other values for an option, from its annotation, its type and the source."""
    value, annotation = place.value, place.parameter.annotation
    yield from _members(annotation)
    if isinstance(value, bool):
        yield not value
    elif isinstance(value, enum.Enum):
        yield from type(value)
    elif isinstance(value, str):
        if value in REDUCTIONS:
            yield from REDUCTIONS
        yield from hints.strings(place.name, value)
    elif place in ties.dims:
        yield from _dims(place, runner)
    elif place in ties.options and isinstance(value, int):
        # A negative number is mostly a marker, and one that is above 0 may have to be.
        yield from (n for n in (value + 1, value - 1, 2 * value, value + 2) if value >= 0 and n >= min(value, 1))
    elif place in ties.options:
        # It stays on its side of 1, as a probability or an exponent may have to.
        towards = (value + math.copysign(1, value)) / 2
        scaled = (towards if 1 < abs(value) <= 2 else value / 2, towards if 0.5 <= abs(value) < 1 else value * 2)
        yield from scaled if value else (0.1, 0.5)
    offers_none = place.parameter.default is None or type(None) in typing.get_args(annotation)
    if value is not None and offers_none:
        yield None


def _members(annotation: Any) -> Iterator[Any]:
    """Yield the members of a Literal or an Enum, also inside a union."""
    if typing.get_origin(annotation) is typing.Literal:
        yield from typing.get_args(annotation)
    elif isinstance(annotation, enum.EnumMeta):
        yield from annotation
    else:
        for part in typing.get_args(annotation):
            yield from _members(part)


def _dims(place: Place, runner: VariantRunner) -> Iterator[int]:
    """Yield the values to try for an option that is a dim.

    Where values sum to 1 or are sorted along the dim, it may only be written the other way.
    """
    tensors, dim = runner.example.tensors, place.value
    rank = max(tensor.value.dim() for tensor in tensors)
    is_bound = any(
        invariant.axis is not None and invariant.axis in (dim, dim - tensor.value.dim())
        for tensor in tensors
        if tensor.value.dim() > 1
        for invariant in runner.example.invariants(tensor)
    )
    others = [*range(rank), *range(-1, -rank - 1, -1)]
    yield from (other for other in others if not is_bound or (other - dim) % rank == 0)
