"""A clip that no step benefits from, or that falls between a GradScaler's scale and unscale."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from ...._model.records import Finding
from ...checks.protocol import CheckResult, Fault, Found, Passed
from ...compat import torch_private
from ...messages.steps import clip_of_nothing, clip_unread, clip_while_scaled
from ...util.source import Site
from ..events import Clip, Event, GradientsTaken, TraceResumed
from ..gradients import Accumulation, GradState
from ..watcher import Watcher
from .protocol import REPEATS, OptimiserRule

# A limit above the first, of which unscaling leaves at least the second, has been multiplied by the scale on purpose.
MAX_PLAIN_LIMIT, MIN_UNSCALED_LIMIT = 10.0, 0.01


@dataclass
class _Line:
    """What the clips of one line have met."""

    limit: float = 0.0
    useful: bool = False  # a step has taken gradients after it clipped them
    found_any: bool = False
    waiting: set[int] = field(default_factory=set)  # the ids of the parameters that it has found no gradient in
    too_early: int = 0  # the steps at which those did have one
    given_nothing: int = 0  # the calls in a row with no parameters: a generator that is used up, or their `.grad`
    steps: set[int] = field(default_factory=set)  # the first few at which it ran
    after_step: Site | None = None  # a step whose gradients it changed afterwards
    changed: Accumulation | None = None  # the last that it changed before any step had taken them
    # The gradients that it has clipped since the last step, each with its latest part.
    clipped: dict[GradState, Accumulation] = field(default_factory=dict)


class MisplacedClips(OptimiserRule):
    def __init__(self, watcher: Watcher) -> None:
        super().__init__(watcher)
        self._lines: dict[Site | None, _Line] = defaultdict(_Line)
        self._step: Site | None = None  # the last that had a gradient

    def on(self, event: Event) -> Iterator[Fault]:
        if isinstance(event, Clip):
            yield from self._clip(event)
        elif isinstance(event, GradientsTaken):
            taken = set(self.watcher.gradients.among(event.parameters))
            self._step = event.site if taken else self._step
            for line in self._lines.values():
                late = [parameter for parameter in event.parameters if id(parameter) in line.waiting]
                line.too_early += bool(self.watcher.gradients.among(late))
                line.useful |= not taken.isdisjoint(line.clipped)
                line.clipped = {held: part for held, part in line.clipped.items() if held.deposits}
        elif isinstance(event, TraceResumed):
            for line in self._lines.values():
                line.clipped.clear()

    def _clip(self, event: Clip) -> Iterator[Fault]:
        line, gradients = self._lines[event.site], [held for held in event.gradients if held.deposits]
        line.limit, line.found_any = event.limit, line.found_any or event.any_gradient
        line.clipped = {held: part for held, part in line.clipped.items() if held.deposits}
        line.clipped |= {held: held.deposits[-1] for held in gradients}
        if event.any_gradient:
            line.waiting.clear()
        else:  # one line may clip each parameter in turn
            line.waiting.update(id(leaf) for leaf in event.leaves if leaf in self.watcher.parameters)
        stored_in = self.watcher.gradients.stored_in
        is_given_gradients = all(stored_in(torch_private.storage_key(leaf)) for leaf in event.leaves)
        line.given_nothing = line.given_nothing + 1 if is_given_gradients and not event.any_gradient else 0
        if len(line.steps) < REPEATS:
            line.steps.add(event.step)
        if not event.changes or not gradients:
            return
        scaled = max(gradients, key=lambda held: held.scale)
        if _is_unscaled_limit(event.limit, scaled.scale):
            yield Fault(clip_while_scaled(event.site, scaled.deposits[-1].site, event.limit, scaled.scale))
        elif any(held.fresh for held in gradients):
            if not self.watcher.hooked_pass:  # a hook is not traced, and may go on to use the gradient itself
                line.changed = next(held for held in gradients if held.fresh).deposits[-1]
        else:
            line.after_step = next(iter(gradients[0].spent.values()))

    def _judge(self, site: Site | None, line: _Line) -> Finding | None:
        is_alone = line.useful or not any(other.useful for other in self._lines.values())
        if self._step and line.given_nothing >= REPEATS and is_alone:
            return clip_of_nothing(site, self._step, line.limit)
        if line.useful or self._step is None:
            return None
        if line.after_step and len(line.steps) > 1:
            return clip_unread(site, line.after_step, line.limit, after_step=True)
        if len(line.steps) < REPEATS:
            return None
        if line.changed and line.changed.stepped and not line.changed.read:
            return clip_unread(site, next(iter(line.changed.stepped.values())), line.limit, after_step=False)
        return None if line.found_any or line.too_early < REPEATS - 1 else clip_of_nothing(site, self._step, line.limit)

    def finish(self) -> CheckResult:
        findings = [finding for site, line in self._lines.items() if (finding := self._judge(site, line))]
        return Found.of(*findings) if findings else Passed()


def _is_unscaled_limit(limit: float, scale: float) -> bool:
    """Whether a clip's limit was meant for unscaled gradients, while a GradScaler has them at `scale`."""
    return scale > 1 and limit < scale and not (limit > MAX_PLAIN_LIMIT and limit / scale >= MIN_UNSCALED_LIMIT)
