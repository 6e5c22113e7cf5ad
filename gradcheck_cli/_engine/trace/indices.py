"""The rules for indices, masks and class targets, checked on an op's arguments."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..util.precision import dtype_name
from ..util.tensors import describe, element, is_inexact

_INTEGERS = (torch.int64, torch.int32)
_MASKS = (torch.bool, torch.uint8)


@dataclass(frozen=True)
class BadIndex:
    code: str
    index: Tensor
    message: str
    hint: str
    evidence: Mapping[str, Any]
    warning: bool = False


def _bound(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the arguments of a function of torch.nn.functional, by name."""
    bound = inspect.signature(getattr(torch.nn.functional, name)).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


def _dtype(index: Tensor, what: str, allowed: Sequence[torch.dtype]) -> Iterator[BadIndex]:
    if index.dtype not in allowed and index.numel():
        wanted = dtype_name(allowed[0])
        hint = f"Make it {wanted} where it is built, or convert it with .{'bool' if wanted == 'bool' else 'long'}()."
        if is_inexact(index) and wanted != "bool":
            hint += " torch.Tensor(...) and / both give floats."
        message = f"the {what} is {dtype_name(index.dtype)}, and must be {wanted}"
        yield BadIndex("index-dtype", index, message, hint, {what: describe(index.shape, index.dtype)})


def _range(index: Tensor, what: str, low: int, size: int, of: str, ignored: int | None = None) -> Iterator[BadIndex]:
    values = index.long()
    bad = (values < low) | (values >= size)
    if ignored is not None:
        bad &= values != ignored
    if bad.any():
        where = bad.nonzero()[0].tolist()
        value, valid = int(values[tuple(where)]), f"{low} to {size - 1}" if size else "none"
        if value in (255, -1, -100) and value != size:
            way = "mask or replace those entries first" if ignored is None else f"pass ignore_index={value}"
            hint = f"If {value} marks entries to skip, {way}."
        elif value == size:
            hint = f"The value is one past the end: look for counting from 1, or for a size that should exceed {size}."
        else:
            hint = f"Keep the values within {valid} where they are made, or enlarge what they index."
        evidence = {"value": value, "position": where, "valid": valid, "bad values": int(bad.sum())}
        yield BadIndex("index-range", index, f"{element(what, where)} is {value}, but {of}", hint, evidence)


def _size(data: Tensor, dim: int) -> tuple[int, str]:
    size = data.shape[dim] if data.dim() else 1
    return size, f"dimension {dim} of the {describe(data.shape)} tensor has size {size}"


def _rank(index: Tensor, wanted: str, hint: str, *, warning: bool = False) -> BadIndex:
    message = f"the index has shape {describe(index.shape)}, and {'should' if warning else 'must'} {wanted}"
    return BadIndex("index-rank", index, message, hint, {"index": describe(index.shape, index.dtype)}, warning)


def _vector(name: str, input: Tensor, dim: int, index: Tensor, *_: Any, **__: Any) -> Iterator[BadIndex]:
    if index.dim() > 1:
        yield _rank(index, "be a vector", "Flatten it. nonzero() returns one row for each hit: take nonzero()[:, 0].")
    yield from _dtype(index, "index", _INTEGERS)
    size, of = _size(input, dim)
    yield from _range(index, "index", -size if name.startswith("index_fill") else 0, size, of)
    if index.dim() == 0:
        hint = (
            "squeeze() leaves no dimension when one element is left, which older torch refuses. "
            "Use squeeze(1) or view(-1)."
        )
        yield _rank(index, "be a vector", hint, warning=True)


def _along(name: str, input: Tensor, indices: Tensor, dim: int | None = None, **_: Any) -> Iterator[BadIndex]:
    return _gather(name, input, dim, indices)


def _gather(name: str, input: Tensor, dim: int | None, index: Tensor, *_: Any, **__: Any) -> Iterator[BadIndex]:
    along, data = name == "take_along_dim", input
    yield from _dtype(index, "index", _INTEGERS)
    if dim is None:
        return
    if max(index.dim(), 1) != max(data.dim(), 1) and index.numel():
        hint = (
            f"Add the missing dimension with unsqueeze({dim})."
            if index.dim() < data.dim()
            else "Drop the extra dimension."
        )
        yield _rank(index, f"have {data.dim()} dimensions, like the {describe(data.shape)} tensor", hint)
    size, of = _size(data, dim)
    yield from _range(index, "index", -size if along else 0, size, of)


