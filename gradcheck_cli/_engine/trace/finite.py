"""Following each NaN and Inf from the op where it began."""

import contextlib
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..compat import torch_nodes, torch_private
from ..compat.op_names import ASSIGNING, CONSTRUCTORS, DIVISIONS, MIXING, QUOTIENTS
from ..devices import backend_of
from ..hooks.distributed import local_shard
from ..util.source import Site
from ..util.tensors import INEXACT, is_dense, is_finite, is_inexact, is_readable
from .deferred import AsyncFiniteCheck
from .facts import OPTIMISER_STEP, NonFiniteOrigin, Op, Operand, Recent, TensorInfo, site_of

# Of several non-finite operands, the one to follow. A buffer from `empty` is most likely being filled.
_PRIORITY = {"computed": 0, "backward": 0, "overflow": 0, "input": 1, "mask": 2, "uninitialised": 3}

Described = tuple[Tensor, TensorInfo]


def is_bad(tensor: Tensor | None) -> bool:
    """Whether a tensor holds a NaN or an Inf. One whose values cannot be read does not."""
    if tensor is None or not is_inexact(tensor):
        return False
    if type(tensor) is not Tensor:
        tensor = local_shard(tensor)
    if tensor.layout == torch.sparse_coo:
        tensor = tensor.detach().coalesce().values()
    return is_readable(tensor) and not is_finite(tensor)


def all_finite(tensors: Sequence[Tensor | None]) -> bool:
    """Whether all the tensors are finite. It waits for a device only once."""
    return not bad_among(tensors)


