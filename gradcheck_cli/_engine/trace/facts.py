"""What a trace knows about tensors, ops and hand-written calls.

A `TensorInfo` sums up its tensor's past and points at no earlier op, so a long run builds no chain of them.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..util.precision import is_floating
from ..util.source import Site

UPSTREAM_BIT = 1  # among a lineage's sources
OPTIMISER_STEP = "the optimiser step"  # the name of the one op that a whole step is traced as
FUNCTION = "apply"  # the name of every hand-written Function as an op, so that none is taken for one of torch's


class CutCause(NamedTuple):
    """How a cut came about, beyond the name of its op."""

    no_grad: bool = False
    switch: Site | None = None  # the line that last switched gradients off
    by_design: bool = False  # torch's own code made it
    in_library: Site | None = None  # the line of an installed package that made it
    via: str = ""  # the function of torch's that the user's line called
    made_from: tuple[int, ...] = ()  # the serials of the tensors that a detached one was computed from
    taken_from: int = -1  # the serial of its op's first operand
    has_rsample: bool = False  # it is the `sample` of a distribution that has one
    discrete: bool = False  # its result is integers or booleans
    function: "Callee | None" = None  # the Function that used tensors which were not its own arguments
    in_container: bool = False  # it got them in a list or a dict


@dataclass(slots=True)
class CutUsage:
    """What has become of a cut's result since."""

    used: bool = False  # as an operand
    rejoined: bool = False  # as an operand beside a tensor of the graph
    straight_through: bool = False  # it was added to the tensor that it was computed from
    escape: str = ""  # the op by which it left torch
    compared: bool = False  # with a tensor of the graph, by a sum or a loss function
    fed: bool = False  # into a layer that is in the graph
    scored: bool = False  # a log-probability was taken of it


@dataclass(frozen=True, eq=False, slots=True)
class Cut:
    """An op that took a value out of the graph."""

    op: str
    site: Site | None
    serial: int  # of its op
    round: int  # the number of backward passes before it
    sources: int
    cause: CutCause
    usage: CutUsage = field(default_factory=CutUsage)


class Attribute(NamedTuple):
    name: str
    site: Site | None  # of the assignment


class Provenance(NamedTuple):
    """How a tensor came to be."""

    site: Site | None = None  # the line that made it
    root: Site | None = None  # the line that gave it its dtype and device
    name: str | None = None  # of an input
    blank: bool = False  # its memory came from `empty`
    squeezed: bool = False  # it has no dimensions only because `squeeze` met a single element
    inference: Site | None = None  # the line that made its memory under inference_mode
    attribute: "Attribute | None" = None  # where a module stored such a tensor
    is_traced: bool = False  # a traced op made it, though perhaps on no line of the user's


class Lineage(NamedTuple):
    """How a tensor's value depends on the inputs."""

    sources: int = 0  # one bit for each input that it depends on
    cuts: tuple[Cut, ...] = ()  # between those inputs and it
    declared: bool = False  # an op says that it is not differentiable
    ended: Cut | None = None  # the comparison, argmax or cast to integers that its dependence on the inputs ends in
    choices: tuple[Cut, ...] = ()  # every such op that its value depends on, even if it requires grad by another path


@dataclass(eq=False, slots=True)  # never changed, but a frozen one takes three times as long to make
class TensorInfo:
    """What is known of a tensor at one moment. A write to the tensor makes a new one."""

    serial: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    key: int  # of its storage
    provenance: Provenance
    lineage: Lineage

    def label(self, position: int) -> str:
        name = self.provenance.name
        return f"{name or 'operand'} {position + 1}" if name in (None, "parameter") else str(name)


class Callee(NamedTuple):
    """An autograd.Function or a custom op."""

    name: str
    fn: Callable[..., Any]
    identity: Hashable  # tells two of one name apart, and is the same for a class that each call defines afresh

    @property
    def cls(self) -> Any:
        """The Function's class, or None for a custom op."""
        return None if isinstance(self.identity, str) else getattr(self.fn, "__self__", None)


@dataclass(frozen=True, eq=False, slots=True)
class Call:
    """A call whose derivative somebody wrote by hand."""

    callee: Callee
    site: Site | None
    arguments: tuple[TensorInfo | None, ...]
    backward: Callable[..., Any] | None = None  # None if it is missing, or not in Python
    autocast: tuple[str, torch.dtype] | None = None  # the type of device and the dtype, if forward ran under autocast
    output_numbers: tuple[int | None, ...] = ()  # each floating output's place in the node
    kept: tuple[int, ...] = ()  # the storages of the tensors that are attributes of its ctx

    @property
    def name(self) -> str:
        return self.callee.name

    @property
    def fn(self) -> Callable[..., Any]:
        return self.callee.fn

    @property
    def names(self) -> tuple[str, ...]:
        """The names by which a waiver may refer to this call."""
        return tuple(dict.fromkeys((self.name, self.name.rpartition("::")[2])))


