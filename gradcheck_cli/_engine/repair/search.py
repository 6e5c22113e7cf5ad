"""The search for one edit that makes a gradient right, and for the statements to suspect if there is none."""

import contextlib
import functools
import itertools
from collections.abc import Sequence

import numpy as np

from ..._model.frames import Owner, owner_of
from ..call.repeatable import OutOfTime
from .attempts import Attempts, Candidate, Question, Repair
from .borrowed import Borrowed
from .edits import Edits
from .expectation import Expectation
from .functions import functions_of
from .influence import linearise
from .products import missing_terms
from .statements import Statement, statements_of
from .suspects import Suspect, solved_suspects

MAX_SUSPECTS = 3
LIBRARY_SHARE = 0.125  # of the budget, where all the code is an installed package's, which its user does not edit
MAX_TERMS = 200  # runs for the terms that were solved for


def mend_gradient(question: Question) -> Repair:
    """Edit the question's lines, or without any what backward runs and what forward saves."""
    goal_of = functools.partial(Expectation.of, dtype=question.dtype, rng=question.rng)
    if (expectation := goal_of(question.subject)) is None:
        return Repair()
    attempts = Attempts(question, expectation, goal_of)
    try:
        _Search(question, expectation, attempts).run()
    except OutOfTime:
        attempts.repair.is_late = True
    return attempts.repair


class _Search:
    def __init__(self, question: Question, expectation: Expectation, attempts: Attempts) -> None:
        self._question, self._expectation, self._attempts = question, expectation, attempts
        self._gradient = expectation.gradient()
        self._wrong = expectation.wrong_inputs(self._gradient)

    def run(self) -> None:
        if not self._wrong:
            return
        if self._gradient is not None and any(map(self._expectation.is_flat, self._wrong)):
            return  # a gradient that is there on purpose, as a quantiser's is. An edit that zeroes it is no mend
        function, attempts = self._expectation.function, self._attempts
        functions = functions_of(function.subject, function.upstream_tensors(self._expectation.upstream))
        borrowed = Borrowed.of(functions)
        statements = (statement for one in functions for statement in statements_of(one))
        edits = {statement: Edits(statement, borrowed) for statement in statements if self._may_edit(statement)}
        is_the_users = any(owner_of(one.site.file) is Owner.USER for one in edits)
        if not is_the_users:
            attempts.scale(LIBRARY_SHARE)
        ranks = {statement: self._rank(statement, its) for statement, its in edits.items()}
        likely = [one for one in edits if ranks[one] is not None]
        likely.sort(key=lambda one: (owner_of(one.site.file) is not Owner.USER, ranks[one], one.only_hands_on))
        # Every wrong gradient depends on these, and no right one does.
        exact = [Suspect(one.site) for one in likely if ranks[one] == (0, 0)]
        attempts.repair.suspects = exact if len(exact) <= MAX_SUSPECTS else []
        attempts.try_edits(likely, edits)
        if not attempts.repair.is_found:
            self._try_solving(likely, borrowed, seeks_terms=is_the_users)
        attempts.try_edits([one for one in edits if ranks[one] is None], edits)

    def _may_edit(self, statement: Statement) -> bool:
        if not (lines := self._question.lines):
            return statement.function.in_backward or statement.saves
        return any(map(statement.is_at, lines))

    def _rank(self, statement: Statement, edits: Edits) -> tuple[int, int] | None:
        """Count the wrong gradients that a statement does not reach, and the right ones that it does.

        None if it reaches no wrong one. One that cannot be disturbed comes after those that reach just the wrong ones.
        """
        if self._gradient is None or (edit := edits.disturbance()) is None:
            return 0, 1
        if (changed := self._attempts.under(Candidate(statement, edit, False), self._expectation.gradient)) is None:
            return 0, 1
        spans = self._expectation.function.spans
        reached = {
            i for i in self._expectation.slopes if not np.array_equal(changed[spans[i]], self._gradient[spans[i]])
        }
        return (len(self._wrong - reached), 2 * len(reached - self._wrong)) if reached & self._wrong else None

    def _try_solving(self, statements: Sequence[Statement], borrowed: Borrowed, *, seeks_terms: bool) -> None:
        """Try the terms and factors that would close the gap, and solve for the suspects' values."""
        attempts = self._attempts
        linearised = attempts.guarded(lambda: linearise(self._expectation, statements, self._question.rng))
        if linearised is None:
            return
        terms = (attempts.guarded(lambda: missing_terms(linearised, borrowed)) if seeks_terms else None) or []
        attempts.allow(MAX_TERMS)
        for statement in dict.fromkeys(statement for statement, _ in terms):
            attempts.try_statement(Candidate(statement, edit, True) for other, edit in terms if other is statement)
        freedom = sum(self._expectation.function.inputs[index].numel() for index in self._wrong)
        solved = itertools.islice(solved_suspects(linearised, freedom, self._is_right_within), MAX_SUSPECTS)
        attempts.repair.suspects = attempts.guarded(lambda: list(solved)) or attempts.repair.suspects

    def _is_right_within(self, change: contextlib.AbstractContextManager[None]) -> bool:
        with change:
            return self._expectation.is_met()
