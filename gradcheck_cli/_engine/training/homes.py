"""Where a tensor lives: in which module, under what name, and whether `parameters()` finds it."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from ..compat import torch_private
from ..sources.modules import live_modules, variable_names

MAX_DEPTH = 3  # of plain containers inside one another
MAX_ITEMS = 1024  # a longer container holds data

HomeKind = Literal["parameter", "buffer", "attribute", "container"]


class Home(NamedTuple):
    name: str
    kind: HomeKind
    model: frozenset[int]  # the parameters of optimisers that the outermost module holds
    resting: bool  # its own module is in eval mode, while the outermost one trains
    has_trained_sibling: bool  # an optimiser holds another parameter of its own layer
    is_training: bool  # its own module is


def find_homes(trained: set[int]) -> dict[int, Home]:
    """Return the home of each tensor in a live module, by its id.

    Of several, one in a trained model is preferred, and then a registered parameter.
    """
    homes: dict[int, Home] = {}
    modules, variables = live_modules(), variable_names()
    inner = {id(child) for module in modules for child in module.children()}
    for root in (module for module in modules if id(module) not in inner):
        model = frozenset(id(parameter) for parameter in root.parameters() if id(parameter) in trained)
        prefix = f"{variables[id(root)]}." if not model and id(root) in variables else ""
        for tensor, name, kind, owner in _tensors(root, prefix, hidden=False, seen=set()):
            has_sibling = not trained.isdisjoint(map(id, owner.parameters(recurse=False)))
            home = Home(name, kind, model, root.training and not owner.training, has_sibling, owner.training)
            homes[id(tensor)] = max(homes.get(id(tensor), home), home, key=_rank)
    return homes


def _rank(home: Home) -> tuple[bool, bool, int]:
    return bool(home.model), home.kind == "parameter", len(home.name)


def _tensors(
    module: nn.Module, prefix: str, *, hidden: bool, seen: set[tuple[int, bool]]
) -> Iterator[tuple[Tensor, str, HomeKind, nn.Module]]:
    """Yield each tensor in or below a module, with its name, the kind of its place, and its own module.

    `hidden` says that the way to this module leads through a plain container.
    """
    if (id(module), hidden) in seen:
        return
    seen.add((id(module), hidden))
    parameters, buffers = torch_private.module_tensors(module)
    registered: tuple[tuple[dict[str, Any], HomeKind], ...] = (parameters, "parameter"), (buffers, "buffer")
    for table, kind in registered:
        for name, tensor in table.items():
            if tensor is not None:
                yield tensor, prefix + name, "container" if hidden else kind, module
    for name, child in module.named_children():
        yield from _tensors(child, f"{prefix}{name}.", hidden=hidden, seen=seen)
    for name in vars(module).keys() - torch_private.MODULE_ATTRIBUTES:
        for label, value in _contents(vars(module)[name], prefix + name, MAX_DEPTH):
            if isinstance(value, Tensor):
                yield value, label, "attribute" if label == prefix + name else "container", module
            elif label != prefix + name:  # a module that was put in `__dict__` itself is hidden on purpose
                yield from _tensors(value, f"{label}.", hidden=True, seen=seen)


def _contents(value: Any, name: str, depth: int) -> Iterator[tuple[str, Tensor | nn.Module]]:
    if issubclass(type(value), Tensor | nn.Module):
        yield name, value
    elif depth and issubclass(type(value), list | tuple | dict) and len(value) <= MAX_ITEMS:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in items:
            yield from _contents(item, f"{name}[{key!r}]", depth - 1)
