"""One launch: its arguments made into values, and its programs run one after another."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime.jit import mangle_type
from triton.tools.tensor_descriptor import TensorDescriptor

from ....compat import torch_modes
from ....util import source
from ... import kernels
from ...kernels import KernelLaunch, KernelLog, Rejected, Rejection, Tuning
from .. import Unsimulated
from ..tensor import SimTensor
from . import compiler
from .builder import BUILDER, SEMANTIC, AssertFailed
from .language import NoAllocator, callee
from .memory import Memory
from .rewrite import defined_at
from .values import AS_WRITTEN, EXACT, Value, from_triton, to_triton

MAX_GRID = (2**31 - 1, 65_535, 65_535)

_tunings: list[Tuning | None] = [None]


@contextlib.contextmanager
def tuned_by(tuning: Tuning) -> Iterator[None]:
    _tunings.append(tuning)
    try:
        yield
    finally:
        _tunings.pop()


def run(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> "Launched":
    """Stand in for `JITFunction.run`: record the launch, and interpret each of its programs."""
    if kernel.is_gluon():
        raise Unsimulated("the kernel is written in Gluon")
    kernels.count_launch()
    for hook in kernel.pre_run_hooks:
        hook(*args, **kwargs)
    options = {name: kwargs.pop(name) for name in list(kwargs) if name not in kernel.arg_names}
    bound = kernel.signature.bind(*args, **kwargs)
    bound.apply_defaults()
    arguments, kernel_log = bound.arguments, kernels.current()
    launched = Launched(kernel, {name: compiler.stand_in(value) for name, value in arguments.items()}, options)
    if warmup:
        return launched
    sizes = tuple(map(operator.index, grid(dict(arguments)) if callable(grid) else grid))
    BUILDER.options.debug = bool(options.get("debug", kernel.debug) or triton.knobs.runtime.debug)
    BUILDER.options.num_warps = options.get("num_warps", 4)
    with torch_modes.untraced(), np.errstate(all="ignore"):
        launch = _record(kernel, launched.given, options, kernel_log)
        if not 0 < len(sizes) <= 3 or any(not 0 <= n <= most for n, most in zip(sizes, MAX_GRID, strict=False)):
            reason = f"its grid is {sizes}, and the most is {MAX_GRID}"
            raise Rejected(launch, Rejection(reason, launch.site or defined_at(kernel)))
        Value.kinds = EXACT if kernel_log.is_exact else AS_WRITTEN
        BUILDER.memory = memory = Memory(launch, kernel_log, sizes)
        try:
            _execute(kernel, arguments, memory)
        finally:
            del BUILDER.memory
    return launched


class Launched:
    """Stands in for the compiled kernel that a launch returns. It is compiled only if it is asked about."""

    def __init__(self, kernel: Any, given: Mapping[str, Any], options: Mapping[str, Any]) -> None:
        self.kernel, self.given, self.options = kernel, given, options

    @functools.cached_property
    def _compiled(self) -> Any:
        with torch_modes.untraced():
            return compiler.compiled(self.kernel, {**self.given, **self.options})

    def __getattr__(self, name: str) -> Any:
        if name in ("n_regs", "n_spills", "n_max_threads", "function", "module", "run"):
            raise Unsimulated(f"a kernel's {name} is known only once a GPU has loaded it")
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._compiled, name)

    def _init_handles(self) -> None:
        """Do nothing, since there is no GPU to load it on."""

    def __getitem__(self, grid: Any) -> Callable[..., object]:
        return lambda *args, stream=None: run(self.kernel, *args, grid=grid, warmup=False, **self.options)


def _record(kernel: Any, given: Mapping[str, Any], options: Mapping[str, Any], kernel_log: KernelLog) -> KernelLaunch:
    compile_ = functools.cache(functools.partial(compiler.rejection, kernel, {**given, **options}))
    launch = KernelLaunch(kernel.fn.__name__, source.here(), kernel_log.in_backward, _tunings[-1], compile_)
    if not kernel_log.watches:
        return launch
    parts = (compiler.specialisation(given[p.name], is_constant=p.is_constexpr) for p in kernel.params)
    return kernel_log.launches.setdefault((defined_at(kernel), kernel_log.in_backward, repr(options), *parts), launch)


def _execute(kernel: Any, arguments: Mapping[str, Any], memory: Memory) -> None:
    try:
        values = [
            from_triton(arguments[p.name]) if p.is_constexpr else _value(arguments[p.name], p, p.name, memory)
            for p in kernel.params
        ]
        function = callee(kernel)
        for z, y, x in itertools.product(*map(range, reversed(memory.grid))):
            memory.begin((x, y, z))
            function(*values)
    except _OnTheHost as error:  # in the words of Triton's own launcher
        raise ValueError(f"Pointer argument (at {error}) cannot be accessed from Triton (cpu tensor?)") from None
    except NoAllocator as error:
        error.args[0](0, 0, None)  # which raises Triton's own error
    except (AssertFailed, MemoryError):
        raise
    except Exception as error:
        # The compiler is the judge of whether the kernel is at fault or the interpreter falls short.
        if not Value.kinds.is_exact and (rejection := memory.launch.compile(False)):
            raise Rejected(memory.launch, rejection) from None
        if isinstance(error, Unsimulated):
            raise
        line = f" at line {site.line}" if (site := source.raised_at(error)) else ""
        raise Unsimulated(
            f"it cannot interpret {memory.launch.kernel}{line}, which Triton's compiler accepts"
        ) from error
    memory.finish()


class _OnTheHost(Exception):
    """A pointer argument is a CPU tensor. The error holds the argument's number."""


def _value(given: Any, parameter: Any, name: str, memory: Memory) -> Any:
    if isinstance(given, torch.Tensor | triton.TensorWrapper):
        tensor = given.base if isinstance(given, triton.TensorWrapper) else given
        if not isinstance(tensor, SimTensor) and tensor.numel():
            raise _OnTheHost(parameter.num)
        dtype = _element_type(given.dtype)
        # A widened kernel keeps the types that it was written for, and only its arithmetic is wider.
        narrowed = tl.float32 if Value.kinds.is_exact and dtype.is_fp64() else dtype
        return memory.pointer_to(name, tensor.host if isinstance(tensor, SimTensor) else tensor, narrowed)
    if isinstance(given, tuple):
        items = (_value(item, parameter, f"{name}[{i}]", memory) for i, item in enumerate(given))
        return compiler.rebuilt(given, items)
    if isinstance(given, TensorDescriptor):
        layout = map(to_triton, (given.shape, given.strides, given.block_shape))
        return SEMANTIC.make_tensor_descriptor(_value(given.base, parameter, name, memory), *layout, given.padding)
    if type(given) is int and given == 1 and not (parameter.do_not_specialize or parameter.annotation_type):
        return given  # the compiler makes it a constexpr
    if isinstance(given, int | float):
        declared = parameter.annotation_type or ("fp32" if isinstance(given, float) else mangle_type(given))
        return Value(np.array(given), tl.str_to_ty(declared, None))
    if given is None or isinstance(given, tl.constexpr | tl.dtype | triton.JITFunction | str):
        return from_triton(given)
    raise TypeError(f"{name} is a {type(given).__name__}")


@functools.cache
def _element_type(dtype: Any) -> Any:
    return tl.str_to_ty(mangle_type(triton.MockTensor(dtype)), None).element_ty
