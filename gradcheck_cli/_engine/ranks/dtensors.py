"""A DTensor is one value that the ranks of its mesh hold together, so the checks see it as its full tensor."""

import copy
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ..call.inventory import Slot
from ..call.repeatable import RepeatableCall, floating_outputs
from ..devices import is_foreign
from ..hooks.distributed import is_dtensor, mesh_ranks
from ..util import source
from ..util.trees import map_tensors

Holders = tuple[int, ...]  # the ranks that hold one value


@dataclass(frozen=True, eq=False)
class Unwrapped(RepeatableCall):
    """Its first argument holds plain tensors, from which each call makes the DTensors. It returns plain tensors too."""

    wrapped: tuple[Slot, ...] = ()
    meshes: dict[str, Holders] = field(default_factory=dict)  # of the outputs that its last call gave as DTensors

    def invoke(self, args: Sequence[Any], kwargs: Mapping[str, Any], leaves: Sequence[Tensor]) -> Any:
        pairs = zip(self.wrapped, args[0], strict=True)
        made = {id(slot.tensor): source.enter(_like, slot.tensor, value) for slot, value in pairs}
        for slot in self.wrapped:
            for setter in slot.setters:
                setter(made[id(slot.tensor)])
        args, kwargs = map_tensors((args[1:], kwargs), lambda tensor: made.get(id(tensor), tensor))
        returned = source.enter(self.fn, *args, **kwargs)
        self.meshes.update({name: mesh_ranks(t) for name, t in floating_outputs(returned) if is_dtensor(t)})
        returned = source.enter(map_tensors, returned, whole)
        return returned if self.transform is None else source.enter(self.transform, returned, leaves)

    def holders_of(self, name: str) -> Holders | None:
        """Those that the placements of an input or an output declare."""
        inputs = {slot.name: mesh_ranks(slot.tensor) for slot in self.wrapped if not _is_partial(slot.tensor)}
        return (inputs | self.meshes).get(name)


def unwrapped(subject: RepeatableCall) -> Unwrapped:
    """Every rank of a mesh must call this together."""
    inventory, values, wrapped, stand_ins = copy.copy(subject.inventory), list(subject.values), [], []
    inventory.slots, inventory.bindings = list(subject.slots), list(inventory.bindings)
    for index, (slot, value) in enumerate(zip(subject.slots, subject.values, strict=True)):
        if is_dtensor(slot.tensor):
            with torch.no_grad():
                values[index] = (value.to_local() if _is_partial(value) else whole(value)).clone()  # type: ignore[attr-defined]
            stand_ins.append(values[index].clone().requires_grad_(slot.differentiable))
            inventory.slots[index] = Slot(slot.name, slot.kind, stand_ins[-1], slot.differentiable)
            kept = slot.tensor if slot.stands_for is None else slot.stands_for
            inventory.bindings += [functools.partial(setter, kept) for setter in slot.setters]
            wrapped.append(slot)
    same = Unwrapped(**vars(subject), wrapped=tuple(wrapped))
    return replace(same, args=(tuple(stand_ins), *subject.args), inventory=inventory, values=tuple(values))


def whole(tensor: Any) -> Tensor:
    full: Tensor = tensor.full_tensor() if is_dtensor(tensor) else tensor
    return full.clone() if is_foreign(full) else full  # any op waits for the result of a functional collective


def _is_partial(tensor: Any) -> bool:
    """Each rank's summand is then an input of its own."""
    return any(placement.is_partial() for placement in tensor.placements)


def _like(template: Any, value: Tensor) -> Any:
    from torch.distributed.tensor import DTensor, Replicate

    mesh, placements = template.device_mesh, template.placements
    if _is_partial(template):
        return DTensor.from_local(value, mesh, placements, shape=template.shape, stride=template.stride())
    return DTensor.from_local(value, mesh, [Replicate()] * mesh.ndim).redistribute(mesh, placements)
