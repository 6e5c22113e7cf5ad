"""Pairing the tensors of a model with those of a reference that has its own."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .inventory import Slot
from .repeatable import RepeatableCall
from .structure import is_constant


@dataclass(frozen=True)
class Pairing:
    """Each mapping goes from a slot of the reference's to one of the model's."""

    equal: dict[int, int]  # the pairs that hold the same values
    unequal: dict[int, int]  # trainable ones only: a mask or a table that differs is a difference in the code


def pair_slots(subject: RepeatableCall) -> Pairing:
    """Pair by name and values, then by values alone, then by name alone, and last by order if all shapes agree."""
    slots, values = subject.slots, subject.values
    theirs, ours = _candidates(slots)

    def is_equal(their: int, our: int) -> bool:
        return values[their].shape == values[our].shape and values[their].to(values[our]).equal(values[our])

    def is_namesake(their: int, our: int) -> bool:
        return values[their].shape == values[our].shape and bool(set(slots[their].paths) & set(slots[our].paths))

    pairs: dict[int, int] = {}
    for matches in (lambda *both: is_namesake(*both) and is_equal(*both), is_equal, is_namesake):
        pairs |= dict(_unique_matches(theirs, ours, pairs, matches))
    pairs |= _in_order(values, theirs, ours, pairs)
    pairing = Pairing({}, {})
    for their, our in pairs.items():
        if is_equal(their, our):
            pairing.equal[their] = our
        elif slots[their].tensor.requires_grad or slots[our].tensor.requires_grad:
            pairing.unequal[their] = our
    return pairing


def _candidates(slots: Sequence[Slot]) -> tuple[list[int], list[int]]:
    """Return the weights and buffers of the reference that can be replaced, and the tensors that the model holds."""
    theirs, ours = [], []
    for index, slot in enumerate(slots):
        is_weight = bool(slot.paths) or slot.tensor.requires_grad
        if slot.is_of_helper and is_weight and slot.setters:
            theirs.append(index)
        elif not slot.is_of_helper and slot.kind != "argument" and (is_weight or slot.kind == "attribute"):
            ours.append(index)
    return theirs, ours


def _in_order(values: Sequence[Tensor], theirs: list[int], ours: list[int], known: dict[int, int]) -> dict[int, int]:
    """Pair what is left by its order. The outputs will show if that is wrong, though not for constants of one shape."""
    their_rest, our_rest = [i for i in theirs if i not in known], [i for i in ours if i not in known.values()]
    shapes = [values[i].shape for i in our_rest]
    if [values[i].shape for i in their_rest] != shapes:
        return {}
    pairs = zip(their_rest, our_rest, strict=True)
    return {their: our for their, our in pairs if shapes.count(values[our].shape) == 1 or not is_constant(values[our])}


def _unique_matches(
    theirs: list[int], ours: list[int], known: dict[int, int], matches: Callable[[int, int], bool]
) -> Iterator[tuple[int, int]]:
    """Yield the unpaired slots that match each other and no third one, as two biases of zeros would."""
    free = [our for our in ours if our not in known.values()]
    found = {their: [our for our in free if matches(their, our)] for their in theirs if their not in known}
    claimed = [our for candidates in found.values() for our in candidates]
    for their, candidates in found.items():
        if len(candidates) == 1 and claimed.count(candidates[0]) == 1:
            yield their, candidates[0]


def tied_on_one_side(subject: RepeatableCall) -> tuple[str, str, bool] | None:
    """Find two names that are one weight in one model and two in the other. The flag says that the model ties them."""
    parameters = [slot for slot in subject.slots if isinstance(slot.tensor, torch.nn.Parameter)]
    for tied in (slot for slot in parameters if slot.tensor.requires_grad):
        others = [slot for slot in parameters if slot.is_of_helper != tied.is_of_helper]
        holders = {path: slot for path in tied.paths for slot in others if path in slot.paths}
        for first, second in zip(holders, list(holders)[1:], strict=False):
            if holders[first] is not holders[second]:
                return first, second, not tied.is_of_helper
        copies = [slot.paths[0] for slot in others if slot.paths and _is_a_copy(slot.tensor, tied.tensor)]
        if len(tied.paths) > 1 and len(copies) > 1:
            return copies[0], copies[1], not tied.is_of_helper
    return None


def _is_a_copy(tensor: Tensor, other: Tensor) -> bool:
    return tensor.shape == other.shape and bool(tensor.to(other).equal(other)) and not is_constant(tensor)


def only_in_the_reference(subject: RepeatableCall, pairs: dict[int, int]) -> list[str]:
    """Return the weights that the reference trains, and that have no pair."""
    slots = enumerate(subject.slots)
    return [slot.name for i, slot in slots if slot.is_of_helper and slot.tensor.requires_grad and i not in pairs]


def frozen_in_the_model(subject: RepeatableCall, pairs: dict[int, int]) -> list[str]:
    """Return the weights that only the reference trains, unless the model is frozen as a whole."""
    both = [(subject.slots[their], subject.slots[our]) for their, our in pairs.items()]
    if not any(our.tensor.requires_grad for _, our in both):
        return []
    return [our.name for their, our in both if their.tensor.requires_grad and not our.tensor.requires_grad]
