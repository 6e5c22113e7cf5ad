"""Turn each `--input` into an argument, and call a bare callable with them."""

import ast
import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from .._engine import signature_of
from .._engine.util.trees import map_tensors
from .._model.case import Case
from .._model.records import Finding, Outcome
from .._model.settings import UsageError
from .._model.wording import nearest_or_all
from .._wire.messages import Input
from . import tensor_files

_ABOUT_DRAWS = {
    "index-dtype": "A shape alone gives floats. For labels or indices write, say, --input 8:int64:0..4.",
    "index-range": "A range in --input includes its end, so 5 classes are 0..4.",
}


class BareCase:
    """Builds the case of a callable that was named with `--input`."""

    def __init__(self, fn: Callable[..., Any], name: str, items: Sequence[Input]) -> None:
        """Check the inputs and read their files, so that a bad one is a usage error.

        Random tensors wait for the case's seed.
        """
        self.fn, self._name, self._items = fn, name, items
        self.is_class, self._signature = _is_module_class(fn), _signature(fn)
        self._makers = [(item.name, _maker(item)) for item in items]
        if self._signature and any(item.name for item in items):
            _check_keywords(self._signature, name, items)

    def __call__(self) -> Case:
        values = [(name, make()) for name, make in self._makers]
        args = tuple(value for name, value in values if name is None)
        kwargs = {name: value for name, value in values if name is not None}
        if kwargs and self._signature and _function_of(self.fn):  # `apply` takes its arguments by position
            bound = self._signature.bind(*args, **kwargs)
            if bound.kwargs:
                bound.apply_defaults()
            args, kwargs = bound.args, bound.kwargs
        return Case(self.fn() if self.is_class else self.fn, args, kwargs=kwargs)

    def reviewed(self, outcome: Outcome) -> Outcome:
        """Add advice on `--input` to an outcome, or raise a UsageError if the call failed for their number.

        The count is held against the command only once the call has failed, since a wrapper may add arguments.
        """
        if self._signature and any(finding.code == "forward-error" for finding in outcome.findings):
            _check_fit(self._signature, self._name, self._items)
        return replace(outcome, findings=tuple(map(self._with_advice, outcome.findings)))

    def _with_advice(self, finding: Finding) -> Finding:
        if finding.code not in _ABOUT_DRAWS or not any(item.shape for item in self._items):
            return finding
        return replace(finding, hint=f"{_ABOUT_DRAWS[finding.code]} If the inputs are as you meant: {finding.hint}")


def bare_case(fn: Callable[..., Any], name: str, items: Sequence[Input]) -> BareCase:
    if inspect.isclass(fn) and not _function_of(fn) and not (_is_module_class(fn) and _takes_nothing(fn)):
        raise UsageError(f"{name} is a class, and needs a case that makes an instance:\n\n{case_of_class(name)}")
    if not items:
        signature = _signature(fn)
        listed = f" ({', '.join(signature.parameters)})" if signature and signature.parameters else ""
        raise UsageError(
            f"{name} is not a case_* function, so it needs one --input for each argument{listed}: --input 4x10"
        )
    return BareCase(fn, name, items)


def case_of_class(name: str) -> str:
    return f"    def case_instance():\n        return {name}(...), (torch.randn(4, 10, requires_grad=True),)"


def _is_module_class(fn: object) -> bool:
    return inspect.isclass(fn) and issubclass(fn, torch.nn.Module)


def _takes_nothing(kind: type) -> bool:
    try:
        signature_of(kind).bind()
    except TypeError:
        return False
    return True


def _function_of(fn: object) -> type[torch.autograd.Function] | None:
    owner = getattr(fn, "__self__", fn)
    return owner if isinstance(owner, type) and issubclass(owner, torch.autograd.Function) else None


