"""Skimming: a list of the latest ops, which is looked at only once there is a NaN or an error to explain.

Skimmed ops leave no lineage, so nothing is known of cuts, or of what depends on what.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ..compat import op_names, torch_modes, torch_private
from ..compat.torch_nodes import Node
from ..util.source import Site
from ..util.trees import tensors_in
from .facts import Op, Phase, Provenance
from .finite import bad_among, is_bad
from .graph import NodeNote, attach, tag
from .ledger import Ledger

# Rare, and needed in full: they change what a tensor is, or make one whose values mean nothing yet.
UNSKIMMED = {"backward", "grad", "set_data", "Parameter", "__deepcopy__", *op_names.UNINITIALISED}
# The tape keeps tensors alive. Past either of these, it checks that they are finite and lets them go.
MAX_ELEMENTS = 2**22
MAX_ENTRIES = 8192

# One result of an op: the op's name, line, serial and arguments, then the result and its node. It is no NamedTuple
# since to make one of those would double what an op costs.
Entry = tuple[str, Site | None, int, Sequence[Any], Mapping[str, Any] | None, Tensor, Node]


class Tape:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._entries: list[Entry] = []
        self._elements = 0
        self._blanks: dict[int, Tensor] = {}  # from `empty`, by storage, while only finite values are assigned to them
        self._would_wait = ledger.taints.deferred.would_wait
        ledger.taints.catch_up = self.read

    def add(self, entry: Entry, elements: int) -> bool:
        """Append an entry, and return whether it is time to `release`."""
        self._entries.append(entry)
        self._elements += elements
        return self._elements > MAX_ELEMENTS or len(self._entries) > MAX_ENTRIES

    def note_blank(self, tensor: Tensor) -> None:
        """Hear of a tensor from `empty`. It is kept, so that no other gets its storage's key."""
        if self._elements + tensor.numel() <= MAX_ELEMENTS and len(self._blanks) < MAX_ENTRIES:
            self._blanks[torch_private.storage_key(tensor)] = tensor.detach()
            self._elements += tensor.numel()

    def before_write(self, name: str, site: Site | None, targets: Sequence[Tensor], args: Sequence[Any]) -> int:
        """Record that an op is about to write to `targets`, and return its serial.

        The tape is read first if they hold a NaN, since that is not this op's doing.
        """
        serial = next(self._ledger.serials)
        if not (self._blanks and self._fills_a_blank(name, targets, args)):
            if any(map(self._is_seen_bad, targets)):
                self.read()
            self._ledger.taints.before_write(serial, targets[0])
        results = tuple(map(self._ledger.fact, targets))
        op = Op(name, op_names.spelled(name), site, serial, Phase(), (), results, writes=True)
        self._ledger.writes.put_all(map(torch_private.storage_key, targets), op)
        return serial

    def _fills_a_blank(self, name: str, targets: Sequence[Tensor], args: Sequence[Any]) -> bool:
        """Tell whether any NaN in the target is one that `empty` left, before this write and after it."""
        keys, value = list(map(torch_private.storage_key, targets)), args[-1] if args else None
        is_copied = name in ("__setitem__", "copy_") and isinstance(value, Tensor) and value.dtype == targets[0].dtype
        if is_copied and keys[0] in self._blanks and not self._would_wait(args[-1]) and not is_bad(value):
            return True
        for key in keys:
            self._blanks.pop(key, None)
        return False

    def _is_seen_bad(self, tensor: Tensor) -> bool:
        return not self._would_wait(tensor) and is_bad(tensor)

    def clear(self) -> list[Entry]:
        entries, self._entries, self._elements = self._entries, [], 0
        self._blanks.clear()
        return entries

    def release(self) -> None:
        """Let go of the tensors, and keep only the line of each node. What explains a NaN or an Inf is read."""
        entries = self.clear()
        bad = set(map(id, bad_among([entry[5] for entry in entries])))
        involved = (tensors_in([entry[5], *entry[3]], entry[4]) for entry in entries if id(entry[5]) in bad)
        storages = {torch_private.storage_key(tensor) for tensors in involved for tensor in tensors}
        telling = []
        for entry in entries:
            name, site, serial, _, _, result, node = entry
            if bad and (storage := torch_private.storage_key(result)) in storages:
                telling.append(entry)
                continue
            if bad and not torch_private.is_view(result):  # its storage may have been that of an earlier NaN
                self._ledger.taints.mark(storage, None)
            if node is not None:
                tag(node, name, site, serial)
        self._read_all(telling)

    def read(self) -> None:
        """Tell the ledger where each tensor was made, and where each NaN began."""
        with torch_modes.untraced():
            self._read_all(self.clear())

    def _read_all(self, entries: Sequence[Entry]) -> None:
        # Of several writes to parts of one tensor, the last whose own part is not finite has made it so.
        keyed = ((torch_private.storage_key(entry[5]), entry) for entry in entries)
        last_bad = {key: entry[2] for key, entry in keyed if key in self._ledger.writes and is_bad(entry[5])}
        for entry in entries:
            self._read(last_bad, *entry)

    def _read(
        self,
        last_bad: Mapping[int, int],
        name: str,
        site: Site | None,
        serial: int,
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None,
        result: Tensor,
        node: Node,
    ) -> None:
        ledger, operands = self._ledger, tensors_in(args, kwargs)
        infos, info = tuple(map(ledger.fact, operands)), ledger.fact(result)
        if info.provenance == Provenance() and not any(result is operand for operand in operands):
            info = ledger.learn(result, Provenance(site, site), info.lineage)
        op = Op(name, op_names.spelled(name), site, serial, Phase(), infos, (info,))
        if node is not None:
            attach(node, NodeNote(op))
        write = ledger.writes.get(info.key)
        writes, is_overwritten = write and write.serial == serial, write and write.serial > serial
        if torch_private.is_view(result) and last_bad.get(info.key) == serial:
            writes, is_overwritten = True, False
        if is_overwritten or not (writes or all(info.key != other.key for other in infos)):
            return
        if is_bad(result):
            ledger.taints.forward(op, result, info, operands, (*args, *(kwargs or {}).values()))
        elif not torch_private.is_view(result):
            ledger.taints.mark(info.key, None)


def targets_of(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The tensors that an op is about to write to."""
    if (op_names.writes_in_place(name) and name not in op_names.UNLINKS) or kwargs.get("inplace"):
        return tensors_in(args[:1])
    return tensors_in([kwargs.get("out")])
