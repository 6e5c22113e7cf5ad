"""A case made callable any number of times, each time with fresh inputs, state and randomness."""

import contextlib
import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ..._model.settings import Monitor
from ..compat import torch_private
from ..compat.bugs import raise_pending
from ..devices import any_is_broken, backend_of, synchronise
from ..devices.kernels import Conditions, KernelLog, keeping
from ..util import source
from ..util.precision import matching
from ..util.randomness import RandomState
from ..util.scopes import Scope
from ..util.tensors import cloned, duplicate, is_dense, is_inexact, laid_out_like, of_class, plain
from ..util.trees import map_tensors, reachable_tensors
from .inventory import STAYING, Inventory, Slot

Transform = Callable[[Any, Sequence[Tensor]], Any]  # from what the function returned, and the differentiable leaves


class Raised(Exception):
    """The user's code raised."""

    def __init__(self, error: BaseException, in_backward: bool) -> None:
        self.error, self.in_backward = error, in_backward


class OutOfTime(Exception):
    """The case's time is used up, although each call has returned."""


class DeviceLost(OutOfTime):
    """A kernel failed on a probe's values, after which the device runs nothing more in this process."""


class OutOfCalls(Exception):
    """A measurement has used up the calls that it was allowed."""


@dataclass
class Meter:
    """Counts the calls of the user's code, and refuses to start one after the deadline."""

    monitor: Monitor = field(default_factory=Monitor)
    deadline: float | None = None
    calls: int = 0
    last_call: float = math.inf
    is_probing: bool = False  # the code has run on its own inputs, and from now on gets ours
    avoid: Collection[int] = ()  # the calls that made the device fail in an earlier process
    patch_work: float = 0.0  # what the searches for a patch have spent, in budgets of one
    seeks_patches: bool = True
    whole_has_no_patch: bool = False  # a search through all of the case's Functions together has found none

    @property
    def is_late(self) -> bool:
        return self.deadline is not None and time.monotonic() > self.deadline

    @contextlib.contextmanager
    def allowing(self, calls: float) -> Iterator[None]:
        outer, self.last_call = self.last_call, min(self.last_call, self.calls + calls)
        try:
            yield
        finally:
            self.last_call = outer

    @contextlib.contextmanager
    def user_code(self, *, backward: bool) -> Iterator[None]:
        if not backward and self.calls and self.is_late:
            raise OutOfTime
        if not backward and self.calls >= self.last_call:
            raise OutOfCalls
        self.calls += not backward
        if self.calls in self.avoid:  # so it counts as a point outside the code's domain
            raise Raised(RuntimeError("a kernel fails on these values"), backward)
        try:
            yield
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt | OutOfTime):  # the latter, from a call inside this one
                raise
            if self.is_probing and any_is_broken():
                raise DeviceLost from None
            raise Raised(error, backward) from None
        finally:
            raise_pending()
            self.monitor.alive()


@dataclass(frozen=True)
class Evaluation:
    """The floating outputs of one call, and the gradient of each differentiable input."""

    outputs: list[Tensor]
    gradients: list[Tensor | None]


class Followers:
    """The other ranks, which have to make each call too. This one stands for none."""

    def forward(self, subject: "RepeatableCall", earlier: int) -> contextlib.AbstractContextManager[object]:
        """Enter around a forward pass. `earlier` is the number of those that have run on the same values."""
        return contextlib.nullcontext()

    def backward(self) -> contextlib.AbstractContextManager[object]:
        """Enter around a backward pass, which is always through the first forward pass on those values."""
        return contextlib.nullcontext()


