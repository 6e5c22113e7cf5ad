"""Hooking what clears, unscales, clips, reads and writes the gradients."""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, SupportsFloat

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer

from ..compat import op_names, torch_modes, torch_private
from ..compat.patching import Patches
from ..hooks.distributed import local_shard
from ..trace.facts import Op
from ..util import source
from ..util.tensors import is_readable
from ..util.trees import tensors_in
from . import events
from .emitter import EventEmitter
from .gradients import GradState, RunningPass, are_empty
from .parameters import parameters_of
from .wrappers import with_hooks

_CLEARING = {"zero_", "fill_", "_foreach_zero_"}
_NOT_READING = {"data", "detach", "detach_", "requires_grad_", *_CLEARING, *op_names.TEMPLATED}
_CLAMPS = {"clamp_", "clip_", "clamp_min_", "clamp_max_", "_foreach_clamp_min_", "_foreach_clamp_max_"}
_MULTIPLYING = {"mul_", "div_", "_foreach_mul_", "_foreach_div_"}
_RESCALING = {"mul", "div", "true_divide", "clamp", "clip", "sign", "sign_", *_MULTIPLYING, *_CLAMPS}
_GLANCES = {"norm", "vector_norm", "_foreach_norm", "mean", "std", "max", "min", "isfinite", "isnan", "isinf"}
_WRITING = {"add_", "sub_", "copy_", "addmm_", "addcmul_", "index_add_", "scatter_add_", "__setitem__"}


class _Paused(torch_modes.SetAside):
    """Pauses the trace, since what torch itself does with the gradients is no use of them by the program."""

    def __init__(self, watcher: EventEmitter) -> None:
        super().__init__(watcher)
        self._watcher, self._applies = watcher, not watcher.paused and watcher.in_own_thread()

    def __enter__(self) -> None:
        if self._applies:
            self._watcher.paused = True
            super().__enter__()

    def __exit__(self, *error: object) -> None:
        if self._applies:
            super().__exit__()
            self._watcher.paused = False


