"""Recognising an update that the program makes itself: it writes to a leaf something made from a gradient."""

from collections.abc import Sequence
from typing import Any

from ..compat import op_names, torch_private
from ..trace.facts import Op, TensorInfo
from ..util.trees import tensors_in
from . import events
from .emitter import EventEmitter
from .gradients import BY_HAND


class HandSteps:
    """Follows values made from gradients, and emits an event when one is written to a leaf.

    It follows them through elementwise ops only, so a norm that is logged leads nowhere.
    """

    def __init__(self, watcher: EventEmitter) -> None:
        self._watcher, self._gradients = watcher, watcher.gradients
        self._derived: set[int] = set()  # the storages of what was made from a gradient since the last backward

    def forget(self) -> None:
        self._derived.clear()

    def _carriers(self, op: Op) -> list[TensorInfo]:
        if op.name in op_names.TEMPLATED:
            return []
        return [fact for fact in op.operands if fact.key in self._derived or self._gradients.stored_in(fact.key)]

    def before_op(self, op: Op, args: Sequence[Any]) -> None:
        if not op_names.writes_in_place(op.name) or not self._carriers(op):
            return
        for key in map(torch_private.storage_key, tensors_in(args[:1])):
            if (held := self._gradients.of_leaf_in(key)) is None:
                self._derived.add(key)
            elif (leaf := held.leaf()) is not None and leaf not in self._watcher.parameters:
                self._watcher.emit(events.SteppedByHand, leaf)
                held.spent[BY_HAND], held.fresh = op.site, False

    def after_op(self, op: Op) -> None:
        shapes, given = {fact.shape for fact in self._carriers(op)}, {fact.key for fact in op.operands}
        for fact in op.results:
            if fact.key in given:
                continue
            if fact.shape in shapes:
                self._derived.add(fact.key)
            else:  # a new tensor may get the storage of one that is gone
                self._derived.discard(fact.key)
