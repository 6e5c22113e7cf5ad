"""Which of the kernels' stores an element of an output or a gradient came from."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..devices.kernels import KernelLaunch
from ..trace.recorder import Recorder
from ..util.source import Site
from .repeatable import Evaluation, Raised
from .traced_run import Modification, TracedRun, observe

MAX_STORES = 24  # each costs a forward and a backward


class KernelStore(NamedTuple):
    launch: KernelLaunch
    site: Site
    has_stored: bool  # if not, the line stores other elements of that gradient, and no line stores this one


def writer_of_element(run: TracedRun, input: int, index: Sequence[int]) -> KernelStore | None:
    """Find the store that wrote an element of an input's gradient, or else one that wrote others of its elements."""
    before, nearest = run.evaluation.gradients[input], None
    if before is None:
        return None
    for launch, site, evaluated in _marked_runs(run, in_backward=True):
        if nearest and nearest.launch.in_backward and not launch.in_backward:
            break
        outputs = zip(evaluated.outputs, run.evaluation.outputs, strict=False)
        if (gradient := evaluated.gradients[input]) is None or any(
            a.isnan().sum() > b.isnan().sum() for a, b in outputs
        ):
            continue  # a store of forward's own result
        reached = gradient.isnan() & ~before.isnan()
        if reached[tuple(index)]:
            return KernelStore(launch, site, True)
        if nearest is None and reached.any():
            nearest = KernelStore(launch, site, False)
    return nearest


def writer_of_named(run: TracedRun, role: str, name: str, index: Sequence[int]) -> KernelStore | None:
    """Find the store that wrote an element of the named output, or of the named input's gradient."""
    if role != "output":
        return writer_of_element(run, run.subject.names.index(name), index)
    for position in (i for i, output in enumerate(run.forward.outputs) if output.name == name):
        before = run.evaluation.outputs[position]
        for launch, site, evaluated in _marked_runs(run, in_backward=False):
            same = [output.shape for output in evaluated.outputs] == [output.shape for output in run.evaluation.outputs]
            if same and (evaluated.outputs[position].isnan() & ~before.isnan())[tuple(index)].any():
                return KernelStore(launch, site, True)
    return None


def writer_of_change(run: TracedRun, change: Modification, rng: np.random.Generator) -> KernelStore | None:
    """Find the last store that wrote to a tensor of the caller's."""
    stores = [(launch, site) for launch in run.kernel_log.launches.values() for site in launch.stores]
    upstream = [tensor.contiguous() for tensor in run.upstream]
    for launch, site in stores[::-1][:MAX_STORES]:
        marked = run.subject.under(replace(run.subject.conditions, marked=site))
        changes = observe(marked, rng, Recorder(samples=False), upstream).changes
        if any(other.name == change.name and other.after.isnan().any() for other in changes):
            return KernelStore(launch, site, True)
    return None


def _marked_runs(run: TracedRun, *, in_backward: bool) -> Iterator[tuple[KernelLaunch, Site, Evaluation]]:
    """Yield a run for each store in which that store writes NaN, the last store first.

    That follows a value through torch's own sums and casts too.
    """
    launches = (launch for launch in run.kernel_log.launches.values() if in_backward or not launch.in_backward)
    stores = [(launch, site) for launch in launches for site in launch.stores]
    for launch, site in stores[::-1][:MAX_STORES]:
        marked = run.subject.under(replace(run.subject.conditions, marked=site, spares_forward=launch.in_backward))
        try:
            evaluated = marked.evaluate(run.upstream if in_backward else None)
        except Raised:
            continue
        yield launch, site, evaluated
