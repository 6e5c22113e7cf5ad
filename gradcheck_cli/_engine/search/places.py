"""The values of a case that a variant may replace, and how to put another in the place of each."""

import contextlib
import enum
import functools
import inspect
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from types import CellType, FunctionType
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from ..._model.case import Case
from ..._model.frames import Owner, owner_of
from ..call.repeatable import RepeatableCall
from ..compat import torch_private
from ..util.signatures import argument_names, declared_parameters
from ..util.tensors import is_dense, of_class
from ..util.trees import children, replaced

MAX_DEPTH = 4  # of containers and closures
MAX_ITEMS = 32  # a longer container is data, and no set of arguments
UNDECLARED = inspect.Parameter("undeclared", inspect.Parameter.POSITIONAL_ONLY)

Role = Literal["argument", "default", "state", "mode"]


class Holder(NamedTuple):
    """An attribute of one of the user's objects."""

    owner: Any
    attribute: str
    expression: str  # for the owner, in terms of `fn`, `args` and `kwargs`


class Spot(NamedTuple):
    holder: Holder | None  # None for the pair of `args` and `kwargs`
    keys: tuple[Any, ...] = ()  # through the containers below it

    @property
    def is_in_closure(self) -> bool:
        return self.holder is not None and isinstance(self.holder.owner, CellType)


@dataclass(eq=False)
class Place:
    """One tensor or option. A tensor that is reached in several ways is one place."""

    name: str
    value: Any  # in the example. That of a mode is the module's `training`
    role: Role
    spots: list[Spot] = field(default_factory=list)
    parameter: inspect.Parameter = UNDECLARED
    is_kept: bool = False
    is_differentiated: bool = False
    # A constant of the case's closure, or a setting of one of torch's layers inside a module. It may follow a size.
    is_constant: bool = False

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.value, Tensor)


def find_places(case: Case, subject: RepeatableCall) -> list[Place]:
    finder, parameters = _PlaceFinder(), declared_parameters(case.fn)
    by_name = {parameter.name: parameter for parameter in parameters}
    names = argument_names(case.fn, len(case.args))
    for position, (name, value) in enumerate(zip(names, case.args, strict=True)):
        finder.visit(name, value, Spot(None, (0, position)), f"args[{position}]", by_name.get(name, UNDECLARED))
    for name, value in case.kwargs.items():
        finder.visit(name, value, Spot(None, (1, name)), f"kwargs[{name!r}]", by_name.get(name, UNDECLARED))
    for position, parameter in enumerate(parameters):
        if parameter.default is not parameter.empty and parameter.name not in (*names, *case.kwargs):
            keys = (0, position) if parameter.kind is parameter.POSITIONAL_ONLY else (1, parameter.name)
            finder.visit(parameter.name, parameter.default, Spot(None, keys), "", parameter, "default")
    finder.callable(case.fn, "fn", "", 0)
    inputs = {id(slot.tensor) for slot in subject.slots if slot.differentiable}
    for place in finder.places:
        place.is_constant |= place.spots[0].is_in_closure
        place.is_differentiated = id(place.value) in inputs
        place.is_kept = any(covers(name, place) for name in case.keep)
    return finder.places


def covers(name: str, place: Place) -> bool:
    """Tell whether the name is that of the place, or of a container or module that holds it."""
    return place.name == name or place.name.startswith((f"{name}.", f"{name}["))


