"""The checked extensions that this process has loaded."""

import contextlib
import ctypes
import functools
import importlib.util
import sys
from collections.abc import Sequence
from types import ModuleType

from ...compat import torch_functions
from .. import blanks
from . import registry
from .bridge import Bridge
from .build import Built
from .errors import Beyond

_for_good = contextlib.ExitStack()


@functools.cache
def _bridge(runtime: str) -> Bridge:
    _for_good.enter_context(blanks.marking())
    return Bridge(runtime)


def activate(built: Built) -> None:
    """Load a library, which registers its operators."""
    if built not in registry.libraries:
        bridge, before = _bridge(built.runtime), torch_functions.operator_names()
        try:
            ctypes.CDLL(built.path)
        except OSError as error:
            raise (Beyond(built.gap) if built.gap else ImportError(str(error))) from None
        bridge.loaded(built)
        registry.libraries.append(built)
        registry.operators.update(torch_functions.operator_names() - before)


@functools.cache
def module_of(built: Built) -> ModuleType:
    activate(built)
    spec = importlib.util.spec_from_file_location(built.name, built.path)
    assert spec is not None and spec.loader is not None
    try:
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    except ImportError:
        if built.gap:  # the file with the bindings was left out
            raise Beyond(built.gap) from None
        raise
    return module


def activate_all(libraries: Sequence[Built]) -> None:
    """Load what another process has loaded, so that code which was copied from there finds it by name."""
    for built in libraries:
        activate(built)
        with contextlib.suppress(ImportError, Beyond):  # it has operators alone
            sys.modules.setdefault(built.name, module_of(built))
