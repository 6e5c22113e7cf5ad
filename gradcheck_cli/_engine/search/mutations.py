"""A variant is the example with a few mutations."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
from torch import Tensor

from ..util.randomness import probe_generator
from .invariants import Invariant, Values, hold, invariants_of, repaired, tensor_like, values_of
from .places import Place

# In the order in which they are applied.
MutationKind = Literal[
    "option", "size", "rank", "broadcast", "supply", "mask", "index", "value", "extreme", "twice", "grad"
]
_ORDER = get_args(MutationKind)

MIN_CAP = 100_000  # elements in all the tensors of a variant
GROWTH = 4  # times the example's, if that is more


class Invalid(Exception):
    """The mutations make no input that the code can be held to."""


class Example:
    """The places of a case, with what their values show."""

    def __init__(self, places: Sequence[Place], seed: int) -> None:
        self.places = places
        self.tensors = [place for place in places if place.is_tensor]
        self.elements = sum(place.value.numel() for place in self.tensors)
        self.cap = max(MIN_CAP, GROWTH * self.elements)
        self.sizes = {size for place in self.tensors for size in place.value.shape}
        self._streams = functools.cache(
            lambda purpose: (rng := probe_generator(seed, purpose), rng.bit_generator.state)
        )
        self.values = functools.cache(lambda place: values_of(place.value))
        self.invariants: Callable[[Place], list[Invariant]] = functools.cache(lambda place: invariants_of(place.value))

    def rng(self, purpose: str) -> np.random.Generator:
        """Return a generator that gives the same stream for the same purpose.

        To rewind a generator is much quicker than to make one.
        """
        generator, state = self._streams(purpose)
        generator.bit_generator.state = state
        return generator

    def leave_out(self, unused: Sequence[Place]) -> None:
        self.tensors = [place for place in self.tensors if place not in unused]

    @functools.cached_property
    def ordered_pairs(self) -> list[tuple[Place, Place]]:
        """Return the pairs of arguments of which one lies below the other in every element, as bounds do."""
        floats = [
            p for p in self.tensors if p.role == "argument" and p.value.is_floating_point() and p.value.numel() > 2
        ]
        pairs = (pair for pair in itertools.permutations(floats, 2) if pair[0].value.shape == pair[1].value.shape)
        return [(low, high) for low, high in pairs if (self.values(low) < self.values(high)).all()]


class Draft:
    """The values that the mutations so far have changed."""

    def __init__(self, example: Example) -> None:
        self.example = example
        self.changed: dict[Place, Any] = {}

    def __getitem__(self, place: Place) -> Any:
        return self.changed.get(place, place.value)

    def __setitem__(self, place: Place, value: Any) -> None:
        if place.is_kept:
            raise Invalid
        self.changed[place] = value

    @property
    def tensors(self) -> list[Place]:
        """Return the example's tensors, but for the optional ones that a mutation has left out."""
        return [place for place in self.example.tensors if self[place] is not None]

    def tensor(self, place: Place) -> Tensor:
        if not isinstance(value := self[place], Tensor):
            raise Invalid
        return value

    def values(self, place: Place) -> Values:
        return values_of(self.tensor(place))

    def put(self, place: Place, values: Values, *, repairs: bool = False) -> None:
        """Give a tensor new values, and raise Invalid if they break its invariants."""
        invariants = self.example.invariants(place)
        kept = repaired(invariants, values) if repairs else values if hold(invariants, values) else None
        if kept is None:
            raise Invalid
        self[place] = tensor_like(self.tensor(place), kept)

    def reserve(self, elements: int) -> None:
        """Raise Invalid if that many more elements would exceed the cap. Call it before they are allocated."""
        held = sum(value.numel() for value in map(self.__getitem__, self.example.places) if isinstance(value, Tensor))
        if held + elements > self.example.cap:
            raise Invalid

    def keep_order(self, *, repairs: bool) -> None:
        for low, high in self.example.ordered_pairs:
            if self[low] is None or self[high] is None:
                continue
            if (low in self.changed or high in self.changed) and self[low].shape == self[high].shape:
                below, above = self.values(low), self.values(high)
                if not (below < above).all():
                    if not repairs:
                        raise Invalid
                    self.put(low, np.minimum(below, above))
                    self.put(high, np.maximum(below, above))


@dataclass(frozen=True, eq=False)
class Mutation:
    kind: MutationKind
    dimension: str  # what is varied, in words
    text: str  # the mutation as a clause: "stride is 2". No other mutation has the same
    apply: Callable[[Draft], None]
    control: "Mutation | None" = None  # the same input without this mutation's point, which has to pass
    doubt: str = ""  # why the code may never have been meant for this, so that a mismatch is only a warning
    size: int | None = None  # what a size is set to
    value: Any = None  # what an option is set to
    enables_grad: Place | None = None  # what it makes require grad
    may_raise: bool = False  # backward need not take it at all, so long as it says so
    may_crash: bool = False  # no caller would pass it, so native code may leave it unchecked
    pins: str = ""  # the dimension that has to stay as it is


Variant = tuple[Mutation, ...]


def key_of(variant: Variant) -> str:
    return " and ".join(mutation.text for mutation in variant)


def drafted(example: Example, variant: Variant) -> Draft:
    """Apply the variant's mutations to the example, in the order of their kinds."""
    draft = Draft(example)
    for mutation in sorted(variant, key=lambda mutation: _ORDER.index(mutation.kind)):
        mutation.apply(draft)
        draft.keep_order(repairs=mutation.kind in ("size", "rank"))
    return draft


def setting(place: Place, value: Any) -> Mutation:
    """Return the mutation that sets an option to a value."""
    shown = f"{type(value).__name__}.{value.name}" if hasattr(type(value), "__members__") else repr(value)
    return Mutation(
        "option", place.name, f"{place.name} is {shown}", lambda draft: draft.__setitem__(place, value), value=value
    )


@dataclass(frozen=True)
class Dimension:
    """One thing to vary, and its mutations, the likeliest to find a fault first."""

    name: str
    mutations: Sequence[Mutation]
    branches: bool = False  # it chooses among paths through the code, so it is worth pairing with the others
