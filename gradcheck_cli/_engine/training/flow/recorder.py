"""Filling the log of the gradient's flow from the events of a run."""

import itertools
import math
import weakref
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...compat import node_names, op_names
from ...compat.torch_nodes import Node, node_kind
from ...trace.graph import BackwardPass, node_of
from ...trace.layers import Layer, Stage, Units
from ...util import source
from ...util.source import Site
from ...util.trees import tensors_in
from .. import events
from ..gradients import sizes
from ..loss import Term, gradient_size
from ..watcher import Watcher
from .gains import Gains, below_layers
from .layers import Layers
from .log import Reading, TermKey
from .units import ACTIVATIONS, measure_units, saturates
from .updates import Updates

OPS = frozenset({*op_names.LAYERS, *ACTIVATIONS, "mul"})
MAX_OPS = 20_000  # of one round
MAX_PASSES = 2  # that are measured in one step, however many it accumulates
FIRST_PASSES, THEN_EVERY = 6, 4  # of one loss in a stretch of the trace, whose nodes are all measured
MAX_SHARES = 8  # terms. The gradient of each costs as much as a backward pass
_PLAIN_PRODUCTS = {"mm", "bmm", "matmul", "__matmul__", "einsum"}
_BY_CHANNEL = ("conv", "batch_norm", "group_norm", "instance_norm")


class _Use(NamedTuple):
    """An op of a layer's, or an activation function, in the round that is running."""

    serial: int
    stage: Stage
    owners: tuple[weakref.ref[Tensor | nn.Module], ...]  # a layer's parameters and its module
    units: Tensor | None = None
    is_direct: bool = False  # an activation function that is given the latest layer's own result


