"""The weights of a run under their names, and what makes them start from the values of the base."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..._runs import files
from ..._runs.logs import Header, Weight
from ..._runs.pairing import pair_weights
from ..sources.modules import outermost_modules, plain_path, variable_names
from ..util.precision import dtype_name
from ..util.tensors import is_inexact
from . import values


class Weights:
    """Fills in the header's weights and pairs."""

    def __init__(self, header: Header, base: files.Recording | None, disturbance: float) -> None:
        self._header, self._base, self._disturbance = header, base, disturbance
        self._names, self._models = WeakIdKeyDictionary(), 0  # of parameters and modules
        self._own = dict[str, int]()  # the place of each weight in the header
        self._theirs = {weight.names[0]: number for number, weight in enumerate(base.header.weights)} if base else {}

    def name_of(self, thing: Tensor | nn.Module) -> str | None:
        name: str | None = self._names.get(thing)
        return name

    def number_of(self, name: str) -> int | None:
        """Return a weight's place in the base, which may be this run itself."""
        return self._own[name] if self._base is None else self._theirs.get(self._header.pairs.get(name, ""))

    def enrol(self, trained: Iterable[Tensor], writer: files.Writer) -> None:
        """Name the live models and these loose tensors. Then store their values, or give them those of the base."""
        named: dict[int, tuple[Tensor, list[str]]] = {}
        first = 0  # the weights of the first model
        for name, tensor in self._new(list(trained)):
            named.setdefault(id(tensor), (tensor, []))[1].append(name)
            first = len(named) if self._models == 1 else first
        new = []
        with writer.keeping() as keep:
            for tensor, names in named.values():
                own = values.whole(tensor)
                self._names[tensor], self._own[names[0]] = names[0], len(self._header.weights)
                new.append(Weight(tuple(names), tuple(tensor.shape), dtype_name(own.dtype), values.digest(own)))
                self._header.weights.append(new[-1])
                if self._base is None:
                    keep(files.weight_member(self._own[names[0]]), values.exactly(own))
        tensors = [tensor for tensor, _ in named.values()]
        for part in (slice(first), slice(first, None)):  # so that another model cannot take its partners
            if self._base is not None and new[part]:
                self._follow(self._base, new[part], tensors[part])

    def _new(self, trained: list[Tensor]) -> Iterator[tuple[str, Tensor]]:
        variables, ids, seen = variable_names(), set(map(id, trained)), set()
        roots = [root for root in outermost_modules() if any(map(self._is_new, root.parameters()))]
        roots.sort(key=lambda root: ids.isdisjoint(map(id, root.parameters())))  # those that are trained come first
        taken = defaultdict[str, int](int)
        for root in roots:
            # The first model has no prefix, so that a teacher beside it on one side does not rename it.
            prefix = variables.get(id(root), type(root).__name__) if self._models else ""
            prefix, taken[prefix] = f"{prefix}#{taken[prefix]}" if taken[prefix] else prefix, taken[prefix] + 1
            self._models += 1
            for path, module in root.named_modules():
                self._names.setdefault(module, plain_path(prefix, path))
            for path, parameter in root.named_parameters(remove_duplicate=False):
                if self._is_new(parameter):
                    seen.add(id(parameter))
                    yield plain_path(prefix, path), parameter
        for place, tensor in enumerate(trained):
            if id(tensor) not in seen and self._is_new(tensor):
                yield variables.get(id(tensor), f"tensor #{place}"), tensor

    def _is_new(self, tensor: Tensor) -> bool:
        has_values = not (tensor.is_meta or nn.parameter.is_lazy(tensor)) and tensor.element_size() > 1
        return has_values and is_inexact(tensor) and tensor.layout == torch.strided and tensor not in self._names

    def _follow(self, base: files.Recording, new: list[Weight], tensors: list[Tensor]) -> None:
        free = [weight for weight in base.header.weights if weight.names[0] not in self._header.pairs.values()]
        self._header.pairs |= pair_weights(new, free)
        for weight, tensor in zip(new, tensors, strict=True):
            number = self.number_of(weight.names[0])
            if number is not None and (stored := base.arrays(files.weight_member(number))):
                given = values.from_exact(stored)
                if self._disturbance:
                    given = given * values.disturbance(given.shape, self._disturbance, weight.names[0])
                values.assign(tensor, given)
