"""The checks on a small budget, which choose the variants that get them in full."""

from typing import Literal

from ..call.traced_run import TracedRun
from ..numeric.decision import Budget
from ..trace.finite import is_bad
from .mutations import Variant, key_of
from .variants import VariantRunner

# "unknown" is for every variant of an example that the small budget cannot pass either.
Symptom = Literal["invalid", "sound", "raises", "suspect", "unknown"]

# These look for faults that depend on sizes and values. The others take long, and see only some of the variants.
SCREENED = ("runs", "kernels", "finite", "mutation", "determinism", "layout", "shared-state", "reference", "gradient")


class Screen:
    def __init__(self, runner: VariantRunner) -> None:
        self._runner = runner
        self._symptoms: dict[str, Symptom] = {}
        self._can_pass = self._look(()) == "sound"

    def of(self, variant: Variant) -> Symptom:
        if (key := key_of(variant)) not in self._symptoms:
            with self._runner.search_budget.timing(variant):
                symptom = self._look(variant) if self._runner.search_budget.affords(variant) else "invalid"
            self._symptoms[key] = "unknown" if symptom == "suspect" and not self._can_pass else symptom
        return self._symptoms[key]

    def _look(self, variant: Variant) -> Symptom:
        runner = self._runner
        checks = [name for name in SCREENED if name != "reference" or len(variant) == 1]
        if (examined := runner.examine(variant, only=checks, budget=Budget.QUICK)) is None:
            return "invalid"
        run = examined.run
        if run.raised and not run.raised.in_backward:
            return "raises" if runner.asks_cpu else "invalid"
        if not self._is_usable(run, variant) and not any(launch.hazards for launch in run.kernel_log.launches.values()):
            return "invalid"
        if run.raised:
            return "raises"
        if _lacks_a_new_gradient(run, variant):
            return "invalid"
        return "suspect" if runner.new_findings(examined) or not examined.is_conclusive else "sound"

    def _is_usable(self, run: TracedRun, variant: Variant) -> bool:
        has_frozen_all = not run.is_differentiable and any(mutation.kind == "grad" for mutation in variant)
        return self._runner.are_usable(run.evaluation.outputs) and not has_frozen_all


def _lacks_a_new_gradient(run: TracedRun, variant: Variant) -> bool:
    """Tell whether it gives no gradient for what only the variant differentiates, which it need not."""
    names = {mutation.enables_grad.name for mutation in variant if mutation.enables_grad}
    new = (
        gradient for name, gradient in zip(run.subject.names, run.evaluation.gradients, strict=True) if name in names
    )
    return any(gradient is None or is_bad(gradient) or not gradient.any() for gradient in new)