@dataclass(frozen=True, eq=False)
class RepeatableCall:
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    inventory: Inventory
    values: tuple[Tensor, ...]  # what each slot holds when a call begins
    random: RandomState
    meter: Meter
    scopes: tuple[Scope, ...] = ()  # entered around each forward
    backward_scopes: tuple[Scope, ...] = ()
    hold: Callable[[], Scope] | None = None  # makes one more, which must start afresh at each new point
    transform: Transform | None = None
    default_dtype: torch.dtype | None = None
    clones_arguments: bool = False  # arguments are passed as clones, since autograd forbids writing to a leaf
    left_out: frozenset[int] = frozenset()  # the outputs that an op declares non-differentiable
    sends_zeros: bool = False  # backward gets zeros for those, and not None
    noise: float = 0.0  # in the slope of any output, from terms that cancel
    symmetric: frozenset[int] = frozenset()  # the inputs that may move in symmetric directions only
    twins: Mapping[int, int] = field(default_factory=dict)  # by slot, another whose tensor is passed in its place
    stand_ins: Mapping[int, int] = field(default_factory=dict)  # the same, for a tensor that a module holds
    frozen: Mapping[int, Any] = field(default_factory=dict)  # by input, a flat mask of the elements that may not move
    conditions: Conditions = field(default_factory=Conditions)  # for its Triton kernels
    followers: Followers = field(default_factory=Followers)

    @classmethod
    def of(
        cls, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any], meter: Meter, **options: Any
    ) -> "RepeatableCall":
        """`options` are those of `Inventory`."""
        inventory = Inventory(fn, args, kwargs, **options)
        values = tuple(plain(slot.tensor) for slot in inventory.slots)
        random = RandomState(inventory.generators, (value.device for value in values))
        return cls(fn, tuple(args), kwargs, inventory, values, random, meter)

    @property
    def slots(self) -> list[Slot]:
        return self.inventory.slots

    @property
    def inputs(self) -> list[Tensor]:
        """The values of the differentiable slots."""
        return [value for slot, value in zip(self.slots, self.values, strict=True) if slot.differentiable]

    @property
    def names(self) -> list[str]:
        return [slot.name for slot in self.slots if slot.differentiable]

    @property
    def dtype(self) -> torch.dtype:
        """The narrowest real dtype among the inputs."""
        return max((value.dtype.to_real() for value in self.inputs), key=lambda dtype: torch.finfo(dtype).eps)

    @property
    def has_float64(self) -> bool:
        return all(backend_of(value.device).has_float64 for value in self.values)

    def with_inputs(self, inputs: Sequence[Tensor]) -> "RepeatableCall":
        supply = iter(inputs)
        pairs = zip(self.slots, self.values, strict=True)
        return replace(self, values=tuple(next(supply) if slot.differentiable else value for slot, value in pairs))

    def cast(self, real: torch.dtype) -> "RepeatableCall":
        def convert(value: Tensor) -> Tensor:
            if not is_inexact(value):
                return value
            dtype = matching(value.dtype, real)
            return laid_out_like(value, value, dtype) if is_dense(value) and dtype != value.dtype else value.to(dtype)

        return replace(self, values=tuple(map(convert, self.values)))

    def upcast_inputs(self, real: torch.dtype) -> "RepeatableCall":
        return replace(self.cast(real), default_dtype=real)

    def moved(self, device: torch.device) -> "RepeatableCall":
        def move(slot: Slot, value: Tensor) -> Tensor:
            if slot.kind in STAYING or value.device == device:
                return value
            return laid_out_like(value, value, device=device) if is_dense(value) else value.to(device)

        self.random.restore()
        random = RandomState(self.inventory.generators, [device])
        return replace(self, values=tuple(map(move, self.slots, self.values)), random=random)

    def within(self, scope: Scope) -> "RepeatableCall":
        return replace(self, scopes=(*self.scopes, scope))

    def under(self, conditions: Conditions) -> "RepeatableCall":
        return replace(self, conditions=conditions)

    def calling(self, fn: Callable[..., Any]) -> "RepeatableCall":
        return replace(self, fn=fn)

    def transformed(self, transform: Transform, extra: Mapping[str, Tensor]) -> "RepeatableCall":
        """The map to what `transform` makes of the result. `extra` are further inputs, which only it reads."""
        slots = [Slot(name, "argument", value.clone().requires_grad_(), True) for name, value in extra.items()]
        inventory, values = self.inventory.with_slots([*self.slots, *slots]), (*self.values, *extra.values())
        return replace(self, inventory=inventory, values=values, transform=transform, left_out=frozenset())

    def adopting(self, leaves: Sequence[tuple[str, Tensor]]) -> "RepeatableCall":
        """Return the call with these tensors as inputs too. One that the inventory has keeps the name it has there."""
        wanted, known = {id(leaf) for _, leaf in leaves}, {id(slot.tensor) for slot in self.slots}
        slots = [
            replace(slot, kind="parameter", differentiable=True) if id(slot.tensor) in wanted else slot
            for slot in self.slots
        ]
        results, unknown = self.inventory.results, [(name, leaf) for name, leaf in leaves if id(leaf) not in known]
        new = [results.get(id(leaf)) or Slot(name, "parameter", leaf, True) for name, leaf in unknown]
        values = (*self.values, *(plain(slot.tensor) for slot in new))
        return replace(self, inventory=self.inventory.with_slots([*slots, *new]), values=values)

    def holding(self, hold: Callable[[], Scope]) -> "RepeatableCall":
        return replace(self, hold=hold)

    def with_fresh_holds(self) -> "RepeatableCall":
        """The subject whose held values are those of its next call."""
        return self if self.hold is None else replace(self.within(self.hold()), hold=None)

    def invoke(self, args: Sequence[Any], kwargs: Mapping[str, Any], leaves: Sequence[Tensor]) -> Any:
        returned = source.enter(self.fn, *args, **kwargs)
        return returned if self.transform is None else source.enter(self.transform, returned, leaves)

    @contextlib.contextmanager
    def entered(self, fresh_inputs: Sequence[Tensor] | None = None) -> Iterator["Invocation"]:
        """Put copies of the values in place, and afterwards leave the user's objects as they were."""
        supply = iter(fresh_inputs or ())
        with contextlib.ExitStack() as undo:
            undo.callback(_restore, [(held, held.copy()) for held in self.inventory.containers])
            for rebind in self.inventory.bindings:
                undo.callback(rebind)
            # Where even the inputs were made under inference_mode, that is the caller's setting and not the code's.
            keep = not any(slot.differentiable and slot.tensor.is_inference() for slot in self.slots)
            live = [
                _install(slot, next(supply) if fresh_inputs and slot.differentiable else _copy(slot, value, keep), undo)
                for slot, value in zip(self.slots, self.values, strict=True)
            ]
            undo.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(self.default_dtype or torch.get_default_dtype())
            undo.enter_context(torch.enable_grad())
            for replaced, stand_in in self.stand_ins.items():
                for setter in self.slots[replaced].setters:
                    setter(live[stand_in].to(live[replaced].device, live[replaced].dtype))
                    undo.callback(setter, live[replaced])
            torch.clear_autocast_cache()  # it knows a tensor by its identity, and the values have just changed
            self.random.restore()
            kernel_log = undo.enter_context(
                keeping(KernelLog(self.conditions, is_exact=self.default_dtype is not None))
            )
            yield Invocation(self, live, kernel_log)

    def evaluate(
        self, upstream: Sequence[Tensor] | None = None, fresh_inputs: Sequence[Tensor] | None = None
    ) -> Evaluation:
        with self.entered(fresh_inputs) as invocation:
            outputs = invocation.forward()
            if upstream is None:
                return Evaluation(list(map(plain, outputs)), [])
            kept = [plain(output).clone() for output in outputs]
            return Evaluation(kept, invocation.backward(outputs, [duplicate(tensor) for tensor in upstream]))


