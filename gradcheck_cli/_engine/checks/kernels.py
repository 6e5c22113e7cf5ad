"""Triton kernels compile, stay inside their arguments, do not race, and use no undefined values."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

from ..._model.records import Finding
from ..base.precision import TOLERANCE
from ..devices.kernels import Conditions, Journal, Launch
from ..devices.sim import Unsimulated
from ..findings.kernels import blank_finding, hazard_finding, masked_finding, rejected_finding
from ..numeric.closeness import Difference, first_difference
from ..subject.observation import Observation
from ..subject.parts import Part
from ..subject.subject import Raised
from .protocol import CheckResult, Context, Found, Passed, Skipped, Unsure

T = TypeVar("T")

MAX_ASSEMBLED = 12  # specialisations in a case, at up to seconds each. The rest go through the front end alone.


def has_launched(context: Context) -> bool:
    return bool(context.whole.seen.journal.launches)


def kernels(part: Part, context: Context) -> CheckResult:
    seen = part.seen
    if not seen.journal.launches:
        return Skipped("no kernel was launched")
    launches = list(seen.journal.launches.values())
    assembled = MAX_ASSEMBLED if part is context.whole else 0
    try:
        findings = list(rejections(launches, assembled, seen.subject.meter.monitor.alive)) or memory_findings(seen)
    except Unsimulated as error:
        return Unsure(str(error))
    note = f"of {len(launches)} kernel specialisations, {assembled} were compiled in full, and the rest to Triton's IR"
    ran = f"these Triton kernels were interpreted and compiled: {', '.join(sorted({one.kernel for one in launches}))}"
    passed = Passed(notes=(ran, *[note] * (assembled < len(launches))) if assembled else ())
    return replace(Found.of(*findings), otherwise=passed) if findings else passed


def rejections(launches: Iterable[Launch], assembled: int, alive: Callable[[], None]) -> Iterator[Finding]:
    """The first `assembled` are compiled to machine code."""
    for number, launch in enumerate(launches):
        rejection = launch.compile(number < assembled)
        alive()
        if rejection and not (rejection.is_tolerated and launch.tuning):
            yield rejected_finding(launch, rejection)


def hazards(journal: Journal) -> list[Finding]:
    """A stray access comes first, since it can be what races."""
    found = [(launch, hazard) for launch in journal.launches.values() for hazard in launch.hazards.values()]
    return [hazard_finding(*pair) for pair in [pair for pair in found if pair[1].other is None] or found]


def memory_findings(seen: Observation) -> list[Finding]:
    return hazards(seen.journal) or list(_blanks(seen)) or list(_masked_lanes(seen))


def _blanks(seen: Observation) -> Iterator[Finding]:
    blanks, own = seen.journal.blanks, seen.subject.conditions
    for key, difference in _culprits(seen, list(blanks), lambda keys: replace(own, filled_buffers=keys)):
        yield blank_finding(*blanks[key], difference)


def _masked_lanes(seen: Observation) -> Iterator[Finding]:
    loads = {site: launch for launch in seen.journal.launches.values() for site in launch.masked}
    own = seen.subject.conditions
    for site, difference in _culprits(seen, list(loads), lambda sites: replace(own, filled_lanes=sites)):
        yield masked_finding(loads[site], *loads[site].masked[site], difference)


def _culprits(
    seen: Observation, suspects: list[T], filling: Callable[[frozenset[T]], Conditions]
) -> Iterator[tuple[T, Difference]]:
    """An undefined value is a fault only if the results depend on it.

    One NaN can hide another, so each suspect is left as it is while all the others are filled.
    """
    if not suspects:
        return
    everything, tolerance = frozenset(suspects), TOLERANCE[seen.coarsest]
    try:
        filled = seen.subject.under(filling(everything)).evaluate(seen.upstream)
        if first_difference(seen, seen.evaluation, filled, tolerance) is None:
            return
        if first_difference(seen, seen.subject.under(filling(everything)).evaluate(seen.upstream), filled, tolerance):
            return  # it differs from call to call anyway
        for suspect in suspects:
            left = seen.subject.under(filling(everything - {suspect})).evaluate(seen.upstream)
            if difference := first_difference(seen, left, filled, tolerance):
                yield suspect, difference
    except Raised:
        return
