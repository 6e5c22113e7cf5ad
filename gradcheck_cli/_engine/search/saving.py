"""Writing a variant as a case file that needs no search: the original case, with other values in its places."""

import dataclasses
import enum
import math
import os
import sys
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..._model.frames import Owner, owner_of
from ..._model.settings import CaseOrigin, Settings
from ..repro.calls import save_case
from ..repro.case_files import SavedCase, import_root, importing, looked_up, on_the_path, running, write_case
from ..repro.scripts import Script
from ..sources.case.examiner import Examined
from ..util.tensors import is_dense, plain
from ..util.trees import children
from .mutations import drafted, key_of
from .places import installed
from .searcher import Find
from .variants import VariantRunner


def save_calls(first: Examined, settings: Settings) -> list[str]:
    """Save each hand-written call that failed by itself. Returns a note for each."""
    if not (settings.save and settings.origin):
        return []
    file = settings.origin.file
    script = Script(file) if file else Script(os.getcwd(), settings.origin.module)
    calls = {target.identity: target.call for target in reversed(first.failed) if target.call}
    samples = (sample for sample in first.run.trace.samples if sample.call in calls.values())
    assume = (*settings.assume, *first.case.assume)
    return [save_case(sample, script, settings.save, assume, "by itself") for sample in samples]


def save_variant(runner: VariantRunner, find: Find) -> str:
    """Save a variant as a case. Returns a note that says where it went, or why it could not be saved."""
    settings, label = runner.examiner.settings, f"the variant where {key_of(find.variant)}"
    origin, folder = settings.origin, settings.save
    assert origin is not None and folder is not None
    writer = _VariantWriter(runner, find)
    flags = [
        f"--{key} {value}"
        for key in ("device", "dtype", "order", "seed")
        if (value := getattr(settings, key)) != getattr(Settings, key)
    ]
    how = f"run it with {' '.join(flags)}" if flags else ""
    title = f"{origin.name}, where {key_of(find.variant)}." + (how and f" To repeat the failure, {how}.")
    original = looked_up(origin.name)
    built = f"{original}()" if origin.is_case else f"Case({original}{'()' if origin.is_class else ''})"
    name, body = origin.name.removeprefix("case_") + "_variant", list(writer.lines(built))
    try:
        path = write_case(SavedCase(name, title, _loading(origin, folder), body, writer.tensors), folder)
    except OSError as error:
        return f"{label} cannot be saved: {error}"
    return f"{label} is saved as {path}" + (how and f"; {how}")


def _loading(origin: CaseOrigin, folder: str) -> str:
    """Return the statements that load the original."""
    file = origin.file or getattr(sys.modules[origin.module], "__file__", None)
    path = ""
    if file and owner_of(file) is Owner.USER and not origin.module.startswith("gradcheck_cli."):
        path = on_the_path([os.path.dirname(os.path.realpath(file)), str(import_root(origin.module, file))], folder)
    return path + (
        running(origin.file, folder) if origin.file and "." not in origin.module else importing(origin.module)
    )


class _VariantWriter:
    """Writes the body of a variant's case.

    Every tensor is stored, so that the file does not depend on the seed that drew the example.
    """

    def __init__(self, runner: VariantRunner, find: Find) -> None:
        self._runner, self._changed = runner, drafted(runner.example, find.variant).changed
        self._names: dict[int, tuple[str, Tensor]] = {}
        self.tensors: dict[str, Tensor] = {}

    def lines(self, built: str) -> Iterator[str]:
        """Yield the body of the case. `built` is an expression for the example."""
        yield f"case = {built}"
        yield "case = case if isinstance(case, Case) else Case(*case)"
        yield "fn, kwargs = case.fn, case.kwargs"
        yield "args = case.args if type(case.args) in (tuple, list) else (case.args,)"
        first = self._runner.first.case
        with installed(first, self._changed) as case:
            places = (p for p in self._runner.example.places if p.is_tensor or p in self._changed)
            held = {
                (id(s.holder.owner), s.holder.attribute): (p, s.holder) for p in places for s in p.spots if s.holder
            }
            for place, holder in held.values():
                target, value = f"{holder.expression}.{holder.attribute}", getattr(holder.owner, holder.attribute)
                if place.role == "mode":
                    yield f"{holder.expression}.train({value})"
                else:
                    yield f"{target} = {self._text(value, target, place.name)}"
            names = {s.keys: p.name for p in self._runner.example.places for s in p.spots if s.holder is None}
            args = [self._text(v, f"args[{i}]", names.get((0, i), f"args[{i}]")) for i, v in enumerate(case.args)]
            kwargs = [f"{key!r}: {self._text(v, f'kwargs[{key!r}]', key)}" for key, v in case.kwargs.items()]
            reference = "case.reference" if case.reference is not None else "None"
        yield f"args = {_tuple_text(args)}"
        yield f"kwargs = {{{', '.join(kwargs)}}}"
        yield f"return dataclasses.replace(case, args=args, kwargs=kwargs, reference={reference}, keep=())"

    def _text(self, value: Any, original: str, name: str) -> str:
        """Return an expression for the value. `original` is one for what the example has there."""
        if isinstance(value, Tensor) and is_dense(value):
            return f"stored[{self._stored(value, name)!r}]"
        if isinstance(value, enum.Enum):
            return f"{self._class(type(value), original)}[{value.name!r}]"
        if value is None or type(value) in (bool, int, str, torch.dtype):
            return repr(value)
        if type(value) is float:
            return repr(value) if math.isfinite(value) else f"float({str(value)!r})"
        texts = {c.key: self._text(c.value, original + c.label, name + c.label) for c in children(value)}
        return _container_text(value, texts, original)

    def _class(self, kind: type, original: str) -> str:
        origin = self._runner.examiner.settings.origin
        if "<locals>" in kind.__qualname__:
            return f"type({original})"
        if origin and kind.__module__ == origin.module:
            return looked_up(kind.__qualname__)
        return f"importlib.import_module({kind.__module__!r}).{kind.__qualname__}"

    def _stored(self, tensor: Tensor, name: str) -> str:
        if id(tensor) not in self._names:
            while name in self.tensors:
                name += "'"
            self._names[id(tensor)] = name, tensor
            value = plain(tensor).cpu().clone()
            is_parameter = isinstance(tensor, nn.Parameter)
            self.tensors[name] = (
                nn.Parameter(value, tensor.requires_grad)
                if is_parameter
                else value.requires_grad_(tensor.requires_grad)
            )
        return self._names[id(tensor)][0]


def _container_text(container: Any, texts: dict[Any, str], original: str) -> str:
    """Return an expression for a container, from those for its items. Anything else is left as `original`."""
    items, pairs = ", ".join(texts.values()), ", ".join(f"{key!r}: {text}" for key, text in texts.items())
    if type(container) is list:
        return f"[{items}]"
    if type(container) is tuple:
        return _tuple_text(texts.values())
    if type(container) is dict and all(type(key) in (str, int) for key in texts):
        return f"{{{pairs}}}"
    if not texts:
        return original
    if dataclasses.is_dataclass(container):
        return f"dataclasses.replace({original}, {', '.join(f'{key}={text}' for key, text in texts.items())})"
    if hasattr(container, "_fields"):
        return f"{original}._make([{items}])"
    if isinstance(container, tuple | list):
        return f"type({original})([{items}])"
    return f"type({original})({{{pairs}}})"


def _tuple_text(items: Collection[str]) -> str:
    joined = ", ".join(items)
    return f"({joined},)" if len(items) == 1 else f"({joined})"
