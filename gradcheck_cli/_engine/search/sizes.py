"""Finding the sizes of a case, by asking forward which axes it lets grow together."""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from .hints import Hints
from .invariants import tensor_like
from .mutations import Dimension, Draft, Mutation
from .places import Place
from .resizing import Member, Size
from .ties import Ties
from .variants import VariantRunner

MAX_SUBSETS = 48  # that are tried of the axes of one length
MAX_LINKS = 12  # tried between axes of different lengths
MAX_FACTOR = 64
LARGE = (33, 65, 129, 257)  # just past the usual blocks

Group = tuple[Member, ...]


def size_dimension(size: Size, hints: Hints) -> Dimension:
    n = size.value
    beyond = [2 * block + 1 for block in hints.blocks if 2 * block + 1 > LARGE[-1]]
    wanted = (n + 1, 1, 2, 0, 2 * n, *LARGE, *beyond, n - 1, *(block + 1 for block in hints.blocks), 3, n + 3, 64)
    lengths = dict.fromkeys(size.at_least(length) for length in wanted if length >= 0)
    return Dimension(size.name, [size.to(length) for length in lengths if length != n])


class Sizes:
    """The sizes of a case: `found` can be varied, and `fixed` names the axes that cannot."""

    def __init__(self, runner: VariantRunner, ties: Ties, hints: Hints) -> None:
        self._runner, self._riders, self._hints = runner, tuple(ties.riders), hints
        self.found: list[Size] = []
        equal: dict[int, list[Member]] = defaultdict(list)
        for place in runner.example.tensors:
            for axis, length in enumerate(place.value.shape):
                equal[length].append(Member(place, axis))
        for place in ties.sizes:
            equal[place.value].append(Member(place, None))
        self._order = [member for members in equal.values() for member in members]
        stuck = {n: left for n, members in equal.items() if n and (left := self._divide(n, tuple(members)))}
        self._link(stuck)
        self.fixed = [self._name(group) for group in stuck.values() if group[0].axis is not None]

    def _divide(self, n: int, members: Group) -> Group:
        """Add the sizes among the axes of one length to `found`, and return the members that are left over."""
        whole = self._stepped(n, members, is_probe=False)
        parts, left = self._free_parts(n, members, whole)
        if not all(map(_is_an_input, parts)):
            parts, whole = list(filter(_is_an_input, parts)), None
        for part in parts:
            others = [other.name for other in parts if other is not part]
            self.found.append(replace(part, twin=others[0] if len(others) == 1 else ""))
        if whole is None:
            return left
        if _is_an_input(whole):
            names = [part.name for part in parts]
            if left:
                names.append(self._name(left))
            self.found.append(replace(whole, name=" = ".join(names)) if parts else whole)
        return ()

    def _free_parts(self, n: int, members: Group, whole: Size | None) -> tuple[list[Size], Group]:
        """Return the sizes that subsets of the members make by themselves, and the members that are in none."""
        parts, left = [], members
        lost = len(self._runner.lost)
        for group in itertools.islice(_subsets(sorted(members, key=_bulk)), MAX_SUBSETS):
            if len(self._runner.lost) > lost:  # code that crashes on one mismatch will crash on the next
                break
            if not set(group) < set(left):
                continue
            is_partial = {member.place for member in group} != {member.place for member in members}
            if is_partial and (self._runner.is_wary or self._is_unread(n, group)):
                break
            if part := self._part(n, group, whole):
                parts.append(part)
                left = tuple(member for member in left if member not in group)
        if parts and (part := self._part(n, left, whole)):
            return [*parts, part], ()
        return parts, left

    def _is_unread(self, n: int, group: Group) -> bool:
        """Tell whether forward ignores the end of a longer tensor. It may then not check for a shorter one either."""
        return self._runner.ignores(self._probe(self._size(n, group), n + 1))

    def _part(self, n: int, group: Group, whole: Size | None) -> Size | None:
        """Return the size that the group makes, if it is free of the other axes of its length.

        It is free only if forward takes it both larger and smaller.
        """
        if all(member.axis is None for member in group):
            return None
        size = self._size(n, group := tuple(sorted(group, key=self._order.index)))
        reach = (1, 2) if whole is None else dict.fromkeys((1, whole.at_least(n + 1) - n))
        if not any(self._takes(size, n + step) for step in reach) or not (stepped := self._stepped(n, group)):
            return None
        smaller = next((length for length in range(n - 1, 0, -1) if stepped.allows(length)), None)
        return stepped if smaller is None or self._takes(stepped, smaller) else None

    def _stepped(self, n: int, group: Group, *, is_probe: bool = True) -> Size | None:
        """Return the size that the group makes, with its step. None if it cannot be varied."""
        if all(member.axis is None for member in group):
            return None
        size = self._with_step(self._size(n, group), is_probe)
        return None if size is None or self._is_stated_elsewhere(size) else size

    def _is_stated_elsewhere(self, size: Size) -> bool:
        """Tell whether the size is a module's own, and forward does not read longer weights to the end.

        An LSTM's kernel goes by `hidden_size` and checks no shapes, so it would read past the end of shorter ones.
        """
        places = [member.place for member in size.members if member.axis is not None]
        if not all(place.role == "state" and place.value.is_floating_point() for place in places):
            return False
        outputs = self._runner.forward(self._probe(size, size.at_least(size.value + 1)), _ending_in_nan(places))
        return outputs is not None and [t.shape for t in outputs] == [t.shape for t in self._runner.outputs]

    def _with_step(self, size: Size, is_probe: bool) -> Size | None:
        """Return the size with the step that forward keeps to, or None if there is none.

        One length that it takes may be an accident, so it must take several.
        """
        n = size.value

        def takes(*lengths: int) -> bool:
            return all(self._takes(size, length, is_probe=is_probe) for length in lengths)

        if takes(n + 1, n + 2, n + 3):
            return size
        for step in dict.fromkeys((2, 3, 4, 8, 16, n)):
            if takes(n + step, n + 2 * step, n + 3 * step):
                return replace(size, step=step)
        return replace(size, doubles=True) if takes(2 * n, 4 * n) else self._bounded(size, is_probe)

    def _bounded(self, size: Size, is_probe: bool) -> Size | None:
        """Return the size if forward takes the lengths just below it, as when it is the most that forward takes."""
        lengths = range(size.value - 1, size.value - 4, -1)
        return size if lengths[-1] > 0 and all(self._takes(size, n, is_probe=is_probe) for n in lengths) else None

    def _link(self, stuck: dict[int, Group]) -> None:
        """Find the sizes that join axes of different lengths, and take those axes out of `stuck`.

        Axes that cannot move alone may move with a multiple, as gates do, or with a neighbour, as offsets do.
        """
        tries = 0
        for n in sorted(stuck):
            if n not in stuck:  # it has been linked to a shorter one
                continue
            for links in _links_to_try(n, stuck):
                others = [
                    member._replace(factor=link.factor, offset=link.offset)
                    for link in links
                    for member in stuck[link.length]
                ]
                tries += 1
                if tries <= MAX_LINKS and (size := self._stepped(n, (*stuck[n], *others))):
                    if _is_an_input(size):
                        self.found.append(size)
                    for length in {n, *(link.length for link in links)}:
                        del stuck[length]
                    break

    def _takes(self, size: Size, length: int, *, is_probe: bool = True) -> bool:
        return (
            self._runner.forward(self._probe(size, length) if is_probe else size.to(length), is_probe=is_probe)
            is not None
        )

    def _probe(self, size: Size, length: int) -> Mutation:
        """Return the mutation that sets the size, named after all of its members.

        Sizes that differ only in their other members would otherwise have one name.
        """
        return replace(size, name=", ".join(f"{member.place.name}:{member.axis}" for member in size.members)).to(length)

    def _size(self, n: int, group: Group) -> Size:
        return Size(self._name(group), n, group, self._riders)

    def _name(self, group: Group) -> str:
        axes = [(member.place, member.axis) for member in group if member.axis is not None]
        for place, axis in axes:
            if name := self._hints.axis(place.name, place.value.dim(), axis):
                return f"{name} (axis {axis} of {place.name})"
        return f"axis {axes[0][1]} of {axes[0][0].name}" if axes else group[0].place.name


