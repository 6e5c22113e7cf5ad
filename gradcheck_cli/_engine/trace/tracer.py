"""The op-level trace. It sees ops as the user's code calls them, and ties each to its line."""

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..compat import op_names, torch_functions, torch_modes, torch_nodes, torch_private, torch_transforms
from ..compat.bugs import OWN_CODE
from ..devices import backend_of, synchronise
from ..hooks import intercept
from ..util import source
from ..util.tensors import is_inexact, is_readable
from ..util.trees import tensors_in, tensors_inside
from .calls import autocast_on, callee_of, check_devices, kept_on_context
from .dependence import sources_of
from .facts import FUNCTION, Call, Callee, Cut, CutCause, Failure, NonFiniteOrigin, Op, Phase, Sample
from .graph import BackwardPass, note_of
from .indices import INDEXING, BadIndex, find_bad_index
from .ledger import Effect, Ledger

BACKWARDS = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}


@dataclass(slots=True)
class _Running:
    """An op between its start and its end."""

    op: Op
    operands: list[Tensor]
    attached: list[bool]
    versions: list[int]
    callee: Callee | None  # of any Function, torch's too, or custom op
    sample: Sample | None = None
    backward: Callable[..., Any] | None = None  # of a custom op, which shows only as it runs
    tracked: Sequence[Tensor] = ()  # the operands that autograd connects it to
    first_made: float = math.inf  # the serial from which tensors are the work of a Function's forward
    captured: int = 0  # the inputs behind the other tensors of the graph that a Function's forward used
    origin: Callable[[], NonFiniteOrigin | None] | None = None  # see `Effect`


