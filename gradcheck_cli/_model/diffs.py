"""Writing the unified diffs that `git apply` takes."""

import difflib
import io
from collections.abc import Sequence


def lines_of(text: str) -> list[str]:
    """Split at the line ends that Python knows, which a form feed is not, and keep them as they are."""
    return io.StringIO(text, newline="").readlines()


def unified(before: Sequence[str], after: Sequence[str], name: str) -> str:
    name += "\t" if " " in name else ""  # as git marks the end of such a name
    lines = difflib.unified_diff(before, after, f"a/{name}", f"b/{name}")
    return "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)
