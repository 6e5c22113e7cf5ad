"""The trace of a running program, which hands samples of its hand-written calls to a listener."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from ..._model.settings import Monitor
from ..compat import op_names, torch_modes, torch_private
from ..compat.bugs import OWN_CODE
from ..compat.torch_modes import count_modes
from ..compat.torch_nodes import Node
from ..compat.torch_private import is_jit_tracing, is_view
from ..devices import backend_of
from ..hooks import intercept
from ..util import source
from ..util.source import Site
from ..util.tensors import is_inexact
from ..util.trees import tensors_in
from .facts import Call, Cut, Failure, NonFiniteOrigin, Op, Sample
from .finite import is_bad
from .graph import BackwardPass, node_of, op_of
from .indices import INDEXING
from .pace import MAX_INNER_OPS, TraceSchedule
from .skimmed_pass import SkimmedPass
from .tape import UNSKIMMED, Tape, targets_of
from .tracer import Tracer, frees_graph, roots_of

MAX_PLAIN = 2**12  # functions can be made on the fly


@dataclass(frozen=True, eq=False)
class BackwardCall:
    """The program's own call of `backward` or `grad`."""

    roots: tuple[Tensor, ...]
    graph: BackwardPass
    accumulates: bool  # into `.grad`, which `torch.autograd.grad` does not
    has_upstream: bool  # it was given an upstream gradient


