"""The first law of a verdict: a guess never gives a pass.

A derivative is judged with no assumption first, then within those that are declared or shown, and last within those
that its values only suggest. The last can turn a failure into a doubt, and into nothing better.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, Protocol, TypeVar

from ..._model.records import Verdict
from ..call.assumptions import Assumption, Basis, assumptions_of, restricted, unassuming
from ..call.targets import Target
from ..messages.assumptions import declarations_for, needs_declaring, relies_on
from ..numeric.decision import Budget
from .protocol import Context, Inconclusive


class _Judged(Protocol):
    @property
    def verdict(self) -> Verdict: ...


Judged = TypeVar("Judged", bound=_Judged)


@dataclass(frozen=True)
class Assumed(Generic[Judged]):
    """How a derivative was judged, and within which assumptions."""

    target: Target  # within those that are declared or shown, if it needed them
    judged: Judged  # of that target
    unassumed: Judged
    relied_on: Sequence[Assumption] = ()
    guesses: Sequence[Assumption] = ()  # within which it would not fail

    def notes(self) -> tuple[str, ...]:
        return tuple(relies_on(self.target, self.relied_on))

    def doubt(self) -> Inconclusive | None:
        if not self.guesses:
            return None
        return Inconclusive(
            needs_declaring(self.target, self.guesses), assume=declarations_for(self.target, self.guesses)
        )


def judge_assuming(
    target: Target,
    context: Context,
    measure: Callable[[Target], Judged],
    find: Callable[[Target, Sequence[str]], list[Assumption]] = assumptions_of,
) -> Assumed[Judged]:
    """Measure the target within ever more assumptions, until it passes."""
    plain = unassuming(target)
    first = measure(plain)
    if first.verdict == "pass":
        return Assumed(plain, first, first)
    assumptions, rng = find(target, context.assume), context.rng("assumptions")
    shown = [one for one in assumptions if one.basis is not Basis.VALUES and one.kind != "constrained"]
    assumed = Assumed(plain, first, first)
    if shown and (within := restricted(plain, shown, rng)) is not None:
        assumed = Assumed(within, measure(within), first, shown)
    if assumed.judged.verdict == "pass" or context.budget is Budget.QUICK:
        return assumed
    for guesses in _sets_of([one for one in assumptions if one.basis is Basis.VALUES]):
        if (within := restricted(plain, [*shown, *guesses], rng)) is None:
            continue
        if measure(within).verdict not in ("fail", assumed.judged.verdict):
            return replace(assumed, guesses=guesses)
    return assumed


def _sets_of(guesses: Sequence[Assumption]) -> list[list[Assumption]]:
    """Return the guesses of each kind, and then all of them, so that the user is asked to declare as few as will do."""
    by_kind = [[one for one in guesses if one.kind == kind] for kind in dict.fromkeys(one.kind for one in guesses)]
    return [*by_kind, list(guesses)] if len(by_kind) > 1 else by_kind
