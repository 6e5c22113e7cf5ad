"""Finding a term or a factor that an expression lacks, among products of the values in scope.

There are too many to run. But the effect of each on the gradient is a product with the expression's influence.
"""

import ast
import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..util.precision import Array
from .borrowed import Borrowed, is_a_formula
from .files import CLOSE, OPEN, Edit
from .influence import EXACT, Influence, Linearised
from .statements import Statement

EQUATIONS = 5  # one fixes the coefficient, and the others have to agree
COEFFICIENTS = np.array([1, 2, 0.5, 3, 4, 0.25])
MAX_VARIABLES = 16  # the latest are used
MAX_WORK = 2e9  # multiplications, over all expressions
_REDUCTIONS = (".sum(-1, keepdim=True)", ".mean(-1, keepdim=True)", ".sum()")
_ORDINARY = (*_REDUCTIONS, ".mT", ".unsqueeze(-1)")
_MATRIX_PRODUCTS = ("{} @ {}", "{}.mT @ {}", "{} @ {}.mT")
# How a product changes an expression. `signed` is that product with a plus or a minus in front.
_FORMS = {"term": "{value} {signed}", "factor": "{value} * {product}", "share": "{value} * (1 {signed})"}


@dataclass(frozen=True)
class _Atoms:
    """Values with their source: the few variables, and the many things that can be made from them."""

    variables: dict[str, Tensor]
    others: dict[str, Tensor]


def missing_terms(linearised: Linearised, borrowed: Borrowed) -> list[tuple[Statement, Edit]]:
    """Return the edits that would close the gaps if backward were linear in the expression, the shortest first."""
    found, work = [], 0.0
    own = [one.statement.function.file.segment(one.node) for one in linearised.influences if _is_pure(one.node)]
    for statement, influences in itertools.groupby(_in_order(linearised.influences), lambda one: one.statement):
        group = list(influences)
        atoms = _atoms(group[0], borrowed, own)
        for influence in group:
            if (work := work + len(atoms.variables) * len(atoms.others) * influence.value.numel()) > MAX_WORK:
                break
            file = statement.function.file
            (start, end), value = file.span(influence.node), OPEN + file.segment(influence.node) + CLOSE
            for form in _fits(influence, atoms, linearised.gaps[:EQUATIONS]):
                edit = Edit(start, end, OPEN + form.replace("{value}", value) + CLOSE)
                found.append((len(form), statement, edit))
    return [(statement, edit) for _, statement, edit in sorted(found, key=lambda one: one[0])]


def _in_order(influences: Sequence[Influence]) -> list[Influence]:
    statements = list(dict.fromkeys(one.statement for one in influences))
    return sorted(influences, key=lambda one: statements.index(one.statement))


def _is_pure(node: ast.expr) -> bool:
    """Tell whether it computes something new on one line, and does nothing else."""
    calls = [part for part in ast.walk(node) if isinstance(part, ast.Call)]
    is_new = isinstance(node, ast.BinOp | ast.Call) and node.lineno == node.end_lineno
    return is_new and (not calls or is_a_formula(node)) and "_(" not in ast.unparse(node)


def _atoms(influence: Influence, borrowed: Borrowed, expressions: Sequence[str]) -> _Atoms:
    kinds = dict(list(influence.statement.variables().items())[-MAX_VARIABLES:])
    arrays = [name for name, kind in kinds.items() if kind == "array"]
    suffixes = dict.fromkeys([*borrowed.suffixes, *_ORDINARY])
    reductions = [suffix for suffix in suffixes if suffix.startswith((".sum", ".mean"))]
    others = [
        *(f"(1 {sign} {name})" for name in kinds for sign in "-+"),
        *(OPEN + text + CLOSE for text in expressions),
        *(name + suffix for name in arrays for suffix in suffixes),
        *(f"({a} * {b}){end}" for a, b in itertools.combinations_with_replacement(arrays, 2) for end in reductions),
        *(f"({form.format(a, b)})" for a, b in itertools.product(arrays, repeat=2) for form in _MATRIX_PRODUCTS),
    ]
    variables = _evaluated(["1", *kinds], influence)
    return _Atoms(variables, variables | _evaluated(others, influence))


