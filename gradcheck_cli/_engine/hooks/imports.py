"""Acting on a module as soon as it is imported, without importing it."""

import importlib.abc
import importlib.util
import os
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ..compat.patching import Patches


def after_import(
    name: str, callback: Callable[[ModuleType], None], patches: Patches, variables: Mapping[str, str] | None = None
) -> None:
    """Call back with a module now if it is imported, and else once it is, for as long as the patches last.

    `variables` are in the environment while it is imported.
    """
    if (module := sys.modules.get(name)) is not None:
        callback(module)
    else:
        sys.meta_path.insert(0, finder := _Finder(name, callback, patches, variables or {}))
        patches.callback(sys.meta_path.remove, finder)


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(
        self, name: str, callback: Callable[[ModuleType], None], patches: Patches, variables: Mapping[str, str]
    ) -> None:
        self._name, self._callback, self._patches, self._variables = name, callback, patches, variables
        self._is_searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        with Patches() as patches:
            patches.replace(self, "_is_searching", True)
            spec = importlib.util.find_spec(name)
        if spec is None or spec.loader is None or spec.origin is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_call(module: ModuleType) -> None:
            with Patches() as patches:
                for variable, value in self._variables.items():
                    patches.set_item(os.environ, variable, value)
                execute(module)
            self._callback(module)

        self._patches.replace(spec.loader, "exec_module", execute_and_call)
        return spec
