"""How dependence on the inputs, and its loss, passes from an op's operands to its results."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..compat import op_names
from ..util import source
from ..util.source import Site
from ..util.tensors import is_inexact
from .facts import Cut, CutCause, Op, TensorInfo
from .graph import NodeNote, node_of, note_of

MAX_CUTS = 8  # the latest are remembered for one tensor
# A value that left as NumPy or Python numbers is taken to come back if its function builds a tensor this soon.
MAX_ESCAPE_STEPS = 6


def value_operands(name: str, count: int) -> slice:
    """The operands whose values matter."""
    if name in op_names.TEMPLATED or name == "set_data":
        return slice(1, count)
    return slice(0, 1 if name in op_names.BORROWING else count)


def sources_of(infos: Iterable[TensorInfo]) -> int:
    sources = 0
    for info in infos:
        sources |= info.lineage.sources
    return sources


def kind_of_cut(cut: Cut) -> tuple[Site | None, str, int]:
    """A key that is equal for the cuts that a loop makes again and again."""
    return cut.site, cut.op, cut.sources


def merged(infos: Sequence[TensorInfo], extra: tuple[Cut, ...] = ()) -> tuple[Cut, ...]:
    """The latest cut of each kind, in the order in which they were made."""
    return _latest([info.lineage.cuts for info in infos if info.lineage.cuts], extra)


def merged_choices(infos: Sequence[TensorInfo], extra: tuple[Cut, ...] = ()) -> tuple[Cut, ...]:
    return _latest([info.lineage.choices for info in infos if info.lineage.choices], extra)


def _latest(groups: Sequence[tuple[Cut, ...]], extra: tuple[Cut, ...]) -> tuple[Cut, ...]:
    if len(groups) + bool(extra) <= 1:
        return groups[0] if groups else extra
    latest: dict[object, Cut] = {}
    for cut in sorted((cut for group in (*groups, extra) for cut in group), key=lambda cut: -cut.serial):
        latest.setdefault(kind_of_cut(cut), cut)
    return tuple(latest.values())[:MAX_CUTS][::-1]


def _is_estimator(name: str, hard: bool) -> bool:
    """Whether the op samples, or has a gradient that by design is not that of its output."""
    return name in op_names.IMPLICIT or name in op_names.SAMPLERS or (hard and name in op_names.STRAIGHT_THROUGH)


def _makes_new_leaves(name: str, first: Tensor, results: Sequence[Tensor]) -> bool:
    """Whether the op builds tensors from values, and none of its floating results stays in the graph."""
    if name not in op_names.CONSTRUCTORS and name not in ("requires_grad_", "grad"):
        return False
    return not any(node_of(one) or (one is first and one.requires_grad) for one in filter(is_inexact, results))


class Dependence:
    """Finds the ops that cut the graph, and follows cut values back into it, also as plain numbers."""

    def __init__(self) -> None:
        self.round = 0
        self.follows_cut_values = False  # into a comparison or an argmax, as it does the values of the graph
        self.switch: Site | None = None  # where gradients were last switched off
        self._escape: tuple[Op, tuple[Cut, ...], Any] | None = None
        self._totals: dict[Site | None, tuple[float, tuple[Cut, ...]]] = {}  # of the numbers that left in this round
        self._ratios: dict[tuple[Site | None, Site | None], tuple[float, float]] = {}

    def next_round(self) -> None:
        self.round += 1
        self._totals.clear()

    def cut(
        self, op: Op, operands: Sequence[Tensor], results: Sequence[Tensor], attached: Sequence[bool], hard: bool
    ) -> Cut | None:
        """The cut that this op makes, if any. `attached` says which operands required grad before it ran."""
        name, span = op.name, value_operands(op.name, len(operands))
        if not op.is_recorded or not any(attached[span]):
            return None
        if name in op_names.DETACHES or name in op_names.ESCAPES:
            return self._made(op, sources_of(op.operands[span]), False, note_of(node_of(operands[0])))
        no_grad = not torch.is_grad_enabled()
        may_cut = no_grad or _is_estimator(name, hard) or _makes_new_leaves(name, operands[0], results)
        if may_cut and any(map(is_inexact, results)):
            return self._made(op, sources_of(op.operands[span]), no_grad, None)
        return None

    def _made(self, op: Op, sources: int, no_grad: bool, maker: NodeNote | None) -> Cut:
        via, reparametrises, distribution = source.torch_entry_point()
        detached = maker if op.name in ("detach", "data") else None
        made_from = tuple(info.serial for info in detached.op.operands) if detached else ()
        by_design = reparametrises or (op.name in op_names.IMPLICIT and not no_grad)  # `sample` runs under no_grad
        switch = source.switched_off_at(self.switch) if no_grad else None
        cause = CutCause(no_grad, switch, by_design, source.library_caller(), via, made_from)
        has_rsample = getattr(distribution, "has_rsample", op.name in op_names.SAMPLERS and not no_grad)
        cause = cause._replace(taken_from=op.operands[0].serial, has_rsample=has_rsample)
        # A tensor whose gradient has been taken already, such as a baseline, belongs to the round before.
        made_in = self.round - 1 if maker and maker.freed else self.round
        cut = Cut(op.name, op.site, op.serial, made_in, sources, cause)
        if detached:
            detached.detached = cut
        return cut

    def rebuilt(self, serial: int, site: Site | None) -> tuple[Cut, ...]:
        """The cuts behind a tensor that no traced op made, if a value has just left torch.

        Of torch.Tensor([...]) and its kin, the trace sees only how they read their elements.
        """
        if self._escape is None or site is None:
            return ()
        escape, cuts, value = self._escape
        recent = value is not None and serial - escape.serial <= 2 and cuts[-1].round == self.round
        if recent and escape.site and (escape.name == "__float__" or escape.site.function == site.function):
            return cuts
        return ()

    def ending(self, op: Op, inputs: Sequence[TensorInfo], attached: bool, result: Tensor) -> Cut | None:
        """The op whose integers or booleans a result was computed from, for a result that does not require grad."""
        ended = next((info.lineage.ended for info in inputs if info.lineage.ended), None)
        if is_inexact(result):
            return ended
        is_cut = self.follows_cut_values and any(cut.round == self.round for cut in merged(inputs))
        if attached or (is_cut and not ended):
            return Cut(op.name, op.site, op.serial, self.round, sources_of(inputs), CutCause(discrete=True))
        return ended

    def escaped(self, op: Op, cuts: tuple[Cut, ...], value: Any) -> None:
        """Remember that a cut value has left torch, so that it is known if it comes back."""
        if cuts:
            self._escape = op, cuts, value if isinstance(value, float) else None
            if isinstance(value, float):
                self._totals[op.site] = self._totals.get(op.site, (0.0,))[0] + value, cuts

    def _tracking(self, op: Op, number: float) -> tuple[Cut, ...]:
        """The cuts that a number was computed from, judged by how it changes from round to round.

        A number that changes, and stays the same multiple of what left torch at some line, was computed from that.
        """
        found: tuple[Cut, ...] = ()
        for site, (total, cuts) in self._totals.items():
            ratio = number / total if total else 0.0
            earlier, earlier_ratio = self._ratios.get((op.site, site), (number, ratio))
            self._ratios[op.site, site] = number, ratio
            if (
                ratio
                and not math.isclose(number, earlier, rel_tol=1e-7)
                and math.isclose(ratio, earlier_ratio, rel_tol=1e-12)
            ):
                found = cuts
        return found

    def returning(self, op: Op, scalars: Sequence[Any]) -> tuple[Cut, ...]:
        """The cuts behind the plain numbers that this op was given."""
        if self._escape is None:
            return ()
        escape, cuts, value = self._escape
        if value is not None and any(scalar is value for scalar in scalars):
            return cuts
        numbers = [scalar for scalar in scalars if isinstance(scalar, float | np.floating)]
        is_soon = op.serial - escape.serial <= MAX_ESCAPE_STEPS
        if op.name not in op_names.SUMS:
            is_recent = is_soon and cuts[-1].round == self.round
            return cuts if is_recent and _takes_back(op, escape, has_numbers=bool(numbers)) else ()
        if not numbers:
            return ()
        if isinstance(numbers[0], np.floating) and escape.name in ("numpy", "__array__"):
            return cuts if self._has_changed(op.site, numbers[0]) and is_soon else ()
        return self._tracking(op, float(numbers[0]))

    def _has_changed(self, site: Site | None, number: Any) -> bool:
        """Remember the NumPy number that a line adds, and say whether it added another one the last time."""
        earlier, _ = self._ratios.get((site, None), (number, 0.0))
        self._ratios[site, None] = float(number), 0.0
        return bool(earlier != number)


def _takes_back(op: Op, escape: Op, *, has_numbers: bool) -> bool:
    """Whether an op builds a tensor in the function where a value left torch, or is given numbers on that line."""
    if not op.site or not escape.site:
        return False
    if op.name in op_names.CONSTRUCTORS and not op.operands and op.site.function == escape.site.function:
        return True
    return has_numbers and op.site == escape.site
