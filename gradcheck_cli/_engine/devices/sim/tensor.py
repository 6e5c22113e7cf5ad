"""A simulated second device: tensors that hold CPU memory, and refuse to mix with the CPU's as CUDA's do."""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._library.custom_ops import OPDEFS
from torch.utils import backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map

from ...._model.frames import is_machinery
from ...._model.settings import UsageError
from ...compat import torch_messages
from ...util import source
from .. import blanks, native
from . import Unsimulated, autocast, hooks, stream

_C: Any = torch._C
_ATEN = torch.ops.aten
_COPIES = {_ATEN.copy_, _ATEN._to_copy, _ATEN.to, _ATEN._copy_from, _ATEN._foreach_copy_}
_CPU_INDICES = {_ATEN.index, _ATEN.index_put, _ATEN.index_put_, _ATEN._index_put_impl_, _ATEN._unsafe_index_put}
_ASSERTING = {
    *(_ATEN.binary_cross_entropy, _ATEN.nll_loss_forward, _ATEN.nll_loss2d_forward, _ATEN.multinomial, _ATEN.bernoulli),
    *(
        _ATEN.index,
        _ATEN.index_put,
        _ATEN.index_put_,
        _ATEN.index_select,
        _ATEN.index_add,
        _ATEN.index_add_,
        _ATEN.take,
    ),
    *(_ATEN.embedding, _ATEN.gather, _ATEN.scatter, _ATEN.scatter_, _ATEN.scatter_add, _ATEN.scatter_add_),
}
_ALLOCATIONS = {_ATEN.empty_like, _ATEN.new_empty, _ATEN.new_empty_strided}
_RESIZES = {_ATEN.resize_, _ATEN.resize_as_}  # torch cannot grow a wrapper, which has no memory
_ANY_DEVICE_KERNELS = ("CUDA", "CompositeExplicitAutograd", "CompositeImplicitAutograd")


