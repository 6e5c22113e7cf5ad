"""Everything that a call reads and may change: its tensors, its objects' attributes and its generators."""

import argparse
import collections
import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, Literal

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ..._model.frames import Owner, owner_of
from ..compat import torch_private
from ..util.randomness import GENERATOR_TYPES
from ..util.signatures import argument_names, is_function_class
from ..util.tensors import is_dense
from ..util.trees import children, named_leaves, size_of, walk

# "state" is a buffer, or a module or tensor that the function closes over. An "attribute" hangs on a module without
# being registered, and "captured" is any other tensor within reach, such as a global. All are pinned and widened, but
# the last two are not moved to a device, since the user's own program would leave them behind too.
SlotKind = Literal["argument", "parameter", "state", "attribute", "captured"]
STAYING = ("attribute", "captured")
TensorSetter = Callable[[Tensor], None]

_RANKS = {"captured": 0, "attribute": 0, "state": 1, "parameter": 2, "argument": 2}  # of the ways to reach one tensor
MAX_ITEMS = 256
MAX_DEPTH = 3  # of closures and plain objects
MAX_CAPTURED_ELEMENTS = 2**22  # a larger global is a data set, too costly to copy for every call


@dataclass(eq=False)
class Slot:
    name: str
    kind: SlotKind
    tensor: Tensor  # the user's own object
    differentiable: bool
    setters: list[TensorSetter] = field(default_factory=list)  # each puts a stand-in where the user's code finds it
    stands_for: Tensor | None = None  # what those places hold now, if not `tensor`
    paths: list[str] = field(default_factory=list)  # its keys in the state_dict of a module; a tied weight has several
    is_of_helper: bool = False  # the function itself has no way to it


