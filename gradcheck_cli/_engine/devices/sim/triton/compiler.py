"""Compiling a launch for an H100, which needs no GPU: Triton's wheel has its own assembler."""

import contextlib
import copy
import functools
import io
import re
import traceback
import warnings
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler.errors import CompilationError, CompileTimeAssertionFailure
from triton.runtime.errors import PTXASError
from triton.tools.tensor_descriptor import TensorDescriptor

from ....._model.frames import Owner, is_machinery, owner_of
from ....compat.versions import TRITON
from ...kernels import Rejection
from .. import Unsimulated, UnsupportedTriton
from .rewrite import defined_at

TARGET = GPUTarget("cuda", 90, 32)
MAX_SHARED_BYTES = 232_448
MAX_WARPS = 32
ALIGNMENT = 16  # Triton specialises on whether this divides a pointer or an integer


@dataclass(frozen=True)
class _Pointer:
    """A stand-in for a tensor, with all that the compiler asks of one."""

    dtype: Any
    misalignment: int

    def data_ptr(self) -> int:
        return self.misalignment


def rebuilt(original: tuple[Any, ...], items: Any) -> tuple[Any, ...]:
    return type(original)(*items) if hasattr(original, "_fields") else tuple(items)


def stand_in(value: Any) -> Any:
    """Replace the tensors in an argument with stand-ins that hold no memory."""
    if isinstance(value, triton.TensorWrapper):
        return _Pointer(value.dtype, stand_in(value.base).misalignment)
    if isinstance(value, torch.Tensor):
        return _Pointer(value.dtype, int(value.storage_offset()) * value.element_size() % ALIGNMENT)
    if isinstance(value, TensorDescriptor):
        value = copy.copy(value)
        value.base = stand_in(value.base)
    return rebuilt(value, map(stand_in, value)) if isinstance(value, tuple) else value


def specialisation(value: Any, *, is_constant: bool) -> Hashable:
    """Return a key that is equal for stand-ins that compile alike."""
    if isinstance(value, tuple):
        return tuple(specialisation(item, is_constant=is_constant) for item in value)
    if type(value) is int and not is_constant:
        return value == 1, value % ALIGNMENT == 0, value.bit_length() > 31
    return type(value).__name__ if isinstance(value, float | bool) and not is_constant else repr(value)


def rejection(kernel: Any, arguments: Mapping[str, Any], fully: bool) -> Rejection | None:
    """Compile a launch, and return why the compiler or an H100 would refuse it, if either would.

    `arguments` are stand-ins and launch options. Without `fully` only the front end runs, which finds nearly all and is
    far faster. An error that is not due to the kernel is raised as `Unsimulated`.
    """
    try:
        return _rejection(kernel, dict(arguments), fully)
    except (OSError, MemoryError) as error:
        raise Unsimulated(f"Triton's compiler cannot run here: {error}") from None
    except Exception as error:
        change = f"its compiler cannot be called as we call it ({type(error).__name__}: {_first_line(error)})"
        raise UnsupportedTriton(TRITON.unsupported(change)) from error


def compiled(kernel: Any, arguments: Mapping[str, Any]) -> Any:
    return _compile(kernel, dict(arguments), True)


def _rejection(kernel: Any, arguments: dict[str, Any], fully: bool) -> Rejection | None:
    site = defined_at(kernel)
    try:
        metadata = getattr(_compile(kernel, arguments, fully), "metadata", None)
    except (OSError, MemoryError):
        raise
    except Exception as error:  # its options and its passes raise all sorts
        if _is_raised_by_us(error):
            raise
        _compile_sound_kernel(fully and not isinstance(error, CompilationError))
        if isinstance(error, CompilationError):
            return _of_source(kernel, error)
        return Rejection(_first_line(error), site, is_tolerated=isinstance(error, PTXASError))
    if metadata and metadata.shared > MAX_SHARED_BYTES:
        reason = f"it needs {metadata.shared:,} bytes of shared memory, and an H100 has {MAX_SHARED_BYTES:,}"
        return Rejection(reason, site, is_tolerated=True)
    if metadata and metadata.num_warps > MAX_WARPS:
        reason = f"it has {metadata.num_warps} warps, and a program can have {MAX_WARPS}"
        return Rejection(reason, site, is_tolerated=True)
    return None


def _is_raised_by_us(error: Exception) -> bool:
    """Whether a line of ours raised it, or Triton missed an attribute of one of our stand-ins."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return owner_of(frame.f_code.co_filename) is Owner.CHECKER or isinstance(getattr(error, "obj", None), _Pointer)


def _sound_kernel(pointer: tl.tensor) -> None:
    tl.store(pointer, tl.load(pointer) + 1)


@functools.cache
def _compile_sound_kernel(fully: bool) -> None:
    """Raise unless a kernel that is known to be sound compiles. Only then is a rejection the fault of the user's."""
    _compile(triton.JITFunction(_sound_kernel), {"pointer": _Pointer(torch.float32, 0)}, fully)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        yield


@_quietly()
def _compile(kernel: Any, arguments: dict[str, Any], fully: bool) -> Any:
    """Compile a launch, and return the compiled kernel if `fully`.

    The kernel's own caches are left alone, in case a real GPU runs it later.
    """
    backend = triton.compiler.make_backend(TARGET)
    bind = triton.runtime.jit.create_function_from_signature(kernel.signature, kernel.params, backend)
    options, signature, constants, attributes = kernel._pack_args(backend, arguments, *bind(**arguments))
    source = triton.compiler.ASTSource(kernel, signature, constants, attributes)
    if fully:
        return triton.compile(source, target=TARGET, options=vars(options))
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    source.make_ir(TARGET, options, backend.get_codegen_implementation(options), backend.get_module_map(), context)
    return None


def _first_line(error: BaseException) -> str:
    text = getattr(error, "error_message", None) or str(error)
    text = re.sub(r"""^\w+Error\w*\((["'])(.*)\1\)$""", r"\2", text)  # it quotes the errors that it wraps
    return next(iter(text.strip().splitlines()), type(error).__name__).partition(". ")[0][:300]


def _of_source(kernel: Any, error: BaseException) -> Rejection:
    """Turn a compilation error into a rejection at the user's innermost line.

    The errors of device functions are chained, the innermost last.
    """
    chain = [error]
    while chain[-1].__cause__ is not None:
        chain.append(chain[-1].__cause__)
    site, known = defined_at(kernel), _functions_of(kernel)
    for link in chain:
        function, line = known.get(getattr(link, "src", "")), getattr(getattr(link, "node", None), "lineno", None)
        if function is not None and line is not None and not is_machinery((own := defined_at(function)).file):
            site = own._replace(line=own.line + line - 1)
    is_bare = isinstance(chain[-1], CompileTimeAssertionFailure) and not chain[-1].error_message
    reason = "a tl.static_assert fails" if is_bare else _first_line(chain[-1])
    return Rejection(reason, site, isinstance(error, CompileTimeAssertionFailure))


def _functions_of(kernel: Any) -> dict[str, Any]:
    """Return the kernel and the device functions that it can reach by name, keyed by their source."""
    found, waiting = {}, [kernel]
    while waiting:
        if (function := waiting.pop()).src not in found:
            found[function.src] = function
            waiting += [v for v in function.get_capture_scope().values() if isinstance(v, triton.JITFunction)]
    return found
