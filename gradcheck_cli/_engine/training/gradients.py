"""What is in each leaf's `.grad`: which backward passes put it there, and which steps have taken it.

There are many ways to clear a gradient, and some leave no mark but the values. So each is known by its size.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary, WeakIdRef

from ..compat import torch_private
from ..devices import is_foreign
from ..hooks.distributed import local_shard
from ..util.source import Site
from ..util.tensors import is_readable
from .parameters import Parameters

BY_HAND = 0  # in place of the id of an optimiser
MAX_DEPOSITS = 16  # the latest are remembered for one leaf


@dataclass(eq=False)
class Accumulation:
    """What one backward pass added to the gradients."""

    site: Site | None
    loss: Site | None  # the line that made its loss
    step: int
    route: int  # the same for passes that the program came to in the same way
    holders: int = 0  # the parameters of optimisers whose gradients it is still a part of
    stepped: dict[int, Site | None] = field(default_factory=dict)  # by each optimiser that took it, and where
    owners: set[int] = field(default_factory=set)  # the optimisers whose step came straight after it
    read: bool = False  # the program itself computed something from it, or kept it
    kept: bool = False  # that was more than a norm or another summary
    read_elsewhere: bool = False  # it did so at a leaf that is in no optimiser
    overflowed: bool = False
    cleared_at: Site | None = None


@dataclass(eq=False)
class GradState:
    """A gradient that is not all zero."""

    leaf: WeakIdRef
    grad: WeakIdRef
    size: float
    deposits: list[Accumulation] = field(default_factory=list)
    spent: dict[int, Site | None] = field(default_factory=dict)  # each optimiser that has stepped on some of it
    fresh: bool = True  # a backward pass has added to it since the last step
    scale: float = 1.0  # that a GradScaler has multiplied it by
    rescaled: bool = False  # a clip or a scaler has changed it since its size was taken


@dataclass(eq=False)
class RunningPass:
    """A backward pass that is under way. Its hooks may step optimisers before it has finished."""

    scaler: torch.amp.GradScaler | None
    deposit: Accumulation | None  # None if it does not accumulate, or its round is skimmed
    returned: tuple[Tensor, ...] = ()  # by `grad`
    stepped: dict[int, Tensor] = field(default_factory=dict)  # the parameters of those optimisers, by id
    arrived: dict[int, float] = field(default_factory=dict)  # the size of what it has sent each parameter, by id
    zeroed: dict[int, Site | None] = field(default_factory=dict)  # where a hook called `zero_grad` on each, by id

    @property
    def scale(self) -> float:
        return self.scaler.get_scale() if self.scaler else 1.0

    def discarded(self) -> dict[int, Site | None]:
        """Return the part of `zeroed` that got a gradient, and that no hook has stepped."""
        return {key: site for key, site in self.zeroed.items() if key in self.arrived and key not in self.stepped}


class GradTracker:
    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self.latest: Accumulation | None = None
        self.clearing: Site | None = None  # the last line that cleared a gradient
        self.is_used_in_hooks = False  # whether a hook in backward has stepped, cleared or clipped
        self.read = WeakIdKeyDictionary()  # the leaves whose gradients the program has computed something from
        self._held = WeakIdKeyDictionary()
        self._by_storage: dict[int, GradState] = {}
        self._by_leaf_storage: dict[int, GradState] = {}

    def forget(self) -> None:
        self.latest = None
        self._held.clear()
        self._by_storage.clear()
        self._by_leaf_storage.clear()

    def of(self, leaf: Tensor) -> GradState | None:
        held: GradState | None = self._held.get(leaf)
        return held

    def among(self, leaves: Iterable[Tensor]) -> list[GradState]:
        return [held for held in map(self.of, leaves) if held]

    def stored_in(self, key: int) -> GradState | None:
        held = self._by_storage.get(key)
        return held if held and held.grad() is not None else None

    def of_leaf_in(self, key: int) -> GradState | None:
        held = self._by_leaf_storage.get(key)
        leaf = held.leaf() if held and held.deposits else None
        return held if leaf is not None and torch_private.storage_key(leaf) == key else None

    def note_read(self, held: GradState, *, is_glance: bool = False) -> None:
        if (leaf := held.leaf()) is not None:
            self.read[leaf] = True
        for deposit in held.deposits:
            deposit.read, deposit.kept = True, deposit.kept or not is_glance
            deposit.read_elsewhere |= leaf is None or leaf not in self._parameters

    def refresh(self, leaves: Iterable[Tensor] | None = None) -> None:
        """Find out what the program has done to the gradients since they were last looked at."""
        known = list(self._held.keys()) if leaves is None else [leaf for leaf in leaves if leaf in self._held]
        for leaf, size in zip(known, sizes([leaf.grad for leaf in known]), strict=True):
            held = self._held[leaf]
            if not size or held.grad() is not leaf.grad:
                # One that lives on apart from its leaf was taken away to be used.
                self._drop(leaf, used=bool(size) or (leaf.grad is None and held.grad() is not None))
                continue
            if size != held.size and math.isfinite(size) and not held.rescaled:
                held.scale = 1.0
                if not held.fresh:  # it is decayed or overwritten between steps, and so is not just left there
                    self._drop(leaf, used=True)
            held.size, held.rescaled = size, False

    def _drop(self, leaf: Tensor, *, used: bool) -> None:
        held = self._held.pop(leaf)
        for deposit in held.deposits:
            deposit.holders -= leaf in self._parameters
            deposit.read, deposit.kept = deposit.read or used, deposit.kept or used
            deposit.cleared_at = self.clearing
        held.deposits = []

    def drop_cleared(self, leaves: Iterable[Tensor]) -> None:
        """Forget the gradients that have been cleared or replaced. Unlike `refresh`, this may run during a pass."""
        self.is_used_in_hooks = True
        known = [leaf for leaf in leaves if leaf in self._held]
        for leaf, size in zip(known, sizes([leaf.grad for leaf in known]), strict=True):
            if not size or self._held[leaf].grad() is not leaf.grad:
                self._drop(leaf, used=False)

    def add_so_far(self, running: RunningPass, leaves: Sequence[Tensor]) -> None:
        """Record what a pass has added to these leaves until now, when one of its hooks steps on them."""
        if running.deposit is None:
            return
        self.drop_cleared(leaves)
        for leaf in leaves:
            # Hooks are not traced, so one may have cleared this gradient in place since it last stepped on it.
            if self._is_spent(leaf, running.deposit):
                self._drop(leaf, used=True)
        self._add(running.deposit, leaves, running.scale)
        for leaf in leaves:
            # A hook may also have unscaled it. Only one that is as it arrived is known to be scaled.
            if (held := self.of(leaf)) and held.size != running.arrived.get(id(leaf)):
                held.scale = 1.0

    def add_before_clip(self, running: RunningPass, leaves: Sequence[Tensor]) -> None:
        """Record what a pass has added to these leaves until now, when one of its hooks clips them.

        A gradient that is as a step of this pass left it stays spent, which shows that the clip is too late.
        """
        self.drop_cleared(leaves)
        changed = []
        for leaf, size in zip(leaves, sizes([leaf.grad for leaf in leaves]), strict=True):
            held = self.of(leaf)
            is_spent = running.deposit is not None and self._is_spent(leaf, running.deposit)
            if not (held and is_spent and (held.rescaled or held.size == size)):
                changed.append(leaf)
        self.add_so_far(running, changed)

    def add_rest(self, running: RunningPass, leaves: Sequence[Tensor]) -> None:
        """Record what a pass that has ended added to these leaves, and what its hooks did after their steps."""
        if running.deposit is None:
            return
        taken = {id(leaf): leaf for leaf in running.stepped.values() if self._is_spent(leaf, running.deposit)}
        self.refresh(taken.values())
        self._add(running.deposit, [leaf for leaf in leaves if id(leaf) not in taken], running.scale)
        pairs = ((held.grad(), held) for held in self._held.values())
        self._by_storage = {torch_private.storage_key(grad): held for grad, held in pairs if grad is not None}
        self._by_leaf_storage = {torch_private.storage_key(leaf): held for leaf, held in self._held.items()}

    def _is_spent(self, leaf: Tensor, deposit: Accumulation) -> bool:
        """Whether a step has taken what that pass added to the leaf's gradient."""
        return (held := self.of(leaf)) is not None and not held.fresh and deposit in held.deposits

    def _add(self, deposit: Accumulation, leaves: Sequence[Tensor], scale: float) -> None:
        self.latest = deposit
        for leaf, size in zip(leaves, sizes([leaf.grad for leaf in leaves]), strict=True):
            held = self.of(leaf)
            if size is None:
                deposit.read = deposit.kept = True  # there is no telling
            if not size or (held and held.size == size and held.grad() is leaf.grad):
                continue
            held = self._held[leaf] = held or GradState(WeakIdRef(leaf), WeakIdRef(leaf.grad), size)
            held.grad, held.size, held.fresh, held.scale = WeakIdRef(leaf.grad), size, True, scale
            if deposit not in held.deposits:  # it is there already if a hook has clipped this gradient
                held.deposits = [*held.deposits[1 - MAX_DEPOSITS :], deposit]
                deposit.holders += leaf in self._parameters
            if not math.isfinite(size):
                for part in held.deposits:
                    part.overflowed = True

    def take(self, optimiser: int, parameters: Sequence[Tensor], site: Site | None) -> None:
        """Record that an optimiser's step is computed from these parameters' gradients."""
        for held in self.among(parameters):
            held.spent[optimiser], held.fresh = site, False
            held.deposits[-1].owners.add(optimiser)
            for deposit in held.deposits:
                deposit.stepped[optimiser] = site

    def accept(self, leaves: Sequence[Tensor]) -> None:
        """Measure these gradients again, without taking a change in them for the program's own doing."""
        for held in self.among(leaves):
            held.rescaled = True
        self.refresh(leaves)


