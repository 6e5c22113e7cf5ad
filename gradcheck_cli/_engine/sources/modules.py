"""The modules and optimisers that are alive in a running program."""

import gc
import itertools
import sys
import traceback
from collections.abc import Iterator, Mapping
from typing import TypeVar

import torch
from torch import Tensor

from ..._model.frames import is_machinery
from ..compat import torch_private
from ..trace.facts import TensorInfo
from ..util.heap import whole_heap

T = TypeVar("T")
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def live_instances(cls: type[T], attribute: str) -> list[T]:
    """Those whose constructor has got as far as setting `attribute`."""
    with whole_heap():
        things = gc.get_objects()
        kinds = {id(kind) for kind in _with_subclasses(cls)}
        found = itertools.compress(things, map(kinds.__contains__, map(id, map(type, things))))  # a loop in C
        return [thing for thing in found if attribute in vars(thing)]


def _with_subclasses(cls: type) -> Iterator[type]:
    yield cls
    subclasses: list[type] = type.__subclasses__(cls)
    for subclass in subclasses:
        yield from _with_subclasses(subclass)


def live_modules() -> list[torch.nn.Module]:
    return live_instances(torch.nn.Module, "_modules")


def is_buffer(fact: TensorInfo) -> bool:
    return any(
        torch_private.storage_key(buffer) == fact.key for module in live_modules() for buffer in module.buffers(False)
    )


def parameter_names() -> dict[int, str]:
    """The longest path to each parameter among the live modules, which is its path in the whole model."""
    names: dict[int, str] = {}
    for module in live_modules():
        for name, parameter in module.named_parameters():
            if len(name) > len(names.get(id(parameter), "")):
                names[id(parameter)] = name
    return names


def parameter_name(tensor: Tensor, names: Mapping[int, str] | None = None) -> str:
    unnamed = f"a {tuple(tensor.shape) or 'scalar'} tensor"
    return (parameter_names() if names is None else names).get(id(tensor), unnamed)


def outermost_modules() -> Iterator[torch.nn.Module]:
    """Yield the modules that are in no other, the largest first, and without a wrapper for data parallelism."""
    modules = live_modules()
    inner = {id(child) for module in modules for child in module.children()}
    for root in sorted((one for one in modules if id(one) not in inner), key=lambda one: -len(list(one.modules()))):
        yield (
            root.module if isinstance(root, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel) else root
        )


def variable_names() -> dict[int, str]:
    """Return the names that the running code has for modules and leaves, by their ids. An outer function's wins."""
    names: dict[int, str] = {}
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if not is_machinery(frame.f_code.co_filename):
            scope = frame.f_globals | dict(frame.f_locals)
            scope |= getattr(scope.pop("self", None), "__dict__", {})
            kept = ((name, value) for name, value in scope.items() if issubclass(type(value), torch.nn.Module | Tensor))
            names |= {id(value): name for name, value in reversed(list(kept))}
    return names


def plain_path(prefix: str, path: str) -> str:
    """Join two paths of modules, and leave out the steps that torch's wrappers have put in."""
    return ".".join(part for part in (prefix, *path.split(".")) if part and part not in _WRAPPERS)
