"""Keeping our own errors in a rule or a hook away from the user's training, and reporting what went unchecked."""

from collections.abc import Callable
from typing import Any

from ..._model.records import CheckStatus
from ..compat import torch_modes
from ..compat.bugs import has_earlier_cause
from ..compat.versions import Unsupported
from ..messages.scripts import own_error

Hook = Callable[..., Any]


class OwnErrors:
    """Records our errors. As a context manager it catches those of a hook.

    After an error in a hook any event may be missing, so no rule can be trusted.
    """

    def __init__(self, step: Callable[[], int]) -> None:
        self.in_hooks = False
        self.notes: list[str] = []
        self._step = step

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if error is None or not is_own(error):
            return False
        if not self.in_hooks:
            self.in_hooks = True
            self.notes.append(own_error(error, self._step(), check=None))
        return True

    def guarded(self, hook: Hook) -> Hook:
        """Wrap a hook so that its ops are not traced, and it returns None in place of raising."""

        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                with torch_modes.untraced():
                    return hook(*args, **kwargs)
            except Exception:
                with self:  # only now, since several hooks run in each step
                    raise

        return call

    def in_rule(self, error: Exception, check: str) -> None:
        """Record the error for which a rule of that check is switched off."""
        self.notes.append(own_error(error, self._step(), check))

    def checks(self) -> list[CheckStatus]:
        """Return the check that keeps a run from passing if a rule was switched off."""
        if not self.notes:
            return []
        return [CheckStatus("rules", "inconclusive", "gradcheck-cli itself had an error, and did not check everything")]


def is_own(error: BaseException) -> bool:
    """Whether an error that our code raised is a fault of that code."""
    return isinstance(error, Exception) and not isinstance(error, Unsupported) and not has_earlier_cause(error)