@dataclass(frozen=True, eq=False)
class Sample:
    """Copies of what a call received, to check it by itself."""

    call: Call
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    leaves: tuple[tuple[Tensor, Tensor], ...]  # each leaf among the arguments, and its copy
    upstream: tuple[Tensor | None, ...] = ()
    twice: bool = False  # its backward was itself recorded, to be differentiated
    spare: bool = False  # it is not to be checked itself, and only helps to judge other calls
    may_glance: bool = False  # only its values are new since a costly check
    turn: int = 0  # which call of its Function it is, if that is one that every rank samples
    # For each symmetric matrix, by its place among the tensors: whether the program keeps it so, if that can be told.
    symmetry: Mapping[int, bool | None] = field(default_factory=dict)
    computed: frozenset[int] = frozenset()  # the places of the tensors that are more than a leaf in another shape

    def without_history(self) -> "Sample":
        """Return the sample without the cuts behind its arguments, which refer to other code of the program's."""
        arguments = tuple(info and replace(info, lineage=Lineage(info.lineage.sources)) for info in self.call.arguments)
        return replace(self, call=replace(self.call, arguments=arguments))


class Phase(NamedTuple):
    in_backward: bool = False  # in a Function's backward
    in_function: bool = False  # in a Function's forward
    owner: Call | None = None  # the hand-written call whose forward or backward that is


@dataclass(eq=False, slots=True)  # never changed, like a TensorInfo
class Op:
    """One op, as the user's code called it."""

    name: str
    label: str  # for the reader
    site: Site | None
    serial: int
    phase: Phase
    operands: tuple[TensorInfo, ...]
    results: tuple[TensorInfo, ...] = ()
    call: Call | None = None
    writes: bool = False
    returning: tuple[Cut, ...] = ()  # the cuts behind the plain numbers that it was given
    callee: Callee | None = None  # of any Function or custom op, also where no gradient is recorded
    caller: Site | None = None  # for an optimiser's step, the line that called the function that it is in
    lost_eps: Site | None = None  # for a step on weights in whose dtype its eps is 0, where the optimiser is built

    @property
    def in_backward(self) -> bool:
        return self.phase.in_backward

    @property
    def in_function(self) -> bool:
        return self.phase.in_function

    @property
    def is_recorded(self) -> bool:
        """Whether it is autograd's to differentiate, and no part of a Function."""
        return not (self.phase.in_backward or self.phase.in_function)


@dataclass(frozen=True)
class Failure:
    """The op that raised."""

    op: Op
    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    error: BaseException


class Operand(NamedTuple):
    """The operand that an op is sensitive to, such as the divisor, at the element where a NaN began."""

    value: float
    largest: float  # magnitude in its tensor
    dtype: torch.dtype
    site: Site | None  # the line that made it
    per_result: int  # how many of its elements there are for each of the result's


@dataclass(frozen=True)
class NonFiniteOrigin:
    """Where a NaN or Inf began."""

    kind: str  # computed, backward, overflow (in backward, at or before the op), input, mask or uninitialised
    op: str  # its label
    site: Site | None
    value: str
    evidence: Mapping[str, Any]
    earlier: Site | None = None  # where the mask that it came from was made, or the optimiser whose eps is lost
    operand: "Operand | None" = None


def site_of(known: Op | Cut | NonFiniteOrigin | None) -> Site | None:
    return None if known is None else known.site


class Recent(dict[int, Any]):
    """A dictionary that forgets its oldest entries."""

    LIMIT = 8192

    def put(self, key: int, value: Any) -> None:
        self.put_all((key,), value)

    def put_all(self, keys: Iterable[int], value: Any) -> None:
        for key in keys:
            self.pop(key, None)
            self[key] = value
        if len(self) > self.LIMIT:
            for old in list(self)[: self.LIMIT // 2]:
                del self[old]


def is_foreign(info: TensorInfo) -> bool:
    """Whether it is a floating tensor that is no input and that no traced op made, as a compiled kernel's result is."""
    return is_floating(info.dtype) and info.provenance == Provenance()
