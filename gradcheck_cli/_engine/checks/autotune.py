"""The results are the same after autotune's trial runs, and whichever config wins."""

from collections.abc import Iterator

from ..._model.records import Finding
from ..base.source import Site
from ..devices.kernels import Conditions, Launch
from ..devices.sim import Unsimulated
from ..findings.errors import error_finding
from ..findings.kernels import config_differs, in_config, rejected_finding, trials_remain
from ..numeric.closeness import Difference
from ..numeric.widening import beyond_rounding
from ..subject.observation import Observation, observe
from ..subject.parts import Part
from ..subject.writers import writer_of_named
from ..trace.recorder import Recorder
from .kernels import hazards, memory_findings
from .protocol import CheckResult, Context, Found, Passed, Skipped, Unsure

MAX_CONFIGS = 24  # for a case, besides each kernel's first. Each costs a forward and a backward.


def _tuned(seen: Observation) -> dict[Site, Launch]:
    return {launch.tuning.site: launch for launch in seen.journal.launches.values() if launch.tuning}


def is_tuned(context: Context) -> bool:
    return bool(_tuned(context.whole.seen))


def autotune(part: Part, context: Context) -> CheckResult:
    seen, tuned = part.seen, _tuned(part.seen)
    if not tuned:
        return Skipped("no kernel was autotuned")
    for site, launch in tuned.items():
        first = seen.subject.under(Conditions(tuned=site)).evaluate(seen.upstream)
        if difference := beyond_rounding(seen, seen.subject, seen.upstream, first, seen.evaluation):
            return Found.of(trials_remain(launch, difference))
    choices = list(_choices(tuned))
    try:
        for choice in choices[:MAX_CONFIGS]:
            if findings := _with_winner(seen, choice, context):
                return Found.of(*findings)
    except Unsimulated as error:
        return Unsure(f"the simulated device cannot run one of the autotune configs ({error}); check it on a real one")
    note = f"{len(tuned) + MAX_CONFIGS} of {len(tuned) + len(choices)} autotune configs were tried"
    return Passed(notes=(note,) * (len(choices) > MAX_CONFIGS))


def _choices(tuned: dict[Site, Launch]) -> Iterator[tuple[Site, int]]:
    """The kernels take turns. Lists of configs are mostly sorted, so each is worked through from both ends."""
    counts = {site: launch.tuning.choices for site, launch in tuned.items() if launch.tuning}
    for turn in range(1, max(counts.values())):
        place = -(turn + 1) // 2 if turn % 2 else turn // 2
        yield from ((site, place % count) for site, count in counts.items() if turn < count)


def _with_winner(seen: Observation, choice: tuple[Site, int], context: Context) -> list[Finding]:
    subject = seen.subject.under(Conditions(choice=choice))
    other = observe(subject, context.rng("autotune"), Recorder(samples=False), seen.upstream)
    launches = [
        launch for launch in other.journal.launches.values() if launch.tuning and launch.tuning.site == choice[0]
    ]
    if not launches:
        return []
    for launch in launches:
        if (rejection := launch.compile(False)) and not rejection.is_tolerated:
            return [rejected_finding(launch, rejection)]
    findings = _faults(seen, other, launches)
    if findings and any(launch.compile(True) for launch in launches):  # it cannot win, since it does not fit
        return []
    return [in_config(finding, launches[-1]) for finding in findings]


def _faults(seen: Observation, other: Observation, launches: list[Launch]) -> list[Finding]:
    if other.raised:
        error = other.raised.error
        if isinstance(error, Unsimulated):
            raise error
        return [error_finding(error, other.trace, in_backward=other.raised.in_backward)]
    if not hazards(seen.journal) and (found := hazards(other.journal)):  # else they are waived
        return found
    difference = beyond_rounding(seen, seen.subject, seen.upstream, other.evaluation, seen.evaluation)
    if difference is None or (difference.role == "output" and any(launch.draws for launch in launches)):
        return []  # random numbers may follow the blocks
    return memory_findings(other) or [_differs(seen, other, launches[-1], difference)]


def _differs(seen: Observation, other: Observation, launch: Launch, difference: Difference) -> Finding:
    writer = writer_of_named(other, difference.role, difference.name, difference.index)
    return config_differs(launch, _tuned(seen), difference, writer)