class _PlaceFinder:
    def __init__(self) -> None:
        self.places: list[Place] = []
        self._tensors: dict[int, Place] = {}
        self._seen: set[int] = set()

    def visit(
        self,
        name: str,
        value: Any,
        spot: Spot,
        expression: str,
        parameter: inspect.Parameter = UNDECLARED,
        role: Role = "argument",
        depth: int = 0,
    ) -> None:
        if isinstance(value, Tensor):
            if id(value) not in self._tensors and is_dense(value) and not nn.parameter.is_lazy(value):
                self._tensors[id(value)] = self._add(Place(name, value, role, [], parameter))
            if id(value) in self._tensors:
                self._tensors[id(value)].spots.append(spot)
        elif value is None or isinstance(value, int | float | str | enum.Enum):
            self._add(Place(name, value, role, [spot], parameter))
        elif depth >= MAX_DEPTH:
            return
        elif callable(value):
            if role != "default":
                self.callable(value, expression, f"{name}.", depth + 1)
        elif len(below := children(value)) <= MAX_ITEMS:
            for key, label, item in below:
                inner = spot._replace(keys=(*spot.keys, key))
                self.visit(name + label, item, inner, expression + label, UNDECLARED, role, depth + 1)

    def _add(self, place: Place) -> Place:
        while any(other.name == place.name for other in self.places):
            place.name += "'"
        self.places.append(place)
        return place

    def callable(self, fn: Any, expression: str, prefix: str, depth: int) -> None:
        if id(fn) in self._seen:
            return
        if isinstance(fn, nn.Module):
            self._module(fn, expression, prefix, depth)
        elif isinstance(fn, functools.partial):
            self.callable(fn.func, f"{expression}.func", prefix, depth)
        elif inspect.ismethod(fn) and isinstance(fn.__self__, nn.Module):
            self.callable(fn.__self__, f"{expression}.__self__", prefix, depth)
        elif isinstance(fn, FunctionType) and owner_of(fn.__code__.co_filename) is Owner.USER:
            self._seen.add(id(fn))
            for index, (name, cell) in enumerate(zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True)):
                with contextlib.suppress(ValueError):  # an empty cell
                    self._held(name, Holder(cell, "cell_contents", f"{expression}.__closure__[{index}]"), depth)

    def _module(self, root: nn.Module, expression: str, prefix: str, depth: int) -> None:
        self._add(Place(f"{prefix}training", root.training, "mode", [Spot(Holder(root, "training", expression))]))
        for path, module in root.named_modules():
            if id(module) in self._seen or isinstance(module, torch.jit.ScriptModule):
                continue
            self._seen.add(id(module))
            before = len(self.places)
            own = f"{expression}.get_submodule({path!r})" if path else expression
            settable = {parameter.name: parameter for parameter in declared_parameters(type(module).__init__)}
            registered = {name: value for held in torch_private.module_tensors(module) for name, value in held.items()}
            for name, value in (registered | vars(module)).items():
                if isinstance(value, Tensor) or (name in settable and value is not None):
                    label = f"{prefix}{path}.{name}" if path else prefix + name
                    self._held(label, Holder(module, name, own), depth, settable.get(name, UNDECLARED))
            for place in self.places[before:]:
                place.is_constant |= expression + path != "fn" and type(module).__module__.startswith("torch.")

    def _held(self, name: str, holder: Holder, depth: int, parameter: inspect.Parameter = UNDECLARED) -> None:
        value, expression = getattr(holder.owner, holder.attribute), f"{holder.expression}.{holder.attribute}"
        self.visit(name, value, Spot(holder), expression, parameter, "state", depth)


def with_arguments(case: Case, values: Mapping[Place, Any]) -> Case:
    """Return the case with those of the values that are passed to it as arguments."""
    args, kwargs, parameters = list(case.args), dict(case.kwargs), None
    for place, value in values.items():
        for spot in (spot for spot in place.spots if spot.holder is None):
            group, key = spot.keys[:2]
            if place.role == "default":
                parameters = parameters or declared_parameters(case.fn)
                args += [parameter.default for parameter in parameters[len(args) : 0 if group else key + 1]]
                kwargs |= {p.name: p.default for p in parameters if p.name == key and key not in kwargs}
            args, kwargs = replaced([args, kwargs], spot.keys, value)
    return replace(case, args=tuple(args), kwargs=kwargs)


@contextlib.contextmanager
def installed(case: Case, values: Mapping[Place, Any]) -> Iterator[Case]:
    """Put the values in their places, and yield the case. The user's objects are afterwards as they were."""
    made: dict[int, Any] = {}
    values = {place: made.setdefault(id(value), _like(place.value, value)) for place, value in values.items()}
    with contextlib.ExitStack() as undo:
        for place, value in values.items():
            for holder, keys in place.spots:
                if holder is not None:
                    for owner in _owners(place, holder):
                        before = getattr(owner, holder.attribute)
                        undo.callback(setattr, owner, holder.attribute, before)
                        setattr(owner, holder.attribute, replaced(before, keys, value))
        # A reference is given the arguments, and cannot know of any other change.
        is_told = all(place.role in ("argument", "default") for place in values)
        yield replace(with_arguments(case, values), reference=case.reference if is_told else None)


def _owners(place: Place, holder: Holder) -> Iterable[Any]:
    """Return the objects whose attribute is to be set. A mode is set on every submodule too."""
    owners: Iterable[Any] = holder.owner.modules() if place.role == "mode" else [holder.owner]
    return owners


def _like(original: Any, value: Any) -> Any:
    """Return the value as a tensor of the original's class, if both are tensors."""
    if not isinstance(original, Tensor) or type(value) is type(original) or not isinstance(value, Tensor):
        return value
    if isinstance(original, nn.Parameter):
        return nn.Parameter(value.detach(), value.requires_grad)
    return of_class(original, value.detach()).requires_grad_(value.requires_grad)
