"""The versions of torch and Triton that were tested, and the refusal of one that no longer works as they did."""

import re
import sys
from dataclasses import dataclass

from ..._model.settings import UsageError


class Unsupported(UsageError, ValueError):
    """The installed torch or Triton lacks something that the checks rely on.

    It is a ValueError too, which is what `check` and `watch` raise for a run that cannot start.
    """


@dataclass(frozen=True)
class Dependency:
    """A package whose private parts we use, with the first and last of its releases that were tested."""

    name: str
    module: str
    oldest: tuple[int, int]
    newest: tuple[int, int]

    @property
    def version(self) -> str:
        """The version of the imported package."""
        return str(getattr(sys.modules.get(self.module), "__version__", "of unknown version"))

    @property
    def release(self) -> tuple[int, ...]:
        """The first two numbers of the version."""
        return tuple(int(number) for number in re.findall(r"\d+", self.version)[:2])

    @property
    def tested(self) -> str:
        return "{} {}.{} to {}.{}".format(self.name, *self.oldest, *self.newest)

    def unsupported(self, change: str) -> str:
        """Word the refusal of the installed version. `change` says what no longer holds."""
        return (
            f"gradcheck-cli cannot work with {self.name} {self.version}: {change}. "
            f"It is tested with {self.tested}; install one of those, or a newer gradcheck-cli"
        )

    def notes(self) -> tuple[str, ...]:
        """Return a note for the result if the installed version is newer than any that was tested."""
        if self.release <= self.newest:
            return ()
        return (f"{self.name} {self.version} is newer than those that gradcheck-cli is tested with ({self.tested})",)


TORCH = Dependency("torch", "torch", oldest=(2, 10), newest=(2, 14))
TRITON = Dependency("Triton", "triton", oldest=(3, 6), newest=(3, 8))