class Inventory:
    def __init__(
        self,
        fn: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        *,
        arguments_only: bool = False,
        helpers: Sequence[Any] = (),
        pin_variables: bool = False,
        copied: Sequence[tuple[Tensor, Tensor]] = (),
    ) -> None:
        """`helpers` are other functions that will be called on the same state.

        With `arguments_only`, no module's parameters are differentiated. With `pin_variables`, the globals, closures
        and class attributes that the code uses are put back after each call too, as a live script needs. `copied` pairs
        tensors with their copies among the arguments, for code that is given both a module and its parameters.
        """
        self._pin_variables = pin_variables
        self._copies = {id(original): copy for original, copy in copied}
        self.bindings: list[Callable[[], None]] = []  # each puts one variable back
        self._slots: dict[int, Slot] = {}
        self._seen: set[int] = set()
        self._owned: SlotKind = "state" if arguments_only else "parameter"
        self.results: dict[int, Slot] = {}  # of earlier computations, which are no slots unless a case adopts them
        self.generators: list[Any] = []
        self.containers: list[Any] = []  # the attribute dictionaries and lists to put back after each call
        arguments = [*zip(argument_names(fn, len(args)), args, strict=True), *kwargs.items()]
        leaves = [leaf for name, argument in arguments for leaf in named_leaves(argument, name)]
        # A PackedSequence keeps these on the CPU, whatever its device.
        sizes = {
            id(part.batch_sizes) for _, part, _ in walk([*args, *kwargs.values()]) if isinstance(part, PackedSequence)
        }
        for name, leaf in leaves:
            if isinstance(leaf, Tensor):
                self._add(name, "captured" if id(leaf) in sizes else "argument", leaf, None)
        self._callable(fn, "", self._owned, 0)
        for name, leaf in leaves:
            if isinstance(leaf, nn.Module):
                self._module(leaf, f"{name}.", self._owned, 0)
            elif not isinstance(leaf, Tensor):
                self._visit(name, leaf, None, 0, "captured" if arguments_only else "argument")
        own = len(self._slots)
        for helper in helpers:
            self._visit("reference", helper, None, 0)
        self.slots = list(self._slots.values())
        for slot in self.slots[own:]:
            slot.is_of_helper = True

    def with_slots(self, slots: Sequence[Slot]) -> "Inventory":
        other = copy.copy(self)
        other.slots = list(slots)
        return other

    def _add(self, name: str, kind: SlotKind, tensor: Tensor, setter: TensorSetter | None) -> None:
        slot = self._slots.get(id(self._copies.get(id(tensor), tensor)))
        if slot is not None and slot.tensor is not tensor:
            slot.stands_for = tensor
        elif slot is None:
            foreign = tensor.grad_fn is not None or not is_dense(tensor) or nn.parameter.is_lazy(tensor)
            if _RANKS[kind] < 2 and foreign:
                if tensor.grad_fn is not None and is_dense(tensor) and setter is not None:
                    self.results.setdefault(id(tensor), Slot(name, "parameter", tensor, True)).setters.append(setter)
                return
            if kind in STAYING and tensor.numel() > MAX_CAPTURED_ELEMENTS:
                return
            differentiable = tensor.requires_grad and kind in ("argument", "parameter")
            slot = self._slots[id(tensor)] = Slot(name, kind, tensor, differentiable)
        elif _RANKS[kind] > _RANKS[slot.kind]:
            slot.name, slot.kind = name, kind
            slot.differentiable = tensor.requires_grad and kind != "state"
        if setter is not None:
            slot.setters.append(setter)

    def _first_visit(self, value: object) -> bool:
        first = id(value) not in self._seen
        self._seen.add(id(value))
        return first

    def _callable(self, fn: Any, prefix: str, kind: SlotKind, depth: int) -> None:
        if isinstance(fn, functools.partial):
            self._callable(fn.func, prefix, kind, depth)
            for name, value in zip(argument_names(fn.func, len(fn.args)), fn.args, strict=True):
                self._visit(name, value, None, depth + 1)
            for name, value in fn.keywords.items():
                self._visit(name, value, functools.partial(fn.keywords.__setitem__, name), depth + 1, "state")
        elif isinstance(fn, nn.Module):
            self._module(fn, prefix, kind, depth)
        elif inspect.ismethod(fn):
            self._callable(fn.__self__, prefix, kind, depth)
            self._callable(fn.__func__, prefix, kind, depth)
        elif is_function_class(fn):
            if self._first_visit(fn):
                self._class_attributes(fn, depth)
                self._callable(fn.forward, prefix, kind, depth)
        elif isinstance(fn, FunctionType):
            self._function(fn, depth)
        else:
            self._visit("self", fn, None, depth)

    def _class_attributes(self, cls: type, depth: int) -> None:
        if not self._pin_variables:
            return
        for name, value in list(vars(cls).items()):
            if not name.startswith("_") and not isinstance(value, staticmethod | classmethod):
                self._visit(name, value, functools.partial(setattr, cls, name), depth + 1)

    def _function(self, fn: FunctionType, depth: int) -> None:
        if owner_of(fn.__code__.co_filename) is not Owner.USER or not self._first_visit(fn):
            return
        for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # an empty cell
                self._visit(
                    name, cell.cell_contents, functools.partial(setattr, cell, "cell_contents"), depth + 1, "state"
                )
        for name in _global_names(fn.__code__):
            if name in fn.__globals__:
                self._visit(name, fn.__globals__[name], functools.partial(fn.__globals__.__setitem__, name), depth + 1)
        self._visit("defaults", fn.__defaults__, None, depth + 1)

    def _module(self, root: nn.Module, prefix: str, kind: SlotKind, depth: int) -> None:
        modules = [(f"{prefix}{path}." if path else prefix, m) for path, m in root.named_modules()]
        modules = [(path, module) for path, module in modules if self._first_visit(module)]
        for path, module in modules:
            parameters, buffers = torch_private.module_tensors(module)
            holders: tuple[tuple[dict[str, Any], SlotKind], ...] = (
                (parameters, kind),
                (buffers, kind if kind in STAYING else "state"),
            )
            for holder, held in holders:
                for name, tensor in holder.items():
                    if tensor is not None:
                        self._add(path + name, held, tensor, functools.partial(holder.__setitem__, name))
                        if slot := self._slots.get(id(tensor)):
                            slot.paths.append(path.removeprefix(prefix) + name)
        for path, module in modules:
            self._attributes(module, path, depth, "attribute")
            if inspect.isfunction(forward := inspect.getattr_static(type(module), "forward", None)):
                self._function(forward, depth)

    def _attributes(self, owner: object, prefix: str, depth: int, kind: SlotKind) -> None:
        attributes = vars(owner)
        self.containers += [attributes, *(value for value in attributes.values() if type(value) in (list, dict))]
        for name, value in attributes.items():
            if name not in ("_parameters", "_buffers", "_modules"):
                self._visit(prefix + name, value, functools.partial(attributes.__setitem__, name), depth + 1, kind)

    def _visit(
        self, name: str, value: Any, setter: TensorSetter | None, depth: int, kind: SlotKind = "captured"
    ) -> None:
        if self._pin_variables and setter is not None:
            self.bindings.append(functools.partial(setter, value))
            self.containers += [value] if type(value) in (list, dict, collections.defaultdict) else []
        if isinstance(value, Tensor):
            self._add(name, kind, value, setter)
        elif isinstance(value, GENERATOR_TYPES):
            self.generators.append(value)
        elif depth > MAX_DEPTH or isinstance(value, ModuleType):
            return
        elif isinstance(value, nn.Module):
            self._module(value, f"{name}.", kind if kind == "attribute" else "state", depth)
        elif isinstance(value, list | tuple | dict):
            self._items(name, value, depth, kind)
        elif (
            inspect.isfunction(value)
            or inspect.ismethod(value)
            or isinstance(value, functools.partial)
            or is_function_class(value)
        ):
            self._callable(value, f"{name}.", "state", depth)
        elif _is_plain_object(value, kind) and self._first_visit(value):
            self._attributes(value, f"{name}.", depth, "captured" if kind == "state" else kind)

    def _items(self, name: str, container: Any, depth: int, kind: SlotKind) -> None:
        if size_of(container) > MAX_ITEMS:
            return
        put: Any = dict.__setitem__ if isinstance(container, dict) else list.__setitem__  # a subclass's may refuse
        for key, label, item in children(container):
            setter = None if isinstance(container, tuple) else functools.partial(put, container, key)
            self._visit(name + label, item, setter, depth + 1, kind)


def _is_plain_object(value: object, kind: SlotKind) -> bool:
    """An argument's attributes are always looked at; a captured object's only if its class is the user's own."""
    if not isinstance(getattr(value, "__dict__", None), dict):
        return False
    if type(value) in (argparse.Namespace, SimpleNamespace):
        return True
    file = getattr(inspect.getmodule(type(value)), "__file__", None)
    return kind == "argument" or file is None or owner_of(file) is Owner.USER


def _global_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)