def _flat(name: str, input: Tensor, index: Tensor, *_: Any, **__: Any) -> Iterator[BadIndex]:
    yield from _dtype(index, "index", (torch.int64,))
    yield from _range(index, "index", -input.numel(), input.numel(), f"the tensor has {input.numel()} elements")


def _embedding(name: str, input: Tensor, weight: Tensor, *_: Any, **__: Any) -> Iterator[BadIndex]:
    index, table = input, weight
    if is_inexact(index) and not is_inexact(table):  # torch.embedding takes them the other way round
        index, table = table, index
    yield from _dtype(index, "index", _INTEGERS)
    yield from _range(index, "index", 0, len(table), f"the embedding has {len(table)} rows")


def _one_hot(name: str, tensor: Tensor, num_classes: int = -1) -> Iterator[BadIndex]:
    yield from _dtype(tensor, "index", (torch.int64,))
    size = num_classes if num_classes >= 0 else max(int(tensor.max()) + 1, 1)
    yield from _range(tensor, "index", 0, size, f"there are {size} classes")


def _target(name: str, *args: Any, **kwargs: Any) -> Iterator[BadIndex]:
    given = _bound(name, args, kwargs)
    scores, target = given["input"], given["target"]
    if name == "cross_entropy" and scores.shape == target.shape and is_inexact(target):
        return
    if target.dim() == scores.dim() and scores.dim() > 1 and target.shape[1] == 1:
        message = f"the target has shape {describe(target.shape)}, with a class dimension that it must not have"
        evidence = {"scores": describe(scores.shape), "target": describe(target.shape)}
        yield BadIndex("index-rank", target, message, "Remove that dimension with squeeze(1).", evidence)
    if target.dim() == scores.dim() - 1:
        yield from _dtype(target, "target", (torch.int64, torch.uint8))
        if target.shape == scores.shape[:1] + scores.shape[2:] or scores.dim() == 1:
            classes = scores.shape[min(1, scores.dim() - 1)]
            ignored = given.get("ignore_index")
            yield from _range(target, "target", 0, classes, f"there are {classes} classes", ignored)


def _mask_shape(mask: Tensor, data: Tensor, wanted: str) -> BadIndex:
    message = f"the mask has shape {describe(mask.shape)}, and must {wanted}"
    if mask.dim() > 1 and sorted(mask.shape) == sorted(data.shape[: mask.dim()]):
        hint = (
            "Its dimensions are in another order. Build it in the tensor's order: "
            "reshaping it would pick wrong elements."
        )
    else:
        hint = "Build the mask from the tensor that it selects from, or add the missing dimensions with [:, None]."
    return BadIndex("mask-shape", mask, message, hint, {"mask": describe(mask.shape), "tensor": describe(data.shape)})


def _masked(name: str, input: Tensor, mask: Tensor, *_: Any, **__: Any) -> Iterator[BadIndex]:
    data = input
    if name == "where" and not (mask.dtype == torch.bool and is_inexact(data)):  # the function, not the method
        data, mask = mask, data
    yield from _dtype(mask, "mask", (torch.bool,))
    sizes = list(zip(mask.shape[::-1], data.shape[::-1], strict=False))
    grows = name.endswith("_") and (mask.dim() > data.dim() or any(m != 1 and d == 1 for m, d in sizes))
    if grows or any(m != d and 1 not in (m, d) for m, d in sizes):
        yield _mask_shape(mask, data, f"broadcast with {describe(data.shape)}")


def _attention(
    name: str, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor, *_: Any, **__: Any
) -> Iterator[BadIndex]:
    scores = (*query.shape[:-1], key.shape[-2])
    sizes = zip(attn_mask.shape[::-1], scores[::-1], strict=False)
    if attn_mask.dim() > len(scores) or any(own not in (1, wanted) for own, wanted in sizes):
        yield _attention_mask(attn_mask, "attn_mask", f"broadcast to {describe(scores)}")


