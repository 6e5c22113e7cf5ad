"""What lies behind a wrong gradient of a whole case on several ranks. Every rank goes through this together."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..._model.records import Finding
from ..call.constraints import input_bit
from ..call.hold import Constant, ConstantInput, ConstantOp, held
from ..call.repeatable import Meter, Raised
from ..call.targets import Target
from ..call.traced_run import TracedRun
from ..checks.gradient.whole import fewest_that_close
from ..messages import ranks as wording
from ..messages.graph import lost_through
from ..trace.dependence import sources_of
from ..trace.facts import Op
from .calls import DistributedCall, finding_for, judge_call
from .link import Link
from .lockstep import Collective, in_step
from .measuring import JointVerdict, measure
from .view import RankView, alike, own_upstream


@dataclass(frozen=True)
class Reached:
    """A hand-written call that backward reached on every rank."""

    target: Target  # this rank's share
    together: DistributedCall | None  # None if it needs no other rank


@dataclass(frozen=True)
class Blame:
    finding: Finding  # the same on every rank
    holds: tuple[Constant, ...]  # what this rank keeps constant to check the rest


class Inquiry:
    def __init__(self, share: RankView, launched: Sequence[Collective], meter: Meter, seed: int) -> None:
        self._share, self._launched, self._meter, self._seed = share, launched, meter, seed
        self._link, self._part = share.link, Target(share.run)

    def blame(self, ruling: JointVerdict, calls: Sequence[Reached], holds: set[Constant]) -> Blame:
        """Find the cut, the call or the collective behind a wrong gradient of the whole."""
        if ruling.finding is None:
            finding = wording.outputs_apart(self._part, ruling.name, ruling.rank, ruling.apart or 0.0)
            return Blame(as_on(self._link, ruling.rank, finding), ())
        if cut := self._cut(ruling, holds):
            return cut
        blame = self._wrong_call(calls, holds, ruling) or self._whole(ruling)
        return blame if holds else replace(blame, finding=self.with_declaration(blame.finding))

    def with_declaration(self, finding: Finding) -> Finding:
        """Add the `replicated` under which the case would pass, if there is one."""
        names = self._missing_declaration()
        return wording.passes_if_declared(finding, names) if names else finding

    def _wrong_call(self, calls: Sequence[Reached], holds: set[Constant], whole: JointVerdict) -> Blame | None:
        """Find a call that is right for some reading of the values that the ranks hold alike, but not the case's."""
        for reached in calls:
            assert reached.target.call is not None
            hold, own = ConstantOp.of_call(reached.target.call), None
            if any(self._link.exchange(hold in holds).values()):
                continue
            if reached.together:
                ruling = judge_call(reached.together, self._meter, self._seed, any_reading=False)
                if ruling.fails and ruling.rank == self._link.rank:
                    own = finding_for(reached.together, ruling)
            elif whole.gradients_differ and self._only_hands_on(reached.target.run):
                own = wording.in_call(self._advised(replace(whole, is_partial=True)), reached.target.call, [])
            if found := [one for one in self._link.exchange(own).values() if one]:
                return Blame(found[0], (hold,))
        return None

    def _only_hands_on(self, run: TracedRun) -> bool:
        """Tell whether a call is the identity on a value that all ranks hold, and leaves each with its own gradient."""
        same = alike(self._link, {"value": run.subject.inputs, "gradient": run.evaluation.gradients})
        pairs = zip(run.subject.inputs, run.evaluation.outputs, strict=False)
        return set(same) == {"value"} and all(a.shape == b.shape and a.equal(b.to(a)) for a, b in pairs)

    def _cut(self, ruling: JointVerdict, holds: set[Constant]) -> Blame | None:
        """Blame the cuts that must be held constant for the gap to close."""
        unheld = (cut for cut in self._share.run.trace.cuts if ConstantOp.of_cut(cut) not in holds)
        own = {f"{cut.site} {cut.op}": cut for cut in unheld if not cut.cause.by_design}
        everyones = list(dict.fromkeys(line for some in self._link.exchange(list(own)).values() for line in some))

        def closes(lines: Collection[str]) -> bool:
            more = {ConstantOp.of_cut(cut) for line, cut in own.items() if line in lines}
            share = replace(self._share, subject=held(self._share.subject, holds | more))
            return measure(share, self._meter, self._seed, explains=False).verdict == "pass"

        if not (guilty := fewest_that_close(everyones, closes)):
            return None
        cuts = [own[line] for line in guilty if line in own]
        finding = lost_through(cuts, self._part, ruling.name, partly=True) if cuts else None
        found = self._link.exchange(finding and wording.on_rank(finding, self._link.rank))
        return Blame(found[ruling.rank] or next(filter(None, found.values())), tuple(map(ConstantOp.of_cut, cuts)))

    def _advised(self, ruling: JointVerdict) -> Finding:
        assert ruling.finding is not None
        count = len(self._link.members)
        return wording.advised(ruling.finding, ruling.rank, ruling.factor, count, partial=ruling.is_partial)

    def _whole(self, ruling: JointVerdict) -> Blame:
        finding, mentions = self._advised(ruling), [one.mention for one in self._launched]
        # In place and with an identity for its backward, all_reduce is right if its result is shared.
        severing = sorted((one for one in self._launched if one.severs), key=lambda one: one.name == "all_reduce")
        if ruling.is_partial and (op := self._where_ranks_part(ruling.name)):
            finding = wording.in_call(finding, op.call, []) if op.call else wording.parts_at(finding, op, ruling.name)
        elif severing:
            finding = wording.severed(finding, severing[0].mention, ruling.name)
        else:
            finding = wording.in_whole(finding, self._part, mentions)
        names = self._share.subject.names
        holds = (ConstantInput(None, names.index(ruling.name)),) if ruling.name in names else ()
        return Blame(as_on(self._link, ruling.rank, finding), holds)

    def _where_ranks_part(self, name: str) -> Op | None:
        """Return the first op at which a value computed from that shared input meets one of this rank's own."""
        bits = {one: input_bit(i) for i, one in enumerate(self._share.subject.names)}
        own = sum(bit for one, bit in bits.items() if len(self._share.holders(one)) == 1)
        ops = [op for op in self._share.run.trace.ops if op.is_recorded]
        for op in ops:
            shared = (f for f in op.operands if f.lineage.sources & bits.get(name, 0) and not f.lineage.sources & own)
            if any(shared) and sources_of(op.operands) & own:
                return op
        return None

    def _missing_declaration(self) -> list[str] | None:
        for names in self._declarations():
            share = self._share.sharing(dict.fromkeys(names, self._link.members))
            if measure(share, self._meter, self._seed, explains=False).status.status == "pass":
                return names
        return None

    def _declarations(self) -> Iterator[list[str]]:
        share, subject = self._share, self._share.subject
        outputs = undeclared_outputs(share)
        with in_step(self._link):
            try:
                upstream = own_upstream(share.sharing(dict.fromkeys(outputs, self._link.members)), self._seed)
                gradients = subject.evaluate(upstream).gradients
            except Raised:
                gradients = [None] * len(subject.names)
        by_gradient = _undeclared(share, {name: [g] for name, g in zip(subject.names, gradients, strict=True)})
        by_value = _undeclared(share, {name: [v] for name, v in zip(subject.names, subject.inputs, strict=True)})
        every_output = [name for name in share.outputs if name not in share.shared]
        ways = [outputs, *(i + o for i in (by_gradient, by_value) if i for o in (outputs, [], every_output))]
        agreed = self._link.exchange(ways)[self._link.members[0]]
        yield from map(list, filter(None, dict.fromkeys(agreed)))


def undeclared_outputs(share: RankView) -> list[str]:
    """Return the outputs that are not declared replicated, and are the same on every rank."""
    pairs = enumerate(zip(share.outputs, share.run.evaluation.outputs, strict=True))
    return _undeclared(share, {name: [value] for i, (name, value) in pairs if i not in share.subject.left_out})


def _undeclared(share: RankView, named: dict[str, list[Any]]) -> list[str]:
    same = alike(share.link, named)
    return [name for name, holders in same.items() if holders == share.link.members and name not in share.shared]


def as_on(link: Link, rank: int, finding: Finding) -> Finding:
    """Return the finding as that rank has worded it, with the lines that ran there."""
    worded: Finding = link.exchange(finding if link.rank == rank else None)[rank]
    return worded
