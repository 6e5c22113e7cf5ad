"""Running the code with one edit after another, within a budget, and confirming those that meet a goal."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
import torch

from ..._model.frames import Owner, owner_of
from ..call.repeatable import OutOfTime, RepeatableCall
from ..numeric.ordinary import move_for, ordinary_point
from ..util.source import Site
from .containment import LONGEST, Stopped, contained
from .edits import Edits
from .files import Edit
from .functions import Route, count_calls, route_of
from .statements import Statement
from .suspects import Suspect
from .variations import other_options, other_shapes

T = TypeVar("T")

MAX_CONFIRMED = 4  # statements. More of them only mean that a sign or a factor can go anywhere
SLOWER, LEAST_SECONDS = 20, 0.2  # an edit that makes a call this much slower is given up on
# The search's work is counted in calls of Python's and C's functions, and never timed.
BUDGET = 8_000_000
CALLS_TO_COMPILE, CALLS_PER_ELEMENT = 400, 0.03  # what a candidate costs beside its calls
AFTERWARDS = 0.05  # of the budget, to look for other statements once one is mended
BETTER = 0.25  # and to look for a better edit than one that holds on some variations only


class Goal(Protocol):
    """What a call has to give."""

    def is_met(self) -> bool:
        """Make the call as its code is now, and judge it."""

    def runs(self) -> bool:
        """Make the call as its code is now, and tell whether there is anything to judge."""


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
    # The edits that are right on other values too, the best first, each with how many variations it held on.
    mends: list[tuple[Candidate, int]] = field(default_factory=list)
    shapes: int = 0  # the number of other shapes that were tried
    variations: int = 0  # and that of those and the other options together
    suspects: list[Suspect] = field(default_factory=list)
    is_complete: bool = True  # the budget did not run out
    is_late: bool = False  # the time limit ended the search
    spent: float = 0.0  # the share of BUDGET that it took

    @property
    def is_found(self) -> bool:
        return any(held == self.variations for _, held in self.mends)


@dataclass(frozen=True)
class Question:
    subject: RepeatableCall  # in the dtype to measure in
    dtype: torch.dtype  # the narrowest that it computes in as the user runs it
    rng: np.random.Generator
    lines: Sequence[Site] = ()  # those that the finding points at
    may_try: Callable[[int], bool] = lambda number: True  # hears of each candidate before it runs
    share: float = 1.0  # of BUDGET that it may take


class Attempts:
    """Fills in `repair`. It changes and runs the user's code, so it needs a process apart."""

    def __init__(self, question: Question, goal: Goal, goal_of: Callable[[RepeatableCall], Goal | None]) -> None:
        """`goal_of` gives the same goal for other inputs. That must not depend on the code that is edited."""
        self.repair = Repair()
        self._question, self._goal, self._goal_of = question, goal, goal_of
        self._route = route_of(goal.runs) if goal.runs() else Route()
        elements, began = sum(tensor.numel() for tensor in question.subject.values), time.process_time()
        self._affordable = BUDGET / (count_calls(goal.is_met) + CALLS_TO_COMPILE + 2 * CALLS_PER_ELEMENT * elements)
        self._patience = max(LEAST_SECONDS, SLOWER * (time.process_time() - began))
        self._tried, self._budget = 0, question.share * self._affordable

    def try_edits(self, statements: Sequence[Statement], edits: Mapping[Statement, Edits]) -> None:
        """Try the edits that add no code, and then the others, until one holds on every variation."""
        for adds_code in (False, True):
            if self.repair.is_found:
                return
            for statement in statements:
                its = edits[statement].with_more_code() if adds_code else edits[statement].without_more_code()
                self.try_statement(Candidate(statement, edit, adds_code) for edit in dict.fromkeys(its))

    def scale(self, factor: float) -> None:
        """Make the whole budget smaller, and so what is left of it for the case's other searches."""
        self._affordable, self._budget = factor * self._affordable, factor * self._budget

    def allow(self, runs: int) -> None:
        """Make room for that many more, whatever is left of the budget."""
        self._budget = max(self._budget, self._tried + runs)

    def try_statement(self, candidates: Iterable[Candidate]) -> None:
        """Keep the edit of one statement that holds on the most variations."""
        if sum(held == self.repair.variations for _, held in self.repair.mends) >= MAX_CONFIRMED:
            return
        best: tuple[Candidate, int] | None = None
        for candidate in candidates:
            if self._tried >= self._budget:
                self.repair.is_complete = False
                break
            if self.under(candidate, self._goal.is_met, self._patience) and self._is_confirmed(candidate):
                held = sum(bool(self.under(candidate, other.is_met)) for other in self._variations)
                best = max(filter(None, [best, (candidate, held)]), key=lambda mend: mend[1])
                is_whole = held == self.repair.variations
                self._budget = min(self._budget, self._tried + (AFTERWARDS if is_whole else BETTER) * self._affordable)
                if is_whole:
                    break
        self.repair.mends += [best] if best else []
        self.repair.mends.sort(key=lambda mend: -mend[1])

    def _is_confirmed(self, candidate: Candidate) -> bool:
        others = self._on_other_values
        return all(self.under(candidate, other.is_met) for other in others) and not self._goes_around(candidate)

    def _goes_around(self, candidate: Candidate) -> bool:
        """Tell whether the edit only takes another path, and leaves out a line or a kernel that ran before.

        A library that it calls may well take another path for other arguments.
        """
        now = self.under(candidate, functools.partial(route_of, self._goal.runs)) or Route()
        if self._route.cuda_kernels - now.cuda_kernels:
            return True
        statement, edit = candidate.statement, candidate.edit
        file, last = statement.function.file, statement.lines.stop - 1
        if file.text.count("\n", edit.start, edit.end) != edit.text.count("\n"):  # the lines below it have moved
            last = statement.function.node.end_lineno or last
        own = range(statement.lines.start, last + 1)
        left_out = self._route.lines - now.lines
        return any(line not in own if path == file.path else owner_of(path) is Owner.USER for path, line in left_out)

    @functools.cached_property
    def _on_other_values(self) -> list[Goal]:
        subject, rng = self._question.subject, self._question.rng
        calls = [subject, ordinary_point(subject, rng, 4 * move_for(torch.float32), (), subject.symmetric)]
        return list(filter(None, map(self._goal_of, calls)))

    def _usable(self, call: RepeatableCall) -> Goal | None:
        goal = self._goal_of(call)
        return goal if goal and goal.runs() else None

    @functools.cached_property
    def _variations(self) -> list[Goal]:
        """Leave out the shapes and options on which the code does not run as it stands: it was not written for them."""
        subject = self._question.subject
        shapes = list(filter(None, map(self._usable, other_shapes(subject))))
        options = (self.guarded(functools.partial(self._usable, call)) for call in other_options(subject))
        every = [*shapes, *filter(None, options)]
        self.repair.shapes, self.repair.variations = len(shapes), len(every)
        return every

    def under(self, candidate: Candidate, work: Callable[[], T], seconds: float = LONGEST) -> T | None:
        """Return what the work gives with the edit in place, or None if the edit does not compile or may not run."""
        try:
            with candidate.applied():
                return self.guarded(work, seconds)
        except OutOfTime:
            raise
        except Exception:  # our own code may run the edited function too, as it does a tensor's `__torch_function__`
            return None

    def guarded(self, work: Callable[[], T], seconds: float = LONGEST) -> T | None:
        """Return what the work gives, or None if it was stopped or has crashed an earlier process."""
        self._tried += 1
        self.repair.spent = self._tried / self._affordable
        with contextlib.suppress(Stopped), contained(seconds), np.errstate(all="ignore"):
            return work() if self._question.may_try(self._tried) else None
        return None
