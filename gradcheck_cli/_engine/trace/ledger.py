"""The `TensorInfo` of each live tensor, and how an op derives those of its results from those of its operands."""

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..compat import op_names, torch_private
from ..util import source
from ..util.source import Site
from ..util.tensors import is_inexact, is_readable
from .dependence import Dependence, merged, merged_choices, value_operands
from .facts import Attribute, Cut, Lineage, NonFiniteOrigin, Op, Provenance, Recent, Sample, TensorInfo
from .finite import Taints
from .graph import NodeNote, attach, node_of, note_of

_UNKNOWN, _CONSTANT = Provenance(), Lineage()


@dataclass(slots=True)
class Effect:
    """What an op took, returned and wrote to."""

    operands: list[Tensor]
    attached: list[bool]  # which operands required grad before it ran
    returned: list[Tensor]
    written: list[Tensor]
    arguments: tuple[Any, ...]
    value: Any  # as it was returned
    captured: int = 0  # the inputs that it used besides its operands, as a checkpoint does its module's parameters
    origin: Callable[[], NonFiniteOrigin | None] | None = None  # of a NaN in its results, if that lies inside the op

    @property
    def results(self) -> list[Tensor]:
        return self.returned + [tensor for tensor in self.written if not _among(tensor, self.returned)]


def _among(tensor: Tensor, others: Sequence[Tensor]) -> bool:
    return id(tensor) in map(id, others)


