"""The checks that need only one rank's results. It repeats its share, and the others go along with theirs unchanged."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from ..._model.records import Finding
from ..call.repeatable import Meter, Raised
from ..call.targets import Calls, Target
from ..call.traced_run import TracedRun
from ..checks import CHECKS
from ..checks.protocol import CheckResult, CheckSpec, Context
from ..checks.runner import CheckReport, run_checks
from ..messages.trials import Trial
from ..trace.recorder import Recorder
from ..util.tensors import duplicate
from .calls import DistributedCall
from .link import Link
from .lockstep import IN_PAIRS, in_step

ON_WHOLE = ("kernels", "finite", "mutation", "determinism")
ON_CALLS = ("mutation", "determinism", "layout")
_FORWARD, _BACKWARD, _DONE = "forward", "backward", "done"


@dataclass
class _Announcing(Meter):
    link: Link | None = None

    @contextlib.contextmanager
    def user_code(self, *, backward: bool) -> Iterator[None]:
        assert self.link is not None
        with super().user_code(backward=backward):
            self.link.send(self.link.others, _BACKWARD if backward else _FORWARD)
            with in_step(self.link):
                yield


def check_in_turn(
    link: Link, target: Target, names: Collection[str], meter: Meter, seed: int, waive: Callable[[Finding], Finding]
) -> CheckReport:
    """Every rank calls this together, and gets the tally of its own turn."""
    tally = CheckReport()
    for leader in link.members:
        if leader != link.rank:
            _go_along(link, leader, target.run)
            continue
        announcing = _Announcing(meter.monitor, meter.deadline, link=link)
        own = replace(target, run=replace(target.run, subject=replace(target.run.subject, meter=announcing)))
        no_calls = Calls(own if own.call else Target(replace(own.run, trace=Recorder())), seed)
        specs = [replace(spec, run=functools.partial(_untried, spec)) for spec in CHECKS if spec.name in names]
        tally = run_checks(specs, Context(own, no_calls, seed), waive)
        link.send(link.others, _DONE)
    return tally


def check_call_in_turn(
    call: DistributedCall, meter: Meter, seed: int, waive: Callable[[Finding], Finding]
) -> CheckReport:
    """gloo refuses to send a tensor in another layout, and nothing could call off the rank that waits to receive it."""
    link = call.share.link
    in_pairs = any(link.exchange(any(one.name in IN_PAIRS for one in call.launched)).values())
    names = [name for name in ON_CALLS if not (in_pairs and name == "layout")]
    return check_in_turn(link, call.target, names, meter, seed, waive)


def _untried(spec: CheckSpec, target: Target, context: Context) -> CheckResult:
    """A remedy that one rank applies alone would prove nothing."""
    return spec.run(target, replace(context, trial=lambda *_: Trial(None, helps=True)))


def _go_along(link: Link, leader: int, run: TracedRun) -> None:
    outputs: list[Tensor] = []
    with contextlib.ExitStack() as held:
        while (step := link.receive(leader)) != _DONE:
            with in_step(link), contextlib.suppress(Raised):
                if step == _FORWARD:
                    held.close()
                    outputs, invocation = [], held.enter_context(run.subject.entered())
                    outputs = invocation.forward()
                else:
                    invocation.backward(outputs, list(map(duplicate, run.upstream)))
