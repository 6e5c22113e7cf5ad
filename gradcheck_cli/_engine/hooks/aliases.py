"""Redirecting aliases such as `f = F.apply` that were bound before Functions were intercepted.

Such an alias passes the interception by, as one from an earlier cell of a notebook would. This module therefore
rewrites the program's heap: it asks the garbage collector for whatever holds an alias, and changes those dicts, lists,
closures, defaults and partials in place, as well as the local variables of the user's running functions. It is the one
change that `Patches` does not record, since the program may move an alias meanwhile. A second search undoes it.
"""

import contextlib
import ctypes
import functools
import gc
import inspect
import sys
import traceback
from collections.abc import Callable, Collection, Iterator
from types import BuiltinMethodType, CellType, FunctionType, MethodType
from typing import Any, NamedTuple

from ..._model.frames import Owner, owner_of
from ..compat.torch_functions import current_apply, original_apply
from ..util.heap import whole_heap


class Replacement(NamedTuple):
    old: Any
    new: Any


Replacements = dict[int, Replacement]  # by the id of the old object
Setter = Callable[[Any], object]


@contextlib.contextmanager
def rebound(classes: Collection[Any]) -> Iterator[None]:
    """Point every alias of these Functions' `apply` at the intercepted one, and afterwards back.

    It searches the whole heap several times, so it is for once in a case or a session.
    """
    with whole_heap():
        pairs = _with_replacements(classes)
        _replace(pairs)
    try:
        yield
    finally:  # by a new search, since the code inside may have moved an alias or given its name to another
        with whole_heap():
            _replace({id(new): Replacement(new, old) for old, new in pairs.values()})


def _with_replacements(classes: Collection[Any]) -> Replacements:
    """Find the existing aliases of these Functions' `apply`, and pair each with the intercepted method."""
    methods = (found for found in gc.get_referrers(*classes) if isinstance(found, BuiltinMethodType | MethodType))
    aliases: list[Any] = [m for m in methods if any(m == original_apply(cls) for cls in classes)]
    return {id(alias): Replacement(alias, current_apply(alias.__self__)) for alias in aliases}


def _replace(pairs: Replacements, depth: int = 2) -> None:
    """Put each new object wherever the heap or a running function refers to the old one.

    A tuple cannot be changed, so it is replaced as a whole, down to `depth` levels.
    """
    if not pairs:
        return
    tuples = {}
    for holder in gc.get_referrers(*(old for old, _ in pairs.values())):
        if type(holder) is tuple:
            tuples[id(holder)] = Replacement(
                holder, tuple(pairs[id(item)].new if id(item) in pairs else item for item in holder)
            )
        for value, setter in _contents(holder):
            if id(value) in pairs:
                setter(pairs[id(value)].new)
    _replace_locals(pairs)
    if depth > 1:
        _replace(tuples, depth - 1)


def _replace_locals(pairs: Replacements) -> None:
    """Replace the objects in the variables of the user's running functions, which the collector does not see."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED and owner_of(frame.f_code.co_filename) is Owner.USER:
            variables = frame.f_locals
            for name in [name for name, value in variables.items() if id(value) in pairs]:
                variables[name] = pairs[id(variables[name])].new
                if sys.version_info < (3, 13):  # `f_locals` is a copy
                    ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)


def _class_of_namespace(namespace: dict[Any, Any]) -> type | None:
    """Return the class whose attributes the dict holds. Those have to be set through the class, which caches them."""
    if "__module__" not in namespace:
        return None
    return next((owner for owner in gc.get_referrers(namespace) if isinstance(owner, type)), None)


def _contents(holder: Any) -> list[tuple[Any, Setter]]:
    """Return each object that the holder refers to, with a function that changes that reference."""
    if isinstance(holder, dict):
        owner = _class_of_namespace(holder)
        put = holder.__setitem__ if owner is None else functools.partial(setattr, owner)
        return [(value, functools.partial(put, key)) for key, value in holder.items()]
    if type(holder) is list:
        return [(value, functools.partial(holder.__setitem__, i)) for i, value in enumerate(holder)]
    if isinstance(holder, CellType):
        return [(holder.cell_contents, functools.partial(setattr, holder, "cell_contents"))]
    if isinstance(holder, FunctionType):
        return [(holder.__defaults__, functools.partial(setattr, holder, "__defaults__"))]
    if isinstance(holder, staticmethod):
        return [(holder.__func__, functools.partial(staticmethod.__init__, holder))]
    if isinstance(holder, functools.partial):
        rest = holder.args, holder.keywords, vars(holder)
        return [(holder.func, lambda func: holder.__setstate__((func, *rest)))]  # type: ignore[attr-defined]
    attributes = getattr(holder, "__dict__", None)
    return _contents(attributes) if type(attributes) is dict else []
