"""The true derivative of one node of a live graph, applied to other gradients than those of the running pass."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...call.repeatable import Meter, Raised, RepeatableCall
from ...call.rewrites import inlined
from ...call.traced_run import observe
from ...compat.torch_private import Node
from ...numeric.oracle import is_unbroken
from ...trace.facts import Sample
from ...trace.recorder import Recorder
from ...util.trees import tensors_in
from ..isolation import repeating

Gradients = Sequence[Tensor | None]  # one for each output of a node's op, or one for each of its edges


class NoDerivative(Exception):
    """The node cannot be differentiated a second time, or not by autograd."""


def through_builtin(node: Node, upstream: Gradients, real: Gradients) -> Gradients:
    """Calling a node directly runs no hook and frees nothing. `real` is what it gave the running pass."""
    try:
        result = node(*upstream)
        gradients = result if isinstance(result, tuple) else (result,)
        return [_conformed(gradient, template) for gradient, template in zip(gradients, real, strict=True)]
    except Exception as error:  # a checkpoint, or the user's own hook, gives out a saved tensor only once
        raise NoDerivative from error


def _conformed(gradient: Tensor | None, template: Tensor | None) -> Tensor | None:
    """The engine sums over what was broadcast and casts to the operand's dtype. A node does not."""
    if gradient is None or template is None:
        return gradient
    gradient = gradient.to_dense().sum_to_size(template.shape)
    return (gradient if template.is_complex() else gradient.real).to(template.dtype)


@dataclass(frozen=True)
class InlinedCall:
    """Autograd's own derivative of a sampled call's forward."""

    subject: RepeatableCall
    sample: Sample
    outputs: Sequence[Tensor]
    inputs: Sequence[int | None]  # for each edge of the node, its place among the subject's inputs
    lowest_precision: torch.dtype

    def through(self, upstream: Gradients) -> Gradients:
        """A tensor that was passed twice gets its whole gradient at its first edge."""
        given = (None if n is None else upstream[n] for n in self.sample.call.output_numbers)
        filled = [torch.zeros_like(out) if g is None else g for out, g in zip(self.outputs, given, strict=True)]
        try:
            gradients = self.subject.evaluate(filled).gradients
        except Raised as raised:
            raise NoDerivative from raised
        return [None if i is None or i in self.inputs[:edge] else gradients[i] for edge, i in enumerate(self.inputs)]


@contextlib.contextmanager
def inlining(sample: Sample, node: Node, meter: Meter) -> Iterator[InlinedCall]:
    """Raises `NoDerivative` unless the trace shows an unbroken graph of torch's own ops through forward."""
    direct = [arg for arg in sample.args if isinstance(arg, Tensor)]
    edges = direct if len(direct) == len(node.next_functions) else tensors_in(sample.args, sample.kwargs)
    if len(edges) != len(node.next_functions):
        raise NoDerivative
    with repeating(sample, meter) as subject:
        if not subject.inputs:
            raise NoDerivative
        run = observe(inlined(subject, sample.call.callee.identity), np.random.default_rng(0), Recorder(samples=False))
        if not is_unbroken(run) or not run.is_differentiable or any(op.call for op in run.trace.ops):
            raise NoDerivative
        if len(run.evaluation.outputs) != len(sample.call.output_numbers):
            raise NoDerivative
        places = {id(slot.tensor): i for i, slot in enumerate(slot for slot in subject.slots if slot.differentiable)}
        inputs = [places.get(id(tensor)) for tensor in edges]
        yield InlinedCall(run.subject, sample, run.evaluation.outputs, inputs, run.lowest_precision)
