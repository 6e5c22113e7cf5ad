"""What becomes of a value once it is cut from the graph, and whether it is a term of its own when it is added."""

from collections.abc import Iterator, Sequence

from ...compat import op_names
from ...trace.dependence import MAX_CUTS, kind_of_cut
from ...trace.facts import Cut, Op, TensorInfo
from ...util import source


def cuts_of(info: TensorInfo) -> tuple[Cut, ...]:
    """Return the cuts behind a value, and the comparison or argmax that it owes its dependence to."""
    return (*info.lineage.cuts, info.lineage.ended) if info.lineage.ended else info.lineage.cuts


def note_uses(op: Op, live: Sequence[TensorInfo], constants: Sequence[TensorInfo]) -> None:
    """Mark the cuts behind an op's operands with the use that it makes of them. `live` are those in the graph."""
    if op.name in op_names.LAYERS or (op.name in op_names.SUMS and any(map(_is_parameter, live))):
        for info in (*live, *constants):
            for cut in cuts_of(info):
                cut.usage.fed = True
    for cut in (*op.returning, *(cut for info in constants for cut in cuts_of(info))):
        cut.usage.rejoined = True
        cut.usage.compared |= op.name in op_names.SUMS or op.name in op_names.DISTANCES
        if cut.cause.has_rsample and not cut.usage.scored:
            cut.usage.scored = source.torch_entry_point().function == "log_prob" or _centres(op, cut, live)


def _is_parameter(info: TensorInfo) -> bool:
    return info.provenance.name == "parameter"


def _centres(op: Op, sample: Cut, live: Sequence[TensorInfo]) -> bool:
    """Whether it takes a sample from what it was drawn around, as a log-probability that is written out does."""
    return op.name == "sub" and not live[0].lineage.sources & ~sample.sources


def own_cuts(cuts: Sequence[Cut], live: Sequence[TensorInfo], this_round: int) -> Iterator[Cut]:
    """Yield the cuts that took a constant's sources out of the graph in this round, the latest first."""
    covered = 0
    for cut in sorted(cuts, key=lambda cut: -cut.serial):
        if cut.round == this_round and cut.sources & ~covered and not _is_shared(cut, live):
            covered |= cut.sources
            if not cut.cause.by_design:
                yield cut


def _is_shared(cut: Cut, live: Sequence[TensorInfo]) -> bool:
    """Whether the operands in the graph use the same value too.

    It is then a shift, a mask or a target, as in a stable log-sum-exp, and no term of its own.
    """
    if cut.cause.discrete:
        return cut.usage.rejoined
    for cuts in (info.lineage.cuts for info in live):
        may_be_forgotten = len(cuts) == MAX_CUTS or kind_of_cut(cut) in map(kind_of_cut, cuts)
        is_same = cut.op in op_names.DETACHES and any(one.cause.taken_from == cut.cause.taken_from for one in cuts)
        if cut in cuts or is_same or (cut.usage.rejoined and may_be_forgotten):
            return True
    return False