class Invocation:
    """A subject whose values are in place."""

    def __init__(self, subject: RepeatableCall, live: list[Tensor], kernel_log: KernelLog) -> None:
        self.subject, self.live, self.kernel_log = subject, live, kernel_log
        self.leaves = [tensor for slot, tensor in zip(subject.slots, live, strict=True) if slot.differentiable]
        self.passed = [
            cloned(tensor) if subject.clones_arguments and slot.kind == "argument" and slot.differentiable else tensor
            for slot, tensor in zip(subject.slots, live, strict=True)
        ]
        self.versions = list(map(torch_private.version, self.passed))
        self.returned: Any = None
        self.outputs: list[Tensor] = []  # the floating tensors in that
        self._forwards = 0

    def forward(self, passed: Sequence[Tensor] | None = None) -> list[Tensor]:
        subject = self.subject
        given = passed or self.passed
        stand_in = {id(slot.tensor): given[subject.twins.get(i, i)] for i, slot in enumerate(subject.slots)}
        args, kwargs = map_tensors((subject.args, subject.kwargs), lambda tensor: stand_in.get(id(tensor), tensor))
        with contextlib.ExitStack() as scopes:
            for scope in subject.scopes:
                scopes.enter_context(scope())
            with subject.meter.user_code(backward=False), subject.followers.forward(subject, self._forwards):
                self._forwards += 1
                self.returned = subject.invoke(args, kwargs, self.leaves)
                synchronise()
        self.outputs = [tensor for _, tensor in floating_outputs(self.returned)]
        return self.outputs

    def backward(self, outputs: Sequence[Tensor], upstream: Sequence[Tensor]) -> list[Tensor | None]:
        """`upstream` is converted where it has to be, and is otherwise passed as it is."""
        pairs = [
            (output, given.to(output.device, output.dtype))
            for index, (output, given) in enumerate(zip(outputs, upstream, strict=False))
            if output.requires_grad and given.shape == output.shape
            if self.subject.sends_zeros or index not in self.subject.left_out
        ]
        self.kernel_log.in_backward = True
        if pairs:
            with self.subject.meter.user_code(backward=True), contextlib.ExitStack() as scopes:
                scopes.enter_context(self.subject.followers.backward())
                for scope in self.subject.backward_scopes:
                    scopes.enter_context(scope())
                source.enter(torch_private.accumulate, *zip(*pairs, strict=True))
                synchronise()
        return [None if leaf.grad is None else _densified(plain(leaf.grad)) for leaf in self.leaves]


