"""What the front and a worker tell each other, and its form as JSON."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .._model.flow import Flow, LayerFlow, TermFlow
from .._model.functions import Excused, FunctionRecord, OutputUse
from .._model.records import CheckStatus, Comparison, Finding, LayerGap, Location, Outcome, Picture, TensorSummary

Message = dict[str, Any]


@dataclass(frozen=True)
class Input:
    """One argument of a bare callable. Exactly one of `shape`, `path` and `literal` is set."""

    spec: str
    shape: tuple[int, ...] | None = None
    path: str | None = None
    literal: str | None = None
    dtype: str | None = None
    const: bool = False
    span: tuple[float, float] | None = None  # the least and the greatest value to draw
    name: str | None = None  # makes it a keyword argument


@dataclass(frozen=True)
class Source:
    """A file or module to take cases from."""

    label: str  # begins the id of each of its cases
    path: str | None = None
    module: str | None = None
    names: tuple[str, ...] = ()  # the cases or callables that were asked for by name
    whole: bool = True  # every `case_*` function is wanted
    inputs: tuple[Input, ...] = ()
    required: bool = True  # false for a file that a folder search turned up, which may hold no case


def encode(message: Message) -> bytes:
    return json.dumps(message, default=_plain).encode()


def _plain(value: object) -> object:
    if dataclasses.is_dataclass(value):
        return vars(value)
    return dict(value) if isinstance(value, Mapping) else str(value)


def with_tuples(fields: Message) -> Message:
    """The fields of a record, with the tuples that JSON turned into lists."""
    return {key: _tuples(value) for key, value in fields.items()}


def _tuples(value: object) -> object:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def to_source(fields: Message) -> Source:
    nested: Message = {"inputs": tuple(Input(**with_tuples(item)) for item in fields["inputs"])}
    return Source(**with_tuples(fields) | nested)


def to_finding(fields: Message) -> Finding:
    nested: Message = {
        "locations": tuple(Location(**item) for item in fields["locations"]),
        "picture": fields["picture"] and Picture(**with_tuples(fields["picture"])),
    }
    return Finding(**with_tuples(fields) | nested)


def to_outcome(fields: Message) -> Outcome:
    nested: Message = {
        "checks": tuple(CheckStatus(**with_tuples(item)) for item in fields["checks"]),
        "findings": tuple(map(to_finding, fields["findings"])),
        "tensors": tuple(TensorSummary(**with_tuples(item)) for item in fields["tensors"]),
        "comparisons": tuple(Comparison(**with_tuples(item)) for item in fields["comparisons"]),
        "gaps": tuple(LayerGap(**item) for item in fields["gaps"]),
        "flow": fields["flow"] and _to_flow(fields["flow"]),
    }
    return Outcome(**with_tuples(fields) | nested)


def _to_flow(fields: Message) -> Flow:
    layers = tuple(LayerFlow(**with_tuples(item)) for item in fields["layers"])
    return Flow(tuple(fields["steps"]), layers, tuple(TermFlow(**with_tuples(item)) for item in fields["terms"]))


def to_function_record(fields: Message) -> FunctionRecord:
    nested: Message = {
        "status": fields["status"] and CheckStatus(**with_tuples(fields["status"])),
        "excused": tuple(map(_to_excused, fields["excused"])),
        "uses": tuple(OutputUse(**with_tuples(item)) for item in fields["uses"]),
        "findings": tuple(map(to_finding, fields["findings"])),
    }
    return FunctionRecord(**with_tuples(fields) | nested)


def _to_excused(fields: Message) -> Excused:
    nested: Message = {"finding": to_finding(fields["finding"])}
    return Excused(**with_tuples(fields) | nested)
