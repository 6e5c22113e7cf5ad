"""The one walker for nested arguments and outputs: lists, tuples, mappings and dataclasses.

A container that is reached twice is walked once, so that shared and cyclic structures take linear time.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

MAX_NESTING = 100
MAX_MIXED_ITEMS = 64  # a longer list that begins with a number is taken to hold no tensor
_SEQUENCES = (list, tuple)
_FLAT = {int, float, bool, slice, type(None), type(...), Tensor, torch.nn.Parameter}


class TooDeep(ValueError):
    def __init__(self) -> None:
        super().__init__(f"containers are nested more than {MAX_NESTING} levels deep")


class Branch(NamedTuple):
    key: Any
    label: str  # how to write it after its container's name
    value: Any


def children(tree: Any) -> list[Branch]:
    if isinstance(tree, list | tuple):
        # A subclass may give iteration and len() a meaning of its own, or refuse them.
        items = list.__iter__(tree) if isinstance(tree, list) else tuple.__iter__(tree)
        fields = dict(enumerate(getattr(type(tree), "_fields", ())))
        return [Branch(i, f".{fields[i]}" if i in fields else f"[{i}]", value) for i, value in enumerate(items)]
    if isinstance(tree, Mapping):
        return [Branch(key, f"[{key!r}]", value) for key, value in tree.items()]
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type | torch.nn.Module):
        return [Branch(f.name, f".{f.name}", getattr(tree, f.name, None)) for f in dataclasses.fields(tree)]
    return []


def size_of(container: list[Any] | tuple[Any, ...] | dict[Any, Any]) -> int:
    return next(kind.__len__(container) for kind in (list, tuple, dict) if isinstance(container, kind))  # type: ignore[arg-type]


def walk(tree: Any, name: str = "") -> Iterator[tuple[str, Any, bool]]:
    """Yield every part of the tree in reading order, as its name, itself, and whether it is a leaf."""
    pending, seen = [(name, tree, 0)], {}
    while pending:
        name, part, depth = pending.pop()
        if id(part) in seen:
            continue
        if below := [] if isinstance(part, Tensor) else children(part):
            if depth == MAX_NESTING:
                raise TooDeep
            seen[id(part)] = part
            pending += [(name + child.label, child.value, depth + 1) for child in reversed(below)]
        yield name, part, not below


def named_leaves(tree: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    return ((label, part) for label, part, is_leaf in walk(tree, name) if is_leaf)


def reachable_tensors(tree: Any, name: str, depth: int = 2) -> list[tuple[str, Tensor]]:
    """Return the tensors in the tree, and those that its other objects hold as attributes, as a distribution does."""
    found = []
    for label, leaf in named_leaves(tree, name):
        if isinstance(leaf, Tensor):
            found.append((label, leaf))
        elif depth and not callable(leaf) and not isinstance(leaf, ModuleType):
            for attribute, value in getattr(leaf, "__dict__", {}).items():
                found += reachable_tensors(value, f"{label}.{attribute}", depth - 1)
    return found


def tensors_in(args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> list[Tensor]:
    """Return the tensors among an op's arguments, where torch itself would look for them.

    This runs for every traced op.
    """
    if kwargs:
        args = (*args, *kwargs.values())
    found: list[Tensor] = []
    for value in args:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, _SEQUENCES):
            found += _tensors_among(value)
    return found


def _tensors_among(items: list[Any] | tuple[Any, ...]) -> list[Tensor]:
    """Most are a shape, an index or a list of tensors, and need no walk. A long list is judged by its first item."""
    if type(items) in (list, tuple, torch.Size):
        if len(items) > MAX_MIXED_ITEMS and isinstance(items[0], int | float):
            return []
        if _FLAT.issuperset(map(type, items)):
            return [item for item in items if isinstance(item, Tensor)]
    try:
        return [leaf for _, leaf in named_leaves(items) if isinstance(leaf, Tensor)]
    except TooDeep:  # the op will refuse it, or has no use for the tensors in it
        return []


def tensors_inside(values: Sequence[Any]) -> list[Tensor]:
    """Return the tensors in the containers among these values, dicts included."""
    return tensors_in([[value] for value in values if not isinstance(value, Tensor)])


def map_tensors(tree: Any, change: Callable[[Tensor], Any], *, cycles: bool = True) -> Any:
    """Copy the containers, with `change` applied to each tensor.

    Without `cycles`, a container that holds itself raises TooDeep.
    """
    return _mapped(tree, change, {}, cycles, 0)


def _mapped(
    part: Any, change: Callable[[Tensor], Any], done: dict[int, tuple[Any, Any]], cycles: bool, depth: int
) -> Any:
    """As a closure, this would be a cycle that keeps the tensors alive until Python next looks for garbage."""
    if isinstance(part, Tensor):
        return change(part)
    if id(part) in done:
        return done[id(part)][1]
    if not (below := children(part)):
        return part
    if depth == MAX_NESTING:
        raise TooDeep
    if cycles:
        done[id(part)] = part, part
    values = [_mapped(child.value, change, done, cycles, depth + 1) for child in below]
    done[id(part)] = part, _rebuilt(part, below, values)
    return done[id(part)][1]


def replaced(tree: Any, keys: Sequence[Any], value: Any) -> Any:
    """Return a copy of the containers along `keys`, with `value` at their end."""
    if not keys:
        return value
    below = children(tree)
    return _rebuilt(tree, below, [replaced(c.value, keys[1:], value) if c.key == keys[0] else c.value for c in below])


def _rebuilt(container: Any, below: list[Branch], values: list[Any]) -> Any:
    if isinstance(container, tuple):
        unchanged = all(value is child.value for value, child in zip(values, below, strict=True))
        return container if unchanged else _tuple_like(container, values)
    mapped = {child.key: value for child, value in zip(below, values, strict=True)}
    if isinstance(container, Mapping) and not isinstance(container, MutableMapping):
        return mapped
    fresh = copy.copy(container)
    for key, value in mapped.items():
        if isinstance(fresh, list | MutableMapping):
            fresh[key] = value
        else:
            object.__setattr__(fresh, key, value)
    return fresh


def _tuple_like(template: tuple[Any, ...], values: list[Any]) -> Any:
    """Make a tuple of the template's class that holds `values`.

    A subclass's constructor may take anything, so it is passed by, except for those that are written in C.
    """
    if hasattr(template, "n_sequence_fields"):
        return type(template)(values)
    fresh = tuple.__new__(type(template), values)
    getattr(fresh, "__dict__", {}).update(getattr(template, "__dict__", {}))
    return fresh
