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
from .facts import Cut, CutCause, Op, TensorInfo, Terms
from .graph import NodeNote, node_of, note_of

MAX_CUTS = 8  # the latest are remembered for one tensor
MAX_TERMS = 32
# A value that left as NumPy or Python numbers is taken to come back if its function builds a tensor this soon.
MAX_ESCAPE_STEPS = 6
# These leave the value of a loss as it is.
_COPIES = {"clone", "contiguous", "view", "reshape", "flatten", "unsqueeze", "double", "type_as", "cpu", "cuda"}


def value_operands(name: str, count: int) -> slice:
    """The operands whose values matter."""
    if name in op_names.TEMPLATED or name == "set_data":
        return slice(1, count)
    return slice(0, 1 if name in op_names.BORROWING else count)


def sources_of(facts: Iterable[TensorInfo]) -> int:
    sources = 0
    for fact in facts:
        sources |= fact.lineage.sources
    return sources


def _kind(cut: Cut) -> tuple[Site | None, str, int]:
    """Equal for the cuts that a loop makes again and again."""
    return cut.site, cut.op, cut.sources


def merged(facts: Sequence[TensorInfo], extra: tuple[Cut, ...] = ()) -> tuple[Cut, ...]:
    """The latest cut of each kind, in the order in which they were made."""
    return _latest([fact.lineage.cuts for fact in facts if fact.lineage.cuts], extra)


def merged_choices(facts: Sequence[TensorInfo], extra: tuple[Cut, ...] = ()) -> tuple[Cut, ...]:
    return _latest([fact.lineage.choices for fact in facts if fact.lineage.choices], extra)


def _latest(groups: Sequence[tuple[Cut, ...]], extra: tuple[Cut, ...]) -> tuple[Cut, ...]:
    if len(groups) + bool(extra) <= 1:
        return groups[0] if groups else extra
    latest: dict[object, Cut] = {}
    for cut in sorted((cut for group in (*groups, extra) for cut in group), key=lambda cut: -cut.serial):
        latest.setdefault(_kind(cut), cut)
    return tuple(latest.values())[:MAX_CUTS][::-1]