class Tracer(TorchFunctionMode):
    """Keeps only what live tensors and graphs need. A subclass keeps more by overriding the first six methods."""

    def __init__(self) -> None:
        super().__init__()
        self.ledger = Ledger(self.bit_for)
        self.failure: Failure | None = None
        self.passes: list[BackwardPass] = []  # those under way, or that raised
        self.samples: list[Sample] = []  # of the calls that a backward pass has reached
        self.doubtful_indices: dict[Any, tuple[BadIndex, Op]] = {}
        self.run_twice: set[Hashable] = set()  # the Functions whose backward has run twice for one forward
        self.paused = False
        self._running: list[_Running] = []
        self._backward_calls: list[Call | None] = []  # the Functions whose backward is running

    def before_op(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """An op is about to run."""

    def after_op(self, op: Op, returned: Any, results: Sequence[Tensor], cut: Cut | None) -> None:
        """An op has run."""

    def sample(
        self, call: Call, args: Sequence[Any], kwargs: Mapping[str, Any], tracked: Sequence[Tensor]
    ) -> Sample | None:
        """Copies of what the call receives, if they are wanted."""
        return None

    def transformed_call(self, call: Call, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Hear of a call inside vmap or another transform, whose tensors cannot be sampled as they are."""

    def bit_for(self, leaf: Tensor) -> int:
        """The bit that stands for a tensor that requires grad and that no traced op made."""
        return 0

    def user_backward(self, func: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        """Run and watch a call of `backward` or `grad` that the user's code makes."""
        with self.backward(roots_of(args, kwargs), frees=frees_graph(kwargs)):
            return self.run_backward(func, args, kwargs)

    @property
    def in_backward(self) -> bool:
        """Whether a Function's backward is running."""
        return bool(self._backward_calls)

    @property
    def kind_of_pass(self) -> type[BackwardPass]:
        return BackwardPass

    def active(self) -> contextlib.AbstractContextManager[None]:
        return intercept.listening(self)

    def hearing_backward(self) -> contextlib.AbstractContextManager[None]:
        """Like `active`, but trace only what runs inside hand-written backwards."""
        return intercept.listening(self, in_forward=False)

    def new_op(self, name: str, operands: Sequence[Tensor], label: str | None = None) -> Op:
        site, serial = source.here(), next(self.ledger.serials)
        if self._running:
            owner = self._running[-1].op.call
        else:
            owner = self._backward_calls[-1] if self._backward_calls else None
        phase = Phase(self.in_backward, torch_private.inside_function_forward(), owner)
        infos = self.ledger.operand_facts(operands, serial, site)
        return Op(name, label or op_names.spelled(name), site, serial, phase, infos)

    def _is_off(self) -> bool:
        return self.paused or intercept.in_forked_child() or torch_private.is_being_recorded()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (name := op_names.name_of(func)) is None or self._is_off():
            return func(*args, **kwargs)
        if name == "_set_grad_enabled":
            if not args[0]:
                self.ledger.dependence.switch = source.here()
            return func(*args, **kwargs)
        if func in BACKWARDS:
            return self.user_backward(func, args, kwargs)
        return self._trace(name, func, args, kwargs, None)

    def _trace(self, name: str, func: Any, args: Any, kwargs: Mapping[str, Any], cls: Any) -> Any:
        with OWN_CODE, torch_modes.untraced():
            running = self._start(name, func, args, kwargs, cls)
            refusal = self._check_index(running.op, args, kwargs) if name in INDEXING else None
        self._running.append(running)
        try:
            if refusal is not None:
                raise refusal
            result = func(*args, **kwargs)
            if not self.ledger.taints.deferred.enabled:
                synchronise()
        except Exception as error:
            if self.failure is None or self.failure.error is not error:
                self.failure = Failure(running.op, func, args, kwargs, error)
            raise
        finally:
            self._running.pop()
        with OWN_CODE, torch_modes.untraced():
            self._finish(running, result, args, kwargs)
        return result

    def _start(self, name: str, func: Any, args: Any, kwargs: Mapping[str, Any], cls: Any) -> _Running:
        """Note an op's operands before it runs. `cls` is its class if it is an autograd.Function."""
        operands = tensors_in(args, kwargs)
        callee, tracked = None, operands
        if cls:
            # A Function is connected only to the tensors that are arguments themselves, and not to those in lists.
            callee, tracked = callee_of(cls), [arg for arg in (*args, *kwargs.values()) if isinstance(arg, Tensor)]
        elif op_names.is_custom_op(name):
            callee = Callee(name, func, name)
        op = self.new_op(name, operands, callee and callee.name)
        attached = [operand.requires_grad for operand in operands]
        running = _Running(op, operands, attached, list(map(torch_private.version, operands)), callee, tracked=tracked)
        if callee:
            running.op, running.first_made = replace(op, callee=callee), self.ledger.next_serial()
            if name == FUNCTION or not cls:  # and not one of torch's own Functions
                self._start_call(running, callee, args, kwargs, cls)
        if op.in_function and self._running and any(attached):
            self._note_captured(running)
        if operands and op.operands[0].provenance.blank and op_names.writes_in_place(name):
            self.ledger.taints.before_write(op.serial, operands[0])
        self.before_op(running.op, args, kwargs)
        return running

    def _start_call(self, running: _Running, callee: Callee, args: Any, kwargs: Mapping[str, Any], cls: Any) -> None:
        """Describe and sample a call with a hand-written derivative, if autograd records it."""
        if not any(map(torch_transforms.is_tracked, running.tracked)) or not torch.is_grad_enabled():
            return
        arguments = tuple(self.ledger.fact(arg) if isinstance(arg, Tensor) else None for arg in args)
        backward = cls and torch_functions.user_backward(cls)
        call = Call(callee, running.op.site, arguments, backward, autocast_on(running.operands[0].device))
        if any(tensor.requires_grad for tensor in running.tracked):
            running.op = replace(running.op, call=call)
        if any(map(torch_transforms.is_transformed, running.operands)):
            self.transformed_call(call, args, kwargs)
        else:
            running.sample = self.sample(call, args, kwargs, running.tracked)

    def _note_captured(self, inner: _Running) -> None:
        """Tell the running Function of the tensors of the graph that an op inside it uses and it was not given."""
        function = self._running[0]
        own = set(map(torch_private.storage_key, function.tracked))
        pairs = zip(inner.op.operands, inner.attached, strict=True)
        for info, is_attached in pairs:
            is_made_inside = info.serial > function.first_made and info.provenance.site is not None
            if is_attached and not is_made_inside and info.key not in own:
                function.captured |= info.lineage.sources

    def _check_index(self, op: Op, args: Any, kwargs: Mapping[str, Any]) -> IndexError | None:
        """The error to raise before an index out of range reaches a device, and note a doubtful index.

        On the host torch raises by itself. A device would assert later, and leave the process unusable.
        """
        on_device = not all(backend_of(info.device).is_host for info in op.operands)
        if not on_device and not (op.name == "index_select" and any(info.provenance.squeezed for info in op.operands)):
            return None
        bad = find_bad_index(op.name, args, kwargs)
        if bad is not None and bad.warning and self.ledger.fact(bad.index).provenance.squeezed:
            self.doubtful_indices.setdefault(op.site, (bad, op))
        return IndexError(bad.message) if bad is not None and bad.code == "index-range" and on_device else None

    def _finish(self, running: _Running, result: Any, args: Any, kwargs: Mapping[str, Any]) -> None:
        op, operands, sample = running.op, running.operands, running.sample
        returned = [result] if isinstance(result, Tensor) else tensors_in([result])
        written = [t for t, old in zip(operands, running.versions, strict=True) if torch_private.version(t) != old]
        if op.call is not None:
            numbers = tuple(t.output_nr if t.requires_grad else None for t in returned if is_inexact(t))
            backward = op.call.backward or running.backward
            call = replace(op.call, backward=backward, output_numbers=numbers, kept=kept_on_context(returned))
            op, sample = replace(op, call=call), sample and replace(sample, call=call)
        arguments = (*args, *kwargs.values())
        effect = Effect(
            operands, running.attached, returned, written, arguments, result, running.captured, running.origin
        )
        try:
            cut = self._uncaptured(running, arguments) or self.ledger.dependence.cut(
                op, operands, effect.results, running.attached, kwargs.get("hard", True)
            )
            op = self.ledger.enter(op, effect, cut, sample)
        except RuntimeError:
            # Some kinds of tensor refuse to be looked at. They lose their place in the trace, and the code runs on.
            if all(is_readable(t) and not torch_private.is_wrapper(t) for t in (*operands, *returned)):
                raise
        else:
            self.after_op(op, result, effect.results, cut)

    def _uncaptured(self, running: _Running, arguments: Sequence[Any]) -> Cut | None:
        """The cut that a Function makes by computing from tensors of the graph that are not its arguments."""
        op, connected = running.op, any(tensor.requires_grad for tensor in running.tracked)
        if not running.captured or not op.is_recorded or not torch.is_grad_enabled() or (connected and not op.call):
            return None  # a checkpoint of torch's that runs its backward finds them then
        packed = (tensor for tensor in tensors_inside(arguments) if tensor.requires_grad)
        in_container = bool(sources_of(map(self.ledger.fact, packed)) & running.captured)
        cause = CutCause(function=running.callee, in_container=in_container)
        return Cut(op.name, op.site, op.serial, self.ledger.dependence.round, running.captured, cause)

    def attribute_set(self, name: str, value: Any) -> None:
        if not self._is_off():
            with OWN_CODE, torch_modes.untraced():
                for tensor in tensors_in([value]):
                    self.ledger.stored(tensor, name)

    def function_forward(self, apply: Callable[..., Any], cls: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        if self._is_off():
            return apply(*args, **kwargs)
        if torch_functions.is_generated(cls):
            if self._running:
                self._running[-1].backward = torch_functions.user_backward(cls)
            return apply(*args, **kwargs)
        if not torch_modes.is_active(self):  # it is part of another op
            return apply(*args, **kwargs)
        return self._trace(FUNCTION if torch_functions.is_hand_written(cls) else cls.__name__, apply, args, kwargs, cls)

    def function_backward(self, proceed: Callable[[], Any], node: torch_nodes.Node) -> Any:
        note = note_of(node)
        call = note.op.call if note else None
        if note and call:
            if note.has_run:
                self.run_twice.add(call.callee.identity)
            note.has_run = True
        self._backward_calls.append(call)
        try:
            returned = proceed()
        finally:
            self._backward_calls.pop()
        if self.passes and self.passes[-1].running is node:
            self.passes[-1].returned = returned if isinstance(returned, tuple) else (returned,)
        if call is not None:
            with torch_modes.untraced():
                check_devices(call, returned, node.needs_input_grad)
        return returned

    @contextlib.contextmanager
    def backward(self, roots: Sequence[Tensor], *, frees: bool) -> Iterator[BackwardPass]:
        # A Function may run a backward pass of its own, as a checkpoint does.
        outer, depth = self.passes[-1] if self.in_backward and self.passes else None, len(self.passes)
        with contextlib.ExitStack() as hooks:
            with OWN_CODE, torch_modes.untraced():
                inherited = outer.origin_of_upstream() if outer else None
                watched = self.kind_of_pass(roots, self.ledger.taints, source.here(), frees=frees, inherited=inherited)
                self.passes.append(hooks.enter_context(watched))
            yield watched
        del self.passes[depth:]
        self.samples += watched.sampled.values()
        if outer is None:
            return
        outer.unseen_inside += watched.unseen_functions()
        for leaf, origin in watched.nonfinite_leaves:
            outer.nonfinite_leaves.append((leaf, origin))
            if leaf.grad is not None:
                self.ledger.taints.mark(torch_private.storage_key(leaf.grad), origin)

    def run_backward(self, func: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        roots = roots_of(args, kwargs)
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            if self.failure is None or self.failure.error is not error:
                self.failure = Failure(self.new_op("backward", roots), func, args, kwargs, error)
            raise
        if func is torch.autograd.grad:
            self._differentiated(roots, kwargs.get("grad_outputs"), result)
        return result

    def _differentiated(self, roots: list[Tensor], upstream: Any, result: Any) -> None:
        """Trace a call of `grad` as an op. Without create_graph, its results are cut from the graph."""
        with OWN_CODE, torch_modes.untraced():
            versions = list(map(torch_private.version, roots))
            running = _Running(self.new_op("grad", roots), roots, [True] * len(roots), versions, None)
            running.origin = functools.partial(self.passes[-1].origin_of_results, upstream)
            self._finish(running, result, (), {})


def roots_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    return tensors_in([args[0] if args else kwargs.get("tensors", kwargs.get("outputs"))])


def frees_graph(kwargs: Mapping[str, Any]) -> bool:
    retain = kwargs.get("retain_graph")
    return not (kwargs.get("create_graph") if retain is None else retain)
