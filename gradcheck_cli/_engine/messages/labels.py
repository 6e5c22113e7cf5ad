"""The lines that a finding about a `Target` points at."""

from ..._model.frames import Owner, owner_of
from ..._model.records import Finding
from ..call.targets import Target
from ..trace.facts import Call, Op
from ..util import source
from ..util.source import Label, Site


def call_labels(call: Call) -> list[Label]:
    """Where to look for a fault in a hand-written derivative."""
    called = (call.site, f"{call.name} is called here")
    if not call.backward:
        return [called]
    return [(source.returns_at(call.backward), f"the backward of {call.name} returns here"), called]


def _last_store(target: Target, *, in_backward: bool) -> list[Label]:
    launches = (launch for launch in target.run.kernel_log.launches.values() if launch.in_backward == in_backward)
    stores = [(site, f"{one.kernel} writes {to} here") for one in launches for site, to in one.stores.items()]
    return [*stores[-1:]]


def forward_labels(target: Target) -> list[Label]:
    """Where to look for a fault in a target's forward."""
    if target.call:
        return [
            (source.returns_at(target.call.fn), f"the forward of {target.name} returns here"),
            *_last_store(target, in_backward=False),
            (target.call.site, f"{target.name} is called here"),
        ]
    # The last line of each function that took part, the outermost first.
    last = {(op.site.file, op.site.function): op.site for op in target.run.trace.ops if op.site and not op.in_backward}
    sites = [site for site in reversed(last.values()) if owner_of(site.file) is Owner.USER]
    own = source.returns_at(target.run.subject.fn)
    others = [(site, f"{site.function} takes part") for site in sites if not own or site.function != own.function]
    return [(own, "the result is returned here"), *_last_store(target, in_backward=False), *others]


def backward_labels(target: Target) -> list[Label]:
    """Where to look for a fault in a target's backward."""
    call = target.call or next(iter(target.run.calls), None)
    labels = call_labels(call) if call else forward_labels(target)
    labels[1:1] = _last_store(target, in_backward=True)
    return labels


def labels_of(finding: Finding) -> list[Label]:
    return [(Site(place.file, place.line), place.role) for place in finding.locations]


def writer_of(op: Op) -> Call | None:
    """The hand-written call that an op is, or runs inside."""
    return op.call or op.phase.owner
