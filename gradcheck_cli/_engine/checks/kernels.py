"""Kernels and C++ functions compile, stay inside their arguments, do not race, and use no undefined values."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

from ..._model.records import Finding
from ..call.repeatable import Raised
from ..call.targets import Target
from ..call.traced_run import TracedRun
from ..devices.kernels import Conditions, KernelLaunch, KernelLog
from ..devices.sim import Unsimulated
from ..messages.kernels import blank_finding, hazard_finding, masked_finding, rejected_finding
from ..numeric.closeness import Difference, compare
from ..numeric.decision import Budget
from ..util.precision import TOLERANCE
from .protocol import CheckResult, Context, Found, Inconclusive, Passed, Skipped

T = TypeVar("T")

MAX_ASSEMBLED = 12  # specialisations in a case, at up to seconds each. The rest go through the front end alone.
_RAN = {
    "Triton": "these Triton kernels were interpreted and compiled",
    "CUDA": "these CUDA kernels ran on the CPU, with their accesses checked",
    "C++": "these C++ functions ran with their accesses checked",
}


def has_launched(context: Context) -> bool:
    return bool(context.whole.run.kernel_log.launches)


def kernels(target: Target, context: Context) -> CheckResult:
    run = target.run
    if not run.kernel_log.launches:
        return Skipped("no kernel was launched")
    launches = [launch for launch in run.kernel_log.launches.values() if not launch.is_native]
    if context.budget is Budget.QUICK:
        return Found.of(*findings) if (findings := memory_findings(run)) else Passed()
    assembled = MAX_ASSEMBLED if target is context.whole else 0
    try:
        findings = list(rejections(launches, assembled, run.subject.meter.monitor.alive)) or memory_findings(run)
    except Unsimulated as error:
        return Inconclusive(str(error))
    passed = Passed(notes=tuple(_notes(run.kernel_log, assembled)) if assembled else ())
    return replace(Found.of(*findings), otherwise=passed) if findings else passed


def _notes(kernel_log: KernelLog, assembled: int) -> Iterator[str]:
    launches = kernel_log.launches.values()
    for language, what in _RAN.items():
        if names := sorted({launch.kernel for launch in launches if launch.language == language}):
            yield f"{what}: {', '.join(names)}"
    if assembled < (count := sum(not launch.is_native for launch in launches)):
        yield f"of {count} kernel specialisations, {assembled} were compiled in full, and the rest to Triton's IR"
    yield from sorted(kernel_log.notes)


def rejections(launches: Iterable[KernelLaunch], assembled: int, alive: Callable[[], None]) -> Iterator[Finding]:
    """Compile each launch, and yield a finding for each that is rejected.

    The first `assembled` are compiled to machine code.
    """
    for number, launch in enumerate(launches):
        rejection = launch.compile(number < assembled)
        alive()
        if rejection and not (rejection.is_tolerated and launch.tuning):
            yield rejected_finding(launch, rejection)


def hazards(kernel_log: KernelLog) -> list[Finding]:
    """Return the findings for stray accesses, or else for races: a stray access can be what races."""
    found = [(launch, hazard) for launch in kernel_log.launches.values() for hazard in launch.hazards.values()]
    strays = [(launch, hazard) for launch, hazard in found if hazard.other is None]
    return [hazard_finding(launch, hazard) for launch, hazard in strays or found]


def memory_findings(run: TracedRun) -> list[Finding]:
    found = hazards(run.kernel_log)
    if any(finding.severity == "error" for finding in found):
        return found
    return found + (list(_blanks(run)) or list(_masked_lanes(run)))


def _blanks(run: TracedRun) -> Iterator[Finding]:
    blanks, own = run.kernel_log.blanks, run.subject.conditions
    for key, difference in _culprits(run, list(blanks), lambda keys: replace(own, filled_buffers=keys)):
        yield blank_finding(*blanks[key], difference)


def _masked_lanes(run: TracedRun) -> Iterator[Finding]:
    loads = {site: launch for launch in run.kernel_log.launches.values() for site in launch.masked}
    own = run.subject.conditions
    for site, difference in _culprits(run, list(loads), lambda sites: replace(own, filled_lanes=sites)):
        yield masked_finding(loads[site], *loads[site].masked[site], difference)


def _culprits(
    run: TracedRun, suspects: list[T], filling: Callable[[frozenset[T]], Conditions]
) -> Iterator[tuple[T, Difference]]:
    """Yield each undefined value that the results depend on, with the difference that it makes.

    One NaN can hide another, so each suspect is left as it is while all the others are filled.
    """
    if not suspects:
        return
    everything, tolerance = frozenset(suspects), TOLERANCE[run.lowest_precision]
    try:
        filled = run.subject.under(filling(everything)).evaluate(run.upstream)
        if compare(run, run.evaluation, filled, tolerance) is None:
            return
        if compare(run, run.subject.under(filling(everything)).evaluate(run.upstream), filled, tolerance):
            return  # it differs from call to call anyway
        for suspect in suspects:
            left = run.subject.under(filling(everything - {suspect})).evaluate(run.upstream)
            if difference := compare(run, left, filled, tolerance):
                yield suspect, difference
    except Raised:
        return
