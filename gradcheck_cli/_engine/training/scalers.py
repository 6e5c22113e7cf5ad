"""Hooking GradScalers, and telling by how much the loss of a backward pass was scaled."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler

from ..compat import node_names, torch_modes, torch_nodes, torch_private
from ..compat.patching import Patches
from ..trace.graph import node_of
from ..trace.live import BackwardCall
from ..util.tensors import is_readable
from ..util.trees import tensors_in
from . import events
from .emitter import EventEmitter
from .own_errors import Hook
from .wrappers import with_hooks

_KEY = "gradcheck_cli.scaler"  # on the node of a scaled loss
MAX_SCALING_OPS = 4  # between a scaled loss and the tensor that is given to backward


class ScalerHooks:
    """Follows GradScaler and its subclasses. `around_unscale` is the wrapper to put around their `unscale_`."""

    def __init__(self, watcher: EventEmitter, around_unscale: Callable[[Hook], Hook]) -> None:
        self.in_use: GradScaler | None = None  # it has scaled something, and has not been updated since
        self.updates = 0  # of all scalers
        self.is_stepping = False  # a scaler's `step` is running, which keeps an overflow from the parameters
        self._watcher, self._errors, self._around_unscale = watcher, watcher.own_errors, around_unscale
        self._scaled_upstream = False  # `in_use` has scaled a tensor outside the graph since the last pass
        self._wrapped: set[type] = set()
        self._undo = Patches()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with self._undo as undo:
            undo.callback(self._wrapped.clear)
            undo.wrap(GradScaler, "__init__", with_hooks(self._errors, after=self._built))
            self._wrap_classes(GradScaler)
            yield

    def _built(self, *args: Any, **kwargs: Any) -> None:
        self._wrap_classes(GradScaler)  # its class may be newer than our hooks

    def _wrap_classes(self, cls: type[GradScaler]) -> None:
        """Hook the methods that a class and its subclasses define. An override need not call the original."""
        if cls not in self._wrapped:
            self._wrapped.add(cls)
            wrappers = {
                "scale": self._around_scale,
                "unscale_": self._around_unscale,
                "step": with_hooks(self._errors, inside=self._stepping),
                "update": with_hooks(self._errors, after=self._updated),
            }
            for name in wrappers.keys() & vars(cls).keys():
                self._undo.wrap(cls, name, wrappers[name])
        for subclass in cls.__subclasses__():
            self._wrap_classes(subclass)

    def _around_scale(self, original: Hook) -> Hook:
        @functools.wraps(original)
        def scale(scaler: GradScaler, *args: Any, **kwargs: Any) -> Any:
            if not self._watcher.in_own_thread() or not scaler.is_enabled():
                return original(scaler, *args, **kwargs)
            with self._errors:
                self._watcher.emit(events.BeforeScale, tuple(tensors_in(args, kwargs)))
            return self._marked(scaler, original(scaler, *args, **kwargs))

        return scale

    def _marked(self, scaler: GradScaler, scaled: Any) -> Any:
        """Mark what `scale` has returned, and return it. An iterator stays lazy."""
        if isinstance(scaled, Iterator):
            return map(functools.partial(self._marked, scaler), scaled)
        with self._errors, torch_modes.untraced():
            self.in_use = scaler
            for node in map(node_of, tensors_in([scaled])):
                if node is None:
                    self._scaled_upstream = True
                else:
                    node.metadata[_KEY] = scaler
        return scaled

    @contextlib.contextmanager
    def _stepping(self) -> Iterator[None]:
        before, self.is_stepping = self.is_stepping, True
        try:
            yield
        finally:
            self.is_stepping = before

    def _updated(self, scaler: GradScaler, *args: Any, **kwargs: Any) -> None:
        if scaler is self.in_use:
            self.in_use, self._scaled_upstream = None, False
        self.updates += 1

    def scaler_of(self, call: BackwardCall) -> GradScaler | None:
        """Return the scaler that scaled the loss or the upstream gradient of a pass that is about to run."""
        scaled_upstream, self._scaled_upstream = self._scaled_upstream, False
        if self.in_use is None and not self.updates:  # the program has no scaler
            return None
        if scaled_upstream and call.has_upstream:
            return self.in_use
        return next((node.metadata[_KEY] for node in call.graph.notes if _KEY in node.metadata), None)


def has_float16(call: BackwardCall) -> bool:
    """Whether a pass has gradients in float16, without which there is no reason to scale a loss."""
    nodes = (node for graph in (call.graph, *call.graph.inner) for node in graph.notes)
    return any(torch.float16 in torch_nodes.upstream_dtypes(node) for node in nodes)


def constant_factors(losses: Sequence[Tensor]) -> list[Tensor]:
    """Return the single numbers that the last few ops multiplied a loss by, as in `(loss * scale).backward()`."""
    factors: list[Tensor] = []
    node = node_of(losses[0]) if losses else None
    for _ in range(MAX_SCALING_OPS):
        if node is None or (kind := torch_nodes.node_kind(node)) not in node_names.SCALINGS:
            break
        below = [child for child, _ in node.next_functions if child is not None]
        if len(below) != 1:
            break
        if kind == node_names.PRODUCT:
            factors += torch_nodes.saved_tensors(node, unpacks=False).values()
        node = below[0]
    return [factor for factor in factors if factor.numel() == 1 and not factor.is_complex()]


def upstream_factors(upstream: Sequence[Tensor]) -> list[Tensor]:
    """Return the number that fills each upstream gradient, as in `loss.backward(torch.tensor(scale))`.

    It is 0 for one whose elements differ. The numbers stay tensors, so that no device is waited for.
    """
    factors = []
    for gradient in upstream:
        is_plain = is_readable(gradient) and not torch_private.is_wrapper(gradient) and gradient.layout == torch.strided
        if is_plain and gradient.is_floating_point() and gradient.numel():
            least, greatest = gradient.detach().aminmax()
            factors.append(torch.where(least == greatest, greatest, 0))
    return factors
