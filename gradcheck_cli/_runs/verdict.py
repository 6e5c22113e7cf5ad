"""The outcome of comparing two recorded runs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from .._model.records import CheckStatus, Outcome
from . import wording
from .causes import Divergence, find_divergence
from .files import Recording
from .gaps import Measured, Pair, Steps, by_layer, overall_gap, pooled_noise
from .logs import FLOAT32_ROUNDING, Header, StepLog
from .pairing import module_names
from .parting import Passes

# The gap of all gradients beyond which noise could hide a real fault: those begin at about half a percent in float32.
HIDING, HIDING_IN_16_BITS = 0.005, 0.05
KINK = 0.03  # the most that one flipped ReLU or tie is taken to do, at a single step


def rounding_of(*runs: Header) -> float:
    return max(run.rounding for run in runs)


def pairs_of(base: Header, changed: Header) -> list[Pair]:
    theirs = {weight.names[0]: weight for weight in base.weights}
    return [Pair(one, theirs[changed.pairs[one.names[0]]]) for one in changed.weights if one.names[0] in changed.pairs]


def needs_noise(base: Recording, changed: Recording) -> bool:
    """Whether some gap is more than float32's own rounding, so that a disturbed run has to say what it means."""
    steps = _steps(base, changed, None, FLOAT32_ROUNDING)
    return any(find_divergence(one, passes, number) for number, (one, passes) in enumerate(steps))


def _steps(
    base: Recording, changed: Recording, disturbed: Recording | None, rounding: float
) -> Iterator[tuple[Steps, Passes]]:
    pairs, rename = pairs_of(base.header, changed.header), module_names(changed.header.pairs)
    noisy = range(min(changed.header.steps, disturbed.header.steps) if disturbed else 0)
    pooled = pooled_noise(map(changed.step, noisy), map(disturbed.step, noisy)) if disturbed else {}
    for number in range(min(base.header.steps, changed.header.steps)):
        theirs, ours = base.step(number), changed.step(number)
        other = disturbed.step(number) if disturbed and number in noisy else StepLog()
        # The modules go by the changed side's names.
        names = {rename(name): name for name in ours.modules}
        modules = {names[name]: log for name, log in theirs.modules.items() if name in names}
        theirs = replace(theirs, first_call=names.get(theirs.first_call or ""))
        yield (
            Steps(pairs, theirs, ours, other, rounding, pooled),
            Passes(modules, ours.modules, other.modules, rounding),
        )


def judge(base: Recording, changed: Recording, disturbed: Recording | None, wanted: int) -> Outcome:
    """`wanted` is the number of steps that were asked for."""
    rounding = rounding_of(base.header, changed.header) if disturbed else FLOAT32_ROUNDING
    notes, worst, found = wording.notes(pairs_of(base.header, changed.header)), list[Measured](), []
    unpaired: dict[str, None] = {}
    for number, (steps, passes) in enumerate(_steps(base, changed, disturbed, rounding)):
        unpaired |= dict.fromkeys(_unpaired(steps))
        notes += wording.notes_on_step(steps.base, steps.changed)
        if (divergence := find_divergence(steps, passes, number)) is not None:
            found.append((number, steps, divergence))
        elif overall_gap(gradients := steps.gradients()) >= overall_gap(worst):
            worst = gradients
    outcome = Outcome(notes=tuple(dict.fromkeys(notes)), gaps=by_layer(worst))
    if unpaired:
        return _in_doubt(outcome, wording.not_paired(list(unpaired)))
    if not found:
        return _without_a_divergence(outcome, worst, min(base.header.steps, wanted), changed.header.steps, rounding)
    number, steps, divergence = found[0]
    if not isinstance(divergence, Divergence):
        return _in_doubt(replace(outcome, gaps=()), wording.doubt(divergence, number, base.header, changed.header))
    outcome = replace(outcome, gaps=by_layer(divergence.measured if divergence.stage != "step" else steps.gradients()))
    if len(found) == 1 < changed.header.steps and _may_be_a_kink(divergence):
        return _in_doubt(outcome, wording.one_step_only(number, overall_gap(divergence.measured)))
    finding = wording.diverges(divergence, number, steps, base.header, changed.header)
    return replace(outcome, checks=(CheckStatus("compare", "fail"),), findings=(finding,))


def _unpaired(steps: Steps) -> Iterator[str]:
    """Yield the weights that a side trains, and that have no partner."""
    ours, theirs = {pair.name for pair in steps.pairs}, {pair.theirs.names[0] for pair in steps.pairs}
    for log, paired in ((steps.changed, ours), (steps.base, theirs)):
        yield from (name for name, one in log.parameters.items() if one.gradient is not None and name not in paired)


def _may_be_a_kink(divergence: Divergence) -> bool:
    is_small = overall_gap(divergence.measured) < KINK
    return divergence.stage == "backward" and is_small and not divergence.missing and divergence.factor is None


def _in_doubt(outcome: Outcome, reason: str) -> Outcome:
    return replace(outcome, checks=(CheckStatus("compare", "inconclusive", reason),))


def _without_a_divergence(
    outcome: Outcome, worst: Sequence[Measured], base_steps: int, changed_steps: int, rounding: float
) -> Outcome:
    gap = overall_gap(worst)
    if gap > (HIDING if rounding == FLOAT32_ROUNDING else HIDING_IN_16_BITS):
        return _in_doubt(outcome, wording.too_noisy(gap))
    if base_steps != changed_steps:
        return _in_doubt(outcome, wording.other_lengths(base_steps, changed_steps))
    return replace(outcome, checks=(CheckStatus("compare", "pass", wording.the_same(gap, changed_steps)),))
