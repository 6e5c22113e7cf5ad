"""The table of what we assume of torch and Triton beyond their public APIs, with a cheap probe for each entry.

This module itself assumes none of it, so it can say why the rest of the engine fails to import. No probe starts the
autograd engine or CUDA, or draws a random number. A feature's probes import only what that feature needs anyway.
"""

import contextlib
import enum
import functools
import inspect
import pkgutil
import re
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from . import node_names, torch_messages
from .bugs import refuse
from .versions import TORCH, TRITON


class Feature(enum.Enum):
    """A kind of work. A capability that fails refuses only the work that needs it."""

    CORE = enum.auto()  # every check
    TRAINING = enum.auto()  # `diagnose` and `watch`
    RANKS = enum.auto()
    DTENSORS = enum.auto()
    DYNAMO = enum.auto()  # running eagerly what was given to torch.compile
    COMPILE = enum.auto()
    SIM = enum.auto()
    EXTENSIONS = enum.auto()  # building C++ and CUDA with checks
    TRITON = enum.auto()  # kernels on the simulated device


class Capability(NamedTuple):
    """One thing that we rely on."""

    change: str  # what the refusal says has happened
    probe: Callable[[], object]  # it holds if this returns something true, and does not raise
    names: tuple[str, ...] = ()  # the private names that it vouches for


def _resolve(path: str) -> Any:
    """Return the object that `module:attribute.attribute` stands for."""
    return pkgutil.resolve_name(path)


def _has(path: str, name: str) -> bool:
    return hasattr(_resolve(path), name)


def _is_mentioned(path: str, name: str) -> bool:
    """Whether a function, or a method of a class, uses an attribute of that name or shares it with a closure."""
    owner = _resolve(path)
    members = [value for base in owner.__mro__ for value in vars(base).values()] if isinstance(owner, type) else [owner]
    codes = (inspect.unwrap(member).__code__ for member in members if inspect.isfunction(member))
    return any(name in code.co_names or name in code.co_cellvars for code in codes)


def _each(test: Callable[[str, str], bool], path: str, names: str) -> list[Capability]:
    """Make an entry for each of the names, which spaces separate."""
    owner = path.replace(":", ".")
    return [
        Capability(f"{owner}.{name} no longer exists", functools.partial(test, path, name), (*owner.split("."), name))
        for name in names.split()
    ]


def attributes(path: str, names: str) -> list[Capability]:
    """Make entries for attributes of a module or a class."""
    return _each(_has, path, names)


def variables(path: str, names: str) -> list[Capability]:
    """Make entries for attributes of a class's instances, or for variables that a function's closures hold.

    The probe only reads the code, since an instance would be slow to make or would stay registered.
    """
    return _each(_is_mentioned, path, names)


def instance_attributes(path: str, names: str) -> list[Capability]:
    """Make entries for attributes of an object that can be made with no arguments."""
    return _each(lambda path, name: hasattr(_resolve(path)(), name), path, names)


@functools.cache
def _node_classes(namespace: Any) -> dict[str, list[type]]:
    """Group the classes of autograd's built-in nodes by their kind."""
    classes: dict[str, list[type]] = {}
    for value in vars(namespace).values():
        if isinstance(value, type):
            classes.setdefault(node_names.kind_of(value), []).append(value)
    return classes


def _has_node(kind: str, attribute: str = "name") -> bool:
    return any(hasattr(cls, attribute) for cls in _node_classes(_resolve("torch:_C._functions")).get(kind, ()))


def nodes(kinds: set[str]) -> list[Capability]:
    """Make entries for kinds of built-in node."""
    return [
        Capability(f"autograd has no node named {kind}Backward any more", functools.partial(_has_node, kind))
        for kind in sorted(kinds)
    ]


def node_attributes(kind: str, names: str) -> list[Capability]:
    """Make entries for attributes of one kind of built-in node."""
    return [
        Capability(f"{kind}Backward.{name} no longer exists", functools.partial(_has_node, kind, name), (name,))
        for name in names.split()
    ]


def error_text(about: str, pattern: str, provoke: Callable[[], object]) -> Capability:
    """Make an entry for the words of an error. It also holds if torch no longer raises one."""

    def probe() -> bool:
        try:
            provoke()
        except RuntimeError as error:
            return re.search(pattern, torch_messages.text_of(error)) is not None
        return True

    return Capability(f"its error about {about} has been reworded", probe)


