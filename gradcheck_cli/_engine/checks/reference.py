"""Outputs and gradients against a trusted function of the same arguments."""

import contextlib
import numbers
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..call.pairing import frozen_in_the_model, only_in_the_reference, pair_slots, tied_on_one_side
from ..call.repeatable import Evaluation, Raised, RepeatableCall
from ..call.rewrites import inlined
from ..call.targets import CallUsage, Target
from ..call.traced_run import TracedRun, observe
from ..explain.stores import at_its_store
from ..messages.comparisons import (
    GIVEN_THE_VALUES,
    frozen_here,
    not_paired,
    other_gradient,
    other_output,
    other_structure,
    other_tie,
    reference_raises,
)
from ..numeric.closeness import (
    Difference,
    TensorPair,
    compare,
    exact_difference,
    output_pairs,
    same_shapes,
)
from ..numeric.noise import in_float64
from ..numeric.tolerances import FAR
from ..numeric.widening import widen
from ..trace.facts import Call
from ..util.precision import TOLERANCE, loose_tolerance
from ..util.tensors import duplicate, is_dense, is_inexact, plain
from ..util.trees import named_leaves
from .gradient.ordinary import at_an_ordinary_point
from .models import with_account
from .protocol import CheckResult, Context, Fault, Found, Inconclusive, Passed, Skipped

SAME_VALUES = 1e-4  # for the hint that the values are the same in another order
CONDITIONING = 1e-2  # the relative gap that is put down to rounding, if it vanishes in float64


@dataclass(frozen=True)
class _Answer:
    subject: RepeatableCall
    evaluation: Evaluation
    tensors: list[tuple[str, Tensor]]  # of every dtype
    differentiable: bool


def _as_tensors(returned: Any) -> list[tuple[str, Tensor]]:
    leaves = named_leaves(returned, "output")
    return [(name, torch.as_tensor(leaf)) for name, leaf in leaves if isinstance(leaf, Tensor | np.ndarray | np.number)]


def _ask(subject: RepeatableCall, run: TracedRun) -> _Answer:
    with subject.entered() as invocation:
        outputs = invocation.forward()
        single = isinstance(invocation.returned, numbers.Real)
        tensors = _as_tensors(np.float64(invocation.returned) if single else invocation.returned)
        values = [plain(value).clone() for value in outputs or [tensor for _, tensor in tensors if is_inexact(tensor)]]
        gradients = invocation.backward(outputs, list(map(duplicate, run.upstream)))
        return _Answer(subject, Evaluation(values, gradients), tensors, any(output.requires_grad for output in outputs))


def _answer(run: TracedRun, context: Context) -> _Answer:
    """Ask the reference, with the model's tensors in place of its own.

    If only its own values give the model's outputs, it keeps those: it may hold a weight in another form on purpose.
    """
    pairing = pair_slots(run.subject)
    answer = _answer_with(run, context, pairing.equal | pairing.unequal)
    if pairing.unequal and not _has_the_outputs(run, answer):
        as_given = _answer_with(run, context, pairing.equal)
        return as_given if _has_the_outputs(run, as_given) else answer
    return answer


def _has_the_outputs(run: TracedRun, answer: _Answer) -> bool:
    return same_shapes(run.evaluation, answer.evaluation) and not _difference(run, answer, of_gradients=False)


def _answer_with(run: TracedRun, context: Context, stand_ins: dict[int, int]) -> _Answer:
    """Call the reference in the first way that works. It may be written for the CPU alone, or in NumPy."""
    assert context.reference is not None
    subjects = [subject.calling(context.reference) for subject in (run.subject, context.on_cpu) if subject is not None]
    errors = []
    for subject in [*subjects, subjects[-1].within(torch.no_grad)]:
        try:
            return _ask(replace(subject, left_out=run.subject.left_out, stand_ins=stand_ins), run)
        except Raised as raised:
            errors.append(raised)
    raise errors[0]


def _difference(
    run: TracedRun, answer: _Answer, *, of_gradients: bool, without: Collection[int] = ()
) -> Difference | None:
    """Compare the outputs or the gradients with the reference's. A small gap that vanishes in float64 is rounding."""

    def chosen(evaluation: Evaluation, like: Evaluation) -> Evaluation:
        if of_gradients:
            return _without(Evaluation(like.outputs, evaluation.gradients), without)
        return Evaluation(evaluation.outputs, [])

    ours, theirs, tolerance = run.evaluation, answer.evaluation, TOLERANCE[run.lowest_precision]
    ceiling = max(CONDITIONING, FAR * tolerance)
    noise = in_float64(run, answer.subject, run.upstream, theirs)
    if (difference := compare(run, chosen(ours, theirs), theirs, tolerance, noise, ceiling)) is None:
        return None
    wide, exact = widen(run, run.subject), widen(run, answer.subject)
    if wide is None or exact is None:
        return difference
    if compare(run, chosen(wide.evaluation, exact.evaluation), exact.evaluation, TOLERANCE[torch.float64]):
        return difference
    return compare(run, chosen(ours, theirs), theirs, ceiling)


