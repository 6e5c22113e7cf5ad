"""The same call gives the same result again, whatever its uninitialised memory holds."""

import functools

from ..._model.records import Finding
from ..call.repeatable import Raised
from ..call.targets import Target
from ..call.traced_run import observe
from ..compat import torch_private
from ..explain.stores import at_its_store
from ..messages.effects import second_call_raises, unrepeatable
from ..numeric.closeness import Difference, compare
from ..numeric.first_op import first_differing_op
from ..trace.recorder import Recorder
from ..util.precision import loose_tolerance
from .protocol import CheckResult, Context, Fault, Found, Passed, Skipped


def determinism(target: Target, context: Context) -> CheckResult:
    run = target.run
    if any(isinstance(result, Found) for _, result in context.on_calls):
        return Skipped("a call in it is not repeatable")
    try:
        with torch_private.poisoned_memory():
            again = run.subject.evaluate(run.upstream)
    except Raised as raised:
        return Found.of(second_call_raises(target, raised.error))
    if (difference := compare(run, again, run.evaluation, loose_tolerance(run.lowest_precision))) is None:
        return Passed()
    return Found(
        (Fault(unrepeatable(target, difference, None), functools.partial(_explain, target, context, difference)),)
    )


def _explain(target: Target, context: Context, difference: Difference) -> Finding:
    first, second = (
        observe(target.run.subject, context.rng("repeat"), Recorder(keep_values=True)).trace for _ in range(2)
    )
    finding = unrepeatable(
        target, difference, first_differing_op(first, second, loose_tolerance(target.run.lowest_precision))
    )
    return at_its_store(finding, target.run, difference)