class GradientHooks:
    def __init__(self, watcher: EventEmitter) -> None:
        self._watcher, self._gradients, self._errors = watcher, watcher.gradients, watcher.own_errors
        self._untraced = functools.partial(_Paused, watcher)
        self.around_unscale = with_hooks(self._errors, before=self._before_unscale, inside=self._untraced)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        untraced = self._untraced
        measuring, clipping = torch_private.clipping_functions()
        with Patches() as patches:
            for cls in (Optimizer, torch.nn.Module):
                patches.wrap(cls, "zero_grad", with_hooks(self._errors, inside=untraced, after=self._zeroed))
            for module, name in measuring:
                patches.wrap(module, name, with_hooks(self._errors, inside=untraced))
            for module, name in clipping:
                patches.wrap(
                    module, name, with_hooks(self._errors, first=_listed, before=self._before_clip, inside=untraced)
                )
            by_value = with_hooks(self._errors, first=_listed, before=self._before_clip_by_value)
            # Around its two halves, this clip only reads each `.grad`, which is far quicker with no mode.
            by_norm = with_hooks(self._errors, inside=functools.partial(torch_modes.SetAside, self._watcher))
            for module in (torch.nn.utils, torch.nn.utils.clip_grad):
                patches.wrap(module, "clip_grad_value_", by_value)
                patches.wrap(module, "clip_grad_norm_", by_norm)
            yield

    def _zeroed(self, owner: Optimizer | torch.nn.Module, *args: Any, **kwargs: Any) -> None:
        if self._watcher.follows_gradients:
            self._gradients.clearing = source.here()
            self._gradients.refresh(parameters_of(owner) if isinstance(owner, Optimizer) else None)
            self._watcher.emit(events.ZeroGrad, owner)
        elif running := self._watcher.hooked_pass:
            parameters = parameters_of(owner) if isinstance(owner, Optimizer) else tuple(owner.parameters())
            self._gradients.clearing = source.here()
            self._gradients.drop_cleared(parameters)
            running.zeroed.update(dict.fromkeys(map(id, parameters), self._gradients.clearing))

    def _before_unscale(self, scaler: torch.amp.GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        if self._watcher.follows_gradients and scaler.is_enabled():
            for held in self._rescaling(parameters_of(optimizer)):
                held.scale = 1.0

    def _before_clip(self, parameters: Any, max_norm: float, total_norm: Tensor, foreach: Any = None) -> None:
        if (leaves := _leaves_in(parameters)) is None or torch_private.is_capturing() or not is_readable(total_norm):
            return
        if not isinstance(max_norm, SupportsFloat):  # torch is about to deal with that
            return
        if self._watcher.follows_gradients:
            gradients = self._rescaling(leaves)
        elif running := self._watcher.hooked_pass:
            gradients = self._rescaling_in_hook(running, leaves)
        else:
            return
        # While the trace is paused, the clip is a part of an optimiser's own step.
        if math.isfinite(limit := float(max_norm)) and not self._watcher.paused:
            norm = float(total_norm)
            self._watcher.emit(events.Clip, tuple(leaves), tuple(gradients), norm != 0, limit, norm > limit, norm)

    def _before_clip_by_value(self, parameters: Any, clip_value: float, foreach: Any = None) -> None:
        """Announce a clip by value in a hook. Anywhere else, the trace sees its ops."""
        running, leaves = self._watcher.hooked_pass, _leaves_in(parameters)
        if running is None or leaves is None or self._watcher.paused:
            return
        gradients = self._rescaling_in_hook(running, leaves)
        if 0 < (limit := float(clip_value)) < math.inf:
            changes = _any_above([leaf.grad for leaf in leaves if leaf.grad is not None], limit)
            self._watcher.emit(events.Clip, tuple(leaves), tuple(gradients), not are_empty(leaves), limit, changes)

    def _rescaling_in_hook(self, running: RunningPass, leaves: Sequence[Tensor]) -> list[GradState]:
        """Return the states of the gradients that a hook in backward is about to clip."""
        self._gradients.add_before_clip(running, leaves)
        gradients = self._gradients.among(leaves)
        for held in gradients:
            held.rescaled = True
        return gradients

    def _rescaling(self, leaves: Sequence[Tensor]) -> list[GradState]:
        """Announce that these leaves' gradients are about to be scaled, and return their states."""
        storages = frozenset(torch_private.storage_key(leaf.grad) for leaf in leaves if leaf.grad is not None)
        self._watcher.emit(events.BeforeRescale, storages)
        self._gradients.refresh(leaves)
        gradients = self._gradients.among(leaves)
        for held in gradients:
            held.rescaled = True
        return gradients

    def assigned(self, leaf: Tensor, value: object) -> None:
        """Note that the program sets a `.grad`, to a tensor or to None."""
        if not self._watcher.pace.is_whole or self._watcher.paused:
            return
        if isinstance(value, Tensor):
            self._watcher.emit(events.GradientWritten, torch_private.storage_key(value))
        else:
            self._gradients.clearing = source.here()

    def before_op(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if op.name in _RESCALING:
            self._watcher.emit(events.BeforeRescale, frozenset(fact.key for fact in op.operands))
        elif op.name in _WRITING and op.operands:
            self._watcher.emit(events.GradientWritten, op.operands[0].key)
        gradients = [held for fact in op.operands if (held := self._gradients.stored_in(fact.key))]
        if gradients and self._watcher.follows_gradients:
            self._uses(gradients, op, args, kwargs)

    def _uses(self, gradients: Sequence[GradState], op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if op.name in _CLEARING:
            self._gradients.clearing = op.site
        elif op.name in _CLAMPS:
            self._before_clamp(gradients, tensors_in(args[:1]), (*args[1:], *kwargs.values()))
        elif op.name not in _NOT_READING:
            for held in gradients:
                self._gradients.note_read(held, is_glance=op.name in _GLANCES)
                if op.name in _MULTIPLYING:  # it may be unscaled by hand, which its size does not show after a clip
                    held.scale = 1.0

    def _before_clamp(self, gradients: Sequence[GradState], tensors: Sequence[Tensor], bounds: Sequence[Any]) -> None:
        limit = min((abs(bound) for bound in bounds if isinstance(bound, int | float)), default=math.inf)
        for held in gradients:
            held.rescaled = True
        if 0 < limit < math.inf:
            self._watcher.emit(events.Clip, (), tuple(gradients), True, float(limit), _any_above(tensors, limit))


def _any_above(tensors: Sequence[Tensor], limit: float) -> bool:
    return any(bool((part.abs() > limit).any()) for part in map(local_shard, tensors) if is_readable(part))


def _leaves_in(parameters: Any) -> Sequence[Tensor] | None:
    """Return the tensors that a clip is given, or None for a generator, which can be walked only once."""
    if isinstance(parameters, Tensor):
        return [parameters]
    return parameters if isinstance(parameters, Sequence) else None


def _listed(parameters: Any) -> Any:
    return list(parameters) if isinstance(parameters, Iterator) else parameters
