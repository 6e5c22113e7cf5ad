"""Second derivatives: the gradient check, applied to backward."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._model.records import Finding, Verdict
from .. import devices
from ..call.hold import Constant, ConstantOp, held
from ..call.repeatable import Raised, floating_outputs
from ..call.targets import Target
from ..call.traced_run import random_upstream
from ..compat import torch_messages, torch_private
from ..compat.torch_messages import says
from ..explain.advice import try_autograd
from ..messages.errors import summary
from ..messages.gradient import with_figures
from ..messages.measurements import reason_for
from ..messages.second_order import infinite_curvature, not_twice_differentiable, wrong_second_order
from ..numeric.closeness import largest_rms
from ..numeric.decision import Budget, Measurement, judge
from ..numeric.discrepancy import from_differences, upstream_scale
from ..numeric.judgements import Agreement, Mismatch, Unresolved
from ..numeric.locate import find_input, locate
from ..trace.finite import is_bad
from .assuming import judge_assuming
from .gradient.alone import passed
from .gradient.whole import rest_is_torchs
from .protocol import CheckResult, Context, Fault, Found, Inconclusive, Passed, Skipped

# A gradient can be a tiny difference of large terms, as in a saturated softmax, and then shows none of their rounding.
CANCELLATION = 1e-11  # of those terms


def second_order(target: Target, context: Context) -> CheckResult:
    if context.order < 2:
        return Skipped("not asked for")
    if not target.run.is_differentiable:
        return Skipped("no output requires grad")
    result = _check(target, context)
    if not isinstance(result, Found) or target.call:
        return result
    calls = (
        alone for alone in context.calls.chosen() if alone.call and ConstantOp.of_call(alone.call) not in context.holds
    )
    faults = tuple(
        fault for alone in calls if isinstance(found := _check(alone, context), Found) for fault in found.faults
    )
    return Found(faults) if faults else result


def _gradients(chosen: Sequence[int], returned: Any, leaves: Sequence[Tensor]) -> list[Tensor]:
    """Differentiate the `chosen` outputs, whose upstream gradients are the last of the leaves."""
    inputs, upstream = leaves[: -len(chosen)], leaves[-len(chosen) :]
    outputs = [tensor for _, tensor in floating_outputs(returned)]
    pairs = [
        (outputs[i], u.to(outputs[i].dtype)) for i, u in zip(chosen, upstream, strict=True) if outputs[i].requires_grad
    ]
    gradients = (
        torch_private.differentiate([o for o, _ in pairs], [u for _, u in pairs], inputs)
        if pairs
        else [None] * len(inputs)
    )
    return [
        torch.zeros_like(leaf) if gradient is None else gradient
        for leaf, gradient in zip(inputs, gradients, strict=True)
    ]


def backward_of(target: Target, context: Context) -> Target:
    """Return the map from a target's inputs and upstream gradients to its gradients."""
    run, subject = target.run, held(target.run.subject, context.holds, target.identity)
    chosen = [i for i, output in enumerate(run.forward.outputs) if output.tracked and i not in subject.left_out]
    upstream = {"upstream" if len(chosen) == 1 else f"upstream[{i}]": run.upstream[i].contiguous() for i in chosen}
    terms = largest_rms(run.evaluation.outputs) * largest_rms(run.upstream) / max(largest_rms(subject.inputs), 1.0)
    second = replace(subject.transformed(functools.partial(_gradients, chosen), upstream), noise=CANCELLATION * terms)
    weights = random_upstream(subject.inputs, context.rng("second-order"))
    outputs = tuple(replace(run.forward.outputs[chosen[0]], name=name) for name in subject.names)
    forward, backward = replace(run.forward, outputs=outputs), replace(run.backward, upstream=weights)
    return Target(
        replace(
            run,
            subject=second,
            evaluation=second.with_fresh_holds().evaluate(weights),
            forward=forward,
            backward=backward,
        )
    )


@dataclass(frozen=True)
class _Curvature:
    """How backward's own derivative was judged."""

    second: Target
    measurement: Measurement

    @property
    def verdict(self) -> Verdict:
        return self.measurement.verdict


def _check(target: Target, context: Context) -> CheckResult:
    hold = (ConstantOp.of_call(target.call),) if target.call and target is not context.whole else ()
    try:
        own = backward_of(target, context)
    except Raised as raised:
        return refusal(target, context, raised.error, hold)
    for name, gradient in zip(own.run.subject.names, own.run.evaluation.gradients, strict=True):
        if is_bad(gradient):
            return Found.of(infinite_curvature(target, name))

    def measure(within: Target) -> _Curvature:
        second = own if within is target else backward_of(within, context)
        rng = functools.partial(_rng, context)
        return _Curvature(second, judge(second, second.run.subject, rng, context.budget))

    # The outputs that the program leaves unused get no upstream gradient here either.
    target = replace(target, usage=replace(target.usage, unused=frozenset()))
    assumed = judge_assuming(target, context, measure)
    second, measurement = assumed.judged.second, assumed.judged.measurement
    if doubt := assumed.doubt():
        return doubt
    if isinstance(measurement.judgement, Agreement):
        return replace(passed(second, measurement), notes=assumed.notes())
    if isinstance(measurement.judgement, Mismatch):
        return Found((_fault(target, context, measurement.judgement, measurement.differences.floor, hold),))
    assert isinstance(measurement.judgement, Unresolved)
    if not target.run.calls and rest_is_torchs(target.run) and context.budget is Budget.FULL:
        return Passed(notes=("finite differences cannot resolve the second derivative, which is all torch's own",))
    return Inconclusive(f"for the second derivative, {reason_for(measurement.judgement)}")


def _rng(context: Context, purpose: str) -> np.random.Generator:
    return context.rng(f"second-order {purpose}")


def refusal(target: Target, context: Context, error: BaseException, hold: tuple[Constant, ...] = ()) -> CheckResult:
    """Return what it means that backward cannot be differentiated."""
    if reason := devices.backend_of(target.run.subject.inputs[0].device).refusal(error):
        return Inconclusive(reason)
    if context.source == "program":  # nobody asked for it, and if the program does differentiate it, torch raises
        return Skipped("backward refuses to be differentiated")
    if not target.call and says(error, torch_messages.NO_DERIVATIVE):
        fused = says(error, torch_messages.FUSED_ATTENTION)
        instead = "call it under torch.nn.attention.sdpa_kernel(SDPBackend.MATH)" if fused else "use order 1"
        return Inconclusive(f"torch has no second derivative here ({summary(error)}); {instead}")
    return Found((Fault(not_twice_differentiable(target, error), hold=hold),))


def _fault(target: Target, context: Context, mismatch: Mismatch, floor: float, hold: tuple[Constant, ...]) -> Fault:
    index, along_it = find_input(mismatch)
    finding = wrong_second_order(target, mismatch.function.subject.names[index])

    def explain() -> Finding:
        culprit = locate(mismatch, index, along_it)
        found = with_figures(finding, from_differences(mismatch, culprit, upstream_scale(culprit), None, floor))
        return try_autograd(found, target, context, target.call) if target.call else found

    return Fault(finding, explain, hold)