def _multi_head_attention(name: str, *args: Any, **kwargs: Any) -> Iterator[BadIndex]:
    given = _bound(name, args, kwargs)
    batch, lengths = given["query"].shape[1:-1], (len(given["query"]), len(given["key"]))
    if (mask := given["key_padding_mask"]) is not None and mask.shape != (*batch, lengths[1]):
        yield _attention_mask(mask, "key_padding_mask", f"have shape {describe((*batch, lengths[1]))}")
    stacked = (batch.numel() * given["num_heads"], *lengths)
    if (mask := given["attn_mask"]) is not None and mask.shape not in (lengths, stacked):
        yield _attention_mask(mask, "attn_mask", f"have shape {describe(lengths)} or {describe(stacked)}")


def _attention_mask(mask: Tensor, name: str, wanted: str) -> BadIndex:
    hint = "Check batch_first, and give the mask its dimensions for the heads and the queries."
    message = f"{name} has shape {describe(mask.shape)}, and must {wanted}"
    return BadIndex("mask-shape", mask, message, hint, {"mask": describe(mask.shape)})


def _subscript_parts(name: str, key: Any) -> list[Any]:
    """Return the parts of a subscript that use up dimensions, with each list and array as a tensor."""
    if not (isinstance(key, tuple) or name.startswith("index_put")):
        key = (key,)
    parts = []
    for part in key:
        if isinstance(part, list) or (hasattr(part, "__array__") and not isinstance(part, Tensor)):
            parts.append(torch.as_tensor(part))
        elif part is not None and not isinstance(part, bool):
            parts.append(part)
    return parts


def _is_mask(part: Any) -> bool:
    return isinstance(part, Tensor) and part.dtype in _MASKS


def _width(part: Any) -> int:
    """Return how many dimensions one part of a subscript uses up. An ellipsis takes only what the others leave."""
    if part is ...:
        return 0
    return int(part.dim()) if _is_mask(part) else 1


def _subscript(name: str, input: Tensor, indices: Any, *_: Any, **__: Any) -> Iterator[BadIndex]:
    parts = _subscript_parts(name, indices)
    dim, given = 0, sum(map(_width, parts))
    for part in parts:
        if _is_mask(part):
            if part.shape != (wanted := input.shape[dim : dim + part.dim()]):
                yield _mask_shape(part, input, f"have shape {describe(wanted)}")
        elif given > input.dim():
            if part is parts[-1]:
                message = f"{given} indices are given for a tensor of shape {describe(input.shape)}"
                hint = "Look for a squeeze or a reduction that removed a dimension."
                yield BadIndex("index-rank", input, message, hint, {"tensor": describe(input.shape)})
        elif isinstance(part, Tensor | int):
            index = torch.as_tensor(part)
            yield from _dtype(index, "index", _INTEGERS)
            size, of = _size(input, dim)
            yield from _range(index, "index", -size, size, of)
        dim += max(input.dim() - given, 0) if part is ... else _width(part)


IndexRule = Callable[..., Iterator[BadIndex]]  # takes the name of the op, and then the arguments of the op
_RULES: dict[IndexRule, tuple[str, ...]] = {
    _vector: ("index_select", "index_add", "index_copy", "index_fill", "index_reduce"),
    _gather: ("gather", "scatter", "scatter_add", "scatter_reduce"),
    _along: ("take_along_dim",),
    _flat: ("take", "put"),
    _embedding: ("embedding", "embedding_bag"),
    _one_hot: ("one_hot",),
    _target: ("cross_entropy", "nll_loss", "multi_margin_loss"),
    _masked: ("masked_fill", "masked_select", "masked_scatter", "where"),
    _attention: ("scaled_dot_product_attention",),
    _multi_head_attention: ("multi_head_attention_forward",),
    _subscript: ("__getitem__", "__setitem__", "index_put"),
}
INDEXING = {name + suffix: rule for rule, names in _RULES.items() for name in names for suffix in ("", "_")}


def find_bad_index(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> BadIndex | None:
    """Return the first breach of a rule for indices, masks or targets in an op's arguments, if there is one."""
    try:
        return next(INDEXING[name](name, *args, **kwargs), None) if name in INDEXING else None
    except (AttributeError, IndexError, TypeError, ValueError, RuntimeError):
        return None  # the arguments are wrong in some other way, and the op will say how