class FlowRecorder:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher, self._log, self._layers = watcher, watcher.flow, Layers(watcher)
        self._updates, self._order = Updates(watcher, self._layers), itertools.count()
        self._uses: list[_Use] = []
        self._axis, self._result = -1, -1  # along which the latest layer has its units, and the serial of its result
        self._passes = Counter[Site | None]()  # of each loss, in this stretch
        self._in_step = Counter[int]()  # the passes of the current step
        self._unscaled: Tensor | None = None  # the loss that a GradScaler was given last
        self._gains: Gains | None = None

    def on(self, event: events.Event) -> None:
        if isinstance(event, events.OpRan):
            self._op_ran(event)
        elif isinstance(event, events.OptimiserSeen) and event.built:
            self._updates.built.setdefault(event.optimiser, event.site)
        elif isinstance(event, events.SchedulerBuilt):
            self._updates.scheduled[event.scheduler.optimizer] = event.site
        elif isinstance(event, events.TraceResumed):
            self._passes.clear()
            self._uses.clear()
        elif isinstance(event, events.BeforeScale):
            self._unscaled = next(iter(event.losses), None)
        elif isinstance(event, events.BeforeBackward) and event.call.accumulates:
            self._before_backward(event)
        elif isinstance(event, events.AfterBackward) and event.call.accumulates:
            self._after_backward(event)
        else:
            self._on_step(event)

    def _op_ran(self, event: events.OpRan) -> None:
        op = event.op
        if not (op.is_recorded and event.result.requires_grad) or len(self._uses) >= MAX_OPS:
            return
        owners: list[Tensor | nn.Module] = [
            t for t in tensors_in(event.args, event.kwargs) if isinstance(t, nn.Parameter)
        ]
        if op.name == "mul" and not owners:
            return
        module = source.running_module()
        stage, units = Stage(op.label, op.site, None if module is None else self._watcher.made_at.get(module)), None
        if op.name not in ACTIVATIONS:
            self._axis = 1 if op.name.startswith(_BY_CHANNEL) else -1
            self._result = op.results[0].serial if op.results else -1
            if module is not None and op.name not in _PLAIN_PRODUCTS:  # its weight may be computed, or gathered
                owners.append(module)
        elif self._in_step[event.step] < MAX_PASSES:
            owners, units = [], measure_units(op.name, event.args, event.kwargs, event.result, self._axis)
        is_direct = units is not None and (
            any(info.serial == self._result for info in op.operands) or _follows_a_layer(event.result)
        )
        self._uses.append(_Use(op.serial, stage, tuple(map(weakref.ref, owners)), units, is_direct))

    def _before_backward(self, event: events.BeforeBackward) -> None:
        if self._gains:  # of a pass that raised
            self._gains.close()
        loss, self._unscaled, self._gains = self._unscaled if event.scaler else None, None, None
        self._in_step = Counter({event.step: self._in_step[event.step] + 1})
        if self._in_step[event.step] > MAX_PASSES or not event.call.roots:
            return
        loss = event.call.roots[0] if loss is None else loss
        site = self._watcher.ledger.fact(loss).provenance.site
        count, graph = self._passes[site], event.call.graph
        self._passes[site] += 1
        if not event.call.has_upstream:
            # At the passes 0, 1, 2, 4, 8 and so on of the first stretch, and once in each later one.
            with_shares = not count & (count - 1) and (not count or self._watcher.pace.traced_rounds >= event.step)
            self._record_terms(self._log.at(event.step), loss, site, with_shares=with_shares)
        if count < FIRST_PASSES or count % THEN_EVERY == 0:
            stages = {use.serial: use.stage for use in self._uses}
            self._gains = Gains(graph, self._watcher.own_errors, lambda node: _stage_of(node, graph, stages))

    def _record_terms(self, reading: Reading, loss: Tensor, site: Site | None, *, with_shares: bool) -> None:
        whole, terms = self._watcher.terms.whole(loss), self._watcher.terms.terms_of(loss)
        terms = terms if len(terms) > 1 else ()
        with_shares = with_shares and 0 < len(terms) <= MAX_SHARES
        for term in (*whole, *terms):
            key = TermKey(site, term.name, term.made_at, term in whole)
            if key not in reading.terms:
                reading.terms[key] = _value(term), self._share(term) if with_shares and not key.is_whole else None

    def _share(self, term: Term) -> float | None:
        parameters = self._watcher.parameters
        share = gradient_size(term.edges, lambda leaf: leaf in parameters or isinstance(leaf, nn.Parameter))
        return None if share is None or share.on_the_way else share.at_leaves

    def _after_backward(self, event: events.AfterBackward) -> None:
        uses, gains, graph, self._uses, self._gains = self._uses, self._gains, event.call.graph, [], None
        if gains:
            gains.finish()
        if self._in_step[event.step] > MAX_PASSES or event.nonfinite:
            return
        reading, parameters = self._log.at(event.step), self._watcher.parameters
        trained = parameters.tensors() if parameters.any_optimiser else graph.all_leaves()
        self._layers.enrol(trained)
        if not parameters.any_optimiser:
            self._record_gradients(reading, trained)
        layers = self._layers_of(uses)
        self._record_units(reading, uses, layers, graph)
        if gains:
            reading.weakest, reading.strongest = gains.routes(lambda node: layers.get(_serial_of(node, graph)))
            reading.underflow = None if event.scaler else gains.underflow

    def _layers_of(self, uses: Sequence[_Use]) -> dict[int, Layer]:
        """Return the layer of each op by its serial. An activation function counts with the layer before it."""
        found, latest = {}, None
        for use in uses:
            for layer in filter(None, (self._layers.of(owner()) for owner in use.owners)):
                if layer.order is None:
                    layer.order, layer.used_at = next(self._order), use.stage.site
                latest = layer
            if latest:
                found[use.serial] = latest
        return found

    def _record_units(
        self, reading: Reading, uses: Sequence[_Use], layers: dict[int, Layer], graph: BackwardPass
    ) -> None:
        """Of several activation functions after one layer, the first counts. Of its calls, the liveliest does."""
        known = {note.op.serial for note in graph.notes.values() if note} & layers.keys()
        measured = [(use, use.units) for use in uses if use.units is not None and use.serial in known]
        if not measured:
            return
        feeding = {_serial_of(node, graph) for node in below_layers(graph)}
        figures = torch.stack([units.to(measured[0][1].device) for _, units in measured]).tolist()
        for (use, _), (inactive, flat, largest) in zip(measured, figures, strict=True):
            if use.serial not in feeding and not use.is_direct:  # a part of the loss, such as a hinge
                continue
            own = reading.of(layers[use.serial])
            if own.units is None or (own.units.stage == use.stage and inactive < own.units.inactive):
                own.units = Units(use.stage, saturates(use.stage.op), inactive, flat, use.serial in feeding, largest)

    def _on_step(self, event: events.Event) -> None:
        if isinstance(event, events.BeforeStep):
            self._layers.enrol(event.parameters)
            self._updates.before_step(event.parameters)
        elif isinstance(event, events.GradientsTaken):
            if self._record_gradients(self._log.at(event.step), event.parameters):
                self._updates.gradients_taken(event.parameters)
        elif isinstance(event, events.AfterStep):
            for layer, update in self._updates.after_step(event.optimiser).items():
                self._log.at(event.step).of(layer).update = update

    def _record_gradients(self, reading: Reading, parameters: Sequence[Tensor]) -> bool:
        """Return False, and record nothing, for gradients that have overflowed."""
        norms: dict[Layer, list[float]] = defaultdict(list)
        known = [one for one in parameters if one.grad is not None]
        for parameter, size in zip(known, sizes([one.grad for one in known], order=2), strict=True):
            if size == math.inf and parameter.grad is not None:  # its square may be all that overflows
                (size,) = sizes([parameter.grad.cpu().double()], order=2)
            if size is not None and (layer := self._layers.of(parameter)):
                held = self._watcher.gradients.of(parameter)
                norms[layer].append(size / (held.scale if held else 1.0))
        if not all(math.isfinite(size) for own in norms.values() for size in own):
            return False
        for layer, own in norms.items():
            reading.of(layer).gradient = math.hypot(*own)
        return True


def _follows_a_layer(result: Tensor) -> bool:
    """Whether an op was given a layer's result in another shape."""
    node = node_of(result)
    while node is not None and node.next_functions:
        node = node.next_functions[0][0]
        if node is None or node_kind(node) not in node_names.COPIES:
            break
    return node is not None and node_kind(node) in node_names.LAYERS


def _value(term: Term) -> float | None:
    return float(sum(edge.total.float() * edge.weight for edge in term.edges)) if term.edges else None


def _serial_of(node: Node, graph: BackwardPass) -> int:
    return op.serial if (op := graph.op(node)) else -1


def _stage_of(node: Node, graph: BackwardPass, stages: dict[int, Stage]) -> Stage:
    op = graph.op(node)
    return stages.get(op.serial) or Stage(op.label, op.site, None) if op else Stage("an op", graph.site, None)