def bad_among(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    """Return those that hold a NaN or an Inf. If none does, it waits for a device only once."""
    suspects = [tensor for tensor in tensors if tensor is not None and tensor.dtype in INEXACT]
    # Several devices, or a sparse or nested tensor, take the slow way. So does a norm that overflows.
    with contextlib.suppress(RuntimeError, ValueError):
        if set(map(type, suspects)) == {Tensor}:
            norms = zip(suspects, _floats(torch_private.norms(suspects)), strict=True)
            suspects = [tensor for tensor, norm in norms if not math.isfinite(norm)]
    return list(filter(is_bad, suspects))


def _floats(numbers: Sequence[Tensor]) -> Iterable[float]:
    return map(float, numbers) if backend_of(numbers[0].device).is_host else torch.stack(list(numbers)).tolist()


def first_bad(tensor: Tensor) -> tuple[list[int], str, int]:
    """The index and spelling of the first NaN, or else Inf, and the number of non-finite elements."""
    tensor = tensor.detach().to_dense() if tensor.is_sparse else local_shard(tensor).detach()
    bad, nan = ~tensor.isfinite(), tensor.isnan()
    index = (nan if nan.any() else bad).nonzero()[0].tolist()
    is_negative = not tensor.is_complex() and tensor[tuple(index)] < 0
    infinity = "-inf" if is_negative else "inf"
    return index, "NaN" if nan.any() else infinity, int(bad.sum())


def _value_at(operand: Tensor, result: Tensor, index: list[int]) -> Any:
    """The operand's element behind an element of the result, or failing that its range."""
    operand, result = local_shard(operand).detach(), local_shard(result)
    if not is_dense(operand) or not operand.numel():
        return "empty"
    sizes = zip(operand.shape[::-1], result.shape[::-1], strict=False)
    if len(index) == result.dim() >= operand.dim() and all(size in (1, full) for size, full in sizes):
        value = operand.expand(result.shape)[tuple(index)].item()
        return str(value) if isinstance(value, complex) else value
    operand = operand.abs() if operand.is_complex() else operand
    return f"from {operand.min().item():.6g} to {operand.max().item():.6g}"


def _evidence(result: Tensor, operands: dict[str, Tensor], op: str = "") -> tuple[str, dict[str, Any]]:
    """How a result's first bad value is spelled, and the evidence: its index, and the operands' values there."""
    index, value, count = first_bad(result)
    # In a factorisation or a product, no one element of an operand lies behind one of the result.
    place = [] if op in MIXING else index
    shown = {name: _value_at(operand, result, place) for name, operand in list(operands.items())[:3]}
    return value, {"index": index, "non-finite elements": count, **shown}


def _operand(candidates: Sequence[tuple[Tensor, Site | None]], result: Tensor) -> Operand | None:
    """Describe the first dense floating candidate, at the element where the result first goes bad."""
    for tensor, site in candidates:
        if is_dense(tensor := local_shard(tensor)) and tensor.is_floating_point():
            value = _value_at(tensor, result, first_bad(result)[0])
            largest = float(tensor.detach().abs().nan_to_num(0, 0, 0).max()) if tensor.numel() else 0.0
            return Operand(
                value if isinstance(value, float) else math.nan,
                largest,
                tensor.dtype,
                site,
                tensor.numel() // result.numel(),
            )
    return None


def _has_special_scalar(values: Sequence[Any]) -> bool:
    return any(isinstance(value, float) and not math.isfinite(value) for value in values)


def _has_nan(tensor: Tensor) -> bool:
    return bool(local_shard(tensor).detach().isnan().any())


def _accounts_for(origin: NonFiniteOrigin, result: Tensor, *, is_alone: bool) -> bool:
    """Whether an operand's origin is the result's too. `is_alone` says that every bad operand has a known origin."""
    if origin.kind == "uninitialised":
        return is_alone
    if origin.kind == "mask":  # an infinite mask is harmless until an op turns it into NaN
        return is_alone and (origin.value == "NaN" or not _has_nan(result))
    return True


def _begun_by(op: Op, result: Tensor, operands: Sequence[Described], mask: Site | None) -> NonFiniteOrigin:
    """The origin of a NaN or Inf that an op computed, with the values of its operands at that element."""
    named = {info.label(i): tensor for i, (tensor, info) in enumerate(operands) if tensor is not result}
    value, evidence = _evidence(result, named, op.name)
    candidates = [(tensor, info.provenance.site) for tensor, info in operands if tensor is not result]
    operand = _operand(candidates[-1:] if op.label in DIVISIONS else candidates[:1], result)
    return NonFiniteOrigin("computed", op.label, op.site, value, evidence, mask, operand)


def _overflow_in_writing(op: Op, buffer: Tensor, operands: Sequence[Described]) -> NonFiniteOrigin | None:
    """The assignment as an origin, if it writes finite values that the buffer's dtype cannot hold."""
    for value, info in operands:
        is_cast = value.is_floating_point() and value.dtype != buffer.dtype and is_readable(value)
        if is_cast and not is_bad(value) and is_bad(written := value.detach().to(buffer.dtype)):
            return _begun_by(op, written, [(value, info)], None)
    return None


def _classified(
    origin: NonFiniteOrigin, op: Op, made: Described, untraced: Sequence[Described], *, is_given: bool
) -> NonFiniteOrigin:
    """Change a computed origin's kind to `input` or `mask` if the op only passed on bad data, or made a mask.

    `untraced` are the bad operands with no known origin. `is_given` says that the value came as a plain number.
    """
    result, info = made
    if any(first_bad(tensor)[1] != "-inf" for tensor, _ in untraced):
        name = untraced[0][1].provenance.name or "an operand"
        return replace(origin, kind="input", evidence={**origin.evidence, "input": name})
    if is_given and origin.value != "NaN":
        return replace(origin, kind="mask")
    if op.name in CONSTRUCTORS:
        return replace(origin, kind="input")
    only_negative = origin.value == "-inf" and not local_shard(result).detach().isposinf().any()
    if only_negative and (untraced or not info.lineage.sources):
        return replace(origin, kind="mask")
    return origin


def _begun_in_backward(
    node: torch_nodes.Node,
    op: Op | None,
    gradient: Tensor,
    upstream: Sequence[Tensor | None],
    kept_by_node: dict[str, Tensor],
) -> NonFiniteOrigin:
    """The origin of a NaN or Inf that a node's own formula computed, with the values that it had saved."""
    gradient = gradient.to_dense() if gradient.is_sparse else gradient
    shown = {("operand" if name == "self" else name): tensor for name, tensor in kept_by_node.items()}
    if upstream and upstream[0] is not None:
        shown["upstream"] = upstream[0]
    value, evidence = _evidence(gradient, shown, op.name if op else "")
    made = None
    if op and op.operands:
        made = op.operands[-1 if op.label in DIVISIONS else 0].provenance.site
    candidates = [(shown[key], made) for key in ("other", "operand", "result") if key in shown]
    name = op.label if op else torch_nodes.builtin_name(node) or type(node).__name__
    return NonFiniteOrigin("backward", name, site_of(op), value, evidence, None, _operand(candidates[:1], gradient))


class Taints:
    """The origin of the non-finite values in each storage."""

    def __init__(self, writes: Recent) -> None:
        self._origins, self._writes = Recent(), writes
        self._on_finite_parts = Recent()  # the serials of writes to the finite part of a storage that has an origin
        self.deferred = AsyncFiniteCheck(is_bad)
        self.catch_up: Callable[[], None] = lambda: None  # reads the ops that have run and were not yet looked at

    def forget(self) -> None:
        self._origins.clear()

    def behind(self, op: Op | None) -> NonFiniteOrigin | None:
        """The origin of a NaN or an Inf among an op's results and operands, other than a mask."""
        return next((origin for origin in self._origins_around(op) if origin.kind in ("computed", "input")), None)

    def _origins_around(self, op: Op | None) -> list[NonFiniteOrigin]:
        if op is None:
            return []
        return [self._origins[info.key] for info in (*op.results, *op.operands) if info.key in self._origins]

    def of(self, tensor: Tensor) -> NonFiniteOrigin | None:
        """Where the NaN or Inf in a tensor began, if it is known to hold one."""
        self.catch_up()
        self.deferred.settle()
        origin: NonFiniteOrigin | None = self._origins.get(torch_private.storage_key(tensor))
        return origin

    def mark(self, key: int, origin: NonFiniteOrigin | None) -> None:
        """Set the origin of a storage's bad values, or with None say that it has none."""
        if origin is None:
            self._origins.pop(key, None)
        else:
            self._origins.put(key, origin)

    def before_write(self, serial: int, target: Tensor) -> None:
        """Hear of an op that is about to write in place. A buffer from `empty` may be filled where it writes."""
        is_marked = torch_private.storage_key(target) in self._origins
        if is_marked and not self.deferred.would_wait(target) and not is_bad(target):
            self._on_finite_parts.put(serial, True)

    def forward(
        self, op: Op, result: Tensor, info: TensorInfo, operands: Sequence[Tensor], scalars: Sequence[Any]
    ) -> None:
        """Record where the NaN or Inf in an op's `result` began: in an operand, or in this op."""
        self.catch_up()
        pairs = list(zip(operands, op.operands, strict=True))
        # An in-place op's result is among its operands, and was bad before only if it already has an origin.
        was_bad = info.key in self._origins and op.serial not in self._on_finite_parts
        bad = [(t, about) for t, about in pairs if (t is not result or was_bad) and is_bad(t)]
        known = [self._origins[about.key] for _, about in bad if about.key in self._origins]
        untraced = [(t, about) for t, about in bad if about.key not in self._origins]
        inherited = min(known, key=lambda origin: _PRIORITY[origin.kind], default=None)
        is_filled = inherited is not None and inherited.kind == "uninitialised" and op.name in ASSIGNING
        if is_filled and (overflow := _overflow_in_writing(op, result, pairs)):
            origin = overflow
        elif inherited is not None and _accounts_for(inherited, result, is_alone=not untraced):
            origin = inherited
        elif stepped := self._left_by_a_step(untraced):
            origin = stepped
        else:
            origin = _begun_by(op, result, pairs, site_of(inherited))
            if op.name in QUOTIENTS and any(type(divisor) in (int, float) and not divisor for divisor in scalars[1:2]):
                origin = replace(origin, evidence={**origin.evidence, "divisor": 0}, operand=None)
            is_given = not bad and (_has_special_scalar(scalars) or op.name in CONSTRUCTORS)
            origin = _classified(origin, op, (result, info), untraced, is_given=is_given)
        self.mark(info.key, origin)

    def _left_by_a_step(self, untraced: Sequence[Described]) -> NonFiniteOrigin | None:
        """The optimiser's step as an origin, if it was the last to write to one of these non-finite tensors."""
        for tensor, info in untraced:
            if (write := self._writes.get(info.key)) is not None and write.name == OPTIMISER_STEP:
                return NonFiniteOrigin("computed", write.label, write.site, *_evidence(tensor, {}), write.lost_eps)
        return None

    def backward(
        self,
        node: torch_nodes.Node,
        op: Op | None,
        gradient: Tensor,
        upstream: Sequence[Tensor | None],
        kept_by_node: dict[str, Tensor],
    ) -> NonFiniteOrigin:
        """Where the NaN or Inf began in a `gradient` that `node` made out of finite upstream gradients."""
        earlier = self._origins_around(op)
        own = self.of(gradient) if torch_nodes.function_of(node) else None
        if own is not None and own.kind != "mask":
            return own
        for origin in earlier:
            if origin.kind not in ("mask", "uninitialised"):
                return origin
        origin = _begun_in_backward(node, op, gradient, upstream, kept_by_node)
        return replace(origin, earlier=earlier[0].site) if earlier else origin
