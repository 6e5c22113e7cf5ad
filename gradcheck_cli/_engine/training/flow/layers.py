"""Which layer each parameter and each module belongs to, under the names that the user knows."""

from collections.abc import Iterable

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ...sources.modules import outermost_modules, plain_path, variable_names
from ...trace.layers import Layer
from ...util.source import Site
from ..watcher import Watcher

MAX_SEARCHES = 8  # of all live modules, each of which takes a while
MAX_LAYERS = 2048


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
        variables = variable_names()
        roots = [root for root in outermost_modules() if not new.keys().isdisjoint(map(id, root.parameters()))]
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
                name, made_at = plain_path(prefix, path), self._watcher.made_at.get(module)
                if module is root.get_submodule(path) and any(module.children()) and not _is_torchs(module):
                    for key, one in module.named_parameters(recurse=False):  # such as a gate or a first state
                        self._put(plain_path(name, key), [one], self._watcher.ledger.fact(one).provenance.site)
                else:
                    self._put(name or own_name, [*own, root.get_submodule(path)], made_at)

    def _put(self, name: str, things: Iterable[Tensor | nn.Module], made_at: Site | None) -> None:
        if name in self._by_name or len(self._by_name) < MAX_LAYERS:
            self._table.update(dict.fromkeys(things, self._by_name.setdefault(name, Layer(name, made_at))))


def _is_torchs(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn.") and type(module) is not nn.Module