class Ledger:
    def __init__(self, bit_for: Callable[[Tensor], int]) -> None:
        self.serials = itertools.count()  # of ops
        self.writes = Recent()  # the last in-place op on each storage
        self.taints, self.dependence = Taints(self.writes), Dependence()
        self.values_matter = True  # whether to look for NaN and Inf
        self.poison = False  # whether to fill `empty` tensors with NaN
        self._bit_for, self._info_serials = bit_for, itertools.count()
        self._infos: dict[int, tuple[weakref.ref[Tensor], TensorInfo]] = {}

    def fact(self, tensor: Tensor) -> TensorInfo:
        """What is known of a tensor. One that the trace has not met starts as an input or a constant."""
        if (entry := self._infos.get(id(tensor))) is not None:
            return entry[1]
        return self.learn(tensor, _UNKNOWN, Lineage(self._bit_for(tensor)) if tensor.requires_grad else _CONSTANT)

    def learn(self, tensor: Tensor, provenance: Provenance, lineage: Lineage) -> TensorInfo:
        """Record a tensor's provenance and lineage, for as long as it lives."""
        shape = () if tensor.is_nested or torch.nn.parameter.is_lazy(tensor) else tuple(tensor.shape)
        storage = torch_private.storage_key(tensor)
        info = TensorInfo(next(self._info_serials), shape, tensor.dtype, tensor.device, storage, provenance, lineage)
        infos, key = self._infos, id(tensor)
        infos[key] = (weakref.ref(tensor, lambda _: infos.pop(key, None)), info)
        return info

    def next_serial(self) -> int:
        """Return a number above the serial of every tensor so far, and below those to come."""
        return next(self._info_serials)

    def stored(self, tensor: Tensor, attribute: str) -> None:
        """Note that a module keeps the tensor as an attribute, and so may hand it to a later step."""
        if note := note_of(node_of(tensor)):
            note.attribute = note.attribute or Attribute(attribute, source.here())
        elif not torch.nn.parameter.is_lazy(tensor) and tensor.is_inference():
            info = self.fact(tensor)
            self.learn(tensor, info.provenance._replace(attribute=Attribute(attribute, source.here())), info.lineage)

    def operand_facts(self, operands: Sequence[Tensor], serial: int, site: Site | None) -> tuple[TensorInfo, ...]:
        for tensor in operands:
            if (
                id(tensor) not in self._infos
                and type(tensor) is Tensor
                and (cuts := self.dependence.rebuilt(serial, site))
            ):
                self.learn(tensor, _UNKNOWN, Lineage(cuts[-1].sources, cuts))
        return tuple(map(self.fact, operands))

    def enter(self, started: Op, effect: Effect, cut: Cut | None, sample: Sample | None) -> Op:
        """Record an op that has run, and return it with its results filled in."""
        name, operands = started.name, effect.operands
        if name == "set_data":
            effect.written = operands[:1]
        span = value_operands(name, len(operands))
        inputs, attached = started.operands[span], any(effect.attached[span])
        returning = self.dependence.returning(started, effect.arguments)
        shared = self._lineage(started, inputs, effect, (cut, *returning) if cut else returning)
        made = []
        for tensor in effect.results:
            changed = _among(tensor, effect.written)
            if changed or cut or started.call or not _among(tensor, operands):
                lineage = self._own_lineage(started, tensor, shared, inputs, attached, cut)
                made.append((tensor, self._result(started, tensor, lineage, changed), changed))
        results = tuple(info for _, info, _ in made)
        fields = started.label, started.site, started.serial, started.phase, started.operands
        op = Op(name, *fields, results, started.call, bool(effect.written), returning)
        note = NodeNote(op, sample)
        for tensor, info, changed in made:
            if changed and name != "set_data":
                self.writes.put(info.key, op)
            if (node := node_of(tensor)) is not None:
                attach(node, note)
            if self.values_matter and is_inexact(tensor) and is_readable(tensor):
                self._inspect(op, tensor, info, effect, changed)
        return op

    def _lineage(self, op: Op, inputs: Sequence[TensorInfo], effect: Effect, lost: tuple[Cut, ...]) -> Lineage:
        """The lineage that all of an op's floating results share. `lost` are the cuts that it adds."""
        cuts, sources, declared = merged(inputs, lost), effect.captured, False
        for info in inputs:
            sources, declared = sources | info.lineage.sources, declared or info.lineage.declared
            if info.lineage.cuts:
                info.lineage.cuts[-1].usage.used = True
        for one in lost:
            sources |= one.sources
        if op.name in op_names.ESCAPES:
            self.dependence.escaped(op, cuts, effect.value)
            if cuts:
                cuts[-1].usage.escape = op.name
        return Lineage(sources, cuts, declared, None, merged_choices(inputs))

    def _own_lineage(
        self, op: Op, tensor: Tensor, shared: Lineage, inputs: Sequence[TensorInfo], attached: bool, cut: Cut | None
    ) -> Lineage:
        if tensor.requires_grad:
            is_new_leaf = node_of(tensor) is None and (torch.is_grad_enabled() or op.name == "set_data")
            sources = shared.sources | (self._bit_for(tensor) if is_new_leaf else 0)
            return Lineage(sources, shared.cuts, choices=shared.choices)
        ended = self.dependence.ending(op, inputs, attached, tensor)
        if not is_inexact(tensor):
            return Lineage(
                ended=ended, choices=merged_choices(inputs, (ended,)) if attached and ended else shared.choices
            )
        return shared._replace(declared=cut is None and (shared.declared or attached), ended=ended)

    def _result(self, op: Op, tensor: Tensor, lineage: Lineage, changed: bool) -> TensorInfo:
        key = torch_private.storage_key(tensor)
        blank = op.name != "Parameter" and (
            op.name in op_names.UNINITIALISED or any(f.provenance.blank and f.key == key for f in op.operands)
        )
        if changed and op.name != "set_data":
            return self._overwritten(op, tensor, lineage, blank)
        alike = (f.provenance.root for f in op.operands if f.dtype == tensor.dtype and f.device == tensor.device)
        squeezed = not tensor.dim() and (op.name == "squeeze" or any(f.provenance.squeezed for f in op.operands))
        provenance = Provenance(op.site, next(alike, op.site), None, blank, squeezed, is_traced=True)
        if tensor.is_inference():
            base = next((f.provenance for f in op.operands if f.key == key), Provenance(inference=op.site))
            provenance = provenance._replace(inference=base.inference, attribute=base.attribute)
        return self.learn(tensor, provenance, lineage)

    def _overwritten(self, op: Op, tensor: Tensor, lineage: Lineage, blank: bool) -> TensorInfo:
        """Describe a tensor after a write in place. It keeps its origin, and still depends on what it did before."""
        old = self.fact(tensor)
        is_leaf = tensor.requires_grad and node_of(tensor) is None
        site = old.provenance.site or (None if is_leaf else op.site)
        provenance = Provenance(site, old.provenance.root, old.provenance.name, blank)
        return self.learn(tensor, provenance, lineage._replace(sources=lineage.sources | old.lineage.sources))

    def _inspect(self, op: Op, tensor: Tensor, info: TensorInfo, effect: Effect, changed: bool) -> None:
        """Look for a NaN or an Inf in one result. Memory from `empty` counts as holding them."""
        if op.name in op_names.UNINITIALISED:
            if self.poison and not changed and not tensor.isnan().all():  # the simulated device has its own NaN
                tensor.data.fill_(torch.nan)
            self.taints.mark(info.key, NonFiniteOrigin("uninitialised", op.label, op.site, "NaN", {}))
        elif changed or all(info.key != operand.key for operand in op.operands):
            self.taints.deferred.ask(
                tensor, functools.partial(self._on_finite_check, op, tensor, info, effect, changed)
            )

    def _on_finite_check(
        self, op: Op, tensor: Tensor, info: TensorInfo, effect: Effect, changed: bool, bad: bool
    ) -> None:
        if not bad:
            if not changed or not torch_private.is_view(tensor):  # the rest of a view's storage may still be bad
                self.taints.mark(info.key, None)
        elif effect.origin and (origin := effect.origin()):
            self.taints.mark(info.key, origin)
        elif op.call is None or self.taints.of(tensor) is None:
            self.taints.forward(op, tensor, info, effect.operands, effect.arguments)
