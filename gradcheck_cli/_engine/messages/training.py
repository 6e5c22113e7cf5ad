"""Wording what only a training run shows: the step of a finding, lost terms and parameters, and caught errors."""

from collections.abc import Sequence
from dataclasses import replace

from ..._model.records import Finding
from ..._model.wording import count
from ..trace.facts import Cut
from ..util import source
from ..util.source import Site
from .cuts import cut_finding
from .labels import labels_of

MAX_NAMES_SHOWN = 8


def dated(finding: Finding, step: int) -> Finding:
    """Add to a finding the training step at which it was made."""
    return replace(finding, message=f"at step {step}, {finding.message}", evidence={"step": step, **finding.evidence})


def starved_parameters(cut: Cut, names: Sequence[str]) -> Finding:
    victim = names[0] + (f" and {len(names) - 1} more of the optimiser's parameters" if len(names) > 1 else "")
    evidence = {"never got a gradient": list(names[:MAX_NAMES_SHOWN])}
    finding = cut_finding([cut], victim, evidence, names=(*names, *function_of_cut(cut)))
    return replace(finding, hint=f"{finding.hint} To freeze them, use requires_grad_(False).")


def stepped_on_overflow(overflow: Finding, step: Site | None) -> Finding:
    """The finding for a step that goes round the GradScaler, and so is not skipped after an `overflow`."""
    message = f"the optimiser steps without its GradScaler, after {overflow.message}"
    hint = "Call scaler.step(optimiser) in place of optimiser.step(): it unscales the gradients, and skips an overflow."
    places = source.locations([(step, "the step is here"), *labels_of(overflow)])
    return replace(overflow, message=message, hint=hint, locations=places)


def caught_error(finding: Finding, what: str, times: int, call: Site | None, *, is_rare: bool = False) -> Finding:
    """Say of an error's finding that the script caught it. One that costs only some of the calls is a warning."""
    message = f"{what} raised {count(times, 'time')}, and the script went on: {finding.message}"
    places = source.locations([*labels_of(finding), (call, f"{what} raises here")])
    return replace(finding, message=message, locations=places, severity="warning" if is_rare else finding.severity)


def caught_error_note(error: str, what: str, times: int, call: Site | None) -> str:
    where = f" (line {call.line})" if call else ""
    return f"{what}{where} raised {count(times, 'time')}, and the script went on: {error.splitlines()[0]}"


def function_of_cut(cut: Cut) -> tuple[str, ...]:
    """The name by which a waiver can pick out the cuts of one function."""
    return (cut.site.function,) if cut.site and cut.site.function.isidentifier() else ()
