"""C++ and CUDA extensions, built for the CPU with a callback at every load and store.

The preprocessed source is rewritten (`rewrite`), compiled against stand-ins for CUDA's headers (`include/`), and run on
a small library (`runtime/`) that reports to the kernel log (`bridge`). Others use this module and `errors`. The rest is
imported only when something is built.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

from ...compat import capabilities
from ...compat.patching import Patches
from ...hooks.imports import after_import
from ...util import source
from . import binaries, errors, registry

SWITCH = "GRADCHECK_CLI_CHECKED_BUILDS"  # 0 leaves extensions for the CPU to torch
_BUILDER = "torch.utils.cpp_extension"


class _Progress:
    """Tells of a build as it goes: once on stderr for each step, and each time to whoever listens."""

    def __init__(self) -> None:
        self.listener: Callable[[str], None] = lambda text: None
        self.prints = True  # a case's output is kept for its report, which is no place for this
        self._last = ""

    def __call__(self, text: str) -> None:
        self.listener(text)
        if self.prints and text != self._last:
            self._last = text
            print(f"gradcheck-cli: {text}", file=sys.stderr)


progress = _Progress()


@contextlib.contextmanager
def building(*, is_sim: bool) -> Iterator[None]:
    """Make `cpp_extension.load` and `load_inline` build with checks. CUDA sources need the simulated device."""
    with Patches() as patches:
        after_import(_BUILDER, functools.partial(_take_over, patches, is_sim), patches)
        if is_sim:
            binaries.guard(patches)
        yield


@contextlib.contextmanager
def from_setups(files: Sequence[str], *, is_sim: bool) -> Iterator[None]:
    """Build the extensions of those setup.py files with checks, and import them in place of installed ones."""
    from .packages import Packages

    with Patches() as patches:
        Packages(files, progress, is_sim=is_sim).install(patches)
        yield


def refusal(error: BaseException) -> str | None:
    """Return why an error is due to what cannot be built or simulated here, if it is."""
    seen: set[int] = set()
    cause: BaseException | None = error
    while cause is not None and id(cause) not in seen:  # a package may raise an error of its own from ours
        if isinstance(known := errors.original(cause), errors.Beyond):
            return str(known)
        if isinstance(cause, ImportError) and cause.path and binaries.is_for_cuda(cause.path):
            return binaries.reason(cause.name or cause.path, source.raised_at(error))
        seen.add(id(cause))
        cause = cause.__cause__
    return None


def defines(operator: str) -> bool:
    return operator in registry.operators


def notes() -> tuple[str, ...]:
    """Return what was left unchecked of the extensions that this process has asked for."""
    return tuple(dict.fromkeys([*registry.notes, *(note for built in registry.libraries for note in built.notes)]))


class Loaded:
    """The checked extensions of this process, which another one loads when it unpickles this."""

    def __reduce__(self) -> Any:
        if not registry.libraries:
            return tuple, ()
        from .loaded import activate_all

        return activate_all, (registry.libraries,)


def _take_over(patches: Patches, is_sim: bool, builder: ModuleType) -> None:
    capabilities.require(capabilities.Feature.EXTENSIONS)

    def compile_and_load(original: Callable[..., Any], given: dict[str, Any]) -> Any:
        from . import jit

        return jit.compile_and_load(original, given, progress, is_sim=is_sim)

    def inline(original: Callable[..., Any], given: dict[str, Any]) -> Any:
        from . import jit

        return jit.inline(original, given)

    patches.wrap(builder, "_jit_compile", functools.partial(_by_name, compile_and_load))
    patches.wrap(builder, "load_inline", functools.partial(_by_name, inline))


def _by_name(stand_in: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function so that `stand_in` gets it, and all its arguments by their names."""

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(original).bind(*args, **kwargs)
        bound.apply_defaults()
        return stand_in(original, dict(bound.arguments))

    return call
