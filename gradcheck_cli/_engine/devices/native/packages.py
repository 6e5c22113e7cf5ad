"""`--build`: a package's extensions are built with checks when they are first loaded, in place of any others."""

import functools
import importlib.abc
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import FileFinder, ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ...._model.settings import UsageError
from ...compat.patching import Patches
from . import compiler, registry, setups
from .build import Built, Extension, Progress, build
from .errors import Beyond
from .loaded import activate, module_of


class _Loader(importlib.abc.Loader):
    """Builds only once the module is really imported. A package may look for several, and load one."""

    def __init__(self, library: Callable[[], Built]) -> None:
        self._library = library

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return module_of(self._library())

    def exec_module(self, module: ModuleType) -> None:
        pass


class Packages:
    def __init__(self, files: Sequence[str], progress: Progress, *, is_sim: bool) -> None:
        try:
            compiler.find()
        except Beyond as error:
            raise UsageError(f"--build: {error}") from None
        self._packages = [setups.read(file, has_gpu=is_sim) for file in files]
        self._progress, self._is_sim = progress, is_sim
        self._built: dict[str, Built] = {}

    def install(self, patches: Patches) -> None:
        """Packages find their libraries by `import`, by asking a finder for a folder, or by listing that folder."""
        sys.path[:0] = [package.root for package in self._packages]
        patches.replace(sys, "dont_write_bytecode", True)
        patches.wrap(FileFinder, "find_spec", self._finding)
        patches.wrap(type(torch.ops), "load_library", self._loading)

    def _finding(self, original: Callable[..., ModuleSpec | None]) -> Callable[..., ModuleSpec | None]:
        def find_spec(finder: FileFinder, name: str, target: Any = None) -> ModuleSpec | None:
            if extension := self._extension(name, finder.path):
                origin = os.path.join(finder.path, f"{name.rpartition('.')[2]}.so")  # which `load_library` knows again
                return ModuleSpec(name, _Loader(functools.partial(self._library, extension)), origin=origin)
            return original(finder, name, target)

        return find_spec

    def _loading(self, original: Callable[..., None]) -> Callable[..., None]:
        def load_library(ops: object, path: str | Path) -> None:
            extension = self._extension(Path(path).name.partition(".")[0], os.path.dirname(path))
            original(ops, self._library(extension).path if extension else path)

        return load_library

    def _extension(self, name: str, folder: str) -> Extension | None:
        """Return the extension of that full name, or of that last name in a package like the folder."""
        ending = f".{os.path.basename(folder)}.{name}"
        extensions = (extension for package in self._packages for extension in package.extensions)
        return next((one for one in extensions if one.name == name or f".{one.name}".endswith(ending)), None)

    def _library(self, extension: Extension) -> Built:
        if extension.name not in self._built:
            try:
                if extension.has_cuda and not self._is_sim:
                    raise Beyond(f"{extension.name} has CUDA sources; run it with --device sim")
                activate(built := build(extension, self._progress))
            except Exception as error:  # a package may catch it, and go on without its extension
                registry.notes.append(f"{extension.name} could not be built: {error}")
                raise
            self._built[extension.name] = built
        return self._built[extension.name]
