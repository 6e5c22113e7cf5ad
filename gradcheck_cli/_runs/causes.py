"""At which stage of a step two runs part, once their gradients or their updates are known to differ."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from .distances import are_the_same_rows, are_the_same_tokens
from .gaps import Measured, Steps, overall_gap, overall_noise, plain_factor
from .logs import FLOAT32_ROUNDING
from .pairing import common_module, parent_of
from .parting import MARGIN, Parting, Passes

Stage = Literal["forward", "loss", "backward", "gradient", "step"]
Doubt = Literal["other data", "random numbers", "other weights", "other dropout"]


@dataclass(frozen=True)
class Divergence:
    stage: Stage
    measured: Sequence[Measured]  # the gradients, or for the stage `step` the updates
    factor: float | None = None  # between those, if that is all
    parting: Parting | None = None
    missing: list[str] = field(default_factory=list)  # the weights that get a gradient on one side only
    tied: tuple[str, ...] = ()  # the names of a weight that is one on one side only
    is_dropout: bool = False  # the rates differ
    is_outside_the_step: bool = False  # something other than the optimiser has changed the weights


def find_divergence(steps: Steps, passes: Passes, number: int) -> Divergence | Doubt | None:
    """Judge one step. Only the gradients and the updates decide, and the rest says why."""
    gradients = _before_any_clip(steps)
    if moved := [one for one in steps.weights(number) if one.differs]:
        return Divergence("step", moved, is_outside_the_step=True) if number else "other weights"
    if any(one.differs for one in gradients):
        return _why_gradients_differ(steps, passes, gradients)
    clipped = steps.gradients()
    if any(one.differs for one in clipped):
        return Divergence("gradient", clipped, plain_factor(clipped))
    if steps.base.dropout != steps.changed.dropout:
        return Divergence("forward", gradients, is_dropout=True)
    updates = steps.updates()
    if any(one.differs for one in updates):
        return Divergence("step", updates, plain_factor(updates))
    return "other dropout" if steps.base.dropout_places != steps.changed.dropout_places else None


def _before_any_clip(steps: Steps) -> list[Measured]:
    """Two clips to one norm would hide a factor, so it is put back."""
    gradients, base, changed = steps.gradients(), steps.base.clipped_norm, steps.changed.clipped_norm
    if not (base and changed) or any(one.differs for one in gradients):
        return gradients
    if abs(changed / base - 1) <= MARGIN * overall_noise(gradients):
        return gradients
    return [replace(one, changed=None if one.changed is None else one.changed * changed / base) for one in gradients]


def _why_gradients_differ(steps: Steps, passes: Passes, gradients: list[Measured]) -> Divergence | Doubt:
    if not _saw_the_same_data(steps, passes):
        return "other data"
    is_random = steps.base.draws != steps.changed.draws
    found = Divergence("backward", gradients, plain_factor(gradients))
    # In 16 bits, a difference can sink into the noise of the layers after it.
    if parting := passes.in_forward() or passes.in_forward(has_to_last=steps.rounding == FLOAT32_ROUNDING):
        name = parting.child or parting.module
        follows_a_draw = any(run[name].follows_a_draw for run in (passes.base, passes.changed) if name in run)
        return "random numbers" if is_random and follows_a_draw else replace(found, stage="forward", parting=parting)
    after_backward = steps.gradients(lambda log: log.after_backward)
    if after_backward and not any(one.differs for one in after_backward):
        unstepped = [one.name for one in gradients if one.base is None or one.changed is None]
        return replace(found, stage="step", missing=unstepped) if unstepped else replace(found, stage="gradient")
    differing = {one.name for one in gradients if one.differs}
    for pair in (pair for pair in steps.pairs if pair.name in differing):
        if len(pair.ours.names) != len(pair.theirs.names):
            return replace(found, tied=max(pair.ours.names, pair.theirs.names, key=len))
    if _differ_in_the_loss(steps, passes, found.factor):
        return "random numbers" if is_random else replace(found, stage="loss")
    return _in_backward(found, passes)


def _saw_the_same_data(steps: Steps, passes: Passes) -> bool:
    both = [(passes.base[name], own) for name, own in passes.changed.items() if name in passes.base]
    tokens = [(base.tokens, own.tokens) for base, own in both if base.tokens is not None and own.tokens is not None]
    if tokens:
        return all(are_the_same_tokens(*pair) for pair in tokens)
    name = steps.base.first_call
    base, changed = (
        run[name].given if name is not None and name in run else None for run in (passes.base, passes.changed)
    )
    return not (base and changed and base.width == changed.width) or are_the_same_rows(base, changed)


def _differ_in_the_loss(steps: Steps, passes: Passes, factor: float | None) -> bool:
    """A factor on the loss counts only if the gradients keep it. Some loops divide them by a count afterwards."""
    base, changed = steps.base.loss, steps.changed.loss
    noise = max(abs(changed - steps.disturbed.loss) if steps.disturbed.parameters else 0.0, steps.rounding * abs(base))
    has_other_value = abs(base - changed) > MARGIN * noise
    if (last := passes.last_with_a_gradient()) is None:
        return has_other_value
    if not passes.gradient_gap(last):
        return has_other_value  # from a term on the weights, or on another output
    scaled = replace(passes, scale=passes.factor_at(last))
    if not scaled.gradient_gap(last) and factor is None:
        passes.scale = scaled.scale
        return False
    return has_other_value or steps.rounding > FLOAT32_ROUNDING  # in 16 bits, noise hides another value


def _in_backward(found: Divergence, passes: Passes) -> Divergence:
    differing = [one for one in found.measured if one.differs]
    if missing := [one.name for one in differing if one.base is None or one.changed is None]:
        module = common_module(missing)
        return replace(found, parting=Parting("backward", module, overall_gap(differing)), missing=missing)
    layers, all_layers = ({parent_of(one.name) for one in some} for some in (differing, found.measured))
    if (
        1 < len(layers) > len(all_layers) / 2
        and passes.last_with_a_gradient() is not None
        and passes.agree_in_backward()
    ):
        return replace(found, stage="gradient")  # as with what an earlier step has left, or ranks that are not averaged
    return replace(found, parting=passes.in_backward([one.name for one in differing]))
