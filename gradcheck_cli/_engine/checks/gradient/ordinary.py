"""Judging an ordinary point as well as the given one, at which a wrong backward may happen to be right."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import numpy as np

from ...call.assumptions import Assumption, Basis, assumptions_of, constraints_of, twin_of
from ...call.repeatable import RepeatableCall
from ...call.targets import Target
from ...messages.assumptions import declarations_for, needs_declaring
from ...messages.gradient import hidden_at_the_given_point
from ...numeric.decision import Budget
from ...numeric.ordinary import move_for, ordinary_point
from ..protocol import Context, Fault, Found, Inconclusive

SHORTER_MOVES = (1.0, 2.0**-3, 2.0**-6)  # for a point near the edge of the domain, such as a nearly singular matrix

# Gives the faults at a point, and none if it is sound there or cannot be measured. None if it is outside the domain.
FaultsAt = Callable[[RepeatableCall], Sequence[Fault] | None]


def at_an_ordinary_point(
    target: Target,
    context: Context,
    faults_at: FaultsAt,
    shown: Sequence[Assumption] | None = None,
    on_any_rank: Callable[[bool], bool] = bool,
) -> Found | Inconclusive | None:
    """Look for a fault that the given point hides. One that needs an input off its apparent constraint is a doubt."""
    if context.budget is Budget.QUICK or not on_any_rank(len(target.usage.computed) < len(target.run.subject.inputs)):
        return None
    if shown is None:
        shown = [one for one in assumptions_of(target, context.assume) if one.basis is not Basis.VALUES]
    if not (faults := _faults_within(target, context, faults_at, shown)):
        return None
    known = {one.index for one in shown if one.kind in ("symmetric", "constrained")} | target.usage.computed
    guesses = [one for one in constraints_of(target) if one.index not in known]
    if on_any_rank(bool(guesses)) and not (faults := _faults_within(target, context, faults_at, [*shown, *guesses])):
        guesses = _fewest(
            guesses, lambda some: not _faults_within(target, context, faults_at, [*shown, *some]), on_any_rank
        )
        return Inconclusive(needs_declaring(target, guesses), assume=declarations_for(target, guesses))
    return Found(tuple(map(_noted, faults)))


def _faults_within(
    target: Target, context: Context, faults_at: FaultsAt, assumptions: Collection[Assumption]
) -> Sequence[Fault]:
    """Return the faults at one ordinary point, if there are some at a second too. Noise seldom strikes twice."""
    if any(one.index is None for one in assumptions):  # which inputs make up the symmetric matrix is not known
        return ()
    faults = _faults_at_a_point(target, faults_at, assumptions, context.rng("ordinary point"))
    return faults if faults and _faults_at_a_point(target, faults_at, assumptions, context.rng("another")) else ()


def _faults_at_a_point(
    target: Target, faults_at: FaultsAt, assumptions: Collection[Assumption], rng: np.random.Generator
) -> Sequence[Fault]:
    def indices(*kinds: str) -> set[int]:
        return {one.index for one in assumptions if one.kind in kinds and one.index is not None}

    subject = target.run.subject
    twins = {twin for index in indices("equal") if (twin := twin_of(subject, index)) is not None}
    staying = target.usage.computed | indices("constrained", "equal") | twins
    for shorter in SHORTER_MOVES:
        share = shorter * move_for(target.run.lowest_precision)
        if (faults := faults_at(ordinary_point(subject, rng, share, staying, indices("symmetric")))) is not None:
            return faults
    return ()


def _fewest(
    guesses: list[Assumption], suffice: Callable[[list[Assumption]], bool], on_any_rank: Callable[[bool], bool]
) -> list[Assumption]:
    """Return the one guess that is enough, if there is one, so that the user declares no more than is needed."""
    place = 0
    while on_any_rank(len(guesses) > max(1, place)):
        if suffice(guesses[place : place + 1]):
            return guesses[place : place + 1]
        place += 1
    return guesses


def _noted(fault: Fault) -> Fault:
    """Say where the fault shows. The program's own graph was not at that point, and cannot excuse it."""
    explain = fault.explain or (lambda: fault.finding)
    finding = hidden_at_the_given_point(fault.finding)
    return replace(fault, finding=finding, explain=lambda: hidden_at_the_given_point(explain()), wrong_input=None)
