"""The code computes in the dtype that the case gave, and in no narrower one."""

from collections.abc import Iterator

import torch

from ..._model.records import Finding
from ..call.targets import Target
from ..call.traced_run import TracedRun
from ..messages.kernels import kernel_narrows
from ..messages.precision import holds_only_float32, narrows
from ..trace.facts import Op, TensorInfo
from ..util.precision import epsilon, is_floating
from ..util.tensors import fits
from .protocol import CheckResult, Context, Found, Passed, Skipped

# This many distinct values that all fit a narrower dtype exactly are no coincidence.
MIN_DISTINCT = 3


def precision(target: Target, context: Context) -> CheckResult:
    if context.whole.run.trace.autocast:
        return Skipped("autocast chooses the dtypes")
    given = context.whole.run.subject.dtype
    # A call answers for the ops inside it.
    traced = next(_traced(target, given, own_only=target.call is None and bool(context.on_calls)), None)
    finding = (
        traced
        or next(_in_kernels(target, given), None)
        or (next(_hidden(target, given), None) if target.call else None)
    )
    return Found.of(finding) if finding else Passed()


def _eps(fact: TensorInfo) -> float:
    return epsilon(fact.dtype) if is_floating(fact.dtype) else 0.0


def _reaches_result(op: Op, run: TracedRun) -> bool:
    """Tell whether the op's result may reach an output.

    A narrow copy that only feeds an index, a mask or a log line does no harm.
    """
    if not op.is_recorded or op.writes:
        return True
    reached = set(op.results)
    for later in run.trace.ops:
        if later.serial > op.serial and not reached.isdisjoint(later.operands):
            reached.update(fact for fact in later.results if fact.lineage.sources)
    return any(output.fact in reached for output in run.forward.outputs)


def _traced(target: Target, given: torch.dtype, *, own_only: bool) -> Iterator[Finding]:
    """Yield a finding for each traced op that narrows a value below the given dtype."""
    for op in target.run.trace.ops:
        narrow = next((fact for fact in op.results if fact.lineage.sources and _eps(fact) > epsilon(given)), None)
        if narrow is None or op.call is not None or (own_only and op.phase.owner):
            continue
        wider = [fact for fact in op.operands if fact.lineage.sources and 0 < _eps(fact) < _eps(narrow)]
        if wider and _reaches_result(op, target.run):
            yield narrows(op, wider[0], narrow, given)


def _in_kernels(target: Target, given: torch.dtype) -> Iterator[Finding]:
    for launch in target.run.kernel_log.launches.values():
        yield from (
            kernel_narrows(launch, dtype, given) for dtype in launch.narrowings if epsilon(dtype) > epsilon(given)
        )


def _hidden(target: Target, given: torch.dtype) -> Iterator[Finding]:
    """Yield a finding for each float64 result that holds only float32 values.

    Inside NumPy or a compiled kernel, narrowing shows only in the values: their last bits are all zero.
    """
    run = target.run
    if given != torch.float64 or any(
        value.dtype != given or fits(value, torch.float32) for value in run.subject.inputs
    ):
        return
    results = [("output", tensor) for tensor in run.evaluation.outputs]
    if not any(fits(tensor, torch.float32) for tensor in run.upstream):
        results += [("gradient", tensor) for tensor in run.evaluation.gradients if tensor is not None]
    for role, tensor in results:
        if tensor.dtype != given or not fits(tensor, torch.float32) or fits(tensor, torch.float16):
            continue
        if tensor.numel() < MIN_DISTINCT or len(tensor.reshape(-1)[:4096].unique()) >= MIN_DISTINCT:
            yield holds_only_float32(target, role)