def _leaf() -> torch.Tensor:
    return torch.ones(1, dtype=torch.float32, requires_grad=True)


def _differentiate_without_formula() -> None:
    node: Any = torch.igamma(_leaf(), _leaf().detach()).grad_fn
    node(_leaf().detach())


def _nest_forward_mode() -> None:
    with torch.autograd.forward_ad.dual_level(), torch.autograd.forward_ad.dual_level():
        pass


def _node_knows_its_function() -> bool:
    function: Any = type("Probe", (torch.autograd.Function,), {"forward": staticmethod(lambda ctx, x: x.clone())})
    return getattr(function.apply(_leaf()).grad_fn, "_forward_cls", None) is function


def _nodes_are_named_by_op() -> bool:
    node: Any = _leaf().neg().grad_fn
    return bool(node_names.kind_of(type(node)) == "Neg" and node.name() == type(node).__name__)


def _launch_calls_run() -> bool:
    kernel = SimpleNamespace(run=lambda *, grid, warmup: grid)
    return bool(_resolve("triton:JITFunction").__getitem__(kernel, (1,))() == (1,))


TABLE: dict[Feature, list[Capability]] = {
    Feature.CORE: [
        # Functions, and the graph. `hooks/canary.py` confirms that our patches on the first two take effect.
        Capability("Function.apply is defined elsewhere", lambda: "apply" in vars(torch.autograd.Function)),
        *attributes("torch.autograd.function:BackwardCFunction", "apply"),
        Capability("a Function's node no longer has _forward_cls", _node_knows_its_function, ("_forward_cls",)),
        Capability("autograd's nodes are no longer named like NegBackward0", _nodes_are_named_by_op),
        *nodes({"LinalgEigh", "LinalgCholeskyEx"}),  # for `op_names.SYMMETRIC_NODES`
        *node_attributes("Mul", "_input_metadata _saved_self _raw_saved_self"),
        *attributes("torch:_C._functions", "AccumulateGrad"),
        *attributes("torch.autograd", "_engine_run_backward"),
        *attributes("torch.autograd.graph", "_engine_run_backward _get_grad_fn_or_grad_acc"),
        *attributes("torch.autograd.forward_ad", "_current_level _set_fwd_grad_enabled"),
        *attributes("torch:_C._autograd", "_top_saved_tensors_default_hooks _profiler_enabled"),
        *attributes("torch:_C._autograd", "_push_saved_tensors_default_hooks _pop_saved_tensors_default_hooks"),
        *attributes("torch.utils.checkpoint", "_recomputation_hook"),
        # Tensors and modules.
        *attributes("torch:Tensor", "_is_view _make_subclass _version"),
        *attributes("torch:_C", "_storage_id _swap_tensor_impl"),
        *attributes("torch", "_foreach_norm"),
        *attributes("torch:Tensor", "_post_accumulate_grad_hooks"),
        *instance_attributes("torch.nn:Module", "_parameters _buffers _modules _backward_hooks _backward_pre_hooks"),
        *attributes("torch.nn.modules.module", "_global_forward_hooks"),
        *attributes("torch.utils._pytree", "tree_leaves tree_map tree_map_only"),
        # Modes, and what else may be switched on.
        *attributes("torch.overrides", "_get_current_function_mode_stack _pop_mode_temporarily"),
        *attributes("torch:_C", "DisableTorchFunction _is_torch_function_mode_enabled _len_torch_function_stack"),
        *attributes("torch:_C", "_get_function_stack_at _pop_torch_function_stack _push_on_torch_function_stack"),
        *attributes("torch:_C", "_AutoDispatchBelowAutograd"),
        *attributes("torch:_C", "_len_torch_dispatch_stack _is_tracing _set_grad_enabled _is_fwd_grad_enabled"),
        *attributes("torch:_C", "_are_functorch_transforms_active _set_deterministic_algorithms"),
        *attributes("torch:_C", "_get_deterministic_algorithms _get_deterministic_algorithms_warn_only"),
        *attributes("torch:_C._functorch", "is_functorch_wrapped_tensor is_legacy_batchedtensor"),
        *attributes("torch:_C._functorch", "get_unwrapped is_batchedtensor maybe_get_bdim"),
        *attributes("torch._functorch.pyfunctorch", "temporarily_clear_interpreter_stack"),
        *attributes("torch:_C._dynamo.eval_frame", "get_eval_frame_callback"),
        *attributes("torch.backends", "__allow_nonbracketed_mutation"),
        *attributes("torch.cuda", "_lazy_seed_tracker"),
        # Custom ops.
        *attributes("torch._ops", "OpOverload OpOverloadPacket"),
        *attributes("torch:ops.aten.neg", "_qualified_op_name"),
        *attributes("torch:ops.aten.neg.default", "_schema"),
        *attributes("torch._library.custom_ops", "OPDEFS"),
        *variables("torch._library.custom_ops:CustomOpDef", "_opoverload _init_fn _abstract_fn _backward_fn"),
        *variables("torch._library.custom_ops:CustomOpDef", "_namespace _name _schema _qualname _backend_fns"),
        *variables("torch._library.custom_ops:CustomOpDef", "_setup_context_fn _vmap_fn"),
        *variables("torch._ops:OpOverload", "_overloadname"),
        *attributes("torch:_C", "_dispatch_dump"),
        *variables("torch._library.autograd:make_autograd_impl", "info"),
        *variables("torch._library.autograd:supports_tensorlist", "orig_backward"),
        *attributes("torch._library.simple_registry", "singleton"),
        *attributes("torch._subclasses.fake_tensor", "DataDependentOutputException DynamicOutputShapeException"),
        *attributes("torch.utils._python_dispatch", "TorchDispatchMode"),
        *attributes("torch:_C", "parse_schema _dispatch_has_kernel _dispatch_has_kernel_for_dispatch_key"),
        # These errors are no fault of the code's. Unrecognised, they would be reported as one.
        error_text("writing to a leaf", torch_messages.LEAF_WRITTEN, lambda: _leaf().neg_()),
        error_text("a missing derivative", torch_messages.NO_DERIVATIVE, _differentiate_without_formula),
        error_text("nested forward mode", torch_messages.NESTED_FORWARD_MODE, _nest_forward_mode),
    ],
    Feature.TRAINING: [
        *attributes("torch.nn:RNNBase", "_update_flat_weights"),
        *nodes(node_names.KINDS),
        *node_attributes(node_names.DIVISION, "_saved_rounding_mode"),
        *node_attributes(node_names.SOFTMAX, "_saved_dim"),
        *node_attributes(node_names.LAYER_NORM, "_saved_normalized_shape"),
        *node_attributes("Mul", "_input_metadata"),
        *node_attributes("Clamp", "_saved_min _saved_max"),
        *node_attributes("Hardtanh", "_saved_min_val _saved_max_val"),
        *attributes("torch:_C", "_current_graph_task_id"),
        *variables("torch.optim:Optimizer", "_optimizer_step_pre_hooks _optimizer_step_post_hooks"),
        *attributes("torch.utils.checkpoint", "_checkpoint_hook"),
        *attributes("torch.nn:Module", "_call_impl"),
        *attributes("torch.nn.utils.clip_grad", "_get_total_norm _clip_grads_with_norm_"),
        *attributes("torch", "_foreach_zero_ _foreach_mul_ _foreach_div_ _foreach_clamp_min_ _foreach_clamp_max_"),
    ],
    Feature.RANKS: [
        *attributes("torch.distributed.distributed_c10d", "_get_default_store _update_default_pg"),
        *attributes("torch.nn.parallel:DistributedDataParallel", "_active_ddp_module"),
        *attributes("torch:_C._distributed_c10d", "PrefixStore"),
        *attributes("torch:_C", "_current_graph_task_id"),
        *attributes("torch:_C.DispatchKey", "BackendSelect"),
        *attributes("torch.library:Library", "_destroy"),
        *attributes("torch:ops.c10d", "allreduce_ allgather_ _allgather_base_ reduce_scatter_ _reduce_scatter_base_"),
        *attributes("torch:ops.c10d", "alltoall_ alltoall_base_ broadcast_ reduce_ gather_ scatter_ send recv_"),
    ],
    Feature.DTENSORS: attributes("torch.distributed.tensor:DTensor", "_local_tensor"),
    Feature.DYNAMO: attributes("torch._dynamo.eval_frame", "_callback_from_stance skip_code"),
    Feature.COMPILE: [
        *attributes("torch._dynamo", "lookup_backend"),
        *attributes("torch._dynamo.config", "suppress_errors disable"),
        *attributes("torch._functorch.config", "donated_buffer enable_autograd_cache"),
        *attributes("torch._inductor.config", "fx_graph_cache fallback_random compile_threads"),
    ],
    Feature.EXTENSIONS: [
        *attributes("torch.utils.cpp_extension", "_jit_compile"),
        *attributes("torch:_C", "_DisableFuncTorch _DisableTorchDispatch _dispatch_get_all_op_names _dispatch_keys"),
        *attributes("torch", "_is_functional_tensor"),
        *attributes("torch:UntypedStorage", "_cdata"),
    ],
    Feature.SIM: [
        *attributes("torch.utils.backend_registration", "_setup_privateuseone_for_python_backend"),
        *attributes("torch.utils._python_dispatch", "return_and_correct_aliasing"),
        *attributes("torch:Tensor", "_make_wrapper_subclass"),
        *attributes("torch:_C", "_disabled_torch_function_impl _set_conj _set_neg"),
        *attributes("torch:_C", "DispatchKeySet _ExcludeDispatchKeyGuard _dispatch_get_registrations_for_dispatch_key"),
        *attributes("torch:_C", "_dispatch_has_computed_kernel_for_dispatch_key"),
        *attributes("torch:_C.DispatchKey", "AutocastPrivateUse1 CUDA"),
        *attributes("torch", "_has_compatible_shallow_copy_type _pack_padded_sequence _pad_packed_sequence"),
        *attributes("torch:ops.aten", "_to_copy _copy_from _foreach_copy_ _index_put_impl_ _unsafe_index_put"),
        *attributes("torch:ops.aten", "_efficientzerotensor _local_scalar_dense _convolution"),
        *attributes("torch.autograd:Function", "_register_hook"),
        *attributes("torch.cuda", "_exchange_device _maybe_exchange_device _get_device_index _lazy_init"),
        *attributes("torch.cuda.amp.common", "amp_definitely_not_available"),
    ],
    Feature.TRITON: [
        # Launches.
        *attributes("triton:JITFunction", "run is_gluon get_capture_scope"),
        Capability("kernel[grid](...) no longer calls JITFunction.run", _launch_calls_run),
        *variables("triton:JITFunction", "params arg_names signature pre_run_hooks raw_src starting_line_number"),
        *attributes("triton.runtime:Autotuner", "run prune_configs"),
        *variables("triton.runtime:Autotuner", "base_fn configs keys pre_hook post_hook"),
        *attributes("triton.runtime.interpreter:InterpretedFunction", "run"),
        *attributes("triton.runtime:driver", "_active"),
        *attributes("triton.runtime._allocation", "_allocator NullAllocator"),
        # The language, which the interpreter runs.
        *attributes("triton.language.semantic", "TritonSemantic"),
        *attributes("triton.language.core", "_reduce_with_indices"),
        *attributes("triton:JITFunction", "_unsafe_update_src"),
        *attributes("triton.language.standard", "_sum_combine _elementwise_max _elementwise_min"),
        Capability(
            "the language's functions no longer take _semantic",
            lambda: "_semantic" in inspect.signature(_resolve("triton.language:load")).parameters,
            ("_semantic",),
        ),
        # The compiler.
        *attributes("triton:JITFunction", "_pack_args"),
        *attributes("triton.runtime.jit", "create_function_from_signature mangle_type"),
        *attributes("triton.compiler:ASTSource", "make_ir"),
        *attributes("triton._C.libtriton:ir", "context load_dialects"),
    ],
}


def holds(capability: Capability) -> bool:
    try:
        return bool(capability.probe())
    except Exception:
        return False


@functools.cache
def refusal(feature: Feature) -> str | None:
    """Probe a feature's capabilities, once in a process. Return why it cannot be used, or None if it can."""
    if feature is Feature.RANKS and not torch.distributed.is_available():
        return None  # there can be no other ranks
    dependency = TRITON if feature is Feature.TRITON else TORCH
    for capability in TABLE[feature]:
        if not holds(capability):
            return dependency.unsupported(capability.change)
    return None


def require(feature: Feature) -> None:
    """Raise `Unsupported` unless everything that the feature relies on holds."""
    if reason := refusal(feature):
        refuse(reason)


@contextlib.contextmanager
def explaining_failed_imports() -> Iterator[None]:
    """Turn an error in importing our modules into a refusal, if a capability has gone."""
    try:
        yield
    except Exception:
        require(Feature.CORE)
        raise
