"""The results are the same after autotune's trial runs, and whichever config wins."""

from collections.abc import Iterator

from ..._model.records import Finding
from ..call.targets import Target
from ..call.traced_run import TracedRun, observe
from ..call.writers import writer_of_named
from ..devices.kernels import Conditions, KernelLaunch
from ..devices.sim import Unsimulated
from ..messages.errors import error_finding
from ..messages.kernels import config_differs, in_config, rejected_finding, trials_remain
from ..numeric.closeness import Difference
from ..numeric.noise import gross_difference
from ..trace.recorder import Recorder
from ..util.source import Site
from .kernels import hazards, memory_findings
from .protocol import CheckResult, Context, Found, Inconclusive, Passed, Skipped

MAX_CONFIGS = 24  # for a case, besides each kernel's first. Each costs a forward and a backward.


def _tuned(run: TracedRun) -> dict[Site, KernelLaunch]:
    return {launch.tuning.site: launch for launch in run.kernel_log.launches.values() if launch.tuning}


def is_tuned(context: Context) -> bool:
    return bool(_tuned(context.whole.run))


def autotune(target: Target, context: Context) -> CheckResult:
    run, tuned = target.run, _tuned(target.run)
    if not tuned:
        return Skipped("no kernel was autotuned")
    for site, launch in tuned.items():
        first = run.subject.under(Conditions(tuned=site)).evaluate(run.upstream)
        if difference := gross_difference(run, run.subject, run.upstream, first, run.evaluation):
            return Found.of(trials_remain(launch, difference))
    choices = list(_choices(tuned))
    try:
        for choice in choices[:MAX_CONFIGS]:
            if findings := _with_winner(run, choice, context):
                return Found.of(*findings)
    except Unsimulated as error:
        return Inconclusive(
            f"the simulated device cannot run one of the autotune configs ({error}); check it on a real one"
        )
    if len(choices) <= MAX_CONFIGS:
        return Passed()
    return Passed(notes=(f"{len(tuned) + MAX_CONFIGS} of {len(tuned) + len(choices)} autotune configs were tried",))


def _choices(tuned: dict[Site, KernelLaunch]) -> Iterator[tuple[Site, int]]:
    """Yield the configs to try, each as a kernel's site and a place in its list.

    The kernels take turns. Lists of configs are mostly sorted, so each is worked through from both ends.
    """
    counts = {site: launch.tuning.choices for site, launch in tuned.items() if launch.tuning}
    for turn in range(1, max(counts.values())):
        place = -(turn + 1) // 2 if turn % 2 else turn // 2
        yield from ((site, place % count) for site, count in counts.items() if turn < count)


def _with_winner(run: TracedRun, choice: tuple[Site, int], context: Context) -> list[Finding]:
    """Run the case with the chosen config as the winner, and return the findings."""
    subject = run.subject.under(Conditions(choice=choice))
    other = observe(subject, context.rng("autotune"), Recorder(samples=False), run.upstream)
    launches = [
        launch for launch in other.kernel_log.launches.values() if launch.tuning and launch.tuning.site == choice[0]
    ]
    if not launches:
        return []
    for launch in launches:
        if (rejection := launch.compile(False)) and not rejection.is_tolerated:
            return [rejected_finding(launch, rejection)]
    findings = _faults(run, other, launches)
    if findings and any(launch.compile(True) for launch in launches):  # it cannot win, since it does not fit
        return []
    return [in_config(finding, launches[-1]) for finding in findings]


def _faults(run: TracedRun, other: TracedRun, launches: list[KernelLaunch]) -> list[Finding]:
    if other.raised:
        error = other.raised.error
        if isinstance(error, Unsimulated):
            raise error
        return [error_finding(error, other.trace, in_backward=other.raised.in_backward)]
    if not hazards(run.kernel_log) and (found := hazards(other.kernel_log)):  # else they are waived
        return found
    difference = gross_difference(run, run.subject, run.upstream, other.evaluation, run.evaluation)
    if difference is None or (difference.role == "output" and any(launch.draws for launch in launches)):
        return []  # random numbers may follow the blocks
    return memory_findings(other) or [_differs(run, other, launches[-1], difference)]


def _differs(run: TracedRun, other: TracedRun, launch: KernelLaunch, difference: Difference) -> Finding:
    writer = writer_of_named(other, difference.role, difference.name, difference.index)
    return config_differs(launch, _tuned(run), difference, writer)
