"""Putting our hooks around torch's functions, so that an error in one is known to be ours."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from ..compat import torch_private
from ..compat.bugs import OWN_CODE
from ..util.scopes import Scope

Hook = Callable[..., Any]


def guarded(hook: Hook) -> Hook:
    """Wrap a hook so that its ops are not traced, and its errors count as ours."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with OWN_CODE, torch_private.untraced():
            return hook(*args, **kwargs)

    return call


def with_hooks(
    *,
    first: Hook | None = None,
    before: Hook | None = None,
    after: Hook | None = None,
    inside: Scope = contextlib.nullcontext,
) -> Callable[[Hook], Hook]:
    """Make a wrapper for `Patches.wrap` that calls `before` and `after` with the function's own arguments.

    The function itself runs within `inside`. `first` replaces the first argument, such as a generator that both a hook
    and the function need to walk.
    """
    before, after = before and guarded(before), after and guarded(after)

    def wrapper(original: Hook) -> Hook:
        @functools.wraps(original)
        def function(*args: Any, **kwargs: Any) -> Any:
            if first and args:
                args = (first(args[0]), *args[1:])
            if before:
                before(*args, **kwargs)
            with inside():
                result = original(*args, **kwargs)
            if after:
                after(*args, **kwargs)
            return result

        return function

    return wrapper
