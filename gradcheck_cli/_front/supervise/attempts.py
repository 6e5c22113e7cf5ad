"""When a case that ended its process or its device runs again in a new one, and what it then leaves out."""

from dataclasses import dataclass, replace

from ..._model.records import Finding, Outcome
from ..._model.settings import MAX_LOST
from .crashes import DEVICE_FAILED

MAX_FRESH_STARTS = 8  # of one case whose probes make the device fail


@dataclass(frozen=True)
class Attempt:
    avoid: tuple[tuple[str, int], ...] = ()  # each check, and the call in it, that made the device fail
    lost: tuple[tuple[str, Finding], ...] = ()  # the variants that ended a process. The search passes over them
    suspect: str | None = None  # the variant of a crash that may have been an earlier probe's doing

    def after(self, outcome: Outcome, variant: str | None, has_searched: bool) -> "Attempt | None":
        """The next attempt at a case that ended in `outcome`, or None if that outcome stands.

        Native code that is probed with sizes which do not match can damage memory and crash much later. So the first
        crash counts only if it comes again without such probes.
        """
        end = outcome.findings[0] if outcome.findings and not outcome.checks else None
        if end and end.code == "crash" and has_searched and self.suspect is None and not self.lost:
            return replace(self, suspect=variant or "")
        end = DEVICE_FAILED if outcome.fatal_check else end
        if end and variant is not None and len(self.lost) < MAX_LOST:
            suspect = None if variant == self.suspect else self.suspect
            return replace(self, lost=(*self.lost, (variant, end)), suspect=suspect)
        if outcome.fatal_check and variant is None and len(self.avoid) < MAX_FRESH_STARTS:
            return replace(self, avoid=(*self.avoid, (outcome.fatal_check, outcome.calls)))
        return None


FIRST = Attempt()
