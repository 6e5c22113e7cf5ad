"""Where a model parts from its reference, or from itself on another device, and how its layers' gradients compare."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace

from torch import nn

from ..._model.records import Finding, LayerGap
from ..._runs import wording
from ..._runs.distances import norm
from ..._runs.gaps import Measured, by_layer
from ..._runs.logs import ModuleLog
from ..._runs.pairing import module_names
from ..._runs.parting import MARGIN, Parting, Passes
from ..call.repeatable import Evaluation, Raised, RepeatableCall
from ..call.traced_run import TracedRun
from ..messages.labels import labels_of
from ..parting.modules import ModuleHooks
from ..parting.sketches import sketch
from ..util import source
from ..util.precision import TOLERANCE
from ..util.tensors import duplicate
from .protocol import Fault, Found, Passed

Logs = dict[str, ModuleLog]


def with_account(found: Found, run: TracedRun, other: RepeatableCall, *, has_its_line: bool = False) -> Found:
    """Add the module to a finding that the two differ. With `has_its_line`, its own first line stays the first."""
    if not any(slot.paths and slot.differentiable for slot in run.subject.slots):
        return found
    rounding = TOLERANCE[run.lowest_precision] / MARGIN
    with contextlib.suppress(Raised):
        (ours, hooks, evaluation), (theirs, _, trusted) = (_logged(one, run) for one in (run.subject, other))
        measured = _gradients(run, evaluation, trusted, rounding)
        rename = module_names(_paths(other))
        passes = Passes({name: theirs[rename(name)] for name in ours if rename(name) in theirs}, ours, {}, rounding)
        parting = passes.in_forward() or passes.in_backward([one.name for one in measured if one.differs])
        finding = found.faults[0].finding
        if parting and (parting.module or parting.child):
            finding = _located(finding, parting, hooks, has_its_line=has_its_line)
        return Found((Fault(finding),), _with_gaps(found.otherwise, by_layer(measured)))
    return found


def _with_gaps(passed: Passed, gaps: tuple[LayerGap, ...]) -> Passed:
    """A device's own table has each gradient already."""
    return passed if passed.comparisons or len(gaps) < 2 else replace(passed, gaps=gaps)


def _logged(subject: RepeatableCall, run: TracedRun) -> tuple[Logs, ModuleHooks, Evaluation]:
    names: dict[nn.Module, str] = {}

    def name_of(module: nn.Module) -> str:
        if module not in names:  # so no module that was called before holds it
            prefix = f"{type(module).__name__}#{len(names)}" if names else ""
            names.update({inner: path for path, inner in module.named_modules(prefix=prefix)} | names)
        return names[module]

    hooks = ModuleHooks(name_of, lambda hook: hook)
    with hooks.installed():
        evaluation = subject.evaluate(list(map(duplicate, run.upstream)))
    return hooks.take(), hooks, evaluation


def _paths(reference: RepeatableCall) -> Mapping[str, str]:
    """Return the reference's name for each of the model's weights."""
    pairs = ((reference.slots[our], reference.slots[their]) for their, our in reference.stand_ins.items())
    return {our.paths[0]: their.paths[0] for our, their in pairs if our.paths and their.paths}


def _gradients(run: TracedRun, ours: Evaluation, theirs: Evaluation, rounding: float) -> list[Measured]:
    slots = [slot for slot in run.subject.slots if slot.differentiable]
    sketches = [
        (slot.paths[0], sketch(base), None if own is None else sketch(own))
        for slot, base, own in zip(slots, theirs.gradients, ours.gradients, strict=True)
        if slot.paths and base is not None
    ]
    largest = max((norm(base) for _, base, _ in sketches), default=0.0)
    return [Measured(name, base, own, rounding * max(norm(base), largest / 100)) for name, base, own in sketches]


def _located(finding: Finding, parting: Parting, hooks: ModuleHooks, *, has_its_line: bool) -> Finding:
    module, call = hooks.calls.get(parting.module, (None, None))
    account = [
        (hooks.calls[parting.child][1] if parting.child else None, f"the input of {parting.child} differs here"),
        (None if module is None else source.defined_at(module), "they part in this module"),
        (call, f"{parting.module} is called here"),
    ]
    own = labels_of(finding)
    return replace(
        finding,
        message=f"{finding.message}: {wording.in_module(parting)}",
        locations=source.locations([*own[:has_its_line], *account, *own[has_its_line:]]),
        evidence={**finding.evidence, "module": parting.module},
        cause=finding.cause or parting.stage,
    )
