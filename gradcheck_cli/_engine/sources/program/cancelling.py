"""Whether the error of a call that is wrong by itself cancels further down the program's own graph.

As a backward pass runs, each sampled call's error (autograd's gradient minus the one that it returned) is carried
along beside the real gradient, through the true derivative of every node. Noise as large as the call's gradient goes
with it. The error has cancelled where it is lost in rounding while the noise shows that it would have been seen.
A small share of the gradient shrinks both alike, and so excuses nothing.
"""

import contextlib
import functools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...call.repeatable import Meter
from ...call.traced_run import random_upstream
from ...compat import torch_nodes
from ...compat.bugs import OWN_CODE
from ...compat.torch_nodes import Node
from ...numeric.tolerances import VISIBLE
from ...trace.facts import Sample
from ...trace.graph import BackwardPass
from ...util.precision import TOLERANCE, epsilon
from ...util.randomness import probe_generator
from ...util.tensors import is_readable
from .derivatives import Gradients, NoDerivative, TrueDerivative, sampled_upstream, through_builtin, true_derivative

MAX_SOURCES = 32  # in one gradient; each costs a call of every node that it passes


@dataclass(eq=False)
class _ErrorSource:
    """The error that one call makes in the gradient of one input."""

    place: Hashable  # the Function, the line and the input, which are the same at every step
    size: float  # of that gradient
    share: float  # of the error in it
    dtype: torch.dtype
    cancelled: bool = False  # on some path
    survived: bool = False  # on some path


@dataclass
class _Carried:
    """What has arrived at a node so far, by the number of the output that it is a gradient of."""

    error: dict[int, Tensor] = field(default_factory=dict)
    noise: dict[_ErrorSource, dict[int, Tensor]] = field(default_factory=dict)


