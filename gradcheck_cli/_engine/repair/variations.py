"""The same call on other shapes and with other numbers, on which a patch has to hold too."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..call.inventory import Slot
from ..call.repeatable import Raised, RepeatableCall
from ..compat import torch_private
from ..hooks import intercept
from ..util.tensors import is_dense, is_inexact

MAX_LENGTHS = MAX_INTEGERS = 4  # that are varied, each by itself
SHORT = 3
SHRINK = 0.875  # of a copied element, so that it ties with no other and keeps its sign and range

Change = Callable[[Hashable, Any], Any]  # of an argument, by its place


def other_shapes(subject: RepeatableCall) -> Iterator[RepeatableCall]:
    """Yield the call with all axes of one length made longer, for each length, and then with one more axis in front.

    On a device it is also made smaller than a kernel's block, and a power of two long.
    """
    shapes = [value.shape for slot, value in zip(subject.slots, subject.values, strict=True) if _may_grow(slot, value)]
    for length in list(dict.fromkeys(n for shape in shapes for n in shape if n > 1))[:MAX_LENGTHS]:
        yield _reshaped(subject, functools.partial(_longer, length=length))
    rank = max(map(len, shapes), default=0)
    yield _reshaped(subject, lambda value: torch.stack([value, _copied(value)]) if value.dim() == rank else value)
    longest = max((n for shape in shapes for n in shape), default=0)
    if longest > SHORT and any(not value.is_cpu for value in subject.values):
        yield _reshaped(subject, _corner)
        yield _reshaped(subject, functools.partial(_in_whole_blocks, length=longest))


def _reshaped(subject: RepeatableCall, change: Callable[[Tensor], Tensor]) -> RepeatableCall:
    pairs = zip(subject.slots, subject.values, strict=True)
    values = tuple(change(value) if _may_grow(slot, value) else value for slot, value in pairs)
    return replace(subject, values=values, frozen={})


def other_options(subject: RepeatableCall) -> Iterator[RepeatableCall]:
    """Yield the call with other floats, and then with each whole number one more and one less.

    The numbers are those that its Functions get, wherever they come from, or without any those of the call itself.
    """
    listener = _Options(lambda place, value: value)
    with contextlib.suppress(Raised):
        subject.within(lambda: intercept.hearing(listener)).evaluate()
    own = dict[Hashable, Any](enumerate(subject.args))
    numbers = listener.seen or own
    changes: list[Change] = [_shrunk] if float in map(type, numbers.values()) else []
    for place in [place for place, value in numbers.items() if type(value) is int][:MAX_INTEGERS]:
        changes += [functools.partial(_moved, place, step) for step in (1, -1)]
    for change in changes:
        if listener.seen:
            yield subject.within(functools.partial(intercept.hearing, _Options(change)))
        else:
            yield replace(subject, args=tuple(itertools.starmap(change, own.items())))


class _Options(intercept.PassThrough):
    """Changes the arguments of Functions. One inside another keeps its own, which the outer backward relies on."""

    def __init__(self, change: Change) -> None:
        self.seen: dict[Hashable, Any] = {}
        self._change = change

    def function_forward(self, apply: Callable[..., Any], cls: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        if torch_private.inside_function_forward():
            return apply(*args, **kwargs)
        places = {(cls.__qualname__, number): value for number, value in enumerate(args)}
        self.seen |= {place: value for place, value in places.items() if type(value) in (int, float)}
        return apply(*itertools.starmap(self._change, places.items()), **kwargs)


def _shrunk(place: Hashable, value: Any) -> Any:
    return SHRINK**3 * value if type(value) is float else value


def _moved(wanted: Hashable, step: int, place: Hashable, value: Any) -> Any:
    return value + step if place == wanted and type(value) is int else value


def _may_grow(slot: Slot, value: Tensor) -> bool:
    return slot.kind == "argument" and is_dense(value)


def _longer(value: Tensor, length: int) -> Tensor:
    for axis in range(value.dim()):
        if value.shape[axis] == length:
            value = torch.cat([value, _copied(value.narrow(axis, length - 1, 1))], axis)
    return value


def _corner(value: Tensor) -> Tensor:
    return value[(slice(SHORT),) * value.dim()].contiguous()


def _in_whole_blocks(value: Tensor, length: int) -> Tensor:
    for axis in range(value.dim()):
        if value.shape[axis] == length:
            value = torch.cat([value, _copied(value)], axis).narrow(axis, 0, 2 ** length.bit_length()).contiguous()
    return value


def _copied(value: Tensor) -> Tensor:
    return SHRINK * value if is_inexact(value) else value
