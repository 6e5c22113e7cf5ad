"""Registration with torch.library, under `torch.ops.gradcheck_cli`."""

from collections.abc import Callable
from typing import Any

import torch

# `torch.library.custom_op` would be shorter, but its first call imports torch._dynamo, which takes seconds.
_LIBRARY = torch.library.Library("gradcheck_cli", "DEF")


def define(
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    *,
    save: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
) -> None:
    """Define a CPU operator. `fake` gives its outputs' shapes to torch.compile, and `save` prepares `backward`."""
    name = schema.partition("(")[0]
    _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, kernel, "CPU")
    torch.library.register_fake(f"gradcheck_cli::{name}", fake, lib=_LIBRARY)
    if backward is not None:
        torch.library.register_autograd(f"gradcheck_cli::{name}", backward, setup_context=save, lib=_LIBRARY)
