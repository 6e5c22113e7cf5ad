"""The search for one edit that makes a gradient right, and for the statements to suspect if there is none."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from ..call.repeatable import OutOfTime, RepeatableCall
from ..numeric.ordinary import move_for, ordinary_point
from ..util.source import Site
from .borrowed import Borrowed
from .containment import LONGEST, Stopped, contained
from .edits import Edits
from .expectation import Expectation, other_shapes, with_other_numbers
from .files import Edit
from .functions import count_calls, functions_of, lines_run
from .influence import linearise
from .statements import Statement, statements_of
from .suspects import Suspect, solved_suspects
from .terms import missing_terms

T = TypeVar("T")

MAX_CONFIRMED = 4  # statements. More of them only mean that a sign or a factor can go anywhere
MAX_SUSPECTS = 3
MAX_TERMS = 200  # runs that are kept for the terms that were solved for, whatever is left of the budget
SLOWER, LEAST_SECONDS = 20, 0.2  # an edit that makes a call this much slower is given up on
# The search's work is counted in calls of Python's and C's functions, and never timed.
BUDGET = 8_000_000
CALLS_TO_COMPILE, CALLS_PER_ELEMENT = 400, 0.03  # what a candidate costs beside its calls
AFTERWARDS = 0.08  # of the budget, to look for other statements once one is mended


class Candidate(NamedTuple):
    statement: Statement
    edit: Edit
    adds_code: bool

    @property
    def site(self) -> Site:
        function = self.statement.function
        return Site(function.file.path, function.file.line_of(self.edit), function.code.co_name)

    def applied(self) -> contextlib.AbstractContextManager[None]:
        return self.statement.function.edited(self.edit)


@dataclass
class Repair:
    # The edits that are right on other values too, the best first, each with how many other shapes it held on.
    mends: list[tuple[Candidate, int]] = field(default_factory=list)
    shapes: int = 0  # the number of other shapes that were tried
    suspects: list[Suspect] = field(default_factory=list)
    is_complete: bool = True  # the budget did not run out


@dataclass(frozen=True)
class Question:
    subject: RepeatableCall  # in the dtype to measure in
    dtype: torch.dtype  # the narrowest that it computes in as the user runs it
    rng: np.random.Generator
    lines: Collection[Site] = ()  # the only ones to edit. Without any, it is backward's and what forward saves
    may_try: Callable[[int], bool] = lambda number: True  # hears of each candidate before it runs


def find_repair(question: Question) -> Repair:
    """Run the code with one edit after another. It changes and runs the user's code, so it needs a process apart."""
    if (expectation := Expectation.of(question.subject, question.dtype, question.rng)) is None:
        return Repair()
    search = _Search(question, expectation)
    with contextlib.suppress(OutOfTime):
        search.run()
    return search.repair


