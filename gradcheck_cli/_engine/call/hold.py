"""Holding values constant, to see whether a cut explains a gap, or to verify what lies around a waived one."""

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..compat import op_names, torch_functions, torch_modes, torch_private
from ..compat.bugs import OWN_CODE
from ..hooks import intercept
from ..trace.calls import callee_of
from ..trace.facts import Call, Cut
from ..util import source
from ..util.source import Site
from ..util.tensors import cloned, duplicate, of_class, real_size
from ..util.trees import map_tensors, tensors_in
from .edits import PlainMode, edited
from .repeatable import RepeatableCall


class ConstantOp(NamedTuple):
    op: Hashable  # the name of one of torch's, or the identity of a Function
    site: Site | None  # None for every line

    @classmethod
    def of_cut(cls, cut: Cut) -> "ConstantOp":
        return cls(cut.cause.function.identity if cut.cause.function else cut.op, cut.site)

    @classmethod
    def of_call(cls, call: Call) -> "ConstantOp":
        return cls(call.callee.identity, None)


class ConstantInput(NamedTuple):
    callee: Hashable  # the identity of a Function, or None for the whole case
    position: int


Constant = ConstantOp | ConstantInput


class Hold(PlainMode):
    """A mode that gives the held ops, in every call after the first, the operands that they had in the first."""

    def __init__(self, ops: Collection[ConstantOp]) -> None:
        super().__init__()
        self._ops, self._names = ops, {held.op for held in ops}
        self._recorded: dict[tuple[ConstantOp, int, Any, Any], Tensor] = {}
        self._counts: Counter[ConstantOp] = Counter()

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        self._counts.clear()
        with intercept.listening(self, in_backward=False):
            yield

    def _held(self, name: Hashable, args: Any, kwargs: Mapping[str, Any]) -> Any:
        if name not in self._names or torch_private.inside_function_forward():
            return args, kwargs
        if (place := ConstantOp(name, source.here())) not in self._ops and ConstantOp(name, None) not in self._ops:
            return args, kwargs
        keeps_target = isinstance(name, str) and op_names.writes_in_place(name) and name not in op_names.UNLINKS
        target = args[0] if args and keeps_target else None
        # A Function that is handed a module gives its parameters their gradients, but only if its backward runs.
        stays_in_graph = not isinstance(name, str) and place not in self._ops and any(map(callable, args))

        def hold(tensor: Tensor) -> Tensor:
            if tensor is target or not (tensor.requires_grad or name == "grad"):
                return tensor
            self._counts[place] += 1
            key = (place, self._counts[place], tensor.dtype, tensor.shape)
            if key not in self._recorded:
                self._recorded[key] = duplicate(tensor)
            value = of_class(tensor, duplicate(self._recorded[key]))
            return cloned(value.requires_grad_()) if stays_in_graph else value

        with OWN_CODE, torch_modes.untraced():
            return map_tensors((args, kwargs), hold)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.autograd.grad:  # what it loses is in its results
            return self._held("grad", func(*args, **(kwargs or {})), {})[0]
        args, kwargs = self._held(op_names.name_of(func), args, kwargs or {})
        return func(*args, **kwargs)

    def function_forward(self, apply: Callable[..., Any], cls: type, args: tuple[Any, ...], kwargs: Any) -> Any:
        names: list[Hashable] = [callee_of(cls).identity]
        if not torch_functions.is_hand_written(cls):
            names.append(cls.__name__)
        for name in names:
            args, kwargs = self._held(name, args, kwargs)
        return apply(*args, **kwargs)


def held(subject: RepeatableCall, holds: Collection[Constant], callee: Hashable = None) -> RepeatableCall:
    """Return the subject with these inputs and ops held constant.

    `callee` is the identity of the Function that the subject is one call of. Ops are held only in a whole case.
    """
    inputs = [hold.position for hold in holds if isinstance(hold, ConstantInput) and hold.callee == callee]
    frozen = {i: np.ones(real_size(value), dtype=bool) for i, value in enumerate(subject.inputs) if i in inputs}
    subject = replace(subject, frozen={**subject.frozen, **frozen})
    ops = {hold for hold in holds if isinstance(hold, ConstantOp)}
    return subject.holding(lambda: Hold(ops).scope) if ops and callee is None else subject


def up_to_held_calls(subject: RepeatableCall, holds: Collection[Constant]) -> RepeatableCall | None:
    """Return the map from the inputs to what the held Functions are given.

    Holding them hides the code before them from the outputs.
    """
    identities = [hold.op for hold in holds if isinstance(hold, ConstantOp) and hold.site is None]
    given: list[Tensor] = []

    def note(apply: Callable[..., Any], cls: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        if torch.is_grad_enabled():
            given.extend(cloned(tensor) for tensor in tensors_in(args, kwargs) if tensor.requires_grad)
        return apply(*args, **kwargs)

    @contextlib.contextmanager
    def afresh() -> Iterator[None]:
        given.clear()
        yield

    for identity in identities:
        subject = edited(subject, identity, note)
    return subject.within(afresh).transformed(lambda *_: tuple(given), {}) if identities else None
