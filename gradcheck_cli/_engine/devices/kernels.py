"""What is recorded of the launches of Triton and CUDA kernels and of calls of C++, and the conditions for them."""

import contextlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch

from ..util.source import Label, Site

FILLER = 3.0  # stands in for undefined values: it is neutral to no sum, product or maximum, and overflows nothing

Verb = Literal["loads", "stores", "atomically updates"]
HazardKind = Literal[
    "stray",  # an access outside its storage
    "past an array",  # an index beyond the size that its type has
    "freed",  # an access to a tensor that is gone
    "wrong space",  # the host's memory in a kernel, or the device's on the host
    "race",
    "lockstep",  # a race that cannot happen while the lanes of a warp move in step
    "skipped barrier",
    "other barrier",
    "absent lane",  # a warp's operation names a lane that never comes to it
    "misaligned",
    "trap",  # a failed assert, or a division by zero
    "wrong type",  # of a tensor whose typed pointer is asked for
]


class Access(NamedTuple):
    verb: Verb
    site: Site | None
    program: tuple[int, ...]  # or CUDA's block, or the index of a parallel loop
    thread: tuple[int, ...] = ()  # in CUDA's block
    caller: Site | None = None  # of the function that `site` is in


class Hazard(NamedTuple):
    """What a kernel must not do. Where that takes two, `other` is what the second one does."""

    kind: HazardKind
    access: Access
    argument: str | None  # None if the address lies near no argument
    element: str
    extent: range = range(0)  # of the storage, counted from the argument's pointer
    other: Access | None = None
    cast: Label | None = None  # a line that reads floats as integers, which may be why an index is wild


class UninitialisedRead(NamedTuple):
    """A buffer with elements that nothing had written when a kernel loaded them, or when it ended."""

    argument: str
    element: str
    elements: int
    made: Site | None
    access: Access | None  # the load, if there was one


class NonFinite(NamedTuple):
    access: Access
    element: str
    value: float


class Rejection(NamedTuple):
    """Why the compiler or the GPU would refuse a launch."""

    reason: str
    site: Site
    is_tolerated: bool = False  # autotune passes over a config that fails in this way


class Tuning(NamedTuple):
    site: Site  # of the decorator
    config: str
    choices: int  # the configs that differ in their arguments


@dataclass(eq=False)
class KernelLaunch:
    """All the launches of one specialisation of a kernel, in one pass."""

    kernel: str
    site: Site | None
    in_backward: bool
    tuning: Tuning | None = None
    compile: Callable[[bool], Rejection | None] = lambda _: None  # to machine code, or through the front end alone
    language: Literal["Triton", "CUDA", "C++"] = "Triton"
    block: tuple[int, ...] = ()  # CUDA's threads in each dimension
    hazards: dict[Hashable, Hazard] = field(default_factory=dict)
    stores: dict[Site, str] = field(default_factory=dict)  # of floats: the argument that each line writes
    masked: dict[Site, tuple[str, Access]] = field(default_factory=dict)  # loads that left lanes undefined
    narrowings: dict[torch.dtype, Site | None] = field(default_factory=dict)  # what floats were first rounded to, where
    draws: bool = False  # random numbers

    @property
    def is_native(self) -> bool:
        return self.language != "Triton"


class Rejected(RuntimeError):
    """A kernel does not compile, or a GPU would refuse its launch."""

    def __init__(self, launch: KernelLaunch, rejection: Rejection) -> None:
        super().__init__(f"{launch.kernel} is refused: {rejection.reason}")
        self.launch, self.rejection = launch, rejection


class Stopped(RuntimeError):
    """A kernel or a C++ function did something after which it could not go on."""

    def __init__(self, launch: KernelLaunch, hazard: Hazard) -> None:
        site = hazard.access.site
        place = f" at {site.file}:{site.line}" if site else ""
        super().__init__(f"{launch.kernel} was stopped{place} ({hazard.kind}: {hazard.element})")
        self.launch, self.hazard = launch, hazard


@dataclass(frozen=True)
class Conditions:
    """What a check varies about the launches.

    The defaults are those of a GPU on which autotune has settled on each kernel's first config.
    """

    choice: tuple[Site, int] | None = None  # an autotuned kernel, and the config that wins there
    tuned: Site | None = None  # the autotuned kernel that has yet to make its trial runs
    filled_lanes: frozenset[Site] = frozenset()  # the loads whose undefined lanes hold FILLER and not 0
    filled_buffers: frozenset[Hashable] = frozenset()  # the keys of `KernelLog.blanks` that hold FILLER
    marked: Site | None = None  # the store that writes NaN, to show where its values go
    spares_forward: bool = False  # that store is marked in backward alone, though forward may run its line too


@dataclass(eq=False)
class KernelLog:
    conditions: Conditions = Conditions()
    is_exact: bool = False  # the case was widened, so kernels compute in float64 whatever dtype they ask for
    watches: bool = False  # if not, nothing is recorded, and only bounds are checked
    in_backward: bool = False
    launches: dict[Hashable, KernelLaunch] = field(default_factory=dict)
    blanks: dict[Hashable, tuple[KernelLaunch, UninitialisedRead]] = field(default_factory=dict)
    nonfinite: tuple[KernelLaunch, NonFinite] | None = None  # the first NaN stored, or failing that the last infinity
    tuned: set[Hashable] = field(default_factory=set)  # the keys whose trial runs have been made
    notes: set[str] = field(default_factory=set)  # on what could not be watched
    at_end: Callable[[], None] = lambda: None  # adds what only shows once all launches are over

    @property
    def marked(self) -> Site | None:
        return self.conditions.marked if self.in_backward or not self.conditions.spares_forward else None

    def dtypes(self, *, backward: bool = True) -> set[torch.dtype]:
        """Return the dtypes that the kernels rounded values to, in forward or in both passes."""
        launches = (launch for launch in self.launches.values() if backward or not launch.in_backward)
        return {dtype for launch in launches for dtype in launch.narrowings}


_logs = [KernelLog()]
_launches = 0
cuda_launches: Counter[str] = Counter()  # by the kernel's name, whether or not a log watches


def count_launch() -> None:
    global _launches
    _launches += 1


def launch_count() -> int:
    """Return the number of Triton kernels that this process has launched on the simulated device."""
    return _launches


def current() -> KernelLog:
    return _logs[-1]


@contextlib.contextmanager
def keeping(kernel_log: KernelLog) -> Iterator[KernelLog]:
    """Record the launches of a block in that log."""
    _logs.append(kernel_log)
    try:
        yield kernel_log
    finally:
        try:
            kernel_log.at_end()
        finally:
            _logs.remove(kernel_log)
