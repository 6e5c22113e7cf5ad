"""Which of the kernels' stores an element of an output or a gradient came from."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..base.source import Site
from ..devices.kernels import Launch
from .observation import Observation
from .subject import Evaluation, Raised

MAX_STORES = 24  # each costs a forward and a backward


class Writer(NamedTuple):
    launch: Launch
    site: Site
    has_stored: bool  # if not, the line stores other elements of that gradient, and no line stores this one


def writer_of_element(seen: Observation, input: int, index: Sequence[int]) -> Writer | None:
    """Of an input's gradient."""
    before, nearest = seen.evaluation.gradients[input], None
    if before is None:
        return None
    for launch, site, run in _marked_runs(seen, in_backward=True):
        if nearest and nearest.launch.in_backward and not launch.in_backward:
            break
        outputs = zip(run.outputs, seen.evaluation.outputs, strict=False)
        if (gradient := run.gradients[input]) is None or any(a.isnan().sum() > b.isnan().sum() for a, b in outputs):
            continue  # a store of forward's own result
        reached = gradient.isnan() & ~before.isnan()
        if reached[tuple(index)]:
            return Writer(launch, site, True)
        if nearest is None and reached.any():
            nearest = Writer(launch, site, False)
    return nearest


def writer_of_named(seen: Observation, role: str, name: str, index: Sequence[int]) -> Writer | None:
    """Of the output, or else of the gradient of the input, that has this name."""
    if role != "output":
        return writer_of_element(seen, seen.subject.names.index(name), index)
    for position in (i for i, output in enumerate(seen.forward.outputs) if output.name == name):
        before = seen.evaluation.outputs[position]
        for launch, site, run in _marked_runs(seen, in_backward=False):
            same = [output.shape for output in run.outputs] == [output.shape for output in seen.evaluation.outputs]
            if same and (run.outputs[position].isnan() & ~before.isnan())[tuple(index)].any():
                return Writer(launch, site, True)
    return None


def _marked_runs(seen: Observation, *, in_backward: bool) -> Iterator[tuple[Launch, Site, Evaluation]]:
    """Each store in turn writes NaN, the last first. That follows a value through torch's own sums and casts too."""
    launches = (launch for launch in seen.journal.launches.values() if in_backward or not launch.in_backward)
    stores = [(launch, site) for launch in launches for site in launch.stores]
    for launch, site in stores[::-1][:MAX_STORES]:
        marked = seen.subject.under(replace(seen.subject.conditions, marked=site))
        try:
            run = marked.evaluate(seen.upstream if in_backward else None)
        except Raised:
            continue
        yield launch, site, run
