"""What a check is given, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from ..._model.records import Comparison, Finding
from ..call.hold import Constant
from ..call.repeatable import RepeatableCall
from ..call.targets import Calls, Target
from ..explain.protocol import Remedy
from ..messages.trials import Trial
from ..util.randomness import probe_generator


@dataclass(frozen=True)
class Fault:
    """What detection alone shows. The costly part waits in `explain`, for the faults that are reported."""

    finding: Finding
    explain: Callable[[], Finding] | None = None  # keeps the code, the severity and the names
    hold: tuple[Constant, ...] = ()  # what to keep constant, to check the rest around it
    aspect: str = ""  # tells it from another fault of the same code on the same line

    @property
    def site(self) -> tuple[str, int] | None:
        return next(((place.file, place.line) for place in self.finding.locations), None)

    @property
    def key(self) -> tuple[Any, ...]:
        """Equal for the same fault seen twice."""
        return self.finding.code, self.finding.names[:1], self.site, self.aspect


@dataclass(frozen=True)
class Passed:
    dtype: str | None = None
    sensitivity: float | None = None
    notes: tuple[str, ...] = ()
    comparisons: tuple[Comparison, ...] = ()


@dataclass(frozen=True)
class Skipped:
    reason: str
    notes: tuple[str, ...] = ()  # where the user would otherwise take it for checked


@dataclass(frozen=True)
class Inconclusive:
    reason: str  # and what to change


@dataclass(frozen=True)
class Found:
    faults: tuple[Fault, ...]
    otherwise: Passed = Passed()  # how the check stands if they are all warnings

    @classmethod
    def of(cls, *findings: Finding) -> "Found":
        return cls(tuple(map(Fault, findings)))


CheckResult = Passed | Skipped | Inconclusive | Found


def _no_trial(target: Target, finding: Finding, remedy: Remedy) -> Trial:
    return Trial(None, False)


@dataclass(frozen=True)
class Context:
    whole: Target
    calls: Calls
    seed: int
    order: int = 1
    reference: Callable[..., Any] | None = None
    on_cpu: RepeatableCall | None = None  # the same case, when it runs on another device
    device: str = "cpu"
    compile: str | None = None  # the backend to compare with eager mode
    # The runner fills in the rest.
    holds: frozenset[Constant] = frozenset()
    earlier: tuple[tuple[Target, str], ...] = ()  # each error so far, waived or not: its part and its code
    on_calls: tuple[tuple[Target, CheckResult], ...] = ()  # how this check ended on the calls
    has_failed: bool = False  # whether one of them failed it
    trial: Callable[[Target, Finding, Remedy], Trial] = _no_trial  # applies a remedy for a finding, and checks again
    cache: dict[Any, Any] = field(default_factory=dict)

    def rng(self, purpose: str) -> np.random.Generator:
        return probe_generator(self.seed, purpose)

    def has_drawn(self, target: Target, *codes: str) -> bool:
        return any(other is target and code in codes for other, code in self.earlier)


@dataclass(frozen=True)
class CheckSpec:
    name: str
    run: Callable[[Target, Context], CheckResult]
    on: Literal["whole", "calls", "both"]
    live: bool = False  # it is safe inside a running program
    foundation: bool = False  # a part that fails it leaves later checks nothing to measure
    survives_waiver: bool = False  # they can still measure if the fault of such a check is waived
    needs: tuple[str, ...] = ()  # the checks whose faults it would only find again
    applies: Callable[[Context], bool] = lambda context: True  # if not, the report leaves it out
