"""Wording a custom op that does not do what its schema or its fake kernel says."""

import ast
import linecache
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..._model.frames import is_machinery
from ..._model.records import Finding
from ..call.operators import OperatorCall, Write
from ..compat import torch_functions
from ..hooks import operators
from ..util import source
from ..util.source import Label, Site
from .errors import stack, summary

_FAKE_HINTS = {
    "number of tensors": "Return one empty tensor for each that the real kernel returns.",
    "shape": (
        "Work out the sizes as the real kernel does. "
        "For one that depends on the values, use torch.library.get_ctx().new_dynamic_size()."
    ),
    "dtype": "Choose the dtype by the same rule as the real kernel.",
    "device": "Make it with new_empty or empty_like, or pass the device that the real kernel uses.",
    "strides": (
        "Give both kernels one layout: return .contiguous() from the real one, and new_empty(shape) from the fake one. "
        "empty_like keeps its argument's strides."
    ),
}


class Misdescribed(NamedTuple):
    output: str
    property: str
    real: Any
    fake: Any


def _shown(value: Any) -> str:
    return str(value).removeprefix("torch.").replace("None", "?")


def _context(call: OperatorCall) -> list[Label]:
    body = torch_functions.operator_body(call.operator)
    return [(body and source.returns_at(body), "the real kernel returns here"), _called(call)]


def _called(call: OperatorCall) -> Label:
    return call.site, f"{call.name} is called here"


def fake_differs(call: OperatorCall, found: Misdescribed, returns: Site | None) -> Finding:
    real, fake = _shown(found.real), _shown(found.fake)
    message = (
        f"the fake kernel of {call.name} gives {found.output} the {found.property} {fake}, and the real one {real}"
    )
    evidence = {"output": found.output, "property": found.property, "fake": fake, "real": real}
    places = source.locations([(returns, "the fake kernel returns here"), *_context(call)])
    return Finding("fake-mismatch", message, _FAKE_HINTS[found.property], places, evidence, names=call.names)


def fake_raises(call: OperatorCall, error: BaseException, left: Site | None) -> Finding:
    message = f"the fake kernel of {call.name} fails for arguments that the real one takes"
    hint = "It gets the op's arguments, with tensors that hold no values. Use only their shapes, dtypes and strides."
    places = source.locations([*stack(error)[:1], (left, "the fake kernel returns here"), *_context(call)])
    return Finding("fake-mismatch", message, hint, places, {"error": summary(error)}, names=call.names)


def breaks_schema(call: OperatorCall, line: Site | None) -> Finding:
    """The finding for a write or an alias that an op's schema does not declare.

    `line` is where its kernel writes, or where it returns.
    """
    breach, declared = call.breach, (_declared_at(call, line), "the schema is declared here")
    assert breach is not None
    if isinstance(breach, Write):
        name = breach.argument.partition("[")[0]
        message = f"{call.name} writes to {breach.argument}, which its schema does not declare"
        how = (
            f'Add "{name}" to mutates_args'
            if operators.is_from_decorator(call.operator)
            else f"Mark {name} as Tensor(a!)"
        )
        hint = f"{how}, or let the kernel work on a clone()."
        labels = [declared, (line, "it is written here")]
    else:
        name = breach.other
        message = f"{breach.output} of {call.name} shares memory with {name}, which its schema does not declare"
        hint = "Return a clone(). view, reshape, contiguous and to can all return the memory that they were given."
        labels = [(line, "the kernel returns here"), declared]
    places, evidence = source.locations([*labels, _called(call)]), {"schema": operators.schema_of(call.operator)}
    return Finding("schema-mismatch", message, hint, places, evidence, names=(*call.names, name))


def _declared_at(call: OperatorCall, kernel: Site | None) -> Site | None:
    """The line that declares an op's schema.

    torch keeps only the line of a decorator. Any other is looked for in the files of the kernel and the caller.
    """
    if (site := operators.decorated_at(call.operator)) and not is_machinery(site.file):
        return site
    files = dict.fromkeys(place.file for place in (kernel, call.site) if place)
    found = [pair for file in files for pair in _strings(file)]
    if operators.is_from_decorator(call.operator):
        return next((site for text, site in found if text == call.name), None)
    return _schema_among(found, call)


def _schema_among(strings: Sequence[tuple[str, Site]], call: OperatorCall) -> Site | None:
    """The line of the string that declares an op: by its name and signature, or else by its signature alone."""
    schemas = [(text, site) for text, site in strings if "->" in text and operators.has_signature(call.operator, text)]
    if not schemas:
        return None
    for text, site in schemas:
        if text.partition("(")[0].rpartition("::")[2] == call.names[1]:
            return site
    for text, site in strings:
        if text == call.name:  # with the schema as a second argument
            return site
    return schemas[0][1] if len(schemas) == 1 else None


def _strings(file: str) -> Iterator[tuple[str, Site]]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value, Site(file, node.lineno)