class Cancellations:
    """What the backward passes of one program have shown."""

    def __init__(self, meter: Meter, seed: int) -> None:
        self._meter, self._rng = meter, probe_generator(seed, "cancelling")
        self._sources: dict[tuple[Sample, str], _ErrorSource] = {}
        self._proven: set[Hashable] = set()  # the places where an error has been seen to cancel
        self._without_derivative: set[Hashable] = set()
        self._pending: dict[Node, _Carried] = {}

    @property
    def any_seen(self) -> bool:
        return bool(self._proven)

    def cancelled(self, sample: Sample) -> frozenset[str]:
        """Return the inputs of a call whose error cancels.

        Near convergence an error can be too small to follow. One that has cancelled before is then trusted.
        """
        sources = {name: source for (own, name), source in self._sources.items() if own is sample}
        return frozenset(
            name
            for name, source in sources.items()
            if not source.survived and (source.cancelled or source.place in self._proven)
        )

    def trust(self, sample: Sample, name: str) -> None:
        """Note that the call was wrong by itself in that input, and that its error did cancel."""
        self._proven.add(self._sources[sample, name].place)

    def forget_samples(self) -> None:
        self._sources.clear()

    @contextlib.contextmanager
    def following(self, graph: BackwardPass) -> Iterator[None]:
        outer, self._pending = self._pending, {}
        with contextlib.ExitStack() as undo:
            undo.callback(setattr, self, "_pending", outer)
            for node in graph.notes:
                if not hasattr(node, "variable"):
                    undo.callback(node.register_hook(functools.partial(self._after_node, graph, node)).remove)
            yield
            with OWN_CODE, torch.no_grad():
                for carried in self._pending.values():  # at the leaves, and where the pass went no further
                    self._settle(carried, None, is_end=True)

    def _after_node(self, graph: BackwardPass, node: Node, real: Gradients, upstream: Gradients) -> None:
        """The node's saved tensors are freed only after this hook."""
        with OWN_CODE, torch.no_grad():
            carried, sample = self._pending.pop(node, _Carried()), graph.sampled.get(node)
            readable = all(_can_follow(tensor) for tensor in (*real, *upstream))
            if carried.noise and self._settle(carried, upstream if readable else None, is_end=False):
                carried = _Carried()
            try:
                if readable and sample is not None:
                    self._through_call(node, sample, carried, real, len(upstream))
                elif readable and carried.noise and torch_nodes.function_of(node) is None:
                    arrived = _arrived(carried, len(upstream))
                    self._pass_on(node, carried, [through_builtin(node, given, real) for given in arrived])
                else:  # a backward in Python is not run again on the program's own ctx
                    raise NoDerivative
            except NoDerivative:
                self._settle(carried, upstream if readable else None, is_end=True)

    def _through_call(self, node: Node, sample: Sample, carried: _Carried, real: Gradients, outputs: int) -> None:
        upstreams = [sampled_upstream(sample, outputs), *_arrived(carried, outputs)]
        derivative = self._true_derivative(sample, node, upstreams, real)
        true, *passed_on = derivative.gradients
        self._pass_on(node, carried, passed_on)
        for edge, index in enumerate(inputs := derivative.inputs):
            if index is None or index in inputs[:edge] or edge in derivative.right or not node.next_functions[edge][0]:
                continue
            returned = [g.to_dense() for g, i in zip(real, inputs, strict=True) if i == index and g is not None]
            if (some := next((g for g in (true[edge], *returned) if g is not None), None)) is not None:
                zeros = torch.zeros_like(some)
                gradients = zeros if true[edge] is None else true[edge], sum(returned, zeros)
                self._start(
                    sample, derivative.names[index], derivative.lowest_precision, node.next_functions[edge], *gradients
                )

    def _true_derivative(
        self, sample: Sample, node: Node, upstreams: Sequence[Gradients], real: Gradients
    ) -> TrueDerivative:
        """A costly call that had none, as a solver has not, is not asked again when only its values are new."""
        place = sample.call.callee.identity, sample.call.site
        if sample.may_glance and place in self._without_derivative:
            raise NoDerivative
        try:
            return true_derivative(sample, node, upstreams, self._meter, real)
        except NoDerivative:
            self._without_derivative.add(place)
            raise

    def _start(
        self, sample: Sample, name: str, dtype: torch.dtype, edge: tuple[Node, int], true: Any, given: Tensor
    ) -> None:
        """Begin to follow the error in one input's gradient, and noise as large as that gradient."""
        error, magnitude = true - given, torch.maximum(true.abs(), given.abs())
        size, place = _norm(magnitude), (sample.call.callee.identity, sample.call.site, name)
        source = self._sources[sample, name] = _ErrorSource(place, size, _norm(error) / size if size else 0.0, dtype)
        arriving = self._pending.setdefault(edge[0], _Carried())
        _add(arriving.error, edge[1], error)
        _add(arriving.noise.setdefault(source, {}), edge[1], 2 * magnitude * random_upstream([error], self._rng)[0])

    def _pass_on(self, node: Node, carried: _Carried, passed: Sequence[Gradients]) -> None:
        """Hand the node's children what it makes of the error and of each noise, in the order of `_arrived`."""
        for source, results in zip((None, *carried.noise), passed, strict=False):
            for (child, number), result in zip(node.next_functions, results, strict=True):
                if child is not None and result is not None:
                    arriving = self._pending.setdefault(child, _Carried())
                    _add(arriving.error if source is None else arriving.noise.setdefault(source, {}), number, result)

    def _settle(self, carried: _Carried, real: Gradients | None, *, is_end: bool) -> bool:
        """Whether the error is lost in rounding here, so that there is no more to follow."""
        if not carried.noise:
            return True
        error = _norm(*carried.error.values())
        noise = {source: _norm(*gradients.values()) for source, gradients in carried.noise.items()}
        tensors = [tensor for gradients in carried.noise.values() for tensor in gradients.values()]
        dtypes = {source.dtype for source in noise} | {tensor.dtype.to_real() for tensor in tensors}
        dtype, scale = max(dtypes & TOLERANCE.keys(), key=epsilon), sum(noise.values())
        # An op that all but removes the gradient removes the error with it, and that is no cancellation.
        relative = TOLERANCE[dtype] * (scale if real is None else min(scale, _norm(*real)))
        limit = max(relative, epsilon(dtype) * scale, _underflow(tensors[0]))
        if error <= limit:
            for source, size in noise.items():
                source.cancelled |= source.share * size > VISIBLE * limit
            return True
        if all(source.place in self._proven for source in noise) and error <= epsilon(dtype) * sum(
            source.size for source in noise
        ):
            return True
        if is_end and not error <= VISIBLE * limit:
            for source in noise:
                source.survived = True
        return False


def _arrived(carried: _Carried, outputs: int) -> list[Gradients]:
    """Return the error and then each noise as upstream gradients of a node, or nothing if none has arrived."""
    if len(carried.noise) > MAX_SOURCES:
        raise NoDerivative
    if not carried.noise:
        return []
    return [[one.get(number) for number in range(outputs)] for one in (carried.error, *carried.noise.values())]


def _can_follow(tensor: Tensor | None) -> bool:
    return tensor is None or ((is_readable(tensor) or tensor.is_sparse) and tensor.element_size() > 1)


def _add(gradients: dict[int, Tensor], number: int, more: Tensor) -> None:
    gradients[number] = gradients[number] + more if number in gradients else more


def _norm(*tensors: Tensor | None) -> float:
    dense = (tensor.detach().to_dense().abs().cpu() for tensor in tensors if tensor is not None)
    return float(sum(float(torch.linalg.vector_norm(tensor, dtype=torch.float64)) ** 2 for tensor in dense) ** 0.5)


def _underflow(tensor: Tensor) -> float:
    """The norm of what a tensor like this can lose by rounding to zero."""
    return float(torch.finfo(tensor.dtype).smallest_normal * epsilon(tensor.dtype) * tensor.numel() ** 0.5)
