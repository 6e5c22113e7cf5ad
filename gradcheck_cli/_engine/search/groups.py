"""An axis that some tensors may have shorter, each slice serving a group, as keys do in grouped-query attention."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from .invariants import Values, tensor_like
from .mutations import Dimension, Draft, Invalid, Mutation
from .resizing import Member, Size
from .variants import VariantRunner

LEAST_RANK = 3
Spread = Callable[[Values, int], Values]
_SPREADS: dict[str, Spread] = {
    "repeated": lambda values, axis: values.repeat(2, axis),
    "tiled": lambda values, axis: np.concatenate([values, values], axis),
}


def group_dimensions(runner: VariantRunner, sizes: Sequence[Size]) -> Iterator[Dimension]:
    """Yield a dimension for each size along which some tensors may be shorter than the others.

    A size that equals another in the example is left out, if forward lets the two part anyway.
    """
    if runner.is_wary:
        return
    for size in sizes:
        is_split = any(set(other.members) < set(size.members) for other in sizes)
        if size.value > 1 and not is_split and len(size.members) > 1 and all(map(_may_group, size.members)):
            yield Dimension(f"groups along {size.name}", list(_grouped(runner, size)))


def _may_group(member: Member) -> bool:
    place, axis = member.place, member.axis
    if axis is None or place.role != "argument" or (member.factor, member.offset) != (1, 0):
        return False
    return bool(place.value.dim() >= LEAST_RANK and axis < place.value.dim() - 1)


def _grouped(runner: VariantRunner, size: Size) -> Iterator[Mutation]:
    """Yield the mutations that double the axis in only some of the tensors.

    Forward must treat the shorter tensors as if each of their slices were there twice.
    """
    members = size.members
    for short in dict.fromkeys((members[1:], members[:-1], members[-2:], members[-1:])):
        if not (long := tuple(member for member in members if member not in short)):
            continue
        grown = replace(size, members=long).to(2 * size.value)
        axes = (f"axis {member.axis} of {member.place.name}" for member in (long[0], short[0]))
        text = " is twice ".join(axes) + "".join(f" and of {member.place.name}" for member in short[1:])
        mutation = Mutation("broadcast", f"groups along {size.name}", text, _alone(grown, members))
        if (outputs := runner.forward(mutation)) is None:
            continue
        for name, spread in _SPREADS.items():
            control = replace(mutation, text=f"{text}, {name}", apply=_spreading(mutation, short, spread))
            if runner.alike(outputs, runner.forward(control)):
                yield replace(mutation, control=control)
                break


def _alone(resizing: Mutation, members: Sequence[Member]) -> Callable[[Draft], None]:
    """Return a way to apply the resizing that refuses tensors which have already been changed.

    A new size is worked out from the example, so it would undo any earlier change to them.
    """

    def apply(draft: Draft) -> None:
        if any(member.place in draft.changed for member in members):
            raise Invalid
        resizing.apply(draft)

    return apply


def _spreading(mutation: Mutation, short: Sequence[Member], spread: Spread) -> Callable[[Draft], None]:
    def apply(draft: Draft) -> None:
        mutation.apply(draft)
        for member in short:
            draft.reserve(member.place.value.numel())
            draft[member.place] = tensor_like(member.place.value, spread(draft.values(member.place), member.axis or 0))

    return apply
