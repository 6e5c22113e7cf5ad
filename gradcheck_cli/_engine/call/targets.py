"""What a check looks at: the whole case, or one hand-written call on the inputs that it really received."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace

from ..trace.dependence import sources_of
from ..trace.facts import Call
from ..util.precision import is_floating
from .constraints import input_bit
from .repeatable import RepeatableCall
from .traced_run import TracedRun


@dataclass(frozen=True)
class CallUsage:
    """What the program around a call shows of how it is used."""

    unused: frozenset[int] = frozenset()  # the outputs that it sends no gradient
    zeroed: frozenset[int] = frozenset()  # those that it sends only zeros
    # For each input that is a symmetric matrix: whether the program keeps it so, if that can be told.
    symmetry: Mapping[int, bool | None] = field(default_factory=dict)
    computed: frozenset[int] = frozenset()  # the inputs that it computes, and so may keep on some constraint
    sources: Mapping[int, str] = field(default_factory=dict)  # by input, the input of the case that it is


@dataclass(frozen=True, eq=False)
class Target:
    run: TracedRun
    call: Call | None = None
    usage: CallUsage = field(default_factory=CallUsage)

    @property
    def name(self) -> str:
        return self.call.name if self.call else "the function"

    @property
    def names(self) -> tuple[str, ...]:
        return self.call.names if self.call else ()

    @property
    def identity(self) -> Hashable:
        return self.call.callee.identity if self.call else None

    def with_subject(self, subject: RepeatableCall) -> "Target":
        """Return the target with another way to make its call, which gives the same outputs."""
        return replace(self, run=replace(self.run, subject=subject))


def whole_target(run: TracedRun) -> Target:
    """Return the target for a whole case. One that is nothing but a hand-written call is that call."""
    ops = [op for op in run.trace.ops if op.is_recorded]
    if len(ops) != 1 or len(run.calls) != 1 or ops[0].call is not run.calls[0] or run.trace.cuts:
        return Target(run)
    given = sum(map(input_bit, range(len(run.subject.inputs))))
    direct = sources_of(fact for fact in ops[0].operands if fact.provenance.name) == given
    returned = [output.fact for output in run.forward.outputs]
    floating = [fact for fact in ops[0].results if is_floating(fact.dtype)]
    return (
        Target(run, ops[0].call) if direct and returned == floating[: len(ops[0].call.output_numbers)] else Target(run)
    )
