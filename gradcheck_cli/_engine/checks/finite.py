"""No NaN or Inf reaches an output or a gradient, apart from the -inf of a mask."""

import functools
from collections.abc import Iterator

from ..._model.records import Finding
from ..call.repeatable import Raised
from ..call.targets import Target
from ..call.traced_run import TracedRun
from ..explain.advice import try_for_nan
from ..messages.kernels import from_kernel
from ..messages.labels import backward_labels, forward_labels
from ..messages.nonfinite import nonfinite_finding
from ..trace.facts import NonFiniteOrigin
from ..trace.finite import first_bad, is_bad
from .protocol import CheckResult, Context, Fault, Found, Passed


def finite(target: Target, context: Context) -> CheckResult:
    # A non-finite output makes a non-finite gradient, which is no second fault.
    faults = list(_in_outputs(target, context)) or list(_in_gradients(target, context))
    by_line = {fault.finding.key.line: fault for fault in reversed(faults)}
    return Found(tuple(reversed(by_line.values()))) if faults else Passed()


def _fault(
    finding: Finding, target: Target, context: Context, origin: NonFiniteOrigin | None, *, in_output: bool
) -> Fault:
    if (own := from_kernel(finding, origin, target.run.kernel_log)) is not finding or origin is None:
        return Fault(own)
    return Fault(finding, functools.partial(try_for_nan, finding, target, context, origin, in_output=in_output))


def _in_outputs(target: Target, context: Context) -> Iterator[Fault]:
    run = target.run
    for i, (output, values) in enumerate(zip(run.forward.outputs, run.evaluation.outputs, strict=True)):
        if not is_bad(values) or i in run.subject.left_out:
            continue
        _, value, count = first_bad(values)
        masked = (
            output.origin is not None and output.origin.kind == "mask" and value != "NaN" and count < values.numel()
        )
        if not masked and not _reference_agrees(run, context, i):
            victim = "the output" if output.name == "output" else output.name
            finding = nonfinite_finding(output.origin, victim, fallback=forward_labels(target)[0][0])
            yield _fault(finding, target, context, output.origin, in_output=True)


def _in_gradients(target: Target, context: Context) -> Iterator[Fault]:
    run = target.run
    for i, (name, gradient) in enumerate(zip(run.subject.names, run.evaluation.gradients, strict=True)):
        if is_bad(gradient):
            origin, fallback = run.backward.origins.get(i), backward_labels(target)[0][0]
            finding = nonfinite_finding(origin, f"the gradient of {name}", fallback=fallback, names=(name,))
            yield _fault(finding, target, context, origin, in_output=False)


def _reference_agrees(run: TracedRun, context: Context, index: int) -> bool:
    """Tell whether the reference is non-finite in the same elements of an output.

    An op may be specified to pass on a NaN that it is given.
    """
    origin, ours = run.forward.outputs[index].origin, run.evaluation.outputs[index]
    if context.reference is None or (origin is not None and origin.kind not in ("input", "mask")):
        return False
    try:
        theirs = run.subject.calling(context.reference).evaluate().outputs
    except Raised:
        return False
    fits_ours = len(theirs) > index and theirs[index].shape == ours.shape
    return fits_ours and bool((theirs[index].isfinite() == ours.isfinite()).all())
