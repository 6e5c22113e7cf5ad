"""Copying the user's code with its state, to run it where the program cannot feel it.

What the user wrote goes by value, as it is now, and is never imported again. Installed packages go by name.
These bytes pass only between our own processes.
"""

import ast
import contextlib
import dis
import functools
import importlib.machinery
import importlib.util
import inspect
import io
import itertools
import marshal
import pickle
import pkgutil
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle
import torch

from ..._model.frames import Owner, owner_of
from ..compat import torch_functions, torch_modes, torch_private
from ..compat.torch_messages import text_of
from ..devices import backend_of, native
from ..hooks import operator_copies
from ..util.signatures import is_function_class
from .gaps import Absent, Uncopyable

_CACHED: Any = type(functools.cache(len))  # which pickles by its name alone
_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}
MAX_ELEMENTS = 2**28  # of the tensors that one call reaches. More is a data set or a whole large model


def dumps(value: object) -> bytes:
    buffer = io.BytesIO()
    try:
        with _users_modules_by_value(), torch_modes.untraced():
            pickler = _CodePickler(buffer)
            pickler.dump(((native.Loaded(), operator_copies.registered_by_the_user()), value))
            while modules := pickler.newly_imported():  # one pickler, so that they share their objects with the value
                pickler.dump(modules)
            pickler.dump({})
    except Exception as error:  # any object's own __reduce__ may raise anything
        raise Uncopyable(text_of(error)[:120]) from None
    return buffer.getvalue()


def loads(copied: bytes) -> tuple[Any, dict[str, ModuleType]]:
    """Return a copy, and the user's modules that it may import. A known class gets the copy's attributes."""
    unpickler, modules = pickle.Unpickler(io.BytesIO(copied)), dict[str, ModuleType]()
    try:
        _, value = unpickler.load()
        while more := unpickler.load():
            modules |= more
    except Exception as error:
        raise Uncopyable(text_of(error)[:120]) from None
    return value, modules


def dumps_plain(value: object) -> bytes:
    """Pickle records and tensors of ours."""
    buffer = io.BytesIO()
    _TensorPickler(buffer).dump(value)
    return buffer.getvalue()


def _reduce_tensor(value: object) -> Any:
    return backend_of(value.device).reduce_tensor(value) if isinstance(value, torch.Tensor) else NotImplemented


class _TensorPickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        return _reduce_tensor(value)


class _CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=pickle.HIGHEST_PROTOCOL)
        self._elements = 0
        self._imported: set[str] = set()  # each part of each name that an import in the copied code has
        self._sent: set[str] = set()

    def newly_imported(self) -> dict[str, ModuleType]:
        """Return the user's modules that the code copied so far may import as it runs, with their packages."""
        own = {name: module for name, module in list(sys.modules.items()) if _is_the_users(module)}
        named = [name for name in own if name.rpartition(".")[2] in self._imported]
        wanted = {name for name in own if any(f"{other}.".startswith(f"{name}.") for other in named)} - self._sent
        self._sent |= wanted
        return {name: own[name] for name in wanted}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            self._elements += value.numel()
            if self._elements > MAX_ELEMENTS:
                raise ValueError(f"it reaches tensors of more than {MAX_ELEMENTS:,} elements")
            return _reduce_tensor(value)
        if isinstance(value, CodeType):  # cloudpickle leaves out its file, which findings and Triton need
            self._imported.update(_imported_by(value))
            return marshal.loads, (marshal.dumps(value),)
        for reduce in (_reduce_module, _reduce_wrapper, operator_copies.reduce, _reduce_kernel):
            if reduced := reduce(value):
                return reduced
        if isinstance(value, type | FunctionType) or type(value) in self.dispatch_table:
            return super().reducer_override(value)
        return _reduce_object(value)


def _imported_by(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("IMPORT_NAME", "IMPORT_FROM"):
            yield from instruction.argval.split(".")
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _imported_by(inner)


def _reduce_wrapper(value: Any) -> Any:
    """Wrap a function afresh, or leave off a wrapper that only makes it quicker."""
    if isinstance(value, _CACHED) and _is_the_users(inspect.getmodule(value)):
        return _cached, (value.__wrapped__, value.cache_parameters())
    if isinstance(value, FunctionType) and (eager := torch_private.uncompiled(value)) is not value:
        return _itself, (eager,)
    return (torch_functions.current_apply, (value.__self__,)) if _is_torchs_apply(value) else None


def _itself(value: object) -> object:
    return value


def _reduce_object(value: Any) -> Any:
    if type(value) in _LOCKS:
        return _LOCKS[type(value)], ()
    if type(value) is itertools.count:  # from Python 3.14 on, only its repr tells its state
        return itertools.count, tuple(ast.literal_eval(f"[{repr(value).removeprefix('count(')[:-1]}]"))
    try:
        return value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    except Exception:  # any object's own __reduce__ may raise anything
        return Absent, (type(value).__name__,)


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _is_torchs_apply(value: object) -> bool:
    """Tell whether it is `Function.apply` bound to a class. Each process has its own hook on that."""
    if not isinstance(value, MethodType) or not is_function_class(value.__self__) or value.__name__ != "apply":
        return False
    return owner_of(value.__func__.__code__.co_filename) in (Owner.CHECKER, Owner.FRAMEWORK)


def _reduce_module(module: object) -> Any:
    if not isinstance(module, ModuleType):
        return None
    file = str(vars(module).get("__file__") or "")
    if file.endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES)) and owner_of(file) is Owner.USER:
        return _extension, (module.__name__, file)
    if _is_the_users(module):
        attributes = {name: value for name, value in vars(module).items() if name[:2] != "__" or name == "__path__"}
        return ModuleType, (module.__name__,), attributes
    # Some of torch's, such as `torch.ops.aten`, are objects of a class of their own that no import gives.
    return (pkgutil.resolve_name, (module.__name__,)) if module.__name__.startswith("torch.") else None


@functools.cache
def _extension(name: str, file: str) -> ModuleType:
    """Load a compiled module from its file, since one that torch built on the fly cannot be imported by name."""
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def _reduce_kernel(value: Any) -> Any:
    """Make a Triton kernel again from its function. What it has compiled so far stays behind."""
    if type(value) is not getattr(sys.modules.get("triton"), "JITFunction", None):
        return None
    options = {name: getattr(value, name) for name in ("do_not_specialize", "debug", "noinline")}
    return object.__new__, (type(value),), (value.fn, options), None, None, _set_up_kernel


def _set_up_kernel(kernel: Any, state: tuple[Any, dict[str, Any]]) -> None:
    """This comes last, since the function's globals may hold the kernel."""
    type(kernel).__init__(kernel, state[0], **state[1])


def _is_the_users(module: object) -> bool:
    file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return isinstance(file, str) and file.endswith(".py") and type(module) is ModuleType and _is_users_file(file)


@functools.cache
def _is_users_file(file: str) -> bool:
    return owner_of(file) is Owner.USER


@contextlib.contextmanager
def _users_modules_by_value() -> Iterator[None]:
    known = cloudpickle.list_registry_pickle_by_value()
    with contextlib.ExitStack() as undo:
        for name, module in list(sys.modules.items()):
            if _is_the_users(module) and module.__name__ == name and name not in known:
                cloudpickle.register_pickle_by_value(module)
                undo.callback(cloudpickle.unregister_pickle_by_value, module)
        yield
