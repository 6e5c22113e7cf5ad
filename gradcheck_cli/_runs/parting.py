"""The module in which two passes first part, going by the rows that each module took and gave."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from .distances import factor, gap, row_gap
from .logs import ModuleLog, Rows
from .pairing import is_within, parent_of

MARGIN = 4.0  # over the noise that one disturbed run shows

Modules = Mapping[str, ModuleLog]
Side = Callable[[ModuleLog], Rows | None]


class Parting(NamedTuple):
    stage: Literal["forward", "backward"]
    module: str  # in whose own code it happens
    gap: float
    child: str | None = None  # the one whose input is the first to differ, if it happens between two


def _given(log: ModuleLog) -> Rows | None:
    return log.given


def _output(log: ModuleLog) -> Rows | None:
    return log.output


@dataclass
class Passes:
    """The modules of one step of each run, under the same names."""

    base: Modules
    changed: Modules
    disturbed: Modules
    rounding: float
    scale: float = 1.0  # of the changed side's gradients, that something later undoes

    def _rows(self, name: str, side: Side) -> list[Rows | None]:
        return [side(run[name]) if name in run else None for run in (self.base, self.changed, self.disturbed)]

    def value_gap(self, name: str, side: Side = _output) -> float | None:
        """Return the gap if it is more than noise, else 0, and None if the rows cannot be paired."""
        base, changed, disturbed = self._rows(name, side)
        if (found := row_gap(base, changed)) is None:
            return None
        return found if found > MARGIN * max(row_gap(disturbed, changed) or 0.0, self.rounding) else 0.0

    def gradient_gap(self, name: str, side: Side = _output) -> float | None:
        base, changed, disturbed = self._rows(name, side)
        if base is None or changed is None or base.width != changed.width or base.pull is None or changed.pull is None:
            return None
        noise = gap(changed.pull, disturbed.pull) if disturbed and disturbed.pull is not None else 0.0
        found = gap(base.pull * self.scale, changed.pull)
        return found if found > MARGIN * max(noise, self.rounding) else 0.0

    def last_with_a_gradient(self) -> str | None:
        return next((name for name in reversed(list(self.changed)) if self.gradient_gap(name) is not None), None)

    def factor_at(self, name: str) -> float:
        """Return how many times the base's gradient at a module's output the changed side's is."""
        base, changed, _ = self._rows(name, _output)
        assert base and changed and base.pull is not None and changed.pull is not None
        return factor(base.pull, changed.pull)

    def in_forward(self, *, has_to_last: bool = True) -> Parting | None:
        """Return the first difference. One that a module around it undoes may be only another layout."""
        gaps = {name: found for name in self.changed if (found := self.value_gap(name)) is not None}
        differing = [name for name, found in gaps.items() if found]
        if has_to_last and differing and list(gaps.values())[-1]:
            differing = [name for name in differing if all(gaps[outer] for outer in gaps if is_within(name, outer))]
        elif has_to_last:
            return None
        if not differing:
            return None
        first = differing[0]
        if first and (given := self.value_gap(first, _given)):
            return Parting("forward", self._caller_of(first), given, first)
        return Parting("forward", first, gaps[first])

    def _caller_of(self, name: str) -> str:
        """Return the nearest module around one that did not get a differing input itself. A list is never called."""
        around = parent_of(name)
        while around and (around not in self.changed or self.value_gap(around, _given)):
            around = parent_of(around)
        return around

    def in_backward(self, weights: Collection[str]) -> Parting | None:
        """Return the last module that gets the same gradient, and passes on or gives its own `weights` another."""
        owners, found = set(map(parent_of, weights)), {}
        for name in self.changed:
            given = self.gradient_gap(name, _given)
            if self.gradient_gap(name) == 0 and (given or name in owners):
                found[name] = given or 0.0
        innermost = [name for name in found if not any(other != name and is_within(other, name) for other in found)]
        if innermost:
            return Parting("backward", innermost[-1], found[innermost[-1]])
        # The model itself may take no tensor with a gradient, as a language model does.
        gaps = [gap for name in self.changed if (gap := self.gradient_gap(name))]
        return Parting("backward", "", gaps[-1]) if gaps and self.gradient_gap("") == 0 else None

    def agree_in_backward(self) -> bool:
        return not any(self.gradient_gap(name, side) for name in self.changed for side in (_given, _output))
