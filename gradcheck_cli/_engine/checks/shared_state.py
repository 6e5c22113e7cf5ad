"""A call keeps its state to itself: neither a second forward nor a second backward changes its result."""

from dataclasses import replace

import torch
from torch import Tensor

from ..._model.records import Finding
from ..call.inventory import Slot
from ..call.repeatable import Evaluation, Raised, RepeatableCall
from ..call.targets import Target
from ..call.traced_run import random_upstream
from ..compat import torch_private
from ..messages.effects import corrupted, second_backward_differs
from ..messages.errors import summary
from ..numeric.closeness import compare
from ..util.precision import DIFFERENCING, loose_tolerance
from ..util.randomness import RandomState
from ..util.tensors import cloned, duplicate, is_dense, laid_out_like, of_class, plain
from .protocol import CheckResult, Context, Found, Passed, Skipped


def shared_state(target: Target, context: Context) -> CheckResult:
    if not target.call and not target.run.unseen_functions:
        return Skipped("there is no hand-written backward")
    # A backward that works in place on its input has been reported for that, and cannot run twice.
    overwrites = any(change.slot and change.slot.differentiable for change in target.run.changes)
    finding = _after_another_forward(target) or (None if overwrites else _second_backward(target, context))
    return Found.of(finding) if finding else Passed()


def _second_backward(target: Target, context: Context) -> Finding | None:
    """Run backward twice on one forward, as with retain_graph. Raising then is torch's own, loud, way to refuse."""
    run, passes = target.run, []
    if run.backward.draws:
        return None
    upstream = random_upstream(run.evaluation.outputs, context.rng("second backward"))  # ones would overwrite unseen
    with run.subject.entered() as invocation:
        try:
            outputs = invocation.forward()
            for keep in (duplicate, plain):  # the second pass may write to what the first returned
                for leaf in invocation.leaves:
                    leaf.grad = None
                gradients = invocation.backward(outputs, list(map(duplicate, upstream)))
                passes.append(Evaluation(run.evaluation.outputs, [g if g is None else keep(g) for g in gradients]))
        except Raised:
            return None
    if not (difference := compare(run, passes[1], passes[0], loose_tolerance(run.lowest_precision))):
        return None
    repeated = context.whole.run.trace.run_twice
    is_used = context.order > 1 or (target.identity in repeated if target.call else bool(repeated))
    return second_backward_differs(target, difference, is_used=is_used)


def _others(subject: RepeatableCall, passed: list[Tensor], outputs: list[Tensor], shuffle: bool) -> list[Tensor]:
    """Return other values for the differentiable arguments and masks, from the same range, and a new `out` buffer."""
    returned = set(map(torch_private.storage_key, outputs))

    def other(value: Tensor) -> Tensor:
        return (value.flatten().roll(1).view(value.shape).mul_(0.75) if shuffle else value * 0.75).detach()

    def argument(slot: Slot, value: Tensor, live: Tensor) -> Tensor:
        if slot.kind != "argument" or slot.stands_for is not None:
            return live
        if slot.differentiable:
            return cloned(of_class(live, other(value)).requires_grad_())
        if shuffle and _is_mask(value):
            return laid_out_like(value, value.flatten().roll(1).view(value.shape))
        return duplicate(value) if torch_private.storage_key(live) in returned else live

    return list(map(argument, subject.slots, subject.values, passed))


def _is_mask(value: Tensor) -> bool:
    """Tell whether it holds only zeros and one other number, so that any order of its elements is as valid."""
    if not is_dense(value) or not (value.dtype == torch.bool or value.dtype in DIFFERENCING):
        return False
    return bool(value.numel() > 1 and ((value == 0) | (value == value.max())).all())


def _with_other_numbers(subject: RepeatableCall) -> RepeatableCall:
    """Return the call with other values for its plain floats, such as a scale."""
    return replace(subject, args=tuple(0.75 * arg if type(arg) is float else arg for arg in subject.args))


def _after_another_forward(target: Target) -> Finding | None:
    run = target.run
    for shuffle in (True, False):
        with run.subject.entered() as invocation:
            try:
                outputs = invocation.forward()
                # A backward that draws afresh is wrong without a second forward too, and is reported as that.
                generators = RandomState(run.subject.inventory.generators, (v.device for v in run.subject.values))
                invocation.subject = _with_other_numbers(run.subject) if shuffle else run.subject
                invocation.forward(_others(run.subject, invocation.passed, outputs, shuffle))
                generators.restore()
            except Raised:  # those values are outside its domain
                continue
            values = [plain(output).clone() for output in outputs]
            try:
                evaluated = Evaluation(values, invocation.backward(outputs, list(map(duplicate, run.upstream))))
            except Raised as raised:
                return corrupted(target, "backward", {"error": summary(raised.error)})
        difference = compare(run, evaluated, run.evaluation, loose_tolerance(run.lowest_precision))
        return corrupted(target, difference.role, difference.evidence("interleaved", "alone")) if difference else None
    return None
