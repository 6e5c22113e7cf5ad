"""torch.compile against eager mode."""

import functools

import torch

from ...call.compiled import compiled as under_compile
from ...call.repeatable import Raised, RepeatableCall
from ...call.targets import Target
from ...compat import torch_messages
from ...devices import backend_of
from ...hooks import compiling
from ...messages.compiled import diverges
from ...messages.errors import summary
from ..protocol import CheckResult, Context, Fault, Found, Inconclusive, Passed, Skipped
from .attempts import attempt
from .blame import explain

_OTHER_DRAWS = (
    "the compiled code draws other random numbers than eager mode, so only the means of its outputs were compared, "
    "and not its gradients"
)


def compiled(target: Target, context: Context) -> CheckResult:
    assert context.compile is not None
    run, backend = target.run, context.compile
    if any(backend_of(value.device).shown_as for value in run.subject.values):
        return _unchecked("the compiler cannot run on the simulated device")
    tried = attempt(run, compiling.compiler_named(backend), context)
    if isinstance(tried.outcome, Raised):
        if any(torch_messages.says(e, torch_messages.COMPILED_TWICE) for e in compiling.causes(tried.outcome.error)):
            return _unchecked("the case differentiates a compiled graph twice, which torch does not support")
        if (error := _own_failure(run.subject, backend)) is not None:
            return Inconclusive(
                f"the {backend} backend cannot compile anything here ({error}); mend it, or use aot_eager"
            )
    if tried.outcome is not None:
        finding = diverges(target, backend, tried.outcome)
        return Found((Fault(finding, functools.partial(explain, finding, target, context, tried)),))
    if not tried.captured.graphs:
        return _unchecked("the compiler captured no graph, and ran all of the case eagerly")
    return Passed(notes=(_OTHER_DRAWS,)) if tried.other_draws else Passed()


def _unchecked(reason: str) -> Skipped:
    return Skipped(reason, (f"torch.compile was not checked: {reason}",))


def _own_failure(subject: RepeatableCall, backend: str) -> str | None:
    """Return the error if the backend fails on the plainest function too, as it does with no C++ compiler."""
    x = torch.ones(4, device=subject.inputs[0].device, requires_grad=True)
    plainest = RepeatableCall.of(torch.sin, (x,), {}, subject.meter)
    try:
        with under_compile(plainest, compiling.compiler_named(backend)) as (other, _):
            other.evaluate([torch.ones_like(x)])
    except Raised as raised:
        return summary(compiling.causes(raised.error)[-1]).partition("\n")[0][:160]
    return None
