"""How the running script was started, which a saved call needs to know to find its code again."""

import os
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ..._model.frames import Owner, owner_of


@dataclass(frozen=True)
class Script:
    path: str  # absolute
    module: str | None = None  # its name, if it runs as under `python -m`
    started_in: str = field(default_factory=os.getcwd)
    reads_arguments: set[int] = field(default_factory=set)  # the top-level lines that led to a read of `sys.argv`

    @property
    def import_folder(self) -> str:
        """Return the folder that Python puts first on `sys.path`."""
        return self.started_in if self.module else os.path.dirname(os.path.realpath(self.path))


class CommandLine(list[str]):
    """A `sys.argv` that notes who reads it, whichever parser they use."""

    def __init__(self, words: list[str], script: Script) -> None:
        super().__init__(words)
        self._script = script

    def __getitem__(self, index: Any) -> Any:
        if index != 0:
            self._note()
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[str]:
        self._note()
        return super().__iter__()

    def __contains__(self, word: object) -> bool:
        self._note()
        return super().__contains__(word)

    def __len__(self) -> int:
        self._note()
        return super().__len__()

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self[:],)

    def _note(self) -> None:
        """Record the script's top-level line that led to this read.

        A library that looks at the command line as it is imported does not count.
        """
        for frame, line in traceback.walk_stack(sys._getframe()):
            if frame.f_code.co_name != "<module>":
                continue
            if frame.f_code.co_filename == self._script.path:
                self._script.reads_arguments.add(line)
            elif owner_of(frame.f_code.co_filename) is not Owner.USER:
                return