def _signature(fn: Callable[..., Any]) -> inspect.Signature | None:
    function = _function_of(fn)
    try:
        signature = signature_of(getattr(function or fn, "forward", fn))
    except (TypeError, ValueError):  # written in C
        return None
    takes_context = function is not None and function.setup_context is torch.autograd.Function.setup_context
    parameters = list(signature.parameters.values())
    return signature.replace(parameters=parameters[1:] if takes_context or _is_module_class(fn) else parameters)


def _check_keywords(signature: inspect.Signature, name: str, items: Sequence[Input]) -> None:
    """Raise a UsageError if the named inputs do not fit the signature.

    A slip in the command must not come back as a fault of the callable.
    """
    parameters = signature.parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    keywords = {item.name: item for item in items if item.name}
    for key, item in keywords.items():
        if key not in parameters and not takes_any:
            raise UsageError(f"--input {item.spec!r}: {name} has no argument {key}{nearest_or_all(key, [*parameters])}")
        number = item.spec.partition("=")[2].strip()
        if number.isdigit() and key in parameters and _takes_a_number(parameters[key]):
            raise UsageError(
                f"--input {item.spec!r} is a tensor of that length, and {name} takes a number there: write "
                f"{key}=={number} for the number, or {key}={number}:float32 for the tensor"
            )
    _check_fit(signature, name, items)


def _check_fit(signature: inspect.Signature, name: str, items: Sequence[Input]) -> None:
    try:
        signature.bind(*(item for item in items if not item.name), **{item.name: item for item in items if item.name})
    except TypeError as error:
        raise UsageError(f"--input does not fit {name}({', '.join(signature.parameters)}): {error}") from None


def _takes_a_number(parameter: inspect.Parameter) -> bool:
    words = set(re.findall(r"\w+", str(parameter.annotation)))
    return "Tensor" not in words and (isinstance(parameter.default, int | float) or bool(words & {"int", "float"}))


def _maker(item: Input) -> Callable[[], object]:
    dtype = getattr(torch, item.dtype) if item.dtype else None
    if (literal := item.literal) is not None:
        return lambda: ast.literal_eval(literal)
    if (shape := item.shape) is not None:
        return lambda: _marked(_drawn(shape, dtype or torch.float32, item.span), item.const)
    assert item.path is not None
    tensors: list[torch.Tensor] = []
    try:
        value = tensor_files.read(item.path)
        map_tensors(value, tensors.append, cycles=False)  # refuses what is nested too deep
    except (ValueError, TypeError) as error:
        raise UsageError(f"--input {item.spec}: {error}") from None
    return lambda: map_tensors(value, lambda tensor: _marked(_cast(tensor, dtype, len(tensors) == 1), item.const))


def _drawn(shape: tuple[int, ...], dtype: torch.dtype, span: tuple[float, float] | None) -> torch.Tensor:
    if span is None:
        return torch.rand(shape) < 0.5 if dtype == torch.bool else torch.randn(shape, dtype=dtype)
    low, high = span
    if not dtype.is_floating_point:
        return torch.empty(shape, dtype=dtype).random_(
            int(low), int(high) + 1 if high < torch.iinfo(dtype).max else None
        )
    values = torch.empty(shape, dtype=torch.float64).uniform_(low, high).to(dtype)
    # Rounding to the dtype can take a value just past an end.
    up = torch.tensor(torch.inf, dtype=dtype)
    values = torch.where(values.double() < low, values.nextafter(up), values)
    return torch.where(values.double() > high, values.nextafter(-up), values)


def _cast(tensor: torch.Tensor, dtype: torch.dtype | None, is_alone: bool) -> torch.Tensor:
    """Copy a tensor from a file, in the dtype that was asked for where that suits it.

    Among several tensors, labels and masks keep their dtype, and none loses an imaginary part.
    """
    follows = dtype is not None and (
        is_alone or tensor.is_floating_point() or (tensor.is_complex() and dtype.is_complex)
    )
    return tensor.detach().to(dtype if follows else tensor.dtype, copy=True)


def _marked(tensor: torch.Tensor, const: bool) -> torch.Tensor:
    return tensor.requires_grad_(not const and (tensor.is_floating_point() or tensor.is_complex()))
