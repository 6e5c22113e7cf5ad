"""Which layer each parameter and each module belongs to, under the names that the user knows."""

import sys
import traceback
from collections.abc import Iterable, Iterator

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ...._model.frames import is_machinery
from ...sources.modules import live_modules
from ...trace.layers import Layer
from ...util.source import Site
from ..watcher import Watcher

MAX_SEARCHES = 8  # of all live modules, each of which takes a while
MAX_LAYERS = 2048
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")  # torch's own steps in a path


class Layers:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher, self._searches = watcher, 0
        self._table = WeakIdKeyDictionary()  # of parameters and modules
        self._by_name: dict[str, Layer] = {}

    def of(self, thing: Tensor | nn.Module | None) -> Layer | None:
        layer: Layer | None = None if thing is None else self._table.get(thing)
        return layer

    def enrol(self, parameters: Iterable[Tensor]) -> None:
        """Find the layers of the parameters that have none yet, and of all others that optimisers hold."""
        new = {id(one): one for one in parameters if one.requires_grad and one not in self._table}
        if not new or self._searches >= MAX_SEARCHES:
            return
        self._searches += 1
        new |= {id(one): one for one in self._watcher.parameters.tensors() if one not in self._table}
        variables = _variables()
        roots = [root for root in _roots() if not new.keys().isdisjoint(map(id, root.parameters()))]
        for root in roots:
            own_name = variables.get(id(root), type(root).__name__)
            prefix = own_name if len(roots) > 1 or self._by_name else ""
            self._enrol_model(root, prefix, own_name, new)
        for parameter in new.values():
            name = variables.get(id(parameter), f"a {tuple(parameter.shape) or 'scalar'} tensor")
            self._put(name, [parameter], self._watcher.ledger.fact(parameter).provenance.site)

    def _enrol_model(self, root: nn.Module, prefix: str, own_name: str, new: dict[int, Tensor]) -> None:
        for path, module in root.named_modules():
            if own := [new.pop(id(one)) for one in module.parameters(recurse=False) if id(one) in new]:
                path = path.partition("parametrizations")[0].rstrip(".")
                name = ".".join(part for part in (prefix, *path.split(".")) if part and part not in _WRAPPERS)
                self._put(name or own_name, [*own, root.get_submodule(path)], self._watcher.made_at.get(module))

    def _put(self, name: str, things: Iterable[Tensor | nn.Module], made_at: Site | None) -> None:
        if name in self._by_name or len(self._by_name) < MAX_LAYERS:
            self._table.update(dict.fromkeys(things, self._by_name.setdefault(name, Layer(name, made_at))))


def _roots() -> Iterator[nn.Module]:
    """Yield the modules that are in no other, the largest first, and without a wrapper for data parallelism."""
    modules = live_modules()
    inner = {id(child) for module in modules for child in module.children()}
    for root in sorted((one for one in modules if id(one) not in inner), key=lambda one: -len(list(one.modules()))):
        yield root.module if isinstance(root, nn.DataParallel | nn.parallel.DistributedDataParallel) else root


def _variables() -> dict[int, str]:
    """Return the names that the running code has for modules and leaves, by their ids. An outer function's wins."""
    names: dict[int, str] = {}
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if not is_machinery(frame.f_code.co_filename):
            scope = frame.f_globals | dict(frame.f_locals)
            scope |= getattr(scope.pop("self", None), "__dict__", {})
            kept = ((name, value) for name, value in scope.items() if issubclass(type(value), nn.Module | Tensor))
            names |= {id(value): name for name, value in reversed(list(kept))}
    return names
