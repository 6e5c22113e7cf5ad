"""A column against a row of the same length, of which one is a target, with every pair then averaged into the loss."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ...checks.protocol import CheckResult, Fault, Passed
from ...messages.losses import broadcast_loss
from ...trace.facts import Op
from ...trace.graph import node_of
from ...util.trees import tensors_in
from ..events import BeforeBackward, Event, OpRan
from ..watcher import Watcher
from .protocol import NO_BACKWARD, Rule

_KEY = "gradcheck_cli.broadcast"  # on the node of an average over such pairs
_LOSSES = {
    *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"),
    *("poisson_nll_loss", "gaussian_nll_loss", "margin_ranking_loss", "kl_div"),
}
_DIFFERENCES = {"sub", "__rsub__", "subtract", "rsub"}
_PRODUCTS = {"mul", "__rmul__", "multiply"}
_ARITHMETIC = {"add", "__radd__", *_PRODUCTS, "div", "true_divide", "__rtruediv__", *_DIFFERENCES}
_SQUARES = {"square", "pow", "__pow__"}
_EXTREMES = {"min", "minimum", "max", "maximum"}
# What errors go through on their way to a loss.
_POINTWISE = {"neg", "abs", "sqrt", "cosh", "log", "detach", "float", "to", "clone", *_EXTREMES}
_MARGINS = {"relu", "softplus", "log_sigmoid", "clamp", "clip"}  # of a difference, these make a ranking loss
_AVERAGES = {"mean", "sum", "norm", "vector_norm", "nanmean"}
_RESHAPES = {"__getitem__", "unsqueeze", "view", "reshape", "t", "T", "transpose", "squeeze", "flatten"}


@dataclass(frozen=True)
class _AxisPairs:
    """A tensor that holds every element of one operand paired with every element of another."""

    op: Op  # that made them
    shape: tuple[int, ...]
    length: int
    doubtful: bool  # an axis was added to the target on another line, which may have been for this
    squared: bool = False
    distance: bool = False  # it has been squared, or made absolute
    ratio: bool = False  # it has been through exp, as the ratio of two policies has


class BroadcastLosses(Rule):
    name = "loss"
    ops = frozenset({*_LOSSES, *_ARITHMETIC, *_SQUARES, *_POINTWISE, *_MARGINS, *_AVERAGES, *_RESHAPES, "exp", "where"})

    def __init__(self, watcher: Watcher) -> None:
        super().__init__(watcher)
        self._pairs = WeakIdKeyDictionary()
        self._given_axis = WeakIdKeyDictionary()  # the op that added it
        self._looked = self._any_averaged = self._compares_predictions = False

    def on(self, event: Event) -> Iterator[Fault]:
        if isinstance(event, OpRan) and event.op.is_recorded:
            self._follow(event)
        elif isinstance(event, BeforeBackward):
            self._looked = True
            if self._any_averaged:
                yield from self._marked_faults(event)

    def _marked_faults(self, event: BeforeBackward) -> Iterator[Fault]:
        """Yield a fault for each average over such pairs that the backward pass reaches."""
        for node in event.call.graph.notes:
            pairs, site = node.metadata.get(_KEY, (None, None))
            # Beside a term that pairs predictions with each other, a mean distance is an energy score.
            if pairs and (pairs.squared or pairs.op.name not in _DIFFERENCES or not self._compares_predictions):
                yield Fault(broadcast_loss(pairs.op, pairs.shape, site))

    def _follow(self, event: OpRan) -> None:
        """Note whether an op's result holds such pairs, and mark its node if it reduces them to one number."""
        name, result, operands = event.op.name, event.result, tensors_in(event.args, event.kwargs)
        if not operands or any(tensor.is_nested for tensor in operands):
            return
        carried: _AxisPairs | None = next(filter(None, map(self._pairs.get, operands)), None)
        if carried is None and name in _RESHAPES:
            if result.dim() > operands[0].dim() or name in ("t", "T", "transpose"):
                self._given_axis[result] = event.op
            return
        pairs = self._carry(carried, event.op, operands) if carried else self._begin(event.op, operands)
        if pairs is None or not result.is_floating_point():
            return
        if result.numel() > 1:
            self._pairs[result] = pairs
        elif (node := node_of(result)) is not None and (pairs.squared or not pairs.doubtful):
            node.metadata[_KEY], self._any_averaged = (pairs, event.site), True

    def _begin(self, op: Op, operands: list[Tensor]) -> _AxisPairs | None:
        """Return the pairs that an op makes by broadcasting, unless they look intended."""
        if op.name not in _LOSSES | _ARITHMETIC or len(operands) < 2 or not _is_crossed(*operands[:2]):
            return None
        first, second = operands[:2]
        pairs = _AxisPairs(op, tuple(torch.broadcast_tensors(first, second)[0].shape), first.numel(), doubtful=False)
        if op.name in _LOSSES:  # these are never meant to broadcast
            return replace(pairs, squared=True)
        if first.dim() == second.dim():  # a (1, N) beside an (N, 1) has been set up for this
            return None
        if first.requires_grad and second.requires_grad:
            self._compares_predictions = True
            return None
        for tensor in operands[:2]:
            if (added := self._given_axis.get(tensor)) is None:
                continue
            if tensor.requires_grad or added.site == op.site or added.name not in ("unsqueeze", "view", "reshape"):
                return None
            # The mean of an outer product is only the product of two means, which nobody sets out to compute.
            pairs = replace(pairs, doubtful=op.name not in _PRODUCTS)
        return pairs

    def _carry(self, pairs: _AxisPairs, op: Op, operands: list[Tensor]) -> _AxisPairs | None:
        """Return what becomes of the pairs in an op, or None if the op shows that they are intended."""
        if self._treats_each_pair(pairs, op, operands):
            return None
        if op.name in ("min", "max") and len(operands) == 1:  # the nearest of each, as in a chamfer distance
            return None
        if op.name == "exp":
            return None if pairs.distance or pairs.ratio else replace(pairs, ratio=True)
        if op.name in _MARGINS and not (pairs.ratio or pairs.op.name in _PRODUCTS):
            return None
        if op.name == "abs":
            return replace(pairs, distance=True)
        return replace(pairs, squared=True, distance=True) if _squares(op, operands) else pairs

    def _treats_each_pair(self, pairs: _AxisPairs, op: Op, operands: list[Tensor]) -> bool:
        """Whether the op applies a mask or a weight that has an element for each pair."""
        if op.name in _EXTREMES and pairs.squared and all(tensor.requires_grad for tensor in operands):
            return False  # the worse of two errors, as in a clipped value loss
        if op.name == "where":
            return sum(tensor in self._pairs for tensor in operands) < 2
        return any(tensor not in self._pairs and tensor.numel() > pairs.length for tensor in operands)

    def finish(self) -> CheckResult:
        return Passed() if self._looked else NO_BACKWARD


def _squares(op: Op, operands: list[Tensor]) -> bool:
    """Whether the op is a power, a loss function, or the product of a tensor with itself."""
    return op.name in _SQUARES | _LOSSES or (op.name == "mul" and len(operands) > 1 and operands[0] is operands[-1])


def _is_crossed(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors have the same sizes apart from ones, placed so that broadcasting pairs all with all."""
    if first.shape == second.shape or first.numel() != second.numel() or first.numel() < 2:
        return False
    if [n for n in first.shape if n != 1] != [n for n in second.shape if n != 1]:
        return False
    ends = list(zip(first.shape[::-1], second.shape[::-1], strict=False))
    longer = max(first.shape, second.shape, key=len)
    spread = math.prod(max(pair) for pair in ends) * math.prod(longer[: len(longer) - len(ends)])
    return spread > first.numel()
