"""The logs of the processes that a script has started. They are files, so that they outlive a crash."""

import os
import signal
from dataclasses import dataclass
from pathlib import Path

from .._model.records import Finding, Outcome
from . import stacks
from .channel import Channel
from .messages import to_finding, to_outcome

_APPENDING = os.O_WRONLY | os.O_CREAT | os.O_APPEND


@dataclass(frozen=True)
class Child:
    rank: int | None  # None unless it has joined a process group or trained
    pid: int | None
    outcome: Outcome | None
    found: tuple[Finding, ...]  # before it ended
    status: int | None
    stack: list[stacks.Frame]
    bug: str | None

    @property
    def is_running(self) -> bool:
        return self.outcome is None and self.status is None

    @property
    def ends_the_run(self) -> bool:
        """Whether the end of this process ends the run. A script may terminate a process of its own, and go on."""
        return self.rank is not None and (self.outcome.broke_off if self.outcome else self.status != -signal.SIGTERM)


def has_trained(outcome: Outcome) -> bool:
    return any((check.name, check.status) == ("backward", "pass") for check in outcome.checks)


class Log(Channel):
    def __del__(self) -> None:
        os.close(self.outgoing)


def writer(folder: str, number: int) -> Channel:
    return Log(-1, os.open(Path(folder, f"{number}.log"), _APPENDING, 0o600))


def stack_descriptor(folder: str, number: int) -> int:
    return os.open(Path(folder, f"{number}.stack"), _APPENDING, 0o600)


def read(folder: str, number: int) -> Child:
    with Path(folder, f"{number}.log").open("a+b") as file:
        file.seek(0)
        channel = Channel(file.fileno(), -1)
        while channel.fill():
            pass
    last = {message["kind"]: message for message in channel.inbox}
    outcome = to_outcome(last["outcome"]["outcome"]) if "outcome" in last else None
    trained = outcome and has_trained(outcome)
    found = tuple(to_finding(message["finding"]) for message in channel.inbox if message["kind"] == "found")
    dump = Path(folder, f"{number}.stack")
    return Child(
        last.get("joined", {}).get("rank", number if trained or "bug" in last else None),
        last.get("started", {}).get("pid"),
        outcome,
        found,
        last.get("ended", {}).get("status"),
        stacks.parse(dump.read_text(errors="replace")) if dump.exists() else [],
        last.get("bug", {}).get("text"),
    )


def read_all(folder: str) -> list[Child]:
    return [read(folder, number) for number in sorted(int(path.stem) for path in Path(folder).glob("*.log"))]