def reference_output(target: Target, context: Context) -> CheckResult:
    run = target.run
    if context.reference is None:
        return Skipped("none given")
    try:
        answer = _answer(run, context)
    except Raised as raised:
        return Found.of(reference_raises(raised.error))
    ours, theirs = (
        [t for _, t in tensors if is_dense(t)] for tensors in (_as_tensors(run.forward.returned), answer.tensors)
    )
    if [t.shape for t in ours] != [t.shape for t in theirs] or not same_shapes(run.evaluation, answer.evaluation):
        return Found.of(other_structure(target, ours, theirs))
    if (difference := _difference(run, answer, of_gradients=False) or _integer_difference(run, answer)) is None:
        was_given_values = answer.subject.stand_ins != pair_slots(run.subject).equal
        return Passed(notes=(GIVEN_THE_VALUES,) if was_given_values else ())
    if tie := tied_on_one_side(run.subject):
        return Found.of(other_tie(target, *tie))
    pairs = (pair for pair in output_pairs(run, run.evaluation, answer.evaluation) if pair.name == difference.name)
    finding = other_output(target, difference, reordered=any(map(_is_reordered, pairs)))
    stored = at_its_store(finding, run, difference)
    return with_account(Found.of(stored), run, answer.subject, has_its_line=stored is not finding or bool(run.calls))


def _integer_difference(run: TracedRun, answer: _Answer) -> Difference | None:
    named = zip(_as_tensors(run.forward.returned), answer.tensors, strict=False)
    exact = [(own, other) for own, other in named if is_dense(own[1]) and not is_inexact(own[1])]
    return exact_difference([own for own, _ in exact], [other for _, other in exact])


def _is_reordered(pair: TensorPair) -> bool:
    in_order = replace(pair, ours=np.sort(pair.ours), theirs=np.sort(pair.theirs))
    return pair.ours.size > 1 and not in_order.difference(SAME_VALUES)


def reference_gradient(target: Target, context: Context) -> CheckResult:
    run = target.run
    if context.has_drawn(target, "wrong-output", "load-error"):
        return Skipped("the reference computes something else")
    answer = _answer(run, context)
    if not answer.differentiable:
        return Skipped("the reference is not differentiable")
    if tie := tied_on_one_side(run.subject):
        return Found.of(other_tie(target, *tie))
    if frozen := frozen_in_the_model(run.subject, dict(answer.subject.stand_ins)):
        return Found.of(frozen_here(target, frozen))
    unpaired = _unpaired(run, answer)
    left_over = [run.subject.names[i] for i in unpaired] + only_in_the_reference(
        run.subject, dict(answer.subject.stand_ins)
    )
    notes = (not_paired(left_over),) if left_over else ()
    if len(unpaired) == len(run.subject.inputs):
        return Skipped("none of the parameters could be paired with the reference's", notes)
    if (difference := _difference(run, answer, of_gradients=True, without=unpaired)) is None:
        return _with_other_weights(target, context, answer, unpaired) or Passed(notes=notes)
    call = target.call or _responsible(run, answer, unpaired)
    found = Found.of(other_gradient(target, difference, call))
    return with_account(found, run, answer.subject, has_its_line=call is not None)


def _with_other_weights(
    target: Target, context: Context, answer: _Answer, unpaired: Collection[int]
) -> Found | Inconclusive | None:
    """Compare the two again with the paired weights moved. Gains of one and biases of zero hide where they are used."""
    subject, stand_ins = target.run.subject, dict(answer.subject.stand_ins)
    paired = {subject.slots[our] for our in stand_ins.values()}
    inputs = [slot for slot in subject.slots if slot.differentiable]
    staying = frozenset(i for i, slot in enumerate(inputs) if slot not in paired)

    def faults_at(moved: RepeatableCall) -> list[Fault] | None:
        run = observe(moved, context.rng("first run"))
        if run.raised or not run.is_finite:
            return None
        there, other = replace(target, run=run), _answer_with(run, replace(context, on_cpu=None), stand_ins)
        if difference := _difference(run, other, of_gradients=False):
            return [Fault(other_output(there, difference, reordered=False))]
        difference = _difference(run, other, of_gradients=True, without=unpaired)
        return [Fault(other_gradient(there, difference, None))] if difference else []

    with contextlib.suppress(Raised):
        return at_an_ordinary_point(replace(target, usage=CallUsage(computed=staying)), context, faults_at)
    return None


def _unpaired(run: TracedRun, answer: _Answer) -> list[int]:
    """Return the inputs that are parameters, and that the reference neither shares nor has been given."""
    given = {run.subject.slots[our] for our in answer.subject.stand_ins.values()}
    slots = [slot for slot in run.subject.slots if slot.differentiable]
    theirs, ours = answer.evaluation.gradients, run.evaluation.gradients
    own = (i for i, slot in enumerate(slots) if slot.kind == "parameter" and slot not in given)
    return [i for i in own if theirs[i] is None and ours[i] is not None]


def _without(evaluation: Evaluation, inputs: Collection[int]) -> Evaluation:
    return replace(evaluation, gradients=[None if i in inputs else one for i, one in enumerate(evaluation.gradients)])


def _responsible(run: TracedRun, answer: _Answer, unpaired: Collection[int]) -> Call | None:
    """The Function whose backward makes the difference: with autograd's derivative in its place, there is none."""
    for call in {call.callee.identity: call for call in run.calls}.values():
        with contextlib.suppress(Raised):
            evaluated = inlined(run.subject, call.callee.identity).evaluate(run.upstream)
            if not compare(
                run, _without(evaluated, unpaired), answer.evaluation, loose_tolerance(run.lowest_precision)
            ):
                return call
    return None
