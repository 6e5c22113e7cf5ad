"""What a command begins before its options are read."""

import contextlib
from collections.abc import Sequence

from ..supervise import hosts


def before_options(words: Sequence[str]) -> contextlib.AbstractContextManager[None]:
    """Let torch be imported for `run` while this process imports the rest of itself."""
    will_run = list(words[:1]) == ["run"] and {"-h", "--help"}.isdisjoint(words)
    return hosts.head_start() if will_run else contextlib.nullcontext()