class _Search:
    def __init__(self, question: Question, expectation: Expectation) -> None:
        self._question, self._expectation = question, expectation
        self._gradient, self._lines = expectation.gradient(), set[tuple[str, int]]()
        self._wrong = expectation.wrong_inputs(self._gradient)
        elements = sum(tensor.numel() for tensor in (*expectation.function.inputs, *expectation.function.outputs))
        began = time.process_time()
        self._affordable = BUDGET / (count_calls(expectation.is_met) + CALLS_TO_COMPILE + CALLS_PER_ELEMENT * elements)
        self._patience = max(LEAST_SECONDS, SLOWER * (time.process_time() - began))
        self._tried, self._budget = 0, self._affordable
        self.repair = Repair()

    def run(self) -> None:
        if not self._wrong:
            return
        if self._gradient is not None and any(map(self._expectation.is_flat, self._wrong)):
            return  # a gradient that is there on purpose, as a quantiser's is. An edit that zeroes it is no mend
        function = self._expectation.function
        functions = functions_of(function.subject, function.upstream_tensors(self._expectation.upstream))
        self._lines = lines_run(self._expectation.gradient)
        borrowed = Borrowed.of(functions)
        statements = (statement for one in functions for statement in statements_of(one))
        edits = {statement: Edits(statement, borrowed) for statement in statements if self._may_edit(statement)}
        ranks = {statement: self._rank(statement, its) for statement, its in edits.items()}
        likely = sorted(
            (one for one in edits if ranks[one] is not None), key=lambda one: (ranks[one], one.only_hands_on)
        )
        self.repair.suspects = _suspects(likely, ranks)
        unlikely = [one for one in edits if ranks[one] is None]
        stages: list[Callable[[], None]] = [
            lambda: self._try_all(likely, edits, adds_code=False),
            lambda: self._try_all(likely, edits, adds_code=True),
            lambda: self._try_solving(likely, borrowed),
            lambda: self._try_all(unlikely, edits, adds_code=False),
            lambda: self._try_all(unlikely, edits, adds_code=True),
        ]
        for stage in stages:
            stage()
            self.repair.mends.sort(key=lambda mend: -mend[1])
            if any(held == self.repair.shapes for _, held in self.repair.mends):
                return

    def _try_solving(self, statements: Sequence[Statement], borrowed: Borrowed) -> None:
        """Try the terms and factors that would close the gap, and failing those solve for the suspects' values."""
        linearised = self._guarded(lambda: linearise(self._expectation, statements, self._question.rng))
        if linearised is None:
            return
        self._try_terms(self._guarded(lambda: missing_terms(linearised, borrowed)) or [])
        freedom = sum(self._expectation.function.inputs[index].numel() for index in self._wrong)
        solved = itertools.islice(solved_suspects(linearised, freedom, self._is_right_within), MAX_SUSPECTS)
        self.repair.suspects = self._guarded(lambda: list(solved)) or self.repair.suspects

    def _try_terms(self, terms: Sequence[tuple[Statement, Edit]]) -> None:
        self._budget = max(self._budget, self._tried + MAX_TERMS)
        for statement in list(dict.fromkeys(statement for statement, _ in terms))[:MAX_CONFIRMED]:
            self._try_statement(Candidate(statement, edit, True) for other, edit in terms if other is statement)

    def _is_right_within(self, change: contextlib.AbstractContextManager[None]) -> bool:
        with change:
            return self._expectation.is_met()

    def _may_edit(self, statement: Statement) -> bool:
        if not (lines := self._question.lines):
            return statement.function.in_backward or statement.saves
        return any(site.file == statement.function.file.path and site.line in statement.lines for site in lines)

    def _rank(self, statement: Statement, edits: Edits) -> tuple[int, int] | None:
        """Count the wrong gradients that a statement does not reach, and the right ones that it does.

        None if it reaches no wrong one. One that cannot be disturbed comes after those that reach just the wrong ones.
        """
        if self._gradient is None or (edit := edits.disturbance()) is None:
            return 0, 1
        if (changed := self._under(Candidate(statement, edit, False), self._expectation.gradient)) is None:
            return 0, 1
        spans = self._expectation.function.spans
        reached = {
            i for i in self._expectation.slopes if not np.array_equal(changed[spans[i]], self._gradient[spans[i]])
        }
        return (len(self._wrong - reached), 2 * len(reached - self._wrong)) if reached & self._wrong else None

    def _try_all(self, statements: Sequence[Statement], edits: dict[Statement, Edits], *, adds_code: bool) -> None:
        for statement in statements:
            if len(self.repair.mends) >= MAX_CONFIRMED:
                break
            its = edits[statement].with_more_code() if adds_code else edits[statement].without_more_code()
            self._try_statement(Candidate(statement, edit, adds_code) for edit in dict.fromkeys(its))

    def _try_statement(self, candidates: Iterator[Candidate]) -> None:
        """Keep the edit of one statement that holds on the most shapes."""
        best: tuple[Candidate, int] | None = None
        for candidate in candidates:
            if self._tried >= self._budget:
                self.repair.is_complete = False
                break
            if self._under(candidate, self._expectation.is_met, self._patience) and self._is_confirmed(candidate):
                held = sum(bool(self._under(candidate, other.is_met)) for other in self._on_other_shapes)
                best = max(filter(None, [best, (candidate, held)]), key=lambda mend: mend[1])
                if held == self.repair.shapes:
                    self._budget = min(self._budget, self._tried + AFTERWARDS * self._affordable)
                    break
        if best:
            self.repair.mends.append(best)

    def _is_confirmed(self, candidate: Candidate) -> bool:
        return bool(self._under(candidate, self._is_right_on_other_values)) and not self._goes_around(candidate)

    def _goes_around(self, candidate: Candidate) -> bool:
        """Tell whether the edit only takes another path, and leaves out a line that ran before."""
        now = self._under(candidate, functools.partial(lines_run, self._expectation.gradient)) or set()
        statement, edit = candidate.statement, candidate.edit
        file, last = statement.function.file, statement.lines.stop - 1
        if file.text.count("\n", edit.start, edit.end) != edit.text.count("\n"):  # the lines below it have moved
            last = statement.function.node.end_lineno or last
        own = {(file.path, line) for line in range(statement.lines.start, last + 1)}
        return self._gradient is not None and bool(self._lines - now - own)

    def _is_right_on_other_values(self) -> bool:
        return all(other.is_met() for other in self._on_other_values)

    @functools.cached_property
    def _on_other_values(self) -> list[Expectation]:
        """Slopes do not depend on backward, so it does not matter that an edit is in place when they are measured."""
        subject, dtype, rng = self._question.subject, self._question.dtype, self._question.rng
        calls = [subject, ordinary_point(subject, rng, 4 * move_for(torch.float32), (), subject.symmetric)]
        calls += filter(None, [with_other_numbers(subject)])
        return list(filter(None, (Expectation.of(call, dtype, rng) for call in calls)))

    @functools.cached_property
    def _on_other_shapes(self) -> list[Expectation]:
        """Leave out the shapes on which the code does not run as it stands: it was not written for them."""
        question = self._question
        others = (Expectation.of(call, question.dtype, question.rng) for call in other_shapes(question.subject))
        usable = [other for other in others if other and other.gradient() is not None]
        self.repair.shapes = len(usable)
        return usable

    def _under(self, candidate: Candidate, work: Callable[[], T], seconds: float = LONGEST) -> T | None:
        """Return what the work gives with the edit in place, or None if the edit does not compile or may not run."""
        with contextlib.suppress(SyntaxError, ValueError), candidate.applied():
            return self._guarded(work, seconds)
        return None

    def _guarded(self, work: Callable[[], T], seconds: float = LONGEST) -> T | None:
        """Return what the work gives, or None if it was stopped or has crashed an earlier process."""
        self._tried += 1
        with contextlib.suppress(Stopped), contained(seconds), np.errstate(all="ignore"):
            return work() if self._question.may_try(self._tried) else None
        return None


def _suspects(statements: Sequence[Statement], ranks: dict[Statement, tuple[int, int] | None]) -> list[Suspect]:
    """Return the statements that every wrong gradient depends on and no right one, if they are few."""
    exact = [Suspect(one.site) for one in statements if ranks[one] == (0, 0)]
    return exact if len(exact) <= MAX_SUSPECTS else []
