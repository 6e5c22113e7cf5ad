"""A step on gradients that a GradScaler has scaled, and that nothing has unscaled."""

from collections.abc import Iterator

import torch

from ...checks.protocol import CheckResult, Fault, Passed
from ...compat import torch_private
from ...messages.steps import stepped_while_scaled
from ...sources.modules import parameter_name
from ..events import Event, GradientsTaken
from .protocol import OptimiserRule

# Their updates grow with the gradient. Most others divide by its size, and a subclass may unscale in its own step.
_PROPORTIONAL = (torch.optim.SGD, torch.optim.ASGD)


class ScaledSteps(OptimiserRule):
    """Reports the first such step, since it may well make the next loss overflow."""

    def on(self, event: Event) -> Iterator[Fault]:
        if not isinstance(event, GradientsTaken) or self.watcher.scalers.is_stepping:
            return
        if getattr(event.optimiser, "grad_scale", None) is not None:  # a fused optimiser divides by this itself
            return
        for parameter in event.parameters:
            if (held := self.watcher.gradients.of(parameter)) and held.scale != 1:
                # A hook is not traced, and may have unscaled the gradient on its way.
                is_certain = type(event.optimiser) in _PROPORTIONAL and not torch_private.has_gradient_hooks(parameter)
                name, backward = parameter_name(parameter), held.deposits[-1].site
                yield Fault(stepped_while_scaled(name, event.site, backward, held.scale, is_certain=is_certain))
                return

    def finish(self) -> CheckResult:
        return Passed()
