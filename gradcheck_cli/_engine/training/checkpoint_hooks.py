"""Comparing what a checkpoint computes in backward with what it computed in forward."""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from ..compat import op_names, torch_checkpoints, torch_private
from ..trace.facts import Op
from ..trace.graph import node_of, op_of
from ..util.precision import SIXTEEN_BITS
from ..util.tensors import is_readable, spread_sample
from . import events
from .emitter import EventEmitter
from .gradients import is_freed

_KEY = "gradcheck_cli.checkpoint"  # on the node of a reentrant one
KEPT = 256  # elements of each tensor
MAX_ROUNDS = 4  # in each stretch of the trace
ROUNDING, COARSE_ROUNDING = 1e-3, 3e-2  # the relative gap that an order of sums may make, in 32 and in 16 bits
# What these save is a value of the computation. Other ops also save scratch memory, and statistics that they update.
_MASKING = {"mul", "div", "where", "masked_fill", "gather", "__getitem__", *op_names.RANDOM, *op_names.DROPOUTS}


class _Saved(NamedTuple):
    op: Op
    values: Tensor


@dataclass
class _Checkpoint:
    saved: list[_Saved | None] = field(default_factory=list)
    compared: int = 0


class CheckpointHooks:
    """Emits `Recomputed` for the first tensor of a checkpoint that differs."""

    def __init__(self, watcher: EventEmitter, running_op: Callable[[], Op | None]) -> None:
        self._watcher, self._running_op = watcher, running_op
        self._checkpoints: weakref.WeakKeyDictionary[object, _Checkpoint] = weakref.WeakKeyDictionary()
        self._draw: Op | None = None  # the latest op that drew random numbers, if that was in a checkpoint
        self.inner_pass = watcher.own_errors.guarded(self._inner_pass)

    def installed(self) -> contextlib.AbstractContextManager[None]:
        return torch_checkpoints.hearing_checkpoints(self._watcher.own_errors.guarded(self._saving))

    @property
    def _is_due(self) -> bool:
        pace = self._watcher.pace
        return pace.is_whole and pace.traced_rounds < MAX_ROUNDS and self._watcher.in_own_thread()

    def _saving(self, frame: object, run: int, tensor: Tensor) -> None:
        if run == 0 and (frame in self._checkpoints or self._is_due):
            op = self._running_op()
            is_kept = op is not None and (tensor.requires_grad or op.name in _MASKING) and _can_compare(tensor)
            self._checkpoints.setdefault(frame, _Checkpoint()).saved.append(
                _Saved(self._cause(op, tensor), spread_sample(tensor, KEPT)) if op and is_kept else None
            )
        elif run == 1 and (checkpoint := self._checkpoints.get(frame)):
            saved = checkpoint.saved[checkpoint.compared]
            checkpoint.compared += 1
            gap = _gap(saved.values, tensor) if saved and _can_compare(tensor) else 0.0
            if gap or checkpoint.compared == len(checkpoint.saved):
                del self._checkpoints[frame]
            if saved and gap:
                self._watcher.emit(events.Recomputed, saved.op, gap)

    def _cause(self, saving: Op, tensor: Tensor) -> Op:
        """Return the op to name if a saved tensor is the first to differ: the one that made it, if that is known."""
        if self._draw and not tensor.requires_grad and saving.name not in op_names.DROPOUTS:
            return self._draw if self._watcher.ledger.fact(tensor).serial >= self._draw.results[0].serial else saving
        return op_of(node_of(tensor)) or saving

    def after_op(self, op: Op, results: Sequence[Tensor]) -> None:
        if not self._is_due or not op.results:
            return
        if op.name in op_names.RANDOM | op_names.DROPOUTS:
            self._draw = op if torch_checkpoints.inside_checkpoint() else None
        elif op.name == CheckpointFunction.__name__ and (node := next(filter(None, map(node_of, results)), None)):
            cause = self._draw if self._draw and self._draw.serial > op.serial else op
            node.metadata[_KEY] = [_Saved(cause, spread_sample(one, KEPT)) for one in results if _can_compare(one)]

    def _inner_pass(self, roots: Sequence[Tensor]) -> None:
        """A reentrant checkpoint runs backward from those of its outputs that need it."""
        node = self._watcher.passes[-1].running if self._watcher.passes else None
        outputs: list[_Saved] = node.metadata.pop(_KEY, []) if node is not None else []
        for root in filter(_can_compare, roots):
            gaps = [_gap(one.values, root) for one in outputs if len(one.values) == len(spread_sample(root, KEPT))]
            if gaps and all(gaps):
                self._watcher.emit(events.Recomputed, outputs[0].op, min(gaps))
                return


def _can_compare(tensor: Tensor) -> bool:
    is_plain = is_readable(tensor) and not torch_private.is_wrapper(tensor) and not tensor.is_complex()
    return is_plain and not is_freed(tensor) and not torch_private.is_being_recorded()


def _gap(before: Tensor, tensor: Tensor) -> float:
    """Return how far a tensor is from what it was, relative to its size, or 0 if rounding explains that."""
    now = spread_sample(tensor, KEPT)
    if now.shape != before.shape:  # torch raises for that itself
        return 0.0
    first, second = torch.stack([before.float(), now.float()]).nan_to_num(0.0, 0.0, 0.0)
    gap = float((first - second).norm() / first.norm().maximum(second.norm()))
    return gap if gap > (COARSE_ROUNDING if tensor.dtype in SIXTEEN_BITS else ROUNDING) else 0.0
