"""Which weights and modules of two runs belong together."""

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

from .logs import Weight


def pair_weights(ours: Sequence[Weight], theirs: Sequence[Weight]) -> dict[str, str]:
    """Return their first name for each of our weights that has a partner, by our first name.

    Names decide if they have all of ours, but for a wrapper around all. Otherwise names with no number in them
    do, since numbers shift. Then come the first values, the order if all remaining shapes agree, and the other names.
    """
    for starts in itertools.product((0, _common_prefix(ours)), (0, _common_prefix(theirs))):
        own, known = map(_table, (ours, theirs), starts)
        if own.keys() <= known.keys():
            return _by_name(own, known)
    worded = {name: one for name, one in _table(ours).items() if not any(map(str.isdigit, name.split(".")))}
    pairs = _by_name(worded, _table(theirs))
    pairs |= _unique(*_left(ours, theirs, pairs), lambda weight: weight.digest and (weight.shape, weight.digest))
    rest, free = _left(ours, theirs, pairs)
    if [one.shape for one in rest] == [one.shape for one in free]:
        return pairs | {own.names[0]: other.names[0] for own, other in zip(rest, free, strict=True)}
    return _by_name(_table(rest), _table(free)) | pairs


def _left(
    ours: Sequence[Weight], theirs: Sequence[Weight], pairs: Mapping[str, str]
) -> tuple[list[Weight], list[Weight]]:
    taken = set(pairs.values())
    return [one for one in ours if one.names[0] not in pairs], [one for one in theirs if one.names[0] not in taken]


def _table(weights: Iterable[Weight], start: int = 0) -> dict[str, Weight]:
    return {name[start:]: weight for weight in weights for name in weight.names}


def _common_prefix(weights: Iterable[Weight]) -> int:
    """Return the length of the path of modules that all the names begin with, and its dot."""
    module = common_module(list(_table(weights)))
    return len(module) + bool(module)


def _by_name(ours: Mapping[str, Weight], theirs: Mapping[str, Weight]) -> dict[str, str]:
    pairs = ((own, theirs[name]) for name, own in reversed(list(ours.items())) if name in theirs)
    return {own.names[0]: other.names[0] for own, other in pairs if own.shape == other.shape}


def _unique(ours: Sequence[Weight], theirs: Sequence[Weight], key: Callable[[Weight], Hashable]) -> dict[str, str]:
    counts, known = Counter(map(key, (*ours, *theirs))), {key(one): one.names[0] for one in theirs}
    return {one.names[0]: known[key(one)] for one in ours if key(one) and counts[key(one)] == 2 and key(one) in known}


def module_names(pairs: Mapping[str, str]) -> Callable[[str], str]:
    """Return what gives their name for one of our modules, going by the weights in it or in a module around it."""
    known: dict[str, str] = {}
    for ours, theirs in pairs.items():
        while ours and theirs:
            ours, theirs = parent_of(ours), parent_of(theirs)
            known.setdefault(ours, theirs)

    def rename(name: str) -> str:
        around = name
        while around and around not in known:
            around = parent_of(around)
        return (known.get(around, around) + "." + name[len(around) :].lstrip(".")).strip(".")

    return rename


def parent_of(name: str) -> str:
    return name.rpartition(".")[0]


def is_within(name: str, module: str) -> bool:
    return not module or name.startswith(module + ".")


def common_module(names: Sequence[str]) -> str:
    module = parent_of(names[0]) if names else ""
    while not all(is_within(name, module) for name in names):
        module = parent_of(module)
    return module
