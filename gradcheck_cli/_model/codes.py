"""The finding codes. `codes.toml` is the one table behind `explain` and docs/findings.md."""

import sys
from dataclasses import dataclass
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


@dataclass(frozen=True)
class Code:
    title: str
    explanation: str
    example: str  # a case file as a diff: `-` lines are the fault, `+` lines mend it
    options: tuple[str, ...]  # the flags that the example needs
    is_script: bool  # the example is a training script for `diagnose`, and no case file
    sides: tuple[str, ...]  # for a script that `compare` runs as train.py, the two commands

    @property
    def command(self) -> str:
        """How a script is run. It is empty for a case file."""
        if self.sides:
            return "gradcheck-cli compare " + " ".join(f'"{side}"' for side in self.sides)
        return "gradcheck-cli diagnose" if self.is_script else ""

    @property
    def faulty(self) -> str:
        return self._without("+")

    @property
    def mended(self) -> str:
        return self._without("-")

    def _without(self, sign: str) -> str:
        lines = [line[1:] for line in self.example.splitlines() if not line.startswith(sign)]
        return "\n".join(["import torch", "", *lines, ""])


def _load() -> dict[str, Code]:
    table = tomllib.loads(Path(__file__).with_name("codes.toml").read_text(encoding="utf-8"))
    return {
        name: Code(
            row["title"],
            " ".join(row["explanation"].split()),
            row["example"],
            tuple(row.get("options", ())),
            row.get("script", False),
            tuple(row.get("compare", ())),
        )
        for name, row in table.items()
    }


CODES = _load()