class _Link(NamedTuple):
    """A length that is `factor * n + offset` for a shorter length n."""

    length: int
    factor: int
    offset: int


def _links_to_try(n: int, lengths: Collection[int]) -> list[list[_Link]]:
    """Return each length that may follow `n` by itself, and then all of them together."""
    links = [_Link(m, m // n, 0) for m in lengths if m > n and m % n == 0 and m // n <= MAX_FACTOR]
    if n + 1 in lengths:
        links.append(_Link(n + 1, 1, 1))
    choices = [[link] for link in links]
    if len(links) > 1:
        choices.append(links)
    return choices


def _is_an_input(size: Size) -> bool:
    """Tell whether the size belongs to an argument or to a differentiated tensor.

    A size of a module's constants alone, such as the length of a fixed filter, is not the caller's to change.
    """
    return any(member.place.role == "argument" or member.place.is_differentiated for member in size.members)


def _ending_in_nan(places: Sequence[Place]) -> Mutation:
    def apply(draft: Draft) -> None:
        for place in places:
            values = draft.values(place).copy()
            values.reshape(-1)[-1:] = math.nan
            draft[place] = tensor_like(place.value, values)

    return Mutation("value", "", "those tensors end in NaN", apply)


def _bulk(member: Member) -> int:
    """Return the number of elements in the member's tensor, by which to sort.

    Small tensors are tried first: they are the ones that a kernel indexes by the sizes of the large.
    """
    return member.place.value.numel() if member.place.is_tensor else 0


def _subsets(members: Sequence[Member]) -> Iterator[Group]:
    """Yield the subsets of the members, the smallest first.

    In a large set, the arguments' axes come early, as the likeliest to be free of the rest.
    """
    for count in range(1, len(members)):
        yield from itertools.combinations(members, count)
        if count == 1 and len(members) > 5:
            yield from dict.fromkeys(
                tuple(m for m in members if m.axis == axis and m.place.role == "argument") or tuple(members[:1])
                for axis in range(3)
            )
