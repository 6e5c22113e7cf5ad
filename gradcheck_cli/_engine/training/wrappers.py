"""Putting our hooks around torch's functions."""

import functools
from collections.abc import Callable
from typing import Any

from ..util.scopes import Scope
from .own_errors import Hook, OwnErrors


def with_hooks(
    errors: OwnErrors,
    *,
    first: Hook | None = None,
    before: Hook | None = None,
    after: Hook | None = None,
    inside: Scope | None = None,
) -> Callable[[Hook], Hook]:
    """Make a wrapper for `Patches.wrap` that calls `before` and `after` with the function's own arguments.

    The function itself runs within `inside`. `first` replaces the first argument, such as a generator that both a hook
    and the function need to walk. What `before` and `after` raise goes to `errors`.
    """
    before, after = before and errors.guarded(before), after and errors.guarded(after)

    def wrapper(original: Hook) -> Hook:
        @functools.wraps(original)
        def function(*args: Any, **kwargs: Any) -> Any:
            if first and args:
                args = (first(args[0]), *args[1:])
            if before:
                before(*args, **kwargs)
            if inside is None:
                result = original(*args, **kwargs)
            else:
                with inside():
                    result = original(*args, **kwargs)
            if after:
                after(*args, **kwargs)
            return result

        return function

    return wrapper
