"""The search for one edit that makes forward give the outputs of a reference."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..call.repeatable import OutOfTime, Raised, RepeatableCall
from ..numeric.closeness import tensors_differ
from ..util.precision import TOLERANCE
from .attempts import Attempts, Question, Repair
from .borrowed import Borrowed
from .edits import Edits
from .functions import functions_of
from .statements import statements_of


@dataclass(frozen=True)
class _Outputs:
    subject: RepeatableCall
    wanted: list[Tensor]
    tolerance: float

    @classmethod
    def of(cls, subject: RepeatableCall, reference: Callable[..., Any], dtype: torch.dtype) -> "_Outputs | None":
        wanted = _outputs_of(subject.calling(reference))
        return cls(subject, wanted, TOLERANCE[dtype]) if wanted else None

    def runs(self) -> bool:
        return _outputs_of(self.subject) is not None

    def has_the_shapes(self, outputs: list[Tensor] | None) -> bool:
        return [output.shape for output in outputs or ()] == [output.shape for output in self.wanted]

    def is_met(self) -> bool:
        if not self.has_the_shapes(outputs := _outputs_of(self.subject) or []):
            return False
        return not any(tensors_differ(*pair, self.tolerance) for pair in zip(outputs, self.wanted, strict=True))


def _outputs_of(subject: RepeatableCall) -> list[Tensor] | None:
    try:
        return subject.evaluate().outputs
    except Raised:
        return None


def mend_forward(question: Question, reference: Callable[..., Any]) -> Repair:
    """Edit the functions that hold the question's lines, those lines first."""
    if (goal := _Outputs.of(question.subject, reference, question.dtype)) is None:
        return Repair()
    is_about_values = goal.has_the_shapes(_outputs_of(question.subject))

    def goal_of(call: RepeatableCall) -> _Outputs | None:
        """Leave out the calls at which the code has another fault, of its shapes."""
        other = _Outputs.of(call, reference, question.dtype)
        return other if other and (not is_about_values or other.has_the_shapes(_outputs_of(call))) else None

    attempts = Attempts(question, goal, goal_of)
    try:
        functions = [one for one in functions_of(question.subject, ()) if any(map(one.holds, question.lines))]
        statements = [statement for one in functions for statement in statements_of(one)]
        statements.sort(key=lambda one: not any(map(one.is_at, question.lines)))
        borrowed = Borrowed.of(functions)
        attempts.try_edits(statements, {statement: Edits(statement, borrowed) for statement in statements})
    except OutOfTime:
        attempts.repair.is_late = True
    return attempts.repair
