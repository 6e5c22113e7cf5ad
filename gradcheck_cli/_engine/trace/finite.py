"""Following each NaN and Inf from the op where it began."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..compat import torch_private
from ..compat.op_names import CONSTRUCTORS, DIVISIONS, MIXING
from ..hooks.distributed import local_shard
from ..util.source import Site
from ..util.tensors import is_dense, is_finite, is_inexact, is_readable
from .deferred import AsyncFiniteCheck
from .facts import OPTIMISER_STEP, NonFiniteOrigin, Op, Operand, Recent, TensorInfo, site_of

# Of several non-finite operands, the one to follow. A buffer from `empty` is most likely being filled.
_PRIORITY = {"computed": 0, "backward": 0, "overflow": 0, "input": 1, "mask": 2, "uninitialised": 3}


def is_bad(tensor: Tensor | None) -> bool:
    if tensor is None or not is_inexact(tensor):
        return False
    tensor = local_shard(tensor)
    if tensor.layout == torch.sparse_coo:
        tensor = tensor.detach().coalesce().values()
    return is_readable(tensor) and not is_finite(tensor)


def all_finite(tensors: Sequence[Tensor | None]) -> bool:
    """A quick test of many, which waits for a device only once."""
    floating = [tensor for tensor in tensors if tensor is not None and is_inexact(tensor)]
    # Several devices, or a sparse or nested tensor, take the slow way. So does a norm that overflows.
    with contextlib.suppress(RuntimeError, ValueError), torch.no_grad():
        plain = floating and all(type(tensor) is Tensor for tensor in floating)
        if plain and math.isfinite(torch.stack(list(torch_private.norms(floating))).sum().item()):
            return True
    return not any(map(is_bad, floating))


def first_bad(tensor: Tensor) -> tuple[list[int], str, int]:
    """The index and spelling of the first NaN, or else Inf, and the number of non-finite elements."""
    tensor = tensor.detach().to_dense() if tensor.is_sparse else local_shard(tensor).detach()
    bad, nan = ~tensor.isfinite(), tensor.isnan()
    index = (nan if nan.any() else bad).nonzero()[0].tolist()
    value = "NaN" if nan.any() else "-inf" if not tensor.is_complex() and tensor[tuple(index)] < 0 else "inf"
    return index, value, int(bad.sum())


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
    index, value, count = first_bad(result)
    # In a factorisation or a product, no one element of an operand lies behind one of the result.
    place = [] if op in MIXING else index
    shown = {name: _value_at(operand, result, place) for name, operand in list(operands.items())[:3]}
    return value, {"index": index, "non-finite elements": count, **shown}


def _operand(candidates: Sequence[tuple[Tensor, Site | None]], result: Tensor) -> Operand | None:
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


class Taints:
    """The origin of the non-finite values in each storage."""

    def __init__(self, writes: Recent) -> None:
        self._origins, self._writes = Recent(), writes
        self.deferred = AsyncFiniteCheck(is_bad)
        self.catch_up: Callable[[], None] = lambda: None  # with the ops that have run and have not been looked at

    def forget(self) -> None:
        self._origins.clear()

    def behind(self, op: Op | None) -> NonFiniteOrigin | None:
        """Of a NaN or an Inf among the op's own tensors, other than a mask."""
        origins = (self._origins.get(fact.key) for fact in ((*op.results, *op.operands) if op else ()))
        return next((origin for origin in origins if origin and origin.kind in ("computed", "input")), None)

    def of(self, tensor: Tensor) -> NonFiniteOrigin | None:
        self.catch_up()
        self.deferred.settle()
        origin: NonFiniteOrigin | None = self._origins.get(torch_private.storage_key(tensor))
        return origin

    def mark(self, key: int, origin: NonFiniteOrigin | None) -> None:
        if origin is None:
            self._origins.pop(key, None)
        else:
            self._origins.put(key, origin)

    def forward(
        self, op: Op, result: Tensor, fact: TensorInfo, operands: Sequence[Tensor], scalars: Sequence[Any]
    ) -> None:
        """`result` is not finite: say whose fault that is. After an in-place op, it is among the operands."""
        self.catch_up()
        pairs = list(zip(operands, op.operands, strict=True))
        bad = [(t, f) for t, f in pairs if (t is not result or f.key in self._origins) and is_bad(t)]
        known = [origin for _, f in bad if (origin := self._origins.get(f.key)) is not None]
        inherited = min(known, key=lambda origin: _PRIORITY[origin.kind], default=None)
        if (
            inherited is not None
            and inherited.kind != "mask"
            and not (inherited.kind == "uninitialised" and len(known) < len(bad))
        ):
            return self.mark(fact.key, inherited)
        has_nan = bool(local_shard(result).detach().isnan().any())
        if inherited is not None and len(known) == len(bad) and (inherited.value == "NaN" or not has_nan):
            return self.mark(fact.key, inherited)
        named = {f.label(i): t for i, (t, f) in enumerate(pairs) if t is not result}
        value, evidence = _evidence(result, named, op.name)
        candidates = [(t, f.provenance.site) for t, f in pairs if t is not result]
        operand = _operand(candidates[-1:] if op.label in DIVISIONS else candidates[:1], result)
        foreign = [(t, f) for t, f in bad if f.key not in self._origins]
        for tensor, other in foreign:
            if (write := self._writes.get(other.key)) is not None and write.name == OPTIMISER_STEP:
                return self.mark(fact.key, NonFiniteOrigin("computed", write.label, write.site, *_evidence(tensor, {})))
        if any(first_bad(t)[1] != "-inf" for t, _ in foreign):
            kind = "input"
            evidence["input"] = foreign[0][1].provenance.name or "an operand"
        elif (_has_special_scalar(scalars) or op.name in CONSTRUCTORS) and not bad and not has_nan:
            kind = "mask"
        elif op.name in CONSTRUCTORS:
            kind = "input"
        else:
            only_negative = value == "-inf" and not local_shard(result).detach().isposinf().any()
            kind = "mask" if only_negative and (foreign or not fact.lineage.sources) else "computed"
        return self.mark(
            fact.key, NonFiniteOrigin(kind, op.label, op.site, value, evidence, site_of(inherited), operand)
        )

    def backward(
        self,
        node: torch_private.Node,
        op: Op | None,
        gradient: Tensor,
        upstream: Sequence[Tensor | None],
        kept_by_node: dict[str, Tensor],
    ) -> NonFiniteOrigin:
        """`node` made a non-finite gradient out of finite ones."""
        facts = (*op.results, *op.operands) if op else ()
        earlier = [origin for fact in facts if (origin := self._origins.get(fact.key)) is not None]
        own = self.of(gradient) if torch_private.function_of(node) else None
        for origin in filter(None, (own, *earlier)):
            if origin.kind != "mask" and (origin is own or origin.kind != "uninitialised"):
                return origin
        saved = {("operand" if name == "self" else name): t for name, t in kept_by_node.items()}
        given = {"upstream": upstream[0]} if upstream and upstream[0] is not None else {}
        value, evidence = _evidence(
            gradient.to_dense() if gradient.is_sparse else gradient, {**saved, **given}, op.name if op else ""
        )
        made = op.operands[-1 if op.label in DIVISIONS else 0].provenance.site if op and op.operands else None
        kept = [saved[key] for key in ("other", "operand", "result") if key in saved]
        operand = _operand(
            [(tensor, made) for tensor in kept[:1]], gradient.to_dense() if gradient.is_sparse else gradient
        )
        name = op.label if op else torch_private.builtin_name(node) or type(node).__name__
        return NonFiniteOrigin(
            "backward", name, site_of(op), value, evidence, earlier[0].site if earlier else None, operand
        )
