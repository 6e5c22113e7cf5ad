"""A run that notes what each custom op is given, what it returns, and what it does to its arguments."""

import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compat import torch_private, torch_transforms
from ..compat.bugs import OWN_CODE
from ..hooks import operators
from ..hooks.operators import Declared, Operator
from ..util import source
from ..util.source import Site
from ..util.tensors import differing, duplicate, is_dense
from ..util.trees import map_tensors, named_leaves, tensors_in
from .repeatable import RepeatableCall

MAX_ALIKE = 32  # different calls of one op


@dataclass(frozen=True, eq=False)
class TensorMeta:
    """All that a fake kernel knows of a tensor. None is a size or a stride that depends on the values."""

    shape: tuple[int | None, ...]
    strides: tuple[int | None, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorMeta":
        sizes = (tensor.shape, tensor.stride() if tensor.layout == torch.strided else ())
        shape, strides = (tuple(n if isinstance(n, int) else None for n in numbers) for numbers in sizes)
        return cls(shape, strides, tensor.dtype, tensor.device)


Results = list[tuple[str, TensorMeta | None]]  # None for what is no tensor


def results_of(returned: Any) -> Results:
    leaves = named_leaves(returned, "output")
    return [(name, TensorMeta.of(leaf) if isinstance(leaf, Tensor) else None) for name, leaf in leaves]


class Write(NamedTuple):
    argument: str


class Alias(NamedTuple):
    output: str
    other: str  # an argument, or an earlier output


@dataclass(frozen=True, eq=False)
class OperatorCall:
    operator: Operator
    site: Site | None
    layouts: tuple[Any, Any]  # its args and kwargs, with a `Placeholder` for each tensor
    results: Results
    breach: Write | Alias | None  # of its schema
    copies: tuple[Any, Any] | None  # its args and kwargs, if there is a breach

    @property
    def name(self) -> str:
        return operators.name_of(self.operator)

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, self.name.rpartition("::")[2]


class Placeholder:
    """A tensor's layout as a leaf of a tree. A dataclass would be walked into."""

    def __init__(self, tensor: Tensor) -> None:
        self.layout = TensorMeta.of(tensor)


def operator_calls(subject: RepeatableCall, upstream: Sequence[Tensor]) -> list[OperatorCall]:
    """Run both passes, and return each different call of a custom op, and each op's first breach of its schema."""
    log = _OperatorLog()
    scope = functools.partial(operators.Dispatched, log.call)
    replace(subject.within(scope), backward_scopes=(*subject.backward_scopes, scope)).evaluate(upstream)
    return log.calls


class _OperatorLog:
    def __init__(self) -> None:
        self.calls: list[OperatorCall] = []
        self._seen: set[Any] = set()
        self._counts: Counter[Operator] = Counter()

    def call(self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if not all(map(_is_ordinary, tensors_in(args, kwargs))):
            return operator(*args, **kwargs)
        with OWN_CODE:
            layouts = map_tensors((args, kwargs), Placeholder)
            before = map_tensors((args, kwargs), duplicate)
        returned = operator(*args, **kwargs)
        with OWN_CODE:
            given, copies = (operators.declared_arguments(operator, *pair) for pair in ((args, kwargs), before))
            results = operators.declared_results(operator, returned)
            breach = next(_writes(given, copies), None) or next(_aliases(given, results), None)
            key = operator, breach or _signature(layouts)
            if key not in self._seen and (breach or self._counts[operator] < MAX_ALIKE):
                self._seen.add(key)
                self._counts[operator] += 1
                kept = before if breach else None
                self.calls.append(OperatorCall(operator, source.here(), layouts, results_of(returned), breach, kept))
        return returned


def _is_ordinary(tensor: Tensor) -> bool:
    return is_dense(tensor) and not torch_transforms.is_transformed(tensor)


def _signature(layouts: Any) -> tuple[Any, ...]:
    leaves = (leaf for _, leaf in named_leaves(layouts))
    return tuple(repr(leaf.layout if isinstance(leaf, Placeholder) else leaf) for leaf in leaves)


def has_changed(tensor: Tensor, copy: Tensor) -> bool:
    if tensor.shape != copy.shape:
        return True
    if tensor.element_size() == 1:  # the 8-bit floats have few ops
        tensor, copy = tensor.view(torch.uint8), copy.view(torch.uint8)
    return bool(differing(tensor, copy).any())


def _writes(given: Sequence[Declared], copies: Sequence[Declared]) -> Iterator[Write]:
    """Yield the writes that the schema does not declare.

    They are told by the values, since a kernel need not move the version counter.
    """
    written = [one.tensor for one in given if one.written]
    for one, copy in zip(given, copies, strict=True):
        if one.written or not has_changed(one.tensor, copy.tensor):
            continue
        if not any(_share_memory(one.tensor, other) for other in written):
            yield Write(one.name)


def _aliases(given: Sequence[Declared], results: Sequence[Declared]) -> Iterator[Alias]:
    for i, result in enumerate(results):
        # What it may alias, the caller may have passed twice.
        others = [] if result.aliases else [*given, *(other for other in results[:i] if not other.aliases)]
        yield from (Alias(result.name, other.name) for other in others if _share_memory(result.tensor, other.tensor))


def _share_memory(a: Tensor, b: Tensor) -> bool:
    if not (is_dense(a) and is_dense(b) and a.numel() and b.numel()) or a.device != b.device:
        return False
    if torch_private.storage_key(a) == torch_private.storage_key(b):
        return True
    # By way of NumPy or DLPack, one piece of memory gets a second storage.
    if torch_private.is_wrapper(a) or torch_private.is_wrapper(b):
        return False
    first, second = a.untyped_storage(), b.untyped_storage()
    return -second.nbytes() < second.data_ptr() - first.data_ptr() < first.nbytes()
