"""One compilation of a case, held against eager mode."""

from dataclasses import dataclass

from torch import Tensor

from ...call.compiled import Captured, compiled
from ...call.repeatable import Raised, RepeatableCall
from ...call.traced_run import TracedRun
from ...hooks.compiling import Compiler
from ...messages.compiled import Divergence, OtherStructure
from ...numeric.closeness import Difference, exact_difference
from ...numeric.departure import departure, runs_at
from ...numeric.draws import Draws
from ...numeric.neighbourhood import perturbed
from ...util.precision import SIXTEEN_BITS
from ...util.tensors import describe, is_dense, is_inexact, plain
from ...util.trees import reachable_tensors
from ..protocol import Context

ELSEWHERE = 2.0**-4  # how far the second point lies from the case's own


@dataclass(frozen=True)
class Compilation:
    outcome: Divergence | None
    captured: Captured
    other_draws: bool = False


def attempt(run: TracedRun, compiler: Compiler, context: Context, limit: int | None = None) -> Compilation:
    """Compile the case, or only its first `limit` ops, and compare it with eager mode."""
    with compiled(run.subject, compiler, limit=limit) as (other, captured):
        try:
            outcome = _compare(run, other, context)
            if isinstance(outcome, Difference | OtherStructure) and run.forward.draws and _in_outputs(outcome):
                draws = Draws(run, other)
                if not draws.are_the_same():
                    return Compilation(draws.mean_difference(), captured, other_draws=True)
        except Raised as raised:
            return Compilation(raised, captured)
    return Compilation(outcome, captured)


def _in_outputs(outcome: Difference | OtherStructure) -> bool:
    return not isinstance(outcome, Difference) or outcome.role == "output"


def _compare(run: TracedRun, other: RepeatableCall, context: Context) -> Difference | OtherStructure | None:
    """Return how the compiled call differs from eager mode, at the case's own point or at a second one.

    The second point runs the same graphs, and shows a value that the compiler took for a constant.
    """
    rng, plain_subject = context.rng("compile"), run.subject
    ours, theirs = _tensors(other), _tensors(plain_subject)
    kinds = [", ".join(describe(t.shape, t.dtype) for _, t in evaluated) or "no tensor" for evaluated in (ours, theirs)]
    if kinds[0] != kinds[1]:
        return OtherStructure(*kinds)
    if difference := departure(run, plain_subject, other, rng):
        return difference
    elsewhere = perturbed(plain_subject, rng, ELSEWHERE)
    exact = exact_difference(_exact(ours), _exact(theirs))
    if not runs_at(elsewhere, run.upstream):
        return exact
    if difference := departure(run, elsewhere, other, rng):
        return difference
    # Integers may hang on a tie, or on the rounding of 16 bits.
    if exact is None or run.lowest_precision in SIXTEEN_BITS:
        return None
    again = (_exact(_tensors(subject)) for subject in (other.with_inputs(elsewhere.inputs), elsewhere))
    return exact if exact_difference(*again) else None


def _tensors(subject: RepeatableCall) -> list[tuple[str, Tensor]]:
    with subject.entered() as invocation:
        invocation.forward()
        return [(name, plain(t).clone()) for name, t in reachable_tensors(invocation.returned, "output") if is_dense(t)]


def _exact(tensors: list[tuple[str, Tensor]]) -> list[tuple[str, Tensor]]:
    return [(name, tensor) for name, tensor in tensors if not is_inexact(tensor)]
