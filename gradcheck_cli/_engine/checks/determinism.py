"""The same call gives the same result again, whatever its uninitialised memory holds."""

import functools

from ..._model.records import Finding
from ..base import torch_private
from ..base.precision import loose_tolerance
from ..findings.effects import second_call_raises, unrepeatable
from ..numeric.closeness import Difference, first_difference
from ..subject.observation import observe
from ..subject.parts import Part
from ..subject.subject import Raised
from ..trace.first_difference import first_differing_op
from ..trace.recorder import Recorder
from .protocol import CheckResult, Context, Fault, Found, Passed, Skipped
from .stores import at_its_store


def determinism(part: Part, context: Context) -> CheckResult:
    seen = part.seen
    if any(isinstance(result, Found) for _, result in context.on_calls):
        return Skipped("a call in it is not repeatable")
    try:
        with torch_private.poisoned_memory():
            again = seen.subject.evaluate(seen.upstream)
    except Raised as raised:
        return Found.of(second_call_raises(part, raised.error))
    if (difference := first_difference(seen, again, seen.evaluation, loose_tolerance(seen.coarsest))) is None:
        return Passed()
    return Found((Fault(unrepeatable(part, difference, None), functools.partial(_explain, part, context, difference)),))


def _explain(part: Part, context: Context, difference: Difference) -> Finding:
    first, second = (
        observe(part.seen.subject, context.rng("repeat"), Recorder(keep_values=True)).trace for _ in range(2)
    )
    finding = unrepeatable(part, difference, first_differing_op(first, second, loose_tolerance(part.seen.coarsest)))
    return at_its_store(finding, part.seen, difference)
