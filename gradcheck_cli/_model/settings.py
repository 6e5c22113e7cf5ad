"""What the engine is told, and how it tells of its progress."""

from dataclasses import dataclass
from typing import NamedTuple

from .records import Finding

MAX_LOST = 8  # variants of one case that may end their process before its search gives up


class UsageError(Exception):
    """The run cannot start as asked. The message names the cause and is all that the user sees."""


@dataclass(frozen=True)
class CaseOrigin:
    """Where a case comes from, so that a saved variant of it can import it."""

    module: str
    file: str | None  # None for a module that was asked for by its name
    name: str
    is_case: bool  # a `case_*` function, and not a bare callable
    is_class: bool = False  # of modules, and the bare callable is an instance of it


class Side(NamedTuple):
    """The part that a script's run plays in a comparison."""

    folder: str  # to record it in
    steps: int
    base: str | None = None  # the recording whose weights and gradients it is given
    disturbance: float = 0.0  # the relative noise to add to its layers


@dataclass(frozen=True)
class Settings:
    device: str = "cpu"
    dtype: str | None = None
    order: int = 1
    seed: int = 0
    ignore: tuple[str, ...] = ()
    assume: tuple[str, ...] = ()
    timeout: float | None = None  # seconds for one case, after which the engine starts no further call
    steps: int | None = None  # diagnose: stop after this many optimiser steps
    save: str | None = None  # the folder for failing calls and variants
    avoid: tuple[tuple[str, int], ...] = ()  # each check, and the call in it, that made the device fail before
    search: int = 0  # the most variants to try of a case that passes
    lost: tuple[tuple[str, Finding], ...] = ()  # each variant that ended an earlier process, and how
    is_wary: bool = False  # the search passes no tensors whose shapes may not match
    origin: CaseOrigin | None = None
    compile: str | None = None  # the backend to compare with eager mode
    side: Side | None = None
    build: tuple[str, ...] = ()  # the setup.py files whose extensions are built with checks


class Monitor:
    """Hears from the engine as it works, so that a crash or a hang has a place. This one ignores everything."""

    is_apart = False  # the engine has this process to itself, and may change the code that it has loaded

    def stage(self, name: str) -> None:
        """The engine begins a check, or a script's step."""

    def alive(self) -> None:
        """A call of the user's code has returned. This can come thousands of times a second."""

    def trying(self, variant: str | None, done: int = 0) -> None:
        """The search begins on a variant, after `done` others. None means that it is back at the example."""

    def joined(self, rank: int) -> None:
        """A script has become that rank of several."""

    def found(self, finding: Finding) -> None:
        """A script has drawn a finding, and goes on running."""