def floating_outputs(returned: Any) -> list[tuple[str, Tensor]]:
    return [(name, _densified(tensor)) for name, tensor in reachable_tensors(returned, "output") if is_inexact(tensor)]


def _densified(tensor: Tensor) -> Tensor:
    if tensor.is_nested:
        return torch.cat([part.reshape(-1) for part in tensor.unbind()])
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def _copy(slot: Slot, value: Tensor, keeps_inference: bool) -> Tensor:
    """Autograd refuses to save a tensor that was made under inference_mode, and must refuse its copy too."""
    with torch.inference_mode() if keeps_inference and slot.tensor.is_inference() else contextlib.nullcontext():
        return duplicate(value)


def _install(slot: Slot, value: Tensor, undo: contextlib.ExitStack) -> Tensor:
    """Give the user's own tensor the new value where torch allows it, so that its aliases and hooks still hold."""
    tensor = slot.tensor
    ordinary = type(tensor) in (Tensor, torch.nn.Parameter) and type(value) is Tensor and is_dense(value)
    if (
        ordinary
        and slot.stands_for is None
        and tensor.shape == value.shape  # a graph that is still alive remembers the shape
        and tensor.is_leaf
        and not (torch_private.is_view(tensor) or tensor.is_inference())
    ):
        undo.callback(_uninstall, tensor, tensor.data, tensor.grad)
        tensor.grad = None
        tensor.data = value
        return tensor
    value = of_class(tensor, value)
    if isinstance(tensor, torch.nn.Parameter) and not isinstance(value, torch.nn.Parameter):
        value = torch.nn.Parameter(value, requires_grad=False)
    value.requires_grad_(tensor.requires_grad)
    for setter in slot.setters:
        setter(value)
        undo.callback(setter, tensor if slot.stands_for is None else slot.stands_for)
    return value


def _uninstall(tensor: Tensor, data: Tensor, grad: Tensor | None) -> None:
    if not tensor.is_leaf:  # a buffer that was written to has joined the call's graph
        tensor.detach_()
    tensor.grad = None
    tensor.data = data
    tensor.grad = grad


def _restore(snapshots: Sequence[tuple[Any, Any]]) -> None:
    for container, contents in snapshots:
        if isinstance(container, list):
            container[:] = contents
        else:
            for key in container.keys() - contents.keys():
                del container[key]
            container.update(contents)