class Flow:
    def __init__(self) -> None:
        self.round = 0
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
        explicit = name in op_names.DETACHES or name in op_names.ESCAPES
        no_grad = not explicit and not torch.is_grad_enabled()
        if not explicit:
            floating = [result for result in results if is_inexact(result)]
            rebuilds = name in op_names.CONSTRUCTORS or name in ("requires_grad_", "grad")
            kept = any(node_of(result) or (result is operands[0] and result.requires_grad) for result in floating)
            draws = name in op_names.IMPLICIT or name in op_names.SAMPLERS
            estimates = draws or (name in op_names.STRAIGHT_THROUGH and hard)
            if not floating or not (no_grad or estimates or (rebuilds and not kept)):
                return None
        return self._made(
            op, sources_of(op.operands[span]), no_grad, note_of(node_of(operands[0])) if explicit else None
        )

    def _made(self, op: Op, sources: int, no_grad: bool, maker: NodeNote | None) -> Cut:
        via, utility = source.torch_entry_point()
        detached = maker if op.name in ("detach", "data") else None
        made_from = tuple(fact.serial for fact in detached.op.operands) if detached else ()
        by_design = utility or op.name in op_names.IMPLICIT
        cause = CutCause(no_grad, self.switch if no_grad else None, by_design, source.library_caller(), via, made_from)
        # A tensor whose gradient has been taken already, such as a baseline, belongs to the round before.
        cut = Cut(op.name, op.site, op.serial, self.round - bool(maker and maker.freed), sources, cause)
        if detached:
            detached.detached = cut
        return cut

    def rebuilt(self, serial: int, site: Site | None) -> tuple[Cut, ...]:
        """The cuts behind a tensor that no traced op made: torch.Tensor([...]) and its kin show only their reading."""
        if self._escape is None or site is None:
            return ()
        escape, cuts, value = self._escape
        recent = value is not None and serial - escape.serial <= 2 and cuts[-1].round == self.round
        return (
            cuts
            if recent and escape.site and (escape.name == "__float__" or escape.site.function == site.function)
            else ()
        )

    def ending(self, op: Op, inputs: Sequence[TensorInfo], attached: bool, result: Tensor) -> Cut | None:
        """For a result that does not require grad: the op whose integers or booleans it was computed from."""
        if attached and not is_inexact(result):
            return Cut(op.name, op.site, op.serial, self.round, sources_of(inputs), CutCause(discrete=True))
        return next((fact.lineage.ended for fact in inputs if fact.lineage.ended), None)

    def escaped(self, op: Op, cuts: tuple[Cut, ...], value: Any) -> None:
        if cuts:
            self._escape = op, cuts, value if isinstance(value, float) else None
            if isinstance(value, float):
                self._totals[op.site] = self._totals.get(op.site, (0.0,))[0] + value, cuts

    def _tracking(self, op: Op, number: float) -> tuple[Cut, ...]:
        """A number that changes, and stays the same multiple of what left at some line, was computed from that."""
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
        if op.name in op_names.SUMS:
            if numbers and isinstance(numbers[0], np.floating) and escape.name in ("numpy", "__array__"):
                earlier, _ = self._ratios.get((op.site, None), (numbers[0], 0.0))
                self._ratios[op.site, None] = float(numbers[0]), 0.0
                return cuts if earlier != numbers[0] and op.serial - escape.serial <= MAX_ESCAPE_STEPS else ()
            return self._tracking(op, float(numbers[0])) if numbers else ()
        if (
            op.serial - escape.serial > MAX_ESCAPE_STEPS
            or not op.site
            or not escape.site
            or cuts[-1].round != self.round
        ):
            return ()
        if op.name in op_names.CONSTRUCTORS and not op.operands and op.site.function == escape.site.function:
            return cuts
        return cuts if op.site == escape.site and numbers else ()

    def terms(self, op: Op, attached: Sequence[bool], returning: tuple[Cut, ...]) -> Terms:
        """The cut values that are summands of this op's result."""
        live = [fact for fact, flag in zip(op.operands, attached, strict=True) if flag]
        if not live:
            return ()
        constants = [fact for fact, flag in zip(op.operands, attached, strict=True) if not flag and fact.lineage.cuts]
        terms: Terms = ()
        if op.name in op_names.SUMS:
            terms = self._summands(op, live, constants, returning)
        elif len(live) == 1 and (op.name in op_names.SCALINGS or (op.name in _COPIES and _is_single(live[0]))):
            terms = live[0].lineage.terms
        for cuts in (returning, *(fact.lineage.cuts for fact in constants)):
            for cut in cuts:
                cut.usage.rejoined = True
        return terms

    def _summands(
        self, op: Op, live: Sequence[TensorInfo], constants: Sequence[TensorInfo], returning: tuple[Cut, ...]
    ) -> Terms:
        added: list[Cut] = []
        for fact in constants:
            cuts = self._own_cuts(fact.lineage.cuts, live)
            if cuts and any(other.serial in cuts[0].cause.made_from for other in live):  # as in `x + (y - x).detach()`
                cuts[0].usage.straight_through = True
            elif _is_single(fact) or "add" in op.name:  # between tensors, a subtraction is a baseline or a target
                added += cuts
        if returning and _is_single(live[0]):
            added += self._own_cuts(returning, live)
        terms = (*(term for fact in live for term in fact.lineage.terms), *((cut, op.site) for cut in added))
        # A loop that adds at one line again and again must not push out the terms of the others.
        return tuple({(_kind(cut), site): (cut, site) for cut, site in terms}.values())[-MAX_TERMS:]

    def _own_cuts(self, cuts: Sequence[Cut], live: Sequence[TensorInfo]) -> list[Cut]:
        """The cuts that took a value's sources out of the graph in this round, the latest first."""
        own, covered = [], 0
        for cut in reversed(cuts):
            if cut.round == self.round and cut.sources & ~covered and not _is_shared(cut, live):
                covered |= cut.sources
                own += [] if cut.cause.by_design else [cut]
        # A cut value that has met the graph again is a target inside the summand, and not what keeps it out.
        loose = [cut for cut in reversed(cuts) if cut.round == self.round and not cut.usage.rejoined]
        for cut in own:
            others = tuple(other for other in loose if other is not cut and not other.cause.by_design)
            cut.usage.beside = others or cut.usage.beside
        return own


def _is_single(fact: TensorInfo) -> bool:
    return math.prod(fact.shape) == 1


def _is_shared(cut: Cut, live: Sequence[TensorInfo]) -> bool:
    """A cut value that both sides use is a shift or a target, as in a stable log-sum-exp, and no term of its own."""
    for cuts in (fact.lineage.cuts for fact in live):
        may_be_forgotten = len(cuts) == MAX_CUTS or _kind(cut) in map(_kind, cuts)
        if cut in cuts or (cut.usage.rejoined and may_be_forgotten):
            return True
    return False
