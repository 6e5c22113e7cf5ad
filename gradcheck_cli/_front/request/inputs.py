"""The syntax of `--input`."""

import ast
import math
import os
import re
import warnings
from collections.abc import Sequence
from dataclasses import replace

from ..._model.options import FLOATING, GIB, dtype_name, machine_memory
from ..._model.paths import absolute
from ..._model.settings import UsageError
from ..._model.wording import nearest_or_all
from ..._wire.messages import Input

DIFFERENTIABLE = (*FLOATING, "complex64", "complex128")
INTEGERS = ("int64", "int32", "int16", "int8", "uint8")
DTYPES = (*DIFFERENTIABLE, *INTEGERS, "bool")
LARGEST = {
    "float16": 65504.0,
    "bfloat16": 3.38e38,
    "float32": 3.4e38,
    "float64": 8.9e307,  # half of the largest, which leaves room to add
}
FILE = re.compile(r"(.+\.(?:npy|npz|pt|pth|safetensors))((?::[^:/]*)*)", re.IGNORECASE | re.DOTALL)
KEYWORD = re.compile(r"([^\W\d]\w*)\s*=(.*)", re.DOTALL)
SHAPE = re.compile(r"[0-9]{1,18}(\s*[xX×]\s*[0-9]{1,18})*")
NUMBER = r"[-+]?[0-9]{1,30}(?:\.[0-9]{1,30})?(?:[eE][-+]?[0-9]{1,3})?"
RANGE = re.compile(rf"\s*({NUMBER})\s*\.\.\s*({NUMBER})\s*")
MAX_DIMENSIONS = 64
FORMS = "a shape such as 2x3x8x8 or 8:int64:0..4, a .npy, .npz, .pt or .safetensors file, or =LITERAL"
# A check holds each tensor and the copy that a call gets. For one that is differentiated it also holds its values, its
# gradient, a direction and a moved point in float64. That is a lower bound: the usual peak is over twice as much.
COPIES, BYTES_TO_DIFFERENTIATE = 2, 4 * 8


def parse_all(specs: Sequence[str], memory: float) -> list[Input]:
    """Parse each --input, and refuse inputs whose check would take more than `memory` bytes."""
    items = [parse(spec) for spec in specs]
    names = [item.name for item in items if item.name]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise UsageError(f"--input gives {twice} twice")
    limit = min(memory, machine_memory())
    if (needed := sum(map(_least_memory, items))) > limit:
        whose = "this machine has" if memory >= machine_memory() else "--max-memory allows"
        raise UsageError(
            f"--input {max(items, key=_least_memory).spec!r}: checking these inputs takes at least "
            f"{needed / GIB:,.3g} GiB, and {whose} {limit / GIB:.3g} GiB; make them smaller"
        )
    return items


def parse(spec: str) -> Input:
    text = spec.strip()
    try:
        file = FILE.fullmatch(text)
        if (keyword := KEYWORD.fullmatch(text)) and not (file and os.path.isfile(file[1])):
            return replace(_keyword_value(spec, keyword[2].strip()), name=keyword[1])
        return _value(spec, text)
    except ValueError as error:
        raise UsageError(f"--input {spec!r}: {error}") from None


def _keyword_value(spec: str, text: str) -> Input:
    """Parse what follows `NAME=`. A literal that cannot be read as a shape or a file needs no second equals sign."""
    if SHAPE.fullmatch(text.partition(":")[0].strip()) or text.startswith("="):
        return _value(spec, text)
    if text.isidentifier() or _is_literal(text):
        return Input(spec, literal=_literal(text, spec.partition("=")[0].strip()))
    return _value(spec, text)


def _value(spec: str, text: str) -> Input:
    if text.startswith("="):
        return Input(spec, literal=_literal(text[1:].strip(), spec.partition("=")[0].strip()))
    if match := FILE.fullmatch(text):
        dtype, span, const = _suffixes(match[2].split(":")[1:])
        if span:
            raise ValueError("a range goes with a shape; a file has its own values")
        if not os.path.isfile(path := absolute(match[1], os.getcwd())):
            raise ValueError(f"there is no file {match[1]}")
        return Input(spec, path=path, dtype=dtype, const=const)
    base, *suffixes = text.split(":")
    shape = _shape(base.strip())
    dtype, span, const = _suffixes(suffixes)
    if dtype in INTEGERS and not span:
        raise ValueError(f"integers need a range, with both ends included: {base.strip()}:{dtype}:0..4")
    return Input(spec, shape=shape, dtype=dtype, const=const, span=_span(span, dtype or "float32") if span else None)


