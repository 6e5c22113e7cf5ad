"""How many units of an activation function pass no gradient."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...compat import torch_private
from ...util.tensors import is_readable

FLAT = 1e-3  # of the steepest slope
FAR_BELOW = -8.0  # where the slopes of GELU, SiLU and their kin are that flat
MAX_INPUTS = 2**22  # elements that are looked at. A larger batch is cut short

Live = Callable[[Tensor, Tensor, Sequence[Any], Mapping[str, Any]], Tensor]  # from its input, its result, the rest


def _within_bounds(given: Tensor, result: Tensor, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
    bounds = {"min_val": -1.0, "max_val": 1.0} | dict(zip(("min_val", "max_val"), args, strict=False)) | dict(kwargs)
    live: Tensor = (result > bounds["min_val"]) & (result < bounds["max_val"])
    return live


def _undecided(given: Tensor, result: Tensor, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
    """A softmax is flat where it gives all to one of several choices."""
    axis = args[0] if args else kwargs.get("dim")
    axis = axis if isinstance(axis, int) else -1
    return ((4 * (1 - result.amax(axis, keepdim=True)) > FLAT) | (result.shape[axis] == 1)).expand_as(result)


# For each function, where its slope is not flat.
_ONE_SIDED: dict[str, Live] = {
    "relu": lambda given, result, *_: result > 0,
    "elu": lambda given, result, *_: result > FLAT - 1,
    **dict.fromkeys(("gelu", "silu", "mish", "softplus"), lambda given, *_: given > FAR_BELOW),
}
_SATURATING: dict[str, Live] = {
    "sigmoid": lambda given, result, *_: 4 * result * (1 - result) > FLAT,
    "tanh": lambda given, result, *_: 1 - result * result > FLAT,
    "relu6": lambda given, result, *_: (result > 0) & (result < 6),
    "hardsigmoid": lambda given, result, *_: (result > 0) & (result < 1),
    "hardtanh": _within_bounds,
    "softmax": _undecided,
}
ACTIVATIONS = frozenset(name + end for name in (*_ONE_SIDED, *_SATURATING) for end in ("", "_"))


def saturates(name: str) -> bool:
    return name.removesuffix("_") in _SATURATING


def measure_units(
    name: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Tensor, axis: int
) -> Tensor | None:
    """Return the share of inactive units along `axis`, the share of flat results, and the largest input.

    They stay on the device. A function that works in place has lost its input, and is judged by its result.
    """
    if not args or not isinstance(args[0], Tensor) or torch_private.is_wrapper(result):
        return None
    if not is_readable(result) or not result.is_floating_point() or not result.dim() or not result.numel():
        return None
    rows = max(MAX_INPUTS * len(result) // result.numel(), 1)
    given, result = args[0].detach()[:rows], result.detach()[:rows]
    live = (_ONE_SIDED | _SATURATING)[name.removesuffix("_")](given, result, args[1:], kwargs)
    if live.dim() == 1:  # the one output of a layer, for each input
        live, axis = live[:, None], 1
    by_unit = live.sum([dim for dim in range(live.dim()) if dim != axis % live.dim()])
    shares = (by_unit == 0).float().mean(), 1 - by_unit.sum().float() / live.numel()
    return torch.stack([*shares, torch.linalg.vector_norm(given, torch.inf).float()])