def are_empty(leaves: Sequence[Tensor]) -> bool:
    """Whether every gradient of these leaves is None or zero, whatever made it."""
    return all(size == 0 for size in sizes([leaf.grad for leaf in leaves]))


def is_freed(tensor: Tensor) -> bool:
    """Whether a tensor's memory has been taken from it, as FSDP does to a gathered weight. To read it would crash."""
    if not is_readable(tensor) or torch_private.is_wrapper(tensor):
        return False
    return tensor.numel() > 0 and not tensor.untyped_storage().nbytes()


def sizes(tensors: Sequence[Tensor | None], order: int = 1) -> list[float | None]:
    """Return the norm of each tensor: 0 for None, and None if it cannot be read.

    Of a sharded one it is that of this rank's part. A device is waited for once.
    """
    found: list[float | None] = [0.0 if tensor is None else None for tensor in tensors]
    norms: dict[int, Tensor] = {}
    for index, whole in enumerate(tensors):
        if whole is None or is_foreign(tensor := local_shard(whole)):
            continue  # to read it may be a collective op
        values = tensor.detach().coalesce().values() if tensor.layout == torch.sparse_coo else tensor.detach()
        if is_readable(values) and values.element_size() > 1 and not is_freed(values):
            wide = torch.promote_types(values.dtype, torch.float32)
            norms[index] = torch.linalg.vector_norm(values, order, dtype=wide)
    for index, size in zip(norms, numbers(list(norms.values())), strict=True):
        found[index] = size
    return found


def numbers(scalars: Sequence[Tensor]) -> list[float]:
    """Return the values of tensors with no dimensions. Each device is waited for once."""
    places: dict[torch.device, list[int]] = defaultdict(list)
    for index, scalar in enumerate(scalars):
        places[scalar.device].append(index)
    found: dict[int, float] = {}
    for indices in places.values():
        found.update(zip(indices, torch.stack([scalars[i] for i in indices]).tolist(), strict=True))
    return [found[index] for index in range(len(scalars))]
