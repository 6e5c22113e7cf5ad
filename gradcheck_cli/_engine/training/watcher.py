"""The trace of a training loop, which emits an event for each thing that happens to its gradients."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..._model.settings import Monitor
from ..compat import torch_modes, torch_private
from ..compat.patching import Patches
from ..devices.kernels import KernelLog, keeping
from ..trace.facts import Cut, Failure, NonFiniteOrigin, Op
from ..trace.live import BackwardCall
from ..trace.tracer import BACKWARDS, roots_of
from ..util import source
from ..util.trees import tensors_in
from . import events
from .arrivals import Arrivals
from .checkpoint_hooks import CheckpointHooks
from .emitter import EventEmitter
from .flow.log import FlowLog
from .gradient_hooks import GradientHooks
from .gradients import Accumulation, RunningPass
from .hand_steps import HandSteps
from .loss import TermTracker
from .rank_hooks import RankHooks
from .scalers import ScalerHooks
from .step_hooks import StepHooks
from .wrappers import with_hooks

_TENSOR: Any = Tensor  # the stubs do not show its attributes as descriptors


class Watcher(EventEmitter):
    """Traces a training loop and emits its events, but judges nothing. It calls `on_step` each time `steps` grows."""

    def __init__(self, monitor: Monitor, on_event: Callable[[events.Event], None], on_step: Callable[[], None]) -> None:
        super().__init__(monitor, on_event, on_step)
        self.kernel_log = KernelLog(watches=True)
        self.heard_ops: frozenset[str] = frozenset()  # the names of the ops to emit events for
        self.coordinates = WeakIdKeyDictionary()  # the tensors that were the `inputs` of `torch.autograd.grad`
        self.made_at = WeakIdKeyDictionary()  # the line that built each of torch's own modules
        self.autocast_at: source.Site | None = None  # the latest outermost block
        self.has_hooks = False  # whether the program hooks a tensor's gradient, or retains it
        self._step_hooks, self._gradient_hooks = StepHooks(self), GradientHooks(self)
        self.scalers = ScalerHooks(self, self._gradient_hooks.around_unscale)
        self._hand_steps, self._arrivals = HandSteps(self), Arrivals(self)
        self.ranks, self.terms, self.flow = RankHooks(self), TermTracker(self.ledger), FlowLog()
        self._checkpoints = CheckpointHooks(self, lambda: self._running[-1].op if self._running else None)
        self.ledger.dependence.follows_cut_values = True
        self._arguments: dict[int, tuple[Sequence[Any], Mapping[str, Any]]] = {}  # of the heard ops under way
        self._upstream: tuple[Tensor, ...] = ()  # of the running call of `backward`
        overheard = {
            _TENSOR.grad.__set__: self._gradient_hooks.assigned,
            _TENSOR.requires_grad.__set__: self._requires_grad_set,
            Tensor.requires_grad_: self._requires_grad_set,
            Tensor.retain_grad: self._hook_added,
            Tensor.register_hook: self._hook_added,
            torch.autograd.grad: self._differentiating,
            **dict.fromkeys(BACKWARDS - {torch.autograd.grad}, self._step_hooks.recover),
        }
        self.overheard = {function: self.own_errors.guarded(hook) for function, hook in overheard.items()}

    @property
    def steps(self) -> int:
        """The number of optimiser steps so far, or of backward passes if there is no optimiser."""
        return self._step_hooks.steps if self.parameters.any_optimiser else super().steps

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        self._thread = threading.get_ident()
        with Patches() as undo:
            undo.enter_context(keeping(self.kernel_log))
            undo.wrap(torch.autocast, "__enter__", with_hooks(self.own_errors, after=self._autocast_entered))
            undo.enter_context(self._gradient_hooks.installed())
            undo.enter_context(self.scalers.installed())
            undo.enter_context(self._step_hooks.installed())
            undo.enter_context(self.ranks.installed())
            undo.enter_context(self._checkpoints.installed())
            undo.wrap(torch.nn.Module, "__init__", with_hooks(self.own_errors, before=self._module_made))
            undo.enter_context(super().active())
            yield

    def _requires_grad_set(self, tensor: Tensor, requires_grad: bool = True) -> None:
        if isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad != bool(requires_grad):
            self.emit(events.RequiresGradSet, tensor, bool(requires_grad))

    def _module_made(self, module: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
        if type(module).__module__.startswith("torch.nn."):
            self.made_at[module] = source.here()

    def _hook_added(self, *args: Any, **kwargs: Any) -> None:
        self.has_hooks = True

    def _differentiating(self, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> None:
        if self.pace.is_whole:
            self.coordinates.update(dict.fromkeys(tensors_in([inputs])))

    def _autocast_entered(self, block: torch.autocast) -> None:
        if self.in_own_thread() and torch_private.autocast_depth() == 1:
            self.autocast_at = source.here()

    def before_op(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if not self.pace.is_whole:
            return
        with self.own_errors:
            self._gradient_hooks.before_op(op, args, kwargs)
            self.terms.before_op(op, args, kwargs)
            if self.follows_gradients:
                self._hand_steps.before_op(op, args)
        if op.name in self.heard_ops:
            self._arguments[len(self._running)] = args, kwargs

    def after_op(self, op: Op, returned: Any, results: Sequence[Tensor], cut: Cut | None) -> None:
        super().after_op(op, returned, results, cut)
        with self.own_errors:
            self._op_ran(op, returned, results)

    def _op_ran(self, op: Op, returned: Any, results: Sequence[Tensor]) -> None:
        self.terms.after_op(op, results)
        self._checkpoints.after_op(op, results)
        if self.follows_gradients:
            self._hand_steps.after_op(op)
        if (arguments := self._arguments.pop(len(self._running), None)) and results and op.name in self.heard_ops:
            self._on_event(events.OpRan(self.steps, op.site, op, *arguments, results[0]))
        if op.name in ("Parameter", "__deepcopy__") and isinstance(returned, torch.nn.Parameter):
            self._on_event(events.ParameterMade(self.steps, op.site, returned))

    def op_raised(self, failure: Failure) -> None:
        if self._running or self.current_pass or not torch.is_grad_enabled():
            return
        with self.own_errors:
            if any(tensor.requires_grad for tensor in tensors_in(failure.args, failure.kwargs)):
                self.emit(events.Raised, "forward", failure.error)

    def user_backward(self, func: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        if self.in_backward:
            self._checkpoints.inner_pass(roots_of(args, kwargs))
            return super().user_backward(func, args, kwargs)
        self._upstream = tuple(tensors_in([kwargs.get("gradient"), kwargs.get("grad_tensors")]))
        try:
            return super().user_backward(func, args, kwargs)
        except Exception as error:
            if self.failure is not None and self.failure.error is error:  # and it is not one of ours
                with self.own_errors:
                    self.emit(events.Raised, "grad" if func is torch.autograd.grad else "backward", error)
            raise
        finally:
            self.current_pass, self._upstream = None, ()
            self._arrivals.stop()

    def run_backward(self, func: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        result = super().run_backward(func, args, kwargs)
        if self.current_pass and not self.in_backward:
            self.current_pass.returned = tuple(tensors_in([result]))
        return result

    def before_backward(self, call: BackwardCall) -> None:
        self._step_hooks.new_gradients()
        with self.own_errors, torch_modes.untraced():
            self._begin_pass(call)

    def _begin_pass(self, call: BackwardCall) -> None:
        if not self.parameters.any_optimiser:
            self.parameters.any_optimiser = any(leaf in self.parameters for leaf in call.graph.leaves)
        deposit = None
        if self.pace.is_whole and call.accumulates:
            self.gradients.refresh()
            self._hand_steps.forget()
            loss = self.ledger.fact(call.roots[0]).provenance.site if call.roots else None
            deposit = Accumulation(call.graph.site, loss, self.steps, source.route())
        scaler = self.scalers.scaler_of(call)
        self.emit(events.BeforeBackward, call, scaler, self._upstream)
        self.current_pass = RunningPass(scaler, deposit)
        self._arrivals.start(self.current_pass)

    def after_backward(self, call: BackwardCall, nonfinite: tuple[Tensor, NonFiniteOrigin] | None) -> None:
        running, self.current_pass = self.current_pass or RunningPass(None, None), None
        with self.own_errors, torch_modes.untraced():
            self._end_pass(call, running, nonfinite)
        super().after_backward(call, nonfinite)
        if running.stepped:
            self._step_hooks.count_step()
        elif call.accumulates and not self.parameters.any_optimiser:
            self.on_step()

    def _end_pass(
        self, call: BackwardCall, running: RunningPass, nonfinite: tuple[Tensor, NonFiniteOrigin] | None
    ) -> None:
        if running.deposit:
            leaves = {id(leaf): leaf for leaf in (*call.graph.all_leaves(), *self.parameters.sharded())}
            self.gradients.add_rest(running, list(leaves.values()))
        has_stepped, discarded = bool(running.stepped), running.discarded()
        self.emit(events.AfterBackward, call, running.scaler, nonfinite, running.returned, has_stepped, discarded)

    def next_round(self) -> None:
        was_whole = self.pace.is_whole
        super().next_round()
        if self.pace.is_whole and not was_whole:
            with self.own_errors:
                self.gradients.forget()
                self.emit(events.TraceResumed)
