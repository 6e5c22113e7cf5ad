"""A trace that keeps every op of one call."""

import contextlib
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..compat import op_names
from ..devices import autocast_types
from ..util import source
from ..util.tensors import is_inexact, is_readable
from .calls import take_sample
from .facts import Call, Cut, NonFiniteOrigin, Op, Sample
from .loops import Loops
from .schedule import Schedule, kind_of
from .tracer import Tracer
from .transforms import TransformCalls

MAX_SAMPLES = 256  # up to here every kind of call is sampled, and not only those that are due


class Recorder(Tracer):
    def __init__(
        self, *, keep_values: bool = False, samples: bool = True, copies: bool = True, in_backward: bool = True
    ) -> None:
        """Without `copies`, a sample says only that its call ran. Without `in_backward`, only forward is traced."""
        super().__init__()
        self._keep_values, self._takes_samples, self._copies = keep_values, samples, copies
        self._traces_backward = in_backward
        self._clear()
        self.ledger.values_matter = False  # until `begin`

    def _clear(self) -> None:
        self.ops: list[Op] = []
        self.cuts: list[Cut] = []
        self.values: dict[int, Tensor] = {}  # each op's first result, by its serial, if they are kept
        self.overwrites: list[Op] = []  # assignments in backward over values that should perhaps have been added to
        self.raw_reads: list[Op] = []  # where the user's own line reads memory without regard to strides
        self.padding: list[tuple[Op, int]] = []  # each embedding with a row that gets no gradient
        self.transforms = TransformCalls()
        self.loops = Loops()
        self.numbers: list[float] = []  # the plain floats that ops were given
        self.autocast = False
        self.overflow: NonFiniteOrigin | None = None  # the first infinity made from finite values
        self.first_serial = next(self.ledger.serials)
        self._schedules: dict[Hashable, Schedule] = defaultdict(Schedule)
        self._sampled = 0

    def begin(self) -> None:
        """Forget the ops that built the case, though not where its tensors were made."""
        self._clear()
        self.ledger.values_matter = self.ledger.poison = True
        self.ledger.writes.clear()
        self.failure, self.samples = None, []

    def hearing_backward(self) -> contextlib.AbstractContextManager[None]:
        return super().hearing_backward() if self._traces_backward else contextlib.nullcontext()

    def before_op(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.numbers += [value for value in (*args, *kwargs.values()) if isinstance(value, float)]
        if op.callee and self.ledger.values_matter and self._takes_samples:
            self.transforms.note(op, op.callee, args, kwargs)
        if op.in_backward and op.name in op_names.ASSIGNING and _overwrites(op.name, args):
            self.overwrites.append(op)
        elif op.name in op_names.RAW_MEMORY and source.called_by_user():
            self.raw_reads.append(op)
        elif op.name == "embedding" and kwargs.get("padding_idx") is not None:
            self.padding.append((op, kwargs["padding_idx"]))

    def after_op(self, op: Op, returned: Any, results: Sequence[Tensor], cut: Cut | None) -> None:
        if not self.ledger.values_matter:
            return
        self.ops.append(op)
        self.autocast = self.autocast or bool(autocast_types())
        if cut is not None:
            self.cuts.append(cut)
        if self.overflow is None and results and is_inexact(results[0]):
            origin = self.ledger.taints.of(results[0])
            if origin and origin.kind == "computed" and origin.value == "inf":
                self.overflow = origin
        if not op.is_recorded or not torch.is_grad_enabled():
            self.loops.note(op, returned)
        if self._keep_values and op.name not in op_names.UNINITIALISED:
            for tensor in list(filter(is_readable, results))[:1]:
                self.values[op.serial] = tensor.detach().to("cpu", copy=True)

    def sample(
        self, call: Call, args: Sequence[Any], kwargs: Mapping[str, Any], tracked: Sequence[Tensor]
    ) -> Sample | None:
        if not (self.ledger.values_matter and self._takes_samples):
            return None
        schedule = self._schedules[call.callee.identity]
        if not schedule.is_due(kind_of(call, args, kwargs), generous=self._sampled < MAX_SAMPLES):
            return None
        self._sampled += 1
        return take_sample(call, args, kwargs, tracked) if self._copies else Sample(call, (), {}, ())


def _overwrites(name: str, args: Sequence[Any]) -> bool:
    """Whether an assignment loses something: a value that was there, or one of its own through a repeated index."""
    if name not in ("__setitem__", "copy_"):
        return True
    try:
        key = args[1] if name == "__setitem__" else ...
        old, hit = args[0].detach()[key], torch.zeros_like(args[0], dtype=torch.bool)
        hit[key] = True
        return bool(old.nan_to_num(0).any()) or int(hit.sum()) < old.numel()
    except (RuntimeError, IndexError, TypeError):
        return False  # the op itself is about to raise
