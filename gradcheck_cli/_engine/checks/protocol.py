"""What a check is given, and what it gives back."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from ..._model.records import Comparison, Finding, LayerGap
from ..call.hold import Constant
from ..call.isolating import Calls
from ..call.operators import OperatorCall
from ..call.repeatable import RepeatableCall
from ..call.targets import Target
from ..explain.protocol import Remedy
from ..messages.trials import Trial
from ..numeric.decision import Budget
from ..trace.facts import Call, Sample
from ..util.randomness import probe_generator


@dataclass(frozen=True)
class WrongInput:
    """The input whose gradient a call gets wrong, for the program around it to say whether that matters."""

    index: int
    name: str
    share: float  # of the error in that gradient
    only_here: bool  # it is right at nearby points
    could_cancel: Callable[[], bool]  # it is a linear map of the upstream gradient, as one half of a pair is


@dataclass(frozen=True)
class Fault:
    """What detection alone shows. The costly part waits in `explain`, for the faults that are reported."""

    finding: Finding
    explain: Callable[[], Finding] | None = None  # keeps the code, the severity and the names
    hold: tuple[Constant, ...] = ()  # what to keep constant, to check the rest around it
    aspect: str = ""  # tells it from another fault with the same key
    wrong_input: WrongInput | None = None
    doubt: str | None = None  # for a warning that leaves the check inconclusive unless it is waived


class Proviso(NamedTuple):
    """A fault that does not count for as long as the program sends these outputs no gradient."""

    outputs: tuple[int, ...]
    declarations: tuple[str, ...]  # that say so
    is_declared: bool
    fault: Fault


@dataclass(frozen=True)
class Passed:
    dtype: str | None = None
    sensitivity: float | None = None
    notes: tuple[str, ...] = ()
    comparisons: tuple[Comparison, ...] = ()
    gaps: tuple[LayerGap, ...] = ()
    has_assumed: bool = False  # it is right only within an assumption that is declared or shown
    proviso: Proviso | None = None


@dataclass(frozen=True)
class Skipped:
    reason: str
    notes: tuple[str, ...] = ()  # where the user would otherwise take it for checked


@dataclass(frozen=True)
class Inconclusive:
    reason: str  # and what to change
    functions: tuple[str, ...] = ()  # those that are in doubt, if the doubt is about nothing else
    assume: tuple[str, ...] = ()  # the declarations under which it would pass


@dataclass(frozen=True)
class Found:
    faults: tuple[Fault, ...]
    otherwise: Passed = Passed()  # how the check stands if they are all warnings

    @classmethod
    def of(cls, *findings: Finding) -> "Found":
        return cls(tuple(map(Fault, findings)))


CheckResult = Passed | Skipped | Inconclusive | Found
Check = Callable[[Target, "Context"], CheckResult]
# Gives a note if the program shows that a call's wrong gradient does no harm, as when its error cancels.
Excuse = Callable[[Target, Fault, "Context"], str | None]
Waive = Callable[[Finding], Finding]


@dataclass
class Memo:
    """What one check has worked out about a case, and another need not work out again."""

    operator_calls: list[OperatorCall] | None = None
    transformed: dict[Sample, Target | None] = field(default_factory=dict)  # the calls that have a jvp or a vmap rule
    wrong_alone: dict[Target, bool] = field(default_factory=dict)
    cancelling: dict[Hashable, Call] = field(default_factory=dict)  # the Functions whose errors cancel in the whole


@dataclass(frozen=True)
class Context:
    whole: Target
    calls: Calls
    seed: int
    order: int = 1
    assume: tuple[str, ...] = ()  # the user's declarations
    budget: Budget = Budget.FULL
    reference: Callable[..., Any] | None = None
    on_cpu: RepeatableCall | None = None  # the same case, when it runs on another device
    device: str = "cpu"
    compile: str | None = None  # the backend to compare with eager mode
    excuse: Excuse = lambda target, fault, context: None
    source: Literal["case", "program", "tests"] = "case"  # the last two make the whole a single call
    # The runner fills in the rest.
    holds: frozenset[Constant] = frozenset()
    earlier: tuple[tuple[Target, str], ...] = ()  # each error so far, waived or not: its target and its code
    on_calls: tuple[tuple[Target, CheckResult], ...] = ()  # how this check ended on the calls
    has_failed: bool = False  # whether one of them failed it
    trial: Callable[[Target, Finding, Remedy], Trial] = lambda target, finding, remedy: Trial(None, helps=True)
    memo: Memo = field(default_factory=Memo)

    def rng(self, purpose: str) -> np.random.Generator:
        return probe_generator(self.seed, purpose)

    def has_drawn(self, target: Target, *codes: str) -> bool:
        return any(other is target and code in codes for other, code in self.earlier)

    def about(self, whole: Target, change: Remedy = lambda subject: subject) -> "Context":
        """Return the same settings for another case. `change` has been done to it, and is done to its calls too."""
        return replace(self, whole=whole, calls=Calls(whole, self.seed, change), on_calls=(), memo=Memo())


@dataclass(frozen=True)
class CheckSpec:
    name: str
    run: Check
    on: Literal["whole", "both"]  # the whole case alone, or each hand-written call and then the whole
    foundation: bool = False  # a target that fails it leaves later checks nothing to measure
    survives_waiver: bool = False  # they can still measure if the fault of such a check is waived
    needs: tuple[str, ...] = ()  # the checks whose faults it would only find again
    applies: Callable[[Context], bool] = lambda context: True  # if not, the report leaves it out
