"""Recording the steps of a script from the events of its watcher.

Each step is taken on the base's gradients, rounded to one byte, in the base too. So both sides stay on the same
weights, and a recording needs those only once.
"""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer

from ..._model.settings import Side
from ..._runs import files
from ..._runs.logs import FLOAT32_ROUNDING, Header, ModulePlaces, ParameterLog, StepLog
from ..devices import is_foreign
from ..devices.cuda import uses_tf32
from ..hooks import distributed
from ..parting.modules import ModuleHooks, generator_state
from ..parting.sketches import sketch
from ..training import Watcher, events
from ..training.parameters import parameters_of
from ..util import source
from ..util.precision import SIXTEEN_BITS, epsilon
from ..util.source import Site
from ..util.tensors import is_readable
from . import values
from .dropout import without_dropout
from .places import kept
from .weights import Weights

MAX_PASSES = 16  # with no optimiser in sight
OF_EPSILON = 0.3  # a layer rounds its input, its weights and its output, and we disturb two of those


class SideRecorder:
    def __init__(self, side: Side, watcher: Watcher, stop: Callable[[], object]) -> None:
        self._side, self._watcher, self._stop = side, watcher, stop
        self._header, self._base = Header(), files.Recording(side.base) if side.base else None
        self._weights = Weights(self._header, self._base, side.disturbance)
        self._modules = ModuleHooks(self._name_of, watcher.own_errors.guarded)
        self._modules.on_output = self._disturbed
        self._step, self._dropout = StepLog(), dict[object, float]()
        self._optimisers: weakref.WeakKeyDictionary[Optimizer, dict[str, Site | None]] = weakref.WeakKeyDictionary()
        self._has_news = False  # an optimiser has parameters that may have no name yet
        self._has_stepped = False  # so the next forward or backward pass begins a new step
        self._taken: set[int] = set()  # the optimisers whose running step has had its gradients
        self._unscaled: Tensor | None = None
        self._passes = 0

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with self._modules.installed(), without_dropout(self._dropout):
            yield

    @functools.cached_property
    def _writer(self) -> files.Writer:
        """Its first use fixes the rank, since a script leaves its process group before it ends."""
        self._header.ranks = distributed.world_size()
        return files.Writer(self._side.folder, distributed.rank() if self._header.ranks > 1 else 0)

    def _name_of(self, module: nn.Module) -> str | None:
        if not self._watcher.in_own_thread():
            return None
        if not self._watcher.current_pass and torch.is_grad_enabled():
            self._next_step()
        self._enrol()
        return self._weights.name_of(module)

    def _enrol(self) -> None:
        if self._has_news:
            self._has_news = False
            self._weights.enrol(self._watcher.parameters.tensors(), self._writer)
            if self._base and not self._header.pairs:  # it is another model
                self._stop()

    def _disturbed(self, name: str, module: nn.Module, output: Any) -> Tensor | None:
        """Only layers with weights are disturbed. A probability that passed 1 would make its loss raise."""
        if not self._side.disturbance or not isinstance(output, Tensor) or not output.is_floating_point():
            return None
        if next(module.parameters(recurse=False), None) is None or next(module.children(), None) is not None:
            return None
        if not is_readable(output) or is_foreign(output):
            return None
        factors = values.disturbance(output.shape, self._side.disturbance, name).to(output.device)
        return (output * factors).to(output.dtype)

    def on(self, event: events.Event) -> None:
        if isinstance(event, events.OptimiserSeen):
            self._optimisers.setdefault(event.optimiser, {"optimiser": event.site})
            self._has_news = True
            if not any(isinstance(one, nn.Parameter) for one in event.parameters):  # no module's call may follow
                self._enrol()
        elif isinstance(event, events.SchedulerBuilt) and event.scheduler.optimizer in self._optimisers:
            self._optimisers[event.scheduler.optimizer]["scheduler"] = event.site
        elif isinstance(event, events.BeforeScale):
            self._unscaled = next(iter(event.losses), None)
        elif isinstance(event, events.BeforeBackward):
            self._before_backward(event)
        elif isinstance(event, events.AfterBackward) and event.call.accumulates:
            self._after_backward(event)
        elif isinstance(event, events.Clip):
            self._place("clip", event.site)
            self._step.clipped_norm = self._step.clipped_norm or event.norm
        elif isinstance(event, events.GradientsTaken) and id(event.optimiser) not in self._taken:
            self._taken.add(id(event.optimiser))
            self._take_gradients(event)
        elif isinstance(event, events.AfterStep):
            self._taken.discard(id(event.optimiser))
            self._after_step(event)

    def _place(self, kind: str, site: Site | None) -> None:
        if place := kept(site):
            self._step.places.setdefault(kind, place)

    def _before_backward(self, event: events.BeforeBackward) -> None:
        self._next_step()
        self._enrol()
        self._modules.scale = event.scaler.get_scale() if event.scaler else 1.0
        start, self._modules.state_at_start = self._modules.state_at_start, None
        if start and (now := generator_state()) != start:
            self._step.draws += [start, now]
        if not event.call.accumulates:
            return
        for root in [self._unscaled] if event.scaler and self._unscaled is not None else event.call.roots:
            self._step.loss += float(values.whole(root).double().sum())
            self._place("loss", self._watcher.ledger.fact(root).provenance.site)
        self._place("backward", event.site)
        self._unscaled = None

    def _logs(self, parameters: Sequence[Tensor]) -> Iterator[tuple[str, Tensor, ParameterLog]]:
        for parameter in parameters:
            if parameter.requires_grad and (name := self._weights.name_of(parameter)) is not None:
                if name not in self._step.parameters:
                    self._step.parameters[name] = ParameterLog(sketch(values.whole(parameter)))
                yield name, parameter, self._step.parameters[name]

    def _after_backward(self, event: events.AfterBackward) -> None:
        self._modules.state_at_start = None
        self._header.skipped_steps |= event.nonfinite is not None
        self._passes += 1
        if self._passes == MAX_PASSES and not self._watcher.parameters.any_optimiser:
            self._stop()
        if event.has_stepped:
            self._end_if_done()
            return
        plain = [one for one in event.call.graph.all_leaves() if one.grad is not None and not is_foreign(one)]
        for _, parameter, log in self._logs(plain):
            assert parameter.grad is not None
            log.after_backward = sketch(parameter.grad) / self._modules.scale

    def _take_gradients(self, event: events.GradientsTaken) -> None:
        self._enrol()
        self._place("step", event.site)
        self._place("own step", source.defined_at(type(event.optimiser).step))
        for kind, site in self._optimisers.get(event.optimiser, {}).items():
            self._place(kind, site)
        rates = (float(group["lr"]) for group in event.optimiser.param_groups if group.get("lr") is not None)
        self._step.rates = sorted({*self._step.rates, *rates})
        with self._writer.keeping() as keep:
            for name, parameter, log in self._logs(event.parameters):
                if parameter.grad is not None:
                    self._swap_gradient(name, parameter, log, keep)
        self._watcher.gradients.accept(event.parameters)

    def _swap_gradient(self, name: str, parameter: Tensor, log: ParameterLog, keep: files.Keep) -> None:
        """Sketch a gradient, and put the base's in its place."""
        assert parameter.grad is not None
        held, gradient = self._watcher.gradients.of(parameter), values.whole(parameter.grad)
        scale = held.scale if held else 1.0  # a fused step unscales by itself
        log.gradient = sketch(gradient) / scale
        if (number := self._weights.number_of(name)) is None:
            return
        member = files.gradient_member(self._header.steps, number)
        stored = self._base.arrays(member) if self._base else values.roughly(gradient, scale)
        if stored is not None:
            values.assign(parameter.grad, values.from_rough(stored, scale))
            if not self._base:
                keep(member, stored)

    def _after_step(self, event: events.AfterStep) -> None:
        for _, parameter, log in self._logs(event.parameters):
            log.update = sketch(values.whole(parameter)) - log.before
        self._has_stepped = True
        others = (one for other in self._optimisers if other is not event.optimiser for one in parameters_of(other))
        if not self._watcher.current_pass and not any(held.fresh for held in self._watcher.gradients.among(others)):
            self._end_if_done()

    def _end_if_done(self) -> None:
        """Stop as soon as the last step is whole, before the script can save anything."""
        if self._header.steps + 1 >= self._side.steps:
            self._next_step()

    def _next_step(self) -> None:
        if not self._has_stepped:
            return
        self._write_step()
        if self._header.steps >= self._side.steps:
            self._stop()

    def _write_step(self) -> None:
        step, self._step, self._has_stepped = self._step, StepLog(), False
        step.first_call, step.dropout = self._modules.first_call, sorted(set(self._dropout.values()))
        step.dropout_places = len(self._dropout)
        step.modules = self._modules.take()
        self._dropout.clear()
        self._writer.step(self._header.steps, step)
        self._header.steps += 1

    def finish(self, script: str) -> None:
        if self._has_stepped:
            self._write_step()
        if not self._header.weights:  # this process did not train
            return
        header, hooks = self._header, self._modules
        header.script = os.path.basename(script)
        coarsest = _coarsest(hooks.dtypes, [module for module, _ in hooks.calls.values()])
        header.rounding = max(FLOAT32_ROUNDING, OF_EPSILON * coarsest)
        for name, (module, call) in hooks.calls.items():
            forward = source.defined_at(module) or self._watcher.made_at.get(module)
            header.modules[name] = ModulePlaces(kept(forward), kept(call))
        self._writer.header(header)


def _coarsest(dtypes: set[torch.dtype], modules: Sequence[nn.Module]) -> float:
    """Return the spacing of the coarsest numbers that the modules gave. TF32 has that of float16."""
    if any(one.device.type == "cuda" for module in modules for one in module.parameters(recurse=False)):
        in_cudnn = any(isinstance(one, (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.RNNBase)) for one in modules)
        dtypes = dtypes | ({torch.float16} if uses_tf32(in_cudnn=in_cudnn) else set())
    return max((epsilon(dtype) for dtype in dtypes if dtype in SIXTEEN_BITS), default=0.0)
