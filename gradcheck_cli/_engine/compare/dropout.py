"""Switching dropout off, since no two runs draw the same masks, and noting its rates."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ..compat import op_names
from ..compat.patching import Patches
from ..util import source


@contextlib.contextmanager
def without_dropout(rates: dict[object, float]) -> Iterator[None]:
    """Put each rate that would have been used in `rates`, by its module and its line."""

    def switched_off(original: Callable[..., Any], place: int, keyword: str, default: float) -> Callable[..., Any]:
        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            rate = args[place] if len(args) > place else kwargs.get(keyword, default)
            is_training = args[2] if len(args) > 2 else kwargs.get("training", kwargs.get("train", True))
            if not rate or (keyword == "p" and not is_training):
                return original(*args, **kwargs)
            rates[id(source.running_module()), source.here(), rate] = round(float(rate), 6)
            if len(args) > place:
                return original(*args[:place], 0.0, *args[place + 1 :], **kwargs)
            return original(*args, **{**kwargs, keyword: 0.0})

        call.__prepare_scriptable__ = lambda: original  # type: ignore[attr-defined]
        return call

    def recurrent(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def prepare(module: nn.RNNBase, *args: Any) -> Any:
            rate = vars(module).setdefault("gradcheck_cli_dropout", module.dropout)
            if module.training and rate:
                rates.update({(id(module), layer): round(rate, 6) for layer in range(1, module.num_layers)})
                module.dropout = 0.0
            return original(module, *args)

        return prepare

    with Patches() as patches:
        for owner, name in (*((F, name) for name in op_names.DROPOUTS), (torch, "dropout")):
            patches.wrap(owner, name, functools.partial(switched_off, place=1, keyword="p", default=0.5))
        attention = functools.partial(switched_off, place=4, keyword="dropout_p", default=0.0)
        patches.wrap(F, "scaled_dot_product_attention", attention)
        patches.wrap(nn.RNNBase, "_update_flat_weights", recurrent)  # with which each forward begins
        yield