class SampleListener(Protocol):
    def take(
        self, call: Call, args: Sequence[Any], kwargs: Mapping[str, Any], tracked: Sequence[Tensor]
    ) -> Sample | None:
        """A sample of this call, if one is wanted."""

    def transformed(self, call: Call, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Hear of a call inside vmap or another transform."""

    def returned(self, call: Call, outputs: Sequence[Tensor]) -> None:
        """Hear that the call which was last offered for this Function has returned these floating tensors."""

    def during(self, graph: BackwardPass) -> contextlib.AbstractContextManager[None]:
        """Entered around each backward pass, also one inside another."""

    def reached(self, samples: Sequence[Sample]) -> None:
        """The outermost pass is over, and these samples have their upstream gradients."""


class LiveTracer(Tracer):
    """Where its `pace` says so, it only skims the ops."""

    def __init__(self, monitor: Monitor) -> None:
        super().__init__()
        self.monitor = monitor
        self.ledger.taints.deferred.enabled = True
        self.listener: SampleListener | None = None
        self.pace = TraceSchedule()
        self.overheard: dict[Any, Callable[..., None]] = {}  # each gets the arguments of a function, before it runs
        self._tape, self._serials = Tape(self.ledger), self.ledger.serials
        self._plain: dict[Any, str | None] = {}  # the names of the functions that need no care; None if passive
        self._unskimmed = set(UNSKIMMED)
        self._passes = 0  # that accumulated
        self._inner_passes = 0  # that accumulated inside a Function's backward
        self._solvers: set[Hashable] = set()  # the Functions whose backward is skimmed, having been traced once

    @property
    def steps(self) -> int:
        return self._passes

    @property
    def kind_of_pass(self) -> type[BackwardPass]:
        return SkimmedPass if self.pace.skims else BackwardPass

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """In a skimmed round this is all that an op costs, so it makes few calls."""
        if (name := self._plain.get(func, "")) is None:
            return func(*args, **kwargs) if kwargs else func(*args)
        if not name or not self.pace.skims or self.paused or (kwargs and ("out" in kwargs or kwargs.get("inplace"))):
            return self._with_care(func, types, args, kwargs or {})
        try:
            result = func(*args, **kwargs) if kwargs else func(*args)
        except Exception as error:
            self._skimmed_op_raised(name, func, args, kwargs or {}, error)
            raise
        if result is None or (args and result is args[0]) or name in op_names.VIEWS:
            return result
        if type(result) is not Tensor or count_modes():
            self._skim_all(name, args, kwargs, result, None)
        elif not is_view(result):  # nothing else can hear what is asked of this tensor
            self._skim(name, args, kwargs, result, None)
        return result

    def _with_care(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        name = op_names.name_of(func)
        is_skimmed = name is not None and name not in self._unskimmed and "::" not in name
        if func in self.overheard:
            with OWN_CODE, torch_modes.untraced():
                self.overheard[func](*args, **kwargs)
        elif (name is None or (is_skimmed and not op_names.writes_in_place(name))) and len(self._plain) < MAX_PLAIN:
            self._plain[func] = name
        if name is None or not is_skimmed or not self.pace.skims or self._is_off():
            return super().__torch_function__(func, types, args, kwargs)
        with OWN_CODE, torch_modes.untraced():
            targets = tuple(targets_of(name, args, kwargs))
            serial = self._tape.before_write(name, source.nearest_line(), targets, args) if targets else None
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            self._skimmed_op_raised(name, func, args, kwargs, error)
            raise
        if targets or not (args and result is args[0]):
            self._skim_all(name, args, kwargs, targets or result, serial)
        return result

    def _skim_all(self, name: str, args: Any, kwargs: Any, results: Any, write: int | None) -> None:
        """Skim each result but the views, which have no values of their own and save none."""
        with OWN_CODE, torch_modes.untraced():
            for tensor in results if isinstance(results, tuple) else (results,):
                if isinstance(tensor, Tensor) and (write is not None or not _is_view_of(tensor, args, kwargs)):
                    self._skim(name, args, kwargs, tensor, write)

    def _skim(self, name: str, args: Any, kwargs: Any, result: Tensor, write: int | None) -> None:
        """Put a result of an op on the tape. `write` is the op's serial if it has written to it in place."""
        if write is None and is_jit_tracing():
            return
        try:
            site, size = source.nearest_line(), result.numel()
            if (name, site, size) not in self.pace.known:
                self._meet(name, site, result)
            serial, node = (next(self._serials), result.grad_fn) if write is None else (write, node_of(result))
            if self._tape.add((name, site, serial, args, kwargs, result, node), size):
                self._release()
        except Exception:
            with OWN_CODE:
                raise

    def _skimmed_op_raised(self, name: str, func: Any, args: Any, kwargs: Any, error: Exception) -> None:
        with OWN_CODE, torch_modes.untraced():
            self._tape.read()
            self.failure = Failure(self.new_op(name, tensors_in(args, kwargs)), func, args, kwargs, error)
            self.op_raised(self.failure)

    def _trace(self, name: str, func: Any, args: Any, kwargs: Mapping[str, Any], cls: Any) -> Any:
        try:
            return super()._trace(name, func, args, kwargs, cls)
        except Exception as error:
            if self.failure is not None and self.failure.error is error:
                with OWN_CODE, torch_modes.untraced():
                    self.op_raised(self.failure)
            raise

    def _differentiated(self, roots: list[Tensor], upstream: Any, result: Any) -> None:
        """Skim it if no hook of its pass has met a NaN, which the tape could not explain."""
        if self.pace.skims and not self.passes[-1].incoming and not self.ledger.taints.deferred.is_waiting:
            self._skim_all("grad", (roots, upstream), None, result, None)
        else:
            super()._differentiated(roots, upstream, result)

    def op_raised(self, failure: Failure) -> None:
        """Hear that an op has raised an error, which the program may yet catch."""

    def _release(self) -> None:
        self.monitor.alive()
        if self._is_off():
            self._tape.clear()
        else:
            with torch_modes.untraced():
                self._tape.release()

    def _meet(self, name: str, site: Site | None, result: Tensor) -> None:
        """Only what trains is news."""
        if torch.is_grad_enabled():
            self.pace.meet(name, site, result.numel())
        # On a device, an index has to be looked at before it is used.
        if not backend_of(result.device).is_host and not self._unskimmed.issuperset(INDEXING):
            self._unskimmed.update(INDEXING)
            self._plain.clear()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            undo.callback(intercept.install())
            undo.enter_context(torch_modes.fast_paths_kept(self))
            undo.enter_context(super().active())
            yield

    def sample(
        self, call: Call, args: Sequence[Any], kwargs: Mapping[str, Any], tracked: Sequence[Tensor]
    ) -> Sample | None:
        return self.listener.take(call, args, kwargs, tracked) if self.listener else None

    def transformed_call(self, call: Call, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if self.listener:
            self.listener.transformed(call, args, kwargs)

    def after_op(self, op: Op, returned: Any, results: Sequence[Tensor], cut: Cut | None) -> None:
        self.monitor.alive()
        if op.call is not None and self.listener:
            self.listener.returned(op.call, [tensor for tensor in tensors_in([returned]) if is_inexact(tensor)])
        if not self.pace.skims:
            self.pace.inner_ops += op.phase.owner is not None
            site = source.nearest_line()
            for result in results:
                if (op.name, site, result.numel()) not in self.pace.known:
                    self._meet(op.name, site, result)
        elif op.name in op_names.UNINITIALISED and results:
            self._tape.note_blank(results[0])

    def function_backward(self, proceed: Callable[[], Any], node: Node) -> Any:
        """Trace a long backward once. One that accumulates gradients itself, as a checkpoint does, is the model's."""
        op = None if self.pace.skims or torch.is_grad_enabled() else op_of(node)
        if op is None or op.call is None:
            return super().function_backward(proceed, node)
        if op.call.callee.identity in self._solvers:
            with self.pace.skimming():
                return super().function_backward(proceed, node)
        ops, passes = self.pace.inner_ops, self._inner_passes
        returned = super().function_backward(proceed, node)
        if self.pace.inner_ops - ops > MAX_INNER_OPS and self._inner_passes == passes:
            self._solvers.add(op.call.callee.identity)
        return returned

    def before_backward(self, call: BackwardCall) -> None:
        """An outermost pass is about to run."""

    def after_backward(self, call: BackwardCall, nonfinite: tuple[Tensor, NonFiniteOrigin] | None) -> None:
        """It has run. `nonfinite` is the first leaf that it left a NaN or Inf in, which makes its samples useless."""
        samples, self.samples = self.samples, []
        if self.listener:
            self.listener.reached(() if nonfinite else samples)
        if call.accumulates:
            self._passes += 1
            self.ledger.dependence.next_round()
            self.next_round()

    def next_round(self) -> None:
        self._tape.clear()
        self.pace.next_round(self.steps)
        if self.pace.skims:  # nothing will unmark a storage that is used again
            self.ledger.taints.forget()

    def user_backward(self, func: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        roots, outermost = roots_of(args, kwargs), not self.in_backward
        if not self.pace.skims:  # it may have woken only after some of the ops
            with OWN_CODE:
                self._tape.read()
        if outermost:
            self.failure, self.passes = None, []
        has_upstream = kwargs.get("gradient", kwargs.get("grad_tensors")) is not None
        with self.backward(roots, frees=frees_graph(kwargs)) as graph, contextlib.ExitStack() as undo:
            with OWN_CODE:
                call = BackwardCall(tuple(roots), graph, func is not torch.autograd.grad, has_upstream)
                graph.accumulates, graph.is_inner = call.accumulates, not outermost
                if outermost:
                    self.before_backward(call)
                if self.listener:
                    undo.enter_context(self.listener.during(graph))
            result = self.run_backward(func, args, kwargs)
        self._inner_passes += not outermost and call.accumulates
        if not outermost and self.passes and call.accumulates and self.pace.is_whole:
            self.passes[0].inner.append(graph)
        if outermost:
            with OWN_CODE:
                self.after_backward(call, _first_nonfinite(graph) if call.accumulates else None)
        return result


def _first_nonfinite(graph: BackwardPass) -> tuple[Tensor, NonFiniteOrigin] | None:
    """A parameter if there is one: the leaves that a checkpoint makes mean nothing to the user."""
    found = sorted(graph.nonfinite_leaves, key=lambda pair: not isinstance(pair[0], torch.nn.Parameter))
    with torch_modes.untraced():
        return next(((leaf, origin) for leaf, origin in found if is_bad(leaf.grad)), None)


def _is_view_of(result: Tensor, args: Any, kwargs: Any) -> bool:
    """A subclass gives each result as a view, of a tensor that nobody else has."""
    if type(result) is Tensor or not is_view(result):
        return is_view(result)
    return torch_private.storage_key(result) in map(torch_private.storage_key, tensors_in(args, kwargs))
