"""Making a custom op again in another process, from what it has registered in this one."""

import importlib
import inspect
import re
import sys
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS, CustomOpDef

from ..._model.frames import Owner, owner_of

_C: Any = torch._C
_OPS: Any = torch.ops


def registered_by_the_user() -> list[Any]:
    """Return what code may look up by name in `torch.ops`, for it to be pickled before that code runs."""
    own = [definition for definition in OPDEFS.values() if _is_the_users(definition)]
    return [*(_Library(path) for path in sorted(_OPS.loaded_libraries) if owner_of(path) is Owner.USER), *own]


def reduce(value: Any) -> Any:
    """Return how to pickle an op or its definition, and None for anything else."""
    if isinstance(value, CustomOpDef) and _is_the_users(value):
        kernels = {kind: _unwrapped(kernel) for kind, kernel in value._backend_fns.items()}
        state = value._init_fn, kernels, value._abstract_fn, value._setup_context_fn, value._backward_fn, value._vmap_fn
        return _declare, (value._namespace, value._name, value._schema), state, None, None, _define
    if isinstance(value, CustomOpDef):
        return _definition_of, (value._qualname, _registering_modules(value._qualname))
    if isinstance(value, torch._ops.OpOverload):
        return getattr, (value.overloadpacket, value._overloadname)
    if isinstance(value, torch._ops.OpOverloadPacket):
        return _packet, (value._qualified_op_name, _registering_modules(value._qualified_op_name))
    return None


class _Library:
    """A shared library of ops, which is loaded where it is unpickled."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_library, (self._path,)


def _load_library(path: str) -> None:
    _OPS.load_library(path)


def _is_the_users(definition: CustomOpDef) -> bool:
    code = getattr(inspect.unwrap(definition._init_fn), "__code__", None)
    return code is not None and owner_of(code.co_filename) is Owner.USER


def _unwrapped(kernel: Any) -> Any:
    """Return the function that the user registered, from inside torch's wrapper."""
    return inspect.getclosurevars(inspect.unwrap(kernel)).nonlocals["fn"]


def _declare(namespace: str, name: str, schema: str) -> CustomOpDef:
    """Make the op without its functions, which may refer to the op itself."""
    return CustomOpDef(namespace, name, schema, _declare)


def _define(definition: CustomOpDef, state: tuple[Any, ...]) -> None:
    definition._init_fn, kernels, definition._abstract_fn, definition._setup_context_fn, backward, vmap = state
    definition._backward_fn = backward
    for kind, kernel in kernels.items():
        definition.register_kernel(kind, kernel)
    if vmap is not None:
        definition.register_vmap(vmap)


def _registering_modules(name: str) -> list[str]:
    """Return the installed modules that may have registered an op: its namespace's, and those that torch names."""
    namespace = name.partition("::")[0]
    files = set(re.findall(r"registered at (\S+\.py):", _C._dispatch_dump(name)))
    if name in OPDEFS:
        files.add(getattr(getattr(inspect.unwrap(OPDEFS[name]._init_fn), "__code__", None), "co_filename", ""))
    modules = {key: str(getattr(module, "__dict__", {}).get("__file__")) for key, module in list(sys.modules.items())}
    named = (key for key, file in modules.items() if key == namespace or file in files)
    return [key for key in named if owner_of(modules[key]) is Owner.LIBRARY]


def _packet(name: str, modules: list[str]) -> Any:
    for module in modules:
        importlib.import_module(module)
    namespace, _, own = name.partition("::")
    return getattr(getattr(_OPS, namespace), own)


def _definition_of(name: str, modules: list[str]) -> CustomOpDef:
    _packet(name, modules)
    definition: CustomOpDef = OPDEFS[name]
    return definition