def _is_literal(text: str) -> bool:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return False
    return True


def _literal(text: str, name: str) -> str:
    if _is_literal(text):
        return text
    if text.capitalize() in ("True", "False", "None"):
        raise ValueError(f"Python spells it {name}={text.capitalize()}")
    word = text if text.isidentifier() else "mean"
    raise ValueError(f"expected a Python literal such as =2 or =True; text needs quotes: \"{name}='{word}'\"")


def _shape(text: str) -> tuple[int, ...]:
    if not SHAPE.fullmatch(text):
        if re.fullmatch(r"[(\[]?[0-9]+([ ,*]+[0-9]+)*,?[)\]]?", text):
            raise ValueError(f"write a shape as {'x'.join(re.findall('[0-9]+', text))}")
        if re.fullmatch(r"[-+]?[0-9.]+(e[-+]?[0-9]+)?|True|False|None", text):
            raise ValueError(f"write a plain value as ={text}")
        raise ValueError(f"expected {FORMS}")
    shape = tuple(map(int, re.findall("[0-9]+", text)))
    if len(shape) > MAX_DIMENSIONS:
        raise ValueError(f"a tensor has at most {MAX_DIMENSIONS} dimensions")
    if math.prod(max(size, 1) for size in shape) > machine_memory():
        raise ValueError("a tensor of that shape is larger than this machine's memory")
    return shape


def _suffixes(words: list[str]) -> tuple[str | None, str | None, bool]:
    """The dtype, the range and whether it is constant, given in any order."""
    spans = [word for word in words if re.match(r"\s*[-+.0-9]", word)]
    names = {word: dtype_name(word) for word in words if word not in spans}
    for word, name in names.items():
        if name != "const" and name not in DTYPES:
            raise ValueError(f"{word!r} is no dtype, range or const{nearest_or_all(name, ('const', *DTYPES))}")
    dtypes = [name for name in names.values() if name != "const"]
    for kind, given in (("dtype", dtypes), ("range", spans)):
        if len(given) > 1:
            raise ValueError(f"it names more than one {kind}: {', '.join(given)}")
    return next(iter(dtypes), None), next(iter(spans), None), "const" in names.values()


def _span(text: str, dtype: str) -> tuple[float, float]:
    if not (match := RANGE.fullmatch(text)):
        raise ValueError(f"write a range as LOW..HIGH, such as 0..4 or -0.5..0.5, not {text!r}")
    if dtype in LARGEST:
        low, high = map(float, match.groups())
        least, most = -LARGEST[dtype], LARGEST[dtype]
    elif dtype not in INTEGERS:
        raise ValueError(f"{dtype} takes no range")
    elif all(end.lstrip("+-").isdigit() for end in match.groups()):
        low, high = map(int, match.groups())
        least = 0 if dtype.startswith("u") else -(2 ** (_bits(dtype) - 1))
        most = least + 2 ** _bits(dtype) - 1
    else:
        raise ValueError(f"the ends of a range of {dtype} must be whole numbers")
    if low > high:
        raise ValueError(f"a range starts at its lower end: {match[2]}..{match[1]}")
    if low < least or high > most:
        raise ValueError(f"{dtype} holds only {least}..{most}")
    return low, high


def _bits(dtype: str) -> int:
    return int(re.sub(r"\D", "", dtype) or 8)


def _least_memory(item: Input) -> int:
    if item.shape is None:
        return os.path.getsize(item.path) if item.path else 0
    dtype = item.dtype or "float32"
    per_element = COPIES * _bits(dtype) // 8
    if dtype in DIFFERENTIABLE and not item.const:
        per_element += BYTES_TO_DIFFERENTIATE
    return math.prod(item.shape) * per_element
