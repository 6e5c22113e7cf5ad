"""The modules and optimisers that are alive in a running program."""

import gc
from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import Tensor

from ..compat import torch_private
from ..trace.facts import TensorInfo
from ..util.heap import whole_heap

T = TypeVar("T")


def live_instances(cls: type[T], attribute: str) -> list[T]:
    """Those whose constructor has got as far as setting `attribute`."""
    with whole_heap():
        return [thing for thing in gc.get_objects() if issubclass(type(thing), cls) and attribute in vars(thing)]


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
