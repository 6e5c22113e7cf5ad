"""What a custom op declares: its schema, its fake kernel and its batching rule. Most of that is private to torch."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._library.custom_ops import OPDEFS
from torch._library.simple_registry import singleton
from torch._subclasses import fake_tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ..compat import op_names
from ..util.source import Site
from ..util.trees import tensors_in

_C: Any = torch._C
Operator = Any  # one overload
# How a fake kernel, or an op in it, says that it cannot know the result without the values.
NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)


class Declared(NamedTuple):
    """A tensor among an op's arguments or results, and what the schema says of it."""

    name: str
    tensor: Tensor
    written: bool
    aliases: frozenset[str]  # tensors that have one of these in common may share memory


def name_of(operator: Operator) -> str:
    return str(operator._schema.name)


def schema_of(operator: Operator) -> str:
    return str(operator._schema)


def has_signature(operator: Operator, text: str) -> bool:
    """Whether `text`, from its first bracket on, is the operator's schema."""
    try:
        parsed = _C.parse_schema(f"any::name({text.partition('(')[2]}")
    except (RuntimeError, ValueError, IndexError):
        return False
    return str(parsed).partition("(")[2] == schema_of(operator).partition("(")[2]


def _declared(name: str, value: Any, entry: Any) -> Iterator[Declared]:
    info = entry.alias_info
    # A list's annotation describes its elements, and then shows no names here.
    aliases = frozenset((info.before_set or {"*"}) if info else ())
    for i, tensor in enumerate(tensors_in([value])):
        yield Declared(name if tensor is value else f"{name}[{i}]", tensor, bool(info and info.is_write), aliases)


def declared_arguments(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Declared]:
    entries = operator._schema.arguments
    given = {entry.name: value for entry, value in zip(entries, args, strict=False)} | dict(kwargs)
    return [one for entry in entries for one in _declared(entry.name, given.get(entry.name), entry)]


def declared_results(operator: Operator, returned: Any) -> list[Declared]:
    entries = operator._schema.returns
    if len(entries) == 1:
        return list(_declared("output", returned, entries[0]))
    pairs = enumerate(zip(returned or (), entries, strict=False))
    return [one for i, (value, entry) in pairs for one in _declared(f"output[{i}]", value, entry)]


def is_from_decorator(operator: Operator) -> bool:
    """Whether `custom_op` made the operator, and not `Library.define` or C++."""
    return name_of(operator) in OPDEFS


def decorated_at(operator: Operator) -> Site | None:
    """Return the line of the `custom_op` that made the operator, if one did."""
    kernel = singleton.find(name_of(operator)).fake_impl.kernel if is_from_decorator(operator) else None
    file, _, line = str(getattr(kernel, "source", "")).rpartition(":")
    return Site(file, int(line)) if line.isdigit() else None


def has_fake(operator: Operator) -> bool:
    if (definition := OPDEFS.get(name_of(operator))) is not None:
        return definition._abstract_fn is not None
    return bool(_C._dispatch_has_kernel_for_dispatch_key(operator.name(), "Meta"))


def has_batching_rule(func: Any) -> bool:
    """Whether an overload, or one in a packet of them, has a rule for vmap."""
    overloads = [func] if isinstance(func, torch._ops.OpOverload) else [getattr(func, o) for o in func.overloads()]
    known = [overload.name() for overload in overloads if _C._dispatch_has_kernel(overload.name())]
    return any(_C._dispatch_has_kernel_for_dispatch_key(name, "FuncTorchBatched") for name in known)


@contextlib.contextmanager
def faking() -> Iterator[None]:
    """Make new tensors fake, as they are while torch.compile traces. The first use imports the compiler."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    with fake_tensor.FakeTensorMode(shape_env=ShapeEnv(), allow_fallback_kernels=False, allow_non_fake_inputs=True):
        yield


class Dispatched(TorchDispatchMode):
    """Routes each custom op through `hook(operator, args, kwargs)`, whether Python or a C++ backward calls it."""

    supports_higher_order_operators = True

    def __init__(self, hook: Callable[..., Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._hook = hook

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import it

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(func, torch._ops.OpOverload) and op_names.is_custom_op(op_names.name_of(func) or ""):
            return self._hook(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))
