"""Pieces of a Function's own code that an edit may use elsewhere in it: what forward does, backward often has to."""

import ast
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import torch

from .functions import Editable
from .statements import base_of, is_a_value, method_of

_RANKS = ("dim", "ndimension")  # small numbers, which would stand in for a constant by chance
_LIBRARIES = (torch, torch.Tensor, torch.linalg, torch.fft, torch.special, torch.nn.functional)


@dataclass(frozen=True)
class Borrowed:
    suffixes: list[str]  # method calls and indexes as they are written, such as `.sum(1)`
    formulas: list[tuple[Editable, ast.expr]]  # whole expressions of torch's functions

    @classmethod
    def of(cls, functions: Sequence[Editable]) -> "Borrowed":
        pieces = [
            (function, node)
            for function in functions
            for node in ast.walk(function.node)
            if isinstance(node, ast.Call | ast.Subscript) and is_a_value(node) and node.lineno == node.end_lineno
        ]
        suffixes = dict.fromkeys(_suffix(*piece) for piece in pieces)
        return cls(list(filter(None, suffixes)), [piece for piece in pieces if is_a_formula(piece[1])])

    def formulas_of(self, operand: str, variables: Collection[str]) -> Iterator[str]:
        """Yield each formula with the operand for one of its tensors, if its other variables are at hand."""
        at_hand = {name.rpartition(".")[2]: name for name in sorted(variables, key=len, reverse=True)}
        for function, formula in self.formulas:
            used = {node.id for node in ast.walk(formula) if isinstance(node, ast.Name)} & function.kinds.keys()
            for name in sorted(used):
                if function.kinds[name] == "array" and used - {name} <= at_hand.keys():
                    yield _renamed(function, formula, at_hand | {name: operand})


def _suffix(function: Editable, node: ast.expr) -> str | None:
    base, name = base_of(node), method_of(node)
    if base is None or (isinstance(base, ast.Name) and base.id not in function.kinds):  # which is a module
        return None
    if isinstance(node, ast.Call) and (name.endswith("_") or name in _RANKS or not hasattr(torch.Tensor, name)):
        return None
    return function.file.text[function.file.span(base)[1] : function.file.span(node)[1]].lstrip(") ")


def is_a_formula(node: ast.expr) -> bool:
    """Tell whether it calls something, and nothing but torch's arithmetic."""
    names = [method_of(part) for part in ast.walk(node) if isinstance(part, ast.Call)]
    return bool(names) and all(name != "save" and any(hasattr(one, name) for one in _LIBRARIES) for name in names)


def _renamed(function: Editable, formula: ast.expr, names: dict[str, str]) -> str:
    file = function.file
    offset, text = file.span(formula)[0], file.segment(formula)
    uses = [node for node in ast.walk(formula) if isinstance(node, ast.Name) and node.id in function.kinds]
    for node in sorted(uses, key=file.span, reverse=True):
        start, end = file.span(node)
        text = text[: start - offset] + names[node.id] + text[end - offset :]
    return text
