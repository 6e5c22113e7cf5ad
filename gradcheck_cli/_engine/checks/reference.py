"""Outputs and gradients against a trusted function of the same arguments."""

import contextlib
import numbers
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base.precision import TOLERANCE, loose_tolerance
from ..base.tensors import duplicate, is_dense, is_inexact, plain, to_array
from ..base.trees import named_leaves
from ..findings.comparisons import other_gradient, other_output, other_structure, reference_raises
from ..numeric.closeness import Difference, Pair, first_difference, gradient_pairs, output_pairs, same_shapes
from ..numeric.widening import widen
from ..subject.observation import Observation
from ..subject.parts import Part
from ..subject.rewrites import inlined
from ..subject.subject import Evaluation, Raised, Subject
from ..trace.facts import Call
from .protocol import CheckResult, Context, Found, Passed, Skipped
from .stores import at_its_store

Pairs = Callable[[Observation, Evaluation, Evaluation], Iterator[Pair]]
OWN_ERROR = 8.0  # times the reference's own rounding error is allowed on top of the dtype's tolerance
CONDITIONING = 1e-2  # the relative gap that is put down to rounding, if it vanishes in float64


@dataclass(frozen=True)
class _Answer:
    subject: Subject
    evaluation: Evaluation
    tensors: list[tuple[str, Tensor]]  # of every dtype
    differentiable: bool


def _as_tensors(returned: Any) -> list[tuple[str, Tensor]]:
    leaves = named_leaves(returned, "output")
    return [(name, torch.as_tensor(leaf)) for name, leaf in leaves if isinstance(leaf, Tensor | np.ndarray | np.number)]


def _ask(subject: Subject, seen: Observation) -> _Answer:
    with subject.entered() as invocation:
        outputs = invocation.forward()
        single = isinstance(invocation.returned, numbers.Real)
        tensors = _as_tensors(np.float64(invocation.returned) if single else invocation.returned)
        values = [plain(value).clone() for value in outputs or [tensor for _, tensor in tensors if is_inexact(tensor)]]
        gradients = invocation.backward(outputs, list(map(duplicate, seen.upstream)))
        return _Answer(subject, Evaluation(values, gradients), tensors, any(output.requires_grad for output in outputs))


def _answer(seen: Observation, context: Context) -> _Answer:
    """A reference may be written for the CPU alone, or in NumPy."""
    assert context.reference is not None
    subjects = [subject.calling(context.reference) for subject in (seen.subject, context.on_cpu) if subject is not None]
    errors = []
    for subject in [*subjects, subjects[-1].within(torch.no_grad)]:
        try:
            return _ask(replace(subject, left_out=seen.subject.left_out), seen)
        except Raised as raised:
            errors.append(raised)
    raise errors[0]


def _difference(seen: Observation, answer: _Answer, pairs: Pairs) -> Difference | None:
    tolerance = TOLERANCE[seen.coarsest]
    suspects = [pair for pair in pairs(seen, seen.evaluation, answer.evaluation) if pair.difference(tolerance)]
    own_error, vanishes, loose = {}, set(), max(CONDITIONING, 4 * tolerance)
    if suspects and (exact := widen(seen, answer.subject)) is not None:
        for pair in pairs(seen, answer.evaluation, exact.evaluation):
            own_error[pair.name] = OWN_ERROR * float(np.nan_to_num(pair.gaps, posinf=0).max(initial=0))
        if (ours := widen(seen, seen.subject)) is not None:
            wide_pairs = pairs(seen, ours.evaluation, exact.evaluation)
            vanishes = {pair.name for pair in wide_pairs if not pair.difference(TOLERANCE[torch.float64])}
    for pair in suspects:
        slack = min(own_error.get(pair.name, 0.0), loose * pair.scale)
        if difference := pair.difference(loose if pair.name in vanishes else tolerance, slack):
            return difference
    return None


def reference_output(part: Part, context: Context) -> CheckResult:
    seen = part.seen
    if context.reference is None:
        return Skipped("none given")
    try:
        answer = _answer(seen, context)
    except Raised as raised:
        return Found.of(reference_raises(raised.error))
    ours, theirs = (
        [t for _, t in tensors if is_dense(t)] for tensors in (_as_tensors(seen.forward.returned), answer.tensors)
    )
    if [t.shape for t in ours] != [t.shape for t in theirs] or not same_shapes(seen.evaluation, answer.evaluation):
        return Found.of(other_structure(part, ours, theirs))
    exact = (
        Pair("output", name, a, to_array(a), to_array(b), 0.0).difference(0.0)
        for (name, a), (_, b) in zip(_as_tensors(seen.forward.returned), answer.tensors, strict=False)
        if not is_inexact(a) and is_dense(a)
    )
    if (difference := _difference(seen, answer, output_pairs) or next(filter(None, exact), None)) is None:
        return Passed()
    pairs = (pair for pair in output_pairs(seen, seen.evaluation, answer.evaluation) if pair.name == difference.name)
    finding = other_output(part, difference, reordered=any(map(_is_reordered, pairs)))
    return Found.of(at_its_store(finding, seen, difference))


def _is_reordered(pair: Pair) -> bool:
    return pair.ours.size > 1 and not replace(pair, ours=np.sort(pair.ours), theirs=np.sort(pair.theirs)).difference(
        1e-4
    )


def reference_gradient(part: Part, context: Context) -> CheckResult:
    seen = part.seen
    if context.has_drawn(part, "wrong-output", "load-error"):
        return Skipped("the reference computes something else")
    answer = _answer(seen, context)
    if not answer.differentiable:
        return Skipped("the reference is not differentiable")
    # A reference that is a module of its own has its own parameters.
    kinds = [slot.kind for slot in seen.subject.slots if slot.differentiable]
    triples = zip(kinds, seen.evaluation.gradients, answer.evaluation.gradients, strict=True)
    gradients = [ours if theirs is None and kind == "parameter" else theirs for kind, ours, theirs in triples]
    answer = replace(answer, evaluation=Evaluation(answer.evaluation.outputs, gradients))
    if (difference := _difference(seen, answer, gradient_pairs)) is None:
        return Passed()
    return Found.of(other_gradient(part, difference, part.call or _responsible(seen, answer)))


def _responsible(seen: Observation, answer: _Answer) -> Call | None:
    """The Function whose backward makes the difference: with autograd's derivative in its place, there is none."""
    for call in {call.callee.identity: call for call in seen.calls}.values():
        with contextlib.suppress(Raised):
            run = inlined(seen.subject, call.callee.identity).evaluate(seen.upstream)
            if not first_difference(seen, run, answer.evaluation, loose_tolerance(seen.coarsest)):
                return call
    return None
