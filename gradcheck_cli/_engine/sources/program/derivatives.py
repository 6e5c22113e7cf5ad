"""The true derivative of one node of a live graph, applied to other gradients than those of the running pass."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...._model.settings import Monitor
from ...call.repeatable import Meter, Raised
from ...call.rewrites import inlined
from ...call.traced_run import TracedRun, observe
from ...compat.torch_nodes import Node
from ...isolation import Lost, Uncopyable, run_isolated
from ...numeric.oracle import is_unbroken
from ...trace.facts import Sample
from ...trace.recorder import Recorder
from ...util.pieces import are_close, is_large
from ...util.precision import TOLERANCE
from ...util.tensors import is_dense
from ...util.trees import tensors_in
from ..repeating import repeating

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
class TrueDerivative:
    """Autograd's own derivative of a sampled call's forward, applied to some upstream gradients."""

    gradients: list[Gradients]  # for each of those, one for each edge. A tensor passed twice gets all at its first
    inputs: Sequence[int | None]  # for each edge of the node, its place among the call's inputs
    names: Sequence[str]  # of those inputs
    lowest_precision: torch.dtype
    right: frozenset[int] = frozenset()  # the edges whose large gradient was the first of these, which is left out


def true_derivative(
    sample: Sample, node: Node, upstreams: Sequence[Gradients], meter: Meter, returned: Gradients = ()
) -> TrueDerivative:
    """Run forward as plain code in an isolated process. `returned` is what backward made of the first upstream.

    Raises `NoDerivative` unless the trace shows an unbroken graph of torch's own ops through it.
    """
    large = {edge: one for edge, one in enumerate(returned) if one is not None and is_large([one]) and is_dense(one)}
    work = functools.partial(_differentiate, sample.without_history(), len(node.next_functions), upstreams, large)
    devices = {tensor.device for tensor in tensors_in(sample.args, sample.kwargs)}
    try:
        derivative = run_isolated(work, devices, meter.monitor)
    except (Lost, Uncopyable):
        raise NoDerivative from None
    meter.calls += 1 + len(upstreams)
    if derivative is None:
        raise NoDerivative
    return derivative


def _differentiate(
    sample: Sample, edge_count: int, upstreams: Sequence[Gradients], large: Mapping[int, Tensor], monitor: Monitor
) -> TrueDerivative | None:
    direct = [arg for arg in sample.args if isinstance(arg, Tensor)]
    edges = direct if len(direct) == edge_count else tensors_in(sample.args, sample.kwargs)
    with repeating(sample, Meter(monitor)) as subject, contextlib.suppress(Raised):
        if len(edges) != edge_count or not subject.inputs:
            return None
        first = _by_output(sample, upstreams[0]) if large else None
        plain = inlined(subject, sample.call.callee.identity)
        run = observe(plain, np.random.default_rng(0), Recorder(samples=False), first)
        if not is_unbroken(run) or not run.is_differentiable or any(op.call for op in run.trace.ops):
            return None
        if len(run.evaluation.outputs) != len(sample.call.output_numbers):
            return None
        places = {id(slot.tensor): i for i, slot in enumerate(slot for slot in subject.slots if slot.differentiable)}
        inputs = [places.get(id(tensor)) for tensor in edges]
        gradients = [_through(run, sample, inputs, upstream) for upstream in upstreams]
        right = _right_edges(large, gradients[0], inputs, run.lowest_precision)
        gradients[0] = [None if edge in right else true for edge, true in enumerate(gradients[0])]
        return TrueDerivative(gradients, inputs, subject.names, run.lowest_precision, right)
    return None


def _right_edges(
    returned: Mapping[int, Tensor], true: Gradients, inputs: Sequence[int | None], dtype: torch.dtype
) -> frozenset[int]:
    """Return the edges with no error to follow. To follow one takes several more tensors of its size."""
    alone = (edge for edge in returned if inputs.count(inputs[edge]) == 1)
    return frozenset(
        edge for edge in alone if (own := true[edge]) is not None and are_close(returned[edge], own, TOLERANCE[dtype])
    )


def _by_output(sample: Sample, upstream: Gradients) -> Gradients:
    return [None if n is None else upstream[n] for n in sample.call.output_numbers]


def _through(run: TracedRun, sample: Sample, inputs: Sequence[int | None], upstream: Gradients) -> Gradients:
    pairs = list(zip(run.upstream, _by_output(sample, upstream), strict=True))
    if all(own is given for own, given in pairs):
        gradients = run.evaluation.gradients
    else:
        gradients = run.subject.evaluate([torch.zeros_like(own) if g is None else g for own, g in pairs]).gradients
    return [None if i is None or i in inputs[:edge] else gradients[i] for edge, i in enumerate(inputs)]


def sampled_upstream(sample: Sample, outputs: int) -> Gradients:
    """Return the sample's copies of the real upstream gradients. A backward may have overwritten those themselves."""
    copies = dict(zip(sample.call.output_numbers, sample.upstream, strict=True))
    return [copies.get(number) for number in range(outputs)]
