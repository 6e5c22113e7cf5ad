"""Extensions that nvcc has already compiled. Given a simulated tensor they would crash, or call it a CPU tensor."""

import functools
import mmap
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader
from types import BuiltinFunctionType, ModuleType
from typing import Any

from ...._model.frames import is_machinery
from ...._model.paths import shown
from ...compat.patching import Patches
from ...util import source
from ...util.trees import tensors_in
from .errors import Beyond

SYMBOL_BYTES = 2**24  # a library's table of symbols comes at its start


def is_for_cuda(file: str) -> bool:
    """Tell whether a library has CUDA kernels and takes torch's tensors."""
    try:
        with open(file, "rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return all(content.find(word, 0, SYMBOL_BYTES) >= 0 for word in (b"libc10.so", b"cudaRegisterFatBinary"))
    except (OSError, ValueError):
        return False


def reason(name: str, site: source.Site | None) -> str:
    place = f"{shown(site.file)}:{site.line}" if site else "the code"
    return f"{place} uses {name}, which is compiled for a GPU; give --build the setup.py of its source, or use a GPU"


def guard(patches: Patches) -> None:
    """Make the functions of each such module that is imported from now on refuse simulated tensors."""

    def executing(original: Callable[..., None]) -> Callable[..., None]:
        def exec_module(loader: ExtensionFileLoader, module: ModuleType) -> None:
            original(loader, module)
            if not is_machinery(loader.path) and is_for_cuda(loader.path):
                functions = {name: one for name, one in vars(module).items() if isinstance(one, BuiltinFunctionType)}
                vars(module).update({name: _refusing(one, module.__name__) for name, one in functions.items()})

        return exec_module

    patches.wrap(ExtensionFileLoader, "exec_module", executing)


def _refusing(function: Callable[..., Any], module: str) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if any(tensor.device.type == "sim" for tensor in tensors_in(args, kwargs)):
            raise Beyond(reason(f"{module}.{function.__name__}", source.here()))
        return function(*args, **kwargs)

    return call
