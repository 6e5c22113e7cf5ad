"""What a call's arguments are for, found by experiment where no trace of the program can say."""

from dataclasses import replace

import torch
from torch import Tensor

from ..call.repeatable import Raised, RepeatableCall
from ..call.rewrites import inlined
from ..call.targets import Target, is_full_symmetric
from ..compat import op_names
from ..numeric.closeness import compare
from ..trace.facts import Sample, TensorInfo
from ..util.precision import loose_tolerance
from ..util.tensors import differing, is_dense, plain
from ..util.trees import map_tensors, tensors_in


def is_only_written(subject: RepeatableCall, sample: Sample, fact: TensorInfo) -> bool:
    """Whether the argument is a buffer for results: what the call leaves in it does not depend on what it held."""
    tensor = sample.args[sample.call.arguments.index(fact)]
    index = next(i for i, slot in enumerate(subject.slots) if slot.tensor is tensor)

    def after(start: Tensor) -> Tensor:
        values = (*subject.values[:index], start, *subject.values[index + 1 :])
        with replace(subject, values=values).entered() as invocation:
            invocation.forward()
            return plain(invocation.passed[index]).clone()

    if subject.slots[index].differentiable:
        return False
    value = subject.values[index]
    try:
        return not differing(after(torch.zeros_like(value)), after(torch.ones_like(value))).any()
    except Raised:
        return False


def keeping_symmetry(target: Target) -> Target:
    """A test builds a symmetric matrix because the code requires one, also where it makes a leaf of it."""
    subject = target.run.subject
    symmetric = frozenset(i for i, value in enumerate(subject.inputs) if is_full_symmetric(value))
    return replace(target, run=replace(target.run, subject=replace(subject, symmetric=subject.symmetric | symmetric)))


def symmetrises_as_torch_does(target: Target) -> bool:
    """A symmetric matrix that forward assembles from pieces has no symmetric input to move as one."""
    run = target.run
    if not any(op.name in op_names.SYMMETRIC and not op.in_backward for op in run.trace.ops):
        return False
    try:
        by_autograd = inlined(run.subject, target.identity).evaluate(run.upstream)
    except Raised:
        return False
    return compare(run, run.evaluation, by_autograd, loose_tolerance(run.lowest_precision)) is None


def with_twins_tied(sample: Sample) -> Sample | None:
    """The call with one tensor in the place of several that hold the same values. Constants are equal by chance."""
    with torch.no_grad():
        given = (t for t in tensors_in(sample.args, sample.kwargs) if t.requires_grad and is_dense(t))
        varied = [tensor for tensor in given if (tensor != tensor.flatten()[:1]).any()]
        first = {id(t): next(o for o in varied if o is t or (o.device == t.device and o.equal(t))) for t in varied}
    if all(first[id(tensor)] is tensor for tensor in varied):
        return None
    args, kwargs = map_tensors((sample.args, sample.kwargs), lambda tensor: first.get(id(tensor), tensor))
    return replace(sample, args=args, kwargs=kwargs)
