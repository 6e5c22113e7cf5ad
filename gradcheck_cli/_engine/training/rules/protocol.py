"""What a rule is given, and what it gives back."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import ClassVar

from ...checks.protocol import CheckResult, Fault, Skipped
from ..events import Event
from ..own_errors import is_own
from ..watcher import Watcher

REPEATS = 3  # how often a thing must happen to be the loop's habit, and no accident of its start or end
NO_BACKWARD = Skipped("no backward pass was seen")
SWITCHED_OFF = Skipped("a rule was switched off by an error of gradcheck-cli's own")


class Rule(ABC):
    """Turns the events of one run into faults.

    A rule keeps bounded state, holds tensors weakly, and draws no random numbers. It patches nothing, and knows nothing
    of waivers or repeats.
    """

    name: ClassVar[str]  # of the check that it counts towards; several rules may share one
    codes: ClassVar[tuple[str, ...]] = ()  # an error that ends the script with one of these fails that check too
    follows_from: ClassVar[tuple[str, ...]] = ()  # errors with these codes would cause what it finds at the end
    halts: ClassVar[bool] = False  # whether an error of its own stops the script
    ops: ClassVar[frozenset[str]] = frozenset()  # the names of the ops that it hears of
    each_round: ClassVar[tuple[type[Event], ...]] = ()  # the passes and steps that it hears of in skimmed rounds too
    needs_end: ClassVar[bool] = False  # what it finds at the end means nothing if the run was interrupted

    def __init__(self, watcher: Watcher) -> None:
        self.watcher = watcher  # for what its trace knows about tensors
        self._has_raised = False

    @property
    def applies(self) -> bool:
        """Whether the rule has anything to say about this run. If not, the report leaves it out."""
        return True

    @abstractmethod
    def on(self, event: Event) -> Iterable[Fault]:
        """Take note of an event, and return the faults that it shows."""

    @abstractmethod
    def finish(self) -> CheckResult:
        """Return the rule's result at the end of the run, with the faults that show only then."""

    def hear(self, event: Event) -> Iterator[Fault]:
        """Call `on`, unless the rule is switched off. An error in it switches the rule off."""
        if self._is_off():
            return
        try:
            yield from self.on(event)
        except Exception as error:
            self._switch_off(error)

    def result(self) -> CheckResult:
        """Call `finish`, unless the rule is switched off. An error in it switches the rule off."""
        if self._is_off():
            return SWITCHED_OFF
        try:
            return self.finish()
        except Exception as error:
            self._switch_off(error)
            return SWITCHED_OFF

    def _is_off(self) -> bool:
        return self._has_raised or self.watcher.own_errors.in_hooks

    def _switch_off(self, error: Exception) -> None:
        if not is_own(error):
            raise error
        self._has_raised = True
        self.watcher.own_errors.in_rule(error, self.name)


class OptimiserRule(Rule):
    """A rule about what becomes of the gradients between backward and the step."""

    name = "optimiser"

    @property
    def applies(self) -> bool:
        return self.watcher.parameters.any_optimiser
