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
        )
        for name, row in table.items()
    }


CODES = _load()
