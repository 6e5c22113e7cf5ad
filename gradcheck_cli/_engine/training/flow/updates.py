"""What a step does to each layer, from a sample of its weights."""

import math
import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from ...compat import torch_private
from ...devices import is_foreign
from ...hooks.distributed import local_shard
from ...trace.layers import Layer, Update
from ...util.precision import SIXTEEN_BITS, Array
from ...util.source import Site
from ...util.tensors import is_readable, spread_sample
from ..gradients import is_freed
from ..watcher import Watcher
from .layers import Layers

KEPT = 2048  # elements of each parameter
UNMOVED = 0.9  # of a layer's weights, for it to count as left as it was


@dataclass
class _Change:
    """Sums over the parameters of one layer, each scaled up from its sample."""

    weights: float = 0.0  # these three are squares
    change: float = 0.0
    effect: float = 0.0
    elements: int = 0
    with_gradient: float = 0.0  # these two count elements too
    unmoved: float = 0.0
    rate: float | None = None
    coarse: tuple[torch.dtype, Site | None] | None = None


class Updates:
    def __init__(self, watcher: Watcher, layers: Layers) -> None:
        self._watcher, self._layers = watcher, layers
        self.built: weakref.WeakKeyDictionary[Optimizer, Site | None] = weakref.WeakKeyDictionary()
        self.scheduled: weakref.WeakKeyDictionary[Optimizer, Site | None] = weakref.WeakKeyDictionary()
        self._before: dict[int, Array] = {}  # the running step's weights and gradients, by the parameter's id
        self._gradients: dict[int, Array] = {}
        self._at_rest = WeakIdKeyDictionary()  # the weights since which most have not moved, so that a slow drift shows

    def before_step(self, parameters: Sequence[Tensor]) -> None:
        self._before, self._gradients = _samples({id(one): one for one in parameters if one.requires_grad}), {}

    def gradients_taken(self, parameters: Sequence[Tensor]) -> None:
        self._gradients = _samples({id(one): one.grad for one in parameters if one.grad is not None})

    def after_step(self, optimiser: Optimizer) -> dict[Layer, Update]:
        before, gradients, self._before, self._gradients = self._before, self._gradients, {}, {}
        pairs = [(one, group) for group in optimiser.param_groups for one in group["params"] if id(one) in before]
        after, changes = _samples({id(one): one for one, _ in pairs}), defaultdict[Layer, _Change](_Change)
        for parameter, group in pairs:
            old, new, gradient = (samples.get(id(parameter)) for samples in (before, after, gradients))
            if old is None or new is None or old.shape != new.shape:
                continue
            self._watcher.flow.has_moved |= not np.array_equal(old, new)
            is_known = gradient is not None and gradient.shape == old.shape and gradient.any()
            if (layer := self._layers.of(parameter)) and gradient is not None and is_known:
                self._add(changes[layer], parameter, group, old, new, gradient)
                # Another optimiser may keep what rounding takes away, and add it later.
                if parameter.dtype in SIXTEEN_BITS and type(optimiser).__module__.startswith("torch."):
                    changes[layer].coarse = parameter.dtype, self._watcher.ledger.fact(parameter).provenance.root
        sites = self.built.get(optimiser), self.scheduled.get(optimiser)
        return {layer: _summed_up(change, *sites) for layer, change in changes.items()}

    def _add(
        self, total: _Change, parameter: Tensor, group: Mapping[str, Any], old: Array, new: Array, gradient: Array
    ) -> None:
        weights, change, scale = old.astype(float), new.astype(float) - old, parameter.numel() / old.size
        total.elements += parameter.numel()
        total.weights += scale * float(weights @ weights)
        total.change += scale * float(change @ change)
        total.effect += scale * _effect(weights, change, gradient.astype(float), group) ** 2
        if (rate := group.get("lr")) is not None:
            total.rate = max(total.rate or 0.0, float(rate))
        start, has_gradient = self._at_rest.setdefault(parameter, old), gradient != 0
        unmoved = int((has_gradient & (new == start)).sum()) if start.shape == new.shape else 0
        total.with_gradient += scale * int(has_gradient.sum())
        total.unmoved += scale * unmoved
        if unmoved < UNMOVED * has_gradient.sum():
            self._at_rest[parameter] = new


def _effect(weights: Array, change: Array, gradient: Array, group: Mapping[str, Any]) -> float:
    """Return the norm of the part of a change that the gradient made, and not weight decay."""
    size, decay = float(np.linalg.norm(weights)), group.get("weight_decay")
    if not isinstance(decay, int | float) or not decay or not size:
        return float(np.linalg.norm(change))
    across = float(np.linalg.norm(change - weights * (change @ weights) / size**2))
    if group.get("decoupled_weight_decay", "momentum" in group):
        return across
    return across * min(1.0, float(np.linalg.norm(gradient)) / (decay * size))  # Adam sees the sum of the two


def _summed_up(total: _Change, optimiser: Site | None, scheduler: Site | None) -> Update:
    relative = math.sqrt(total.change / total.weights) if total.weights else None
    effect = math.sqrt(total.effect / total.weights) / total.rate if total.weights and total.rate else None
    weight, unmoved = math.sqrt(total.weights / total.elements), total.unmoved / total.with_gradient
    return Update(weight, relative, effect, total.rate, unmoved, total.coarse, optimiser, scheduler)


def _samples(tensors: Mapping[int, Tensor | None]) -> dict[int, Array]:
    """Return a sample of each tensor that can be read, with one transfer for each device and dtype."""
    groups: dict[tuple[torch.device, torch.dtype], dict[int, Tensor]] = defaultdict(dict)
    for key, whole in tensors.items():
        if whole is None or is_foreign(part := local_shard(whole)) or not is_readable(part) or is_freed(part):
            continue
        if part.is_floating_point() and part.element_size() > 1 and part.numel() and not torch_private.is_wrapper(part):
            groups[part.device, part.dtype][key] = spread_sample(part, KEPT)
    found: dict[int, Array] = {}
    for (_, dtype), parts in groups.items():
        wide = torch.promote_types(dtype, torch.float32)
        values = torch.cat(list(parts.values())).to("cpu", wide).split([len(part) for part in parts.values()])
        found |= {key: one.numpy().copy() for key, one in zip(parts, values, strict=True)}
    return found
