"""Hooking optimisers and schedulers."""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ..compat import torch_modes, torch_private
from ..compat.patching import Patches
from ..sources.modules import live_instances
from ..trace.facts import OPTIMISER_STEP, Lineage
from ..util import source
from ..util.source import Site
from . import events
from .emitter import EventEmitter
from .parameters import parameters_of
from .wrappers import with_hooks

ROUNDS_TO_ZERO = 2.0**-25  # in float16, any number below this

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class StepHooks:
    """Emits the events of optimisers and schedulers, and pauses the trace during a step.

    An optimiser's own arithmetic is not worth tracing, but its closure holds the forward pass. The program's own
    step hooks run outside the step: what a pre-hook does to the gradients is done before the step takes them.
    """

    def __init__(self, watcher: EventEmitter) -> None:
        self.steps = 0
        self._watcher, self._errors = watcher, watcher.own_errors
        self._optimisers: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        self._wrapped: set[type] = set()
        self._losing_eps: dict[int, Site | None] = {}  # where each such optimiser was built, by its id
        self._depth = 0  # more than 1 where an optimiser wraps another
        self._wrappers = 0  # of ours, around the step that is running
        self._taken_in: int | None = None  # the round in which that step last took the gradients
        self._counted: set[int] = set()  # the optimisers of the latest step, until there are new gradients
        self._hooked: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        self._before, self._after = self._errors.guarded(self._before_step), self._errors.guarded(self._after_step)
        self._undo, self._untraced = Patches(), contextlib.ExitStack()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with self._undo as undo:
            undo.callback(self._wrapped.clear)
            undo.callback(self._unhook_all)
            undo.wrap(Optimizer, "add_param_group", with_hooks(self._errors, after=self._group_added))
            undo.wrap(LRScheduler, "step", with_hooks(self._errors, after=self._scheduler_stepped))
            undo.callback(register_optimizer_step_pre_hook(self._errors.guarded(self._step_called)).remove)
            undo.callback(register_optimizer_step_post_hook(self._errors.guarded(self._step_returns)).remove)
            self._errors.guarded(self._find_optimisers)()
            yield

    def _find_optimisers(self) -> None:
        """Enrol the optimisers that exist already.

        They may be left over from other work, so they count for `steps` only once they are used.
        """
        for optimiser in live_instances(Optimizer, "param_groups"):
            if id(optimiser) not in self._optimisers:
                self._enrol(optimiser, parameters_of(optimiser), built=False)

    def _group_added(self, optimiser: Optimizer, param_group: dict[str, Any]) -> None:
        self._watcher.parameters.any_optimiser = True
        self._enrol(optimiser, tuple(param_group["params"]), built=True)
        if len(optimiser.param_groups) == 1:
            self._losing_eps.pop(id(optimiser), None)  # an earlier one had its id
        eps = param_group.get("eps")
        if (
            isinstance(eps, float)
            and eps < ROUNDS_TO_ZERO
            and any(p.dtype == torch.float16 for p in param_group["params"])
        ):
            self._losing_eps[id(optimiser)] = source.here()

    def _enrol(self, optimiser: Optimizer, parameters: tuple[Tensor, ...], *, built: bool) -> None:
        watcher, self._optimisers[id(optimiser)] = self._watcher, optimiser
        watcher.pace.meet("an optimiser", source.here(), len(parameters))
        for parameter in parameters:
            provenance = watcher.ledger.fact(parameter).provenance._replace(name="parameter")
            watcher.ledger.learn(parameter, provenance, Lineage(watcher.parameters.enrol(parameter)))
        watcher.emit(events.OptimiserSeen, optimiser, parameters, built)
        if built and type(optimiser) not in self._wrapped:
            self._wrapped.add(type(optimiser))
            scope = functools.partial(_around_step, weakref.ref(self))  # a scheduler keeps the step that it finds
            self._undo.wrap(type(optimiser), "step", with_hooks(self._errors, inside=scope))

    @contextlib.contextmanager
    def around_step(self) -> Iterator[None]:
        """Wrap an optimiser's `step`, so that the trace resumes even if it raises.

        No hook of torch's runs after a step that raises, so only inside this may the trace be taken off the stack.
        """
        depth, own = self._depth, self._watcher.in_own_thread()
        if own:
            self._wrappers += 1
        try:
            yield
        except Exception as error:
            if own and not depth and self._wrappers == 1:
                self._raised(error)
            raise
        finally:
            if own:
                self._wrappers -= 1
            if own and not depth:
                self.recover()

    def _raised(self, error: Exception) -> None:
        """Announce an error of a step, unless it is that of a backward pass, in its closure or around it."""
        watcher = self._watcher
        is_from_closure = watcher.passes and watcher.failure and watcher.failure.error is error
        if not is_from_closure and not watcher.current_pass:
            with self._errors:
                watcher.emit(events.Raised, "step", error)

    def recover(self, *args: Any, **kwargs: Any) -> None:
        """Resume the trace if a step has raised while it was paused, and the script went on."""
        if not self._wrappers and self._watcher.paused:
            self._depth = 0
            self._untraced.close()

    def _leave_trace(self) -> None:
        self._watcher.paused = True
        self._untraced.callback(setattr, self._watcher, "paused", False)
        if self._wrappers:
            self._untraced.enter_context(torch_modes.SetAside(self._watcher))

    def _step_called(self, optimiser: Optimizer, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Put `_before_step` and `_after_step` between the program's step hooks and the step itself."""
        if not self._watcher.in_own_thread():
            self._watcher.emit(events.StepInOtherThread)
        elif self._depth:
            self._depth += 1
        else:
            torch_private.hook_next_to_step(optimiser, self._before, self._after)
            self._hooked[id(optimiser)] = optimiser

    def _unhook_all(self) -> None:
        for optimiser in list(self._hooked.values()):
            torch_private.unhook_next_to_step(optimiser, self._before, self._after)

    def _before_step(self, optimiser: Optimizer, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments | None:
        watcher = self._watcher
        if self._depth or not watcher.in_own_thread():
            return None
        parameters, watcher.parameters.any_optimiser = parameters_of(optimiser), True
        if id(optimiser) not in self._optimisers:  # it was copied or unpickled
            self._enrol(optimiser, parameters, built=False)
        watcher.emit(events.BeforeStep, optimiser, parameters)
        self._taken_in, given = None, (*args[1:], *kwargs.values())
        if not any(map(callable, given)):
            self._take(optimiser)
        elif watcher.follows_gradients:  # some read the gradients before they call their closure, too
            watcher.gradients.refresh(parameters)
            for held in watcher.gradients.among(parameters):
                watcher.gradients.note_read(held)
        self._depth = 1
        if not all(map(_is_closure, filter(callable, given))):
            return None
        self._leave_trace()
        follow = functools.partial(self._followed, optimiser)
        return (args[0], *map(follow, args[1:])), {name: follow(value) for name, value in kwargs.items()}

    def _followed(self, optimiser: Optimizer, argument: Any) -> Any:
        """Wrap a step's closure so that it is traced. Any other argument is returned as it is."""
        if not callable(argument):
            return argument

        @functools.wraps(argument)
        def closure(*args: Any, **kwargs: Any) -> Any:
            self._untraced.close()
            try:
                result = argument(*args, **kwargs)
                self._errors.guarded(self._take)(optimiser)
                return result
            finally:
                self._leave_trace()

        return closure

    def _take(self, optimiser: Optimizer) -> None:
        watcher = self._watcher
        if self._taken_in == watcher.ledger.dependence.round:
            return
        self._taken_in, parameters = watcher.ledger.dependence.round, parameters_of(optimiser)
        if watcher.follows_gradients:
            watcher.gradients.refresh(parameters)
        elif watcher.current_pass:
            watcher.gradients.add_so_far(watcher.current_pass, parameters)
        watcher.emit(events.GradientsTaken, optimiser, parameters)
        if watcher.pace.is_whole:
            watcher.gradients.take(id(optimiser), parameters, source.here())

    def _after_step(self, optimiser: Optimizer, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if self._depth == 1 and self._watcher.in_own_thread():
            self._depth = 0
            self._untraced.close()
            self._record_step(optimiser)

    def _step_returns(self, optimiser: Optimizer, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Count a step. Optimisers that step on the same gradients, such as one for each parameter, count once."""
        watcher = self._watcher
        if not watcher.in_own_thread():
            return
        if self._depth:
            self._depth -= 1
            return
        torch_private.unhook_next_to_step(optimiser, self._before, self._after)
        is_new = not self._counted or id(optimiser) in self._counted
        if is_new:
            self._counted.clear()
        self._counted.add(id(optimiser))
        if watcher.current_pass:  # it is counted when that pass ends
            watcher.current_pass.stepped.update((id(parameter), parameter) for parameter in parameters_of(optimiser))
        elif is_new:
            self.count_step()

    def new_gradients(self) -> None:
        """Note that a backward pass begins, so that the next optimiser to step begins a new step."""
        self._counted.clear()

    def count_step(self) -> None:
        self.steps += 1
        if not self._watcher.ledger.dependence.round:  # its gradients all come from `torch.autograd.grad`
            self._watcher.next_round()
        self._watcher.on_step()

    def _record_step(self, optimiser: Optimizer) -> None:
        watcher = self._watcher
        parameters, step = parameters_of(optimiser), watcher.new_op(OPTIMISER_STEP, ())
        step = step if watcher.pace.skims else replace(step, caller=source.caller_of(step.site))
        if built_at := self._losing_eps.get(id(optimiser)):
            step = replace(step, lost_eps=built_at)
        stepped = [parameter for parameter in parameters if parameter.grad is not None]
        watcher.ledger.writes.put_all(map(torch_private.storage_key, stepped), step)
        if watcher.pace.is_whole:
            watcher.gradients.accept(parameters)
        watcher.emit(events.AfterStep, optimiser, parameters)

    def _scheduler_stepped(self, scheduler: LRScheduler, *args: Any, **kwargs: Any) -> None:
        if self._watcher.in_own_thread():
            self._watcher.emit(events.SchedulerStep if scheduler.last_epoch > 0 else events.SchedulerBuilt, scheduler)


def _around_step(reference: Callable[[], StepHooks | None]) -> contextlib.AbstractContextManager[None]:
    return hooks.around_step() if (hooks := reference()) else contextlib.nullcontext()


def _is_closure(argument: Any) -> bool:
    """Whether an argument of `step` is a function, which we can wrap. A module, say, could not be replaced by one."""
    return inspect.isroutine(argument) or isinstance(argument, functools.partial)