def _evaluated(texts: Sequence[str], influence: Influence) -> dict[str, Tensor]:
    values = {}
    for text in dict.fromkeys(texts):
        with contextlib.suppress(Exception):  # most of them fit no shape
            value = torch.as_tensor(eval(text.replace(OPEN, "(").replace(CLOSE, ")"), influence.scope))
            if not value.is_complex():
                values[text] = value.detach().to("cpu", torch.float64)
    return values


def _fits(influence: Influence, atoms: _Atoms, gaps: Array) -> Iterator[str]:
    """Yield the changes of one expression that close the gaps, with `{value}` for the expression."""
    lefts, left = _as_rows(atoms.variables, influence.value.shape)
    rights, right = _as_rows(atoms.others, influence.value.shape)
    simple = [i for i, text in enumerate(rights) if text in atoms.variables or text.startswith("(1 ")]
    pairs = list(itertools.combinations_with_replacement(range(1, len(lefts)), 2))
    products = [(lefts, "*", rights, left, right), (lefts, "/", rights, left, 1 / right)]
    if pairs:
        squares = np.stack([left[i] * left[j] for i, j in pairs])
        names = [f"{lefts[i]} * {lefts[j]}" for i, j in pairs]
        products.append((names, "*", [rights[i] for i in simple], squares, right[simple]))
    matrix = influence.matrix[:EQUATIONS]
    scaled = matrix * influence.value.to("cpu", torch.float64).numpy().ravel()
    wanted = {"term": (matrix, gaps), "factor": (scaled, gaps + scaled.sum(1)), "share": (scaled, gaps)}
    for (form, (weights, target)), (firsts, operator, seconds, first, second) in itertools.product(
        wanted.items(), products
    ):
        effects = (weights[:, None] * first) @ second.T  # by equation, first and second
        for i, j, coefficient in _multiples(effects, target):
            yield _worded(
                form, coefficient, f"{firsts[i]} {operator} {seconds[j]}".removeprefix("1 * ").removesuffix(" * 1")
            )


def _as_rows(values: dict[str, Tensor], shape: torch.Size) -> tuple[list[str], Array]:
    """Return the values that broadcast to a shape, each as a row. Of equal ones the first is kept."""
    rows: dict[bytes, tuple[str, Array]] = {}
    for text, value in values.items():
        pairs = zip(value.shape[::-1], shape[::-1], strict=False)
        if value.dim() <= len(shape) and all(own in (1, length) for own, length in pairs):
            row = np.broadcast_to(value.numpy(), tuple(shape)).ravel()
            rows.setdefault(row.tobytes(), (text, row))
    return [text for text, _ in rows.values()], np.array([row for _, row in rows.values()]).reshape(-1, shape.numel())


def _multiples(effects: Array, target: Array) -> Iterator[tuple[int, int, float]]:
    """Yield the places of the effects that are the target once multiplied by a round number, and that number."""
    ratios = target[:, None, None] / effects
    for i, j in np.argwhere(np.ptp(ratios, axis=0) < 10 * EXACT * np.abs(ratios[0])):
        for coefficient in COEFFICIENTS[np.isclose(COEFFICIENTS, abs(ratios[0, i, j]), rtol=10 * EXACT)]:
            yield i, j, float(np.copysign(coefficient, ratios[0, i, j]))


def _worded(form: str, coefficient: float, product: str) -> str:
    if abs(coefficient) != 1:
        product = f"{abs(coefficient):g} * {product}".removesuffix(" * 1")
    text = _FORMS[form].replace("{signed}", f"{'-' if coefficient < 0 else '+'} {product}")
    return text.replace("{product}", f"{'-' if coefficient < 0 else ''}{product}").replace(" * 1 / ", " / ")