class SimTensor(Tensor):
    host: Tensor
    # Whether a call that names CUDA would come here, and the scope that makes it so. The redirection sets both.
    is_redirected: Callable[[], bool] = staticmethod(lambda: False)
    kernel_scope: Callable[[], contextlib.AbstractContextManager[None]] = staticmethod(contextlib.nullcontext)

    @staticmethod
    def __new__(cls, host: Tensor) -> "SimTensor":
        if host.layout != torch.strided or host.is_nested:
            raise Unsimulated(f"it has no {host.layout} tensors")
        self = Tensor._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=torch.device("sim", 0)
        )
        _C._set_conj(self, host.is_conj())
        _C._set_neg(self, host.is_neg())
        self.host = host
        return self

    __torch_function__ = _C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if not func.is_view and not hooks.in_backward():
            stream.synchronise()
        _check_placement(func, args, kwargs)
        if func.namespace not in ("aten", "prims", "prim") and (kernel := _device_kernel(func)) is not None:
            with SimTensor.kernel_scope():
                return kernel(*args, **kwargs)
        leaving = kwargs.get("device") is not None and torch.device(kwargs["device"]).type != "sim"
        with _C.DisableTorchFunction():
            inner_args, inner_kwargs = tree_map(_unwrap, (args, kwargs))
            if kwargs.get("device") is not None and not leaving:
                inner_kwargs["device"] = torch.device("cpu")
            result = _launch(func, inner_args, inner_kwargs)
            if leaving or (func.overloadpacket is _ATEN.copy_ and not isinstance(args[0], SimTensor)):
                return result
            if func.overloadpacket in _ALLOCATIONS:
                blanks.marked(result)
            if func.overloadpacket in _RESIZES:
                args[0].data = SimTensor(result)
                return args[0]
            wrapped = tree_map(_wrap, result)
            if func._schema.is_mutable and torch.Tag.inplace_view not in func.tags:
                _follow_resizes(args, kwargs)
            return None if result is None else return_and_correct_aliasing(func, args, kwargs, wrapped)

    @property
    def is_cuda(self) -> bool:  # type: ignore[override]
        """Whether the user's code is asking. torch's own would go on to call CUDA."""
        return source.called_by_user()

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        """`cuda:0` for the user's code and for torch's mixed precision, which goes by it too, and else `sim:0`."""
        caller = sys._getframe(1)
        is_told = not is_machinery(caller.f_code.co_filename) or caller.f_globals.get("__package__") == "torch.amp"
        return torch.device("cuda" if is_told and SimTensor.is_redirected() else "sim", 0)

    def data_ptr(self) -> int:
        if source.called_by_user():
            raise Unsimulated("it has no device memory for a kernel to use")
        return 0

    def tolist(self) -> Any:
        return self.cpu().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        if not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() to copy it first.")
        return self.detach().cpu().numpy()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{self.host!r}"[:-1] + ", device='cuda:0')"

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if self.dim() == 0 else repr(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.host.__reduce_ex__(protocol)


def _follow_resizes(args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Give each argument the shape of its host tensor, which an op may have resized, as it may an `out=`."""
    for tensor in tree_leaves((args, kwargs)):
        if isinstance(tensor, SimTensor) and tensor.shape != tensor.host.shape:
            tensor.data = SimTensor(tensor.host)


def _wrap(value: Any) -> Any:
    return SimTensor(value) if isinstance(value, Tensor) else value


def _unwrap(value: Any) -> Any:
    return value.host if isinstance(value, SimTensor) else value


def _launch(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run an op on the host tensors, and delay the errors that CUDA would delay.

    What the CPU's kernel refuses at once, CUDA's asserts on while its caller runs on with garbage.
    """
    try:
        return func(*args, **kwargs)
    except (RuntimeError, IndexError) as error:
        if func.overloadpacket not in _ASSERTING or not torch_messages.says(error, torch_messages.OUT_OF_DOMAIN):
            raise
    stream.fail("device-side assert triggered")
    with contextlib.suppress(RuntimeError, IndexError):
        return func(
            *tree_map(lambda value: torch.zeros_like(value) if isinstance(value, Tensor) else value, args), **kwargs
        )
    return stream.synchronise()


def _check_placement(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Raise as CUDA would if an op mixes the simulated device's tensors with the CPU's."""
    if func.overloadpacket in _COPIES:
        return
    if kwargs.get("generator") is not None:
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    checked = [args[0], *args[2:]] if func.overloadpacket in _CPU_INDICES else args
    written = func._schema.is_mutable and args and isinstance(args[0], Tensor) and not isinstance(args[0], SimTensor)
    if written or any(_is_stray(value) for value in tree_leaves((checked, kwargs))):
        raise mixed_devices()


def _is_stray(value: Any) -> bool:
    return isinstance(value, Tensor) and not isinstance(value, SimTensor) and value.dim() > 0 and value.shape != (0,)


def mixed_devices() -> RuntimeError:
    return RuntimeError(
        "Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu!"
    )


def _device_kernel(func: Any) -> Any:
    """The kernel that a custom op would run on CUDA, or None to let its CPU kernel stand in."""
    if (definition := OPDEFS.get(func._schema.name)) is not None:
        kernels = definition._backend_fns
        if "cuda" not in kernels and None not in kernels:
            raise NotImplementedError(
                f"{func._schema.name} has no kernel for any device but {', '.join(map(str, kernels))}"
            )
        return kernels.get("cuda") or kernels[None]
    if (kernel := func.py_kernels.get(_C.DispatchKey.CUDA)) is not None:
        return kernel
    has = functools.partial(_C._dispatch_has_kernel_for_dispatch_key, func.name())
    is_built_for_it = has("PrivateUse1") and func.namespace != "c10d"  # whose kernels only look for a backend
    if is_built_for_it or (native.defines(func.name()) and has("CompositeExplicitAutograd")):
        return functools.partial(func.redispatch, _C.DispatchKeySet(_C.DispatchKey.PrivateUse1))
    if not any(map(has, _ANY_DEVICE_KERNELS)) or not _C._dispatch_has_computed_kernel_for_dispatch_key(
        func.name(), "CPU"
    ):
        raise Unsimulated(f"{func._schema.name} needs --build, or both a CPU and a CUDA kernel")
    return None


def become(tensor: Tensor, value: Tensor) -> None:
    """Do `tensor.data = value`, where either is simulated. The object stays the same, so tied weights stay tied."""
    with _C.DisableTorchFunction():
        if isinstance(tensor, SimTensor) and isinstance(value, SimTensor):
            tensor.data, tensor.host = value, value.host
            return
        is_parameter, grad = isinstance(tensor, torch.nn.Parameter), tensor.grad
        other = torch.nn.Parameter(value, tensor.requires_grad) if is_parameter else value.detach()
        other.requires_grad_(tensor.requires_grad)
        attributes = {name: kept for name, kept in vars(tensor).items() if name not in ("host", "_is_param")}
        tensor.__class__, other.__class__ = other.__class__, tensor.__class__
        tensor.__dict__, other.__dict__ = attributes | vars(other), vars(tensor)
        _C._swap_tensor_impl(tensor, other)
        tensor.grad = None if grad is None else grad.to(tensor.device, tensor.dtype)


class _Module:
    """What torch finds as `torch.sim`. The device shares the CPU's random stream."""

    is_available = is_initialized = staticmethod(lambda: True)
    _is_in_bad_fork = staticmethod(lambda: False)
    current_device = staticmethod(lambda: 0)
    device_count = staticmethod(lambda: 1)
    manual_seed_all = staticmethod(lambda seed: None)
    synchronize = set_rng_state = staticmethod(stream.synchronise)
    get_rng_state = staticmethod(lambda *args: torch.zeros(0, dtype=torch.uint8))
    get_amp_supported_dtype = staticmethod(lambda: [torch.float16, torch.bfloat16])

    @staticmethod
    def Stream(*args: Any, **kwargs: Any) -> None:
        raise Unsimulated("it has no streams, which FSDP needs")


def _empty(size: Any, *, dtype: Any = None, memory_format: Any = None, **_: Any) -> Tensor:
    return SimTensor(blanks.marked(torch.empty(size, dtype=dtype, memory_format=memory_format, device="cpu")))


def _empty_strided(size: Any, stride: Any, *, dtype: Any = None, **_: Any) -> Tensor:
    return SimTensor(blanks.marked(torch.empty_strided(size, stride, dtype=dtype, device="cpu")))


def _item(tensor: SimTensor) -> Any:
    stream.synchronise()
    return tensor.host.item()


def _copy_from(origin: Tensor, target: Tensor, non_blocking: bool = False) -> Tensor:
    stream.synchronise()
    _unwrap(target).copy_(_unwrap(origin))
    return target


# What torch calls without asking the subclass.
_KERNELS: dict[str, Any] = {
    "empty.memory_format": _empty,
    "empty_strided": _empty_strided,
    "_efficientzerotensor": lambda size, **options: _empty(size, **options).zero_(),
    "_copy_from": _copy_from,
    "_local_scalar_dense": _item,
}


@functools.cache
def register() -> list[torch.library.Library]:
    """Register the device and its kernels with torch, which has to happen before the process's first backward.

    The cache keeps the returned libraries alive.
    """
    try:
        backend_registration._setup_privateuseone_for_python_backend("sim", _Module())
    except RuntimeError as error:
        raise UsageError(f"--device sim cannot be set up beside another out-of-tree device: {error}") from None
    kernels = torch.library.Library("aten", "IMPL")
    for name, kernel in _KERNELS.items():
        kernels.impl(name, kernel, "PrivateUse1")
    return [kernels, *autocast.register()]


@functools.cache
def check_engine() -> None:
    """Raise a UsageError if autograd does not know the device. It counts the devices once, at its first pass."""
    try:
        torch.ones(1, device="sim", requires_grad=True).sum().backward()
    except RuntimeError:
        raise UsageError(
            "the sim device must be set up before the process's first backward; use a fresh process, or the command"
        ) from None
