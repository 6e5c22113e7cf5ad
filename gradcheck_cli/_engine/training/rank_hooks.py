"""Hooking the program's collectives and its DistributedDataParallel, from the moment that it has other ranks."""

import contextlib
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel

from ..compat.patching import Patches
from ..hooks import distributed
from ..hooks.distributed import CollectiveCall
from ..ranks.lockstep import note_writes
from ..sources.modules import live_instances
from ..util import source
from ..util.source import Site
from .emitter import EventEmitter
from .wrappers import with_hooks


class RankHooks:
    def __init__(self, watcher: EventEmitter) -> None:
        self.any_other = False  # whether the program has ever had other ranks
        self.collectives = Counter[tuple[int, ...]]()  # by the ranks of their group, all of which count the same
        self.in_pairs = False  # whether it sends or receives, as a pipeline does
        self.wrappers = weakref.WeakSet[DistributedDataParallel]()
        self.bypassed: Site | None = None  # where a wrapped module was called without its wrapper
        self.unsynced: Site | None = None  # the latest forward of a wrapper, if that was under `no_sync`
        self._watcher, self._errors, self._undo = watcher, watcher.own_errors, Patches()
        self._wrapped = weakref.WeakSet[torch.nn.Module]()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with self._undo:
            if torch.distributed.is_available():
                self._undo.enter_context(distributed.on_joining(self._errors.guarded(self._joined)))
                if distributed.world_size() > 1:
                    self._joined()
                    for wrapper in live_instances(DistributedDataParallel, "reducer"):
                        self._built(wrapper)
            yield

    def _joined(self) -> None:
        if distributed.world_size() == 1:
            return
        self._watcher.monitor.joined(distributed.rank())
        if not self.any_other:
            self.any_other = True
            self._undo.enter_context(distributed.hearing_collectives(self._errors.guarded(self._heard)))
            self._undo.wrap(DistributedDataParallel, "__init__", with_hooks(self._errors, after=self._built))
            self._undo.wrap(DistributedDataParallel, "forward", with_hooks(self._errors, before=self._forward))

    def _heard(self, launch: CollectiveCall) -> None:
        if launch.name in ("send", "recv"):
            self.in_pairs = True
        else:
            self.collectives[launch.ranks] += 1
        watcher = self._watcher
        waits = any(map(watcher.ledger.taints.deferred.would_wait, launch.given))
        if watcher.in_own_thread() and not watcher.paused and not (watcher.pace.skims and waits):
            note_writes(watcher, launch)

    def _built(self, wrapper: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
        if not self._wrapped:
            self._undo.callback(register_module_forward_pre_hook(self._errors.guarded(self._called)).remove)
        self.wrappers.add(wrapper)
        self._wrapped.update(wrapper.module.modules())

    def _forward(self, wrapper: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
        if torch.is_grad_enabled():
            self.unsynced = None if wrapper.require_backward_grad_sync else source.here()

    def _called(self, module: torch.nn.Module, args: Any) -> None:
        is_direct = self.bypassed is None and not distributed.is_inside_ddp() and module in self._wrapped
        if is_direct and torch.is_grad_enabled():
            self.bypassed = source.here()
