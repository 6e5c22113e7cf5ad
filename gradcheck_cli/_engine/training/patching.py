"""Putting our hooks around torch's functions, so that an error in one is known to be ours."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

from ..compat import torch_private
from ..compat.bugs import OWN_CODE

Hook = Callable[..., Any]
Scope = Callable[[], contextlib.AbstractContextManager[object]]


def guarded(hook: Hook) -> Hook:
    def call(*args: Any, **kwargs: Any) -> Any:
        with OWN_CODE, torch_private.untraced():
            return hook(*args, **kwargs)

    return call


def hooked(
    owner: object,
    name: str,
    *,
    first: Hook | None = None,
    before: Hook | None = None,
    after: Hook | None = None,
    inside: Scope | None = None,
) -> contextlib.AbstractContextManager[object]:
    """Patch a function so that a hook gets the same arguments, before it runs or once it has returned.

    `first` replaces the first argument, such as a generator that both the hook and the function need to walk.
    """
    original, scope = getattr(owner, name), inside or contextlib.nullcontext
    before, after = before and guarded(before), after and guarded(after)

    @functools.wraps(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        if first and args:
            args = (first(args[0]), *args[1:])
        if before:
            before(*args, **kwargs)
        with scope():
            result = original(*args, **kwargs)
        if after:
            after(*args, **kwargs)
        return result

    return mock.patch.object(owner, name, function)
