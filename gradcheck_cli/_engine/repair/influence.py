"""How the gradient depends on each expression of a backward, from autograd's derivative of that backward.

That turns "which change of this value would make the gradient right" into a linear problem. It needs torch's own ops,
so it knows nothing of NumPy code or of kernels.
"""

import ast
import builtins
import contextlib
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..compat import torch_private
from ..compat.patching import Patches
from ..numeric.probe import StepSizes, central
from ..util.precision import Array, norm
from ..util.tensors import from_array, is_dense, to_array
from .expectation import Expectation
from .files import Edit
from .functions import Editable
from .statements import Statement, base_of, expressions_in, is_a_value, method_of

MAX_UNKNOWNS = 96  # elements of a value that can be solved for
SPARE_EQUATIONS = 8  # beyond the unknowns, so that a solution is evidence
MAX_ELEMENTS = 8192  # of a value that is followed
EXACT = 1e-5  # the share of a gap that may be left by a change that closes it
_TAP = "gradcheck_cli_tap"  # a built-in function, for as long as code that calls it is in place

Place = tuple[Statement, ast.expr]


@dataclass(frozen=True, eq=False)
class Influence:
    """An expression that backward evaluates once."""

    statement: Statement
    node: ast.expr
    value: Tensor
    matrix: Array  # how each equation moves with each element of the value
    scope: dict[str, Any]  # the variables as the statement found them


@dataclass(frozen=True)
class Linearised:
    gaps: Array  # along each of some random directions, the true slope less that of backward
    influences: list[Influence]


def linearise(expectation: Expectation, statements: Sequence[Statement], rng: np.random.Generator) -> Linearised | None:
    """Return None if autograd cannot follow the backward, or if following it changes the gradient."""
    function, gradient = expectation.function, expectation.gradient()
    places = [place for statement in statements for place in _places(statement)]
    if gradient is None or not places or any(value.is_complex() for value in function.inputs):
        return None
    count, step = min(int(function.free.sum()), MAX_UNKNOWNS) + SPARE_EQUATIONS, StepSizes.of(function.precision).best
    directions = np.stack([function.direction(rng, function.movable) for _ in range(count)])
    taps = _Taps(places)
    try:
        followed = _follow(expectation, places, taps)
        if not norm(to_array(followed) - gradient) <= EXACT * norm(gradient):
            return None
        influences = list(taps.influences(followed, directions))
    except Exception:  # of the user's code, which was not written to be differentiated
        return None
    slopes = np.array([central(function, direction, expectation.upstream, 2.0**-step) for direction in directions])
    return Linearised(slopes - directions @ gradient, influences) if np.isfinite(slopes).all() else None


@contextlib.contextmanager
def changed_by(influence: Influence, change: Array) -> Iterator[None]:
    """Run backward with something added to that value."""
    shift = from_array(change, influence.value).to(influence.value)
    with _tapped([(influence.statement, influence.node)], lambda _, value: value + shift):
        yield


def _places(statement: Statement) -> Iterator[Place]:
    """Yield the expressions that may be replaced by a copy: not those that are written to."""
    if statement.function.is_kernel or not statement.function.in_backward or statement.is_in_a_loop:
        return
    nodes = [node for node, _ in expressions_in(statement.values[0])]
    written = {base_of(node) for node in nodes if method_of(node).endswith("_")}
    yield from ((statement, node) for node in nodes if is_a_value(node) and node not in written)


class _Taps:
    """Adds a zero that requires grad to each value, and notes what the variables held."""

    def __init__(self, places: Sequence[Place]) -> None:
        self._places, self._runs = places, Counter[int]()
        self._values: dict[int, Tensor] = {}
        self._zeros: dict[int, Tensor] = {}
        self._scopes: dict[Statement, dict[str, Any]] = {}

    def __call__(self, number: int, value: Any) -> Any:
        if not (isinstance(value, Tensor) and is_dense(value) and value.is_floating_point()):
            return value
        torch.set_grad_enabled(True)  # `once_differentiable` has switched it off
        self._runs[number] += 1
        if (statement := self._places[number][0]) not in self._scopes:
            frame = sys._getframe(1)
            copies = {name: v.detach().clone() if isinstance(v, Tensor) else v for name, v in frame.f_locals.items()}
            self._scopes[statement] = frame.f_globals | copies
        if not 0 < value.numel() <= MAX_ELEMENTS:
            return value
        self._values[number], self._zeros[number] = value.detach().clone(), torch.zeros_like(value, requires_grad=True)
        return value + self._zeros[number]

    def influences(self, gradient: Tensor, directions: Array) -> Iterator[Influence]:
        numbers = [number for number in self._zeros if self._runs[number] == 1]
        zeros = [self._zeros[number] for number in numbers]
        rows = [
            torch.autograd.grad(gradient, zeros, along.to(gradient), retain_graph=True, allow_unused=True)
            for along in torch.from_numpy(directions)
        ]
        for number, column in zip(numbers, zip(*rows, strict=True), strict=True):
            if column[0] is not None and np.isfinite(matrix := to_array(torch.stack(column))).all():
                statement, node = self._places[number]
                shaped = matrix.reshape(len(rows), -1)
                yield Influence(statement, node, self._values[number], shaped, self._scopes[statement])


def _follow(expectation: Expectation, places: Sequence[Place], taps: _Taps) -> Tensor:
    """Run backward with the taps in place, and return the flat gradient with its graph."""
    function = expectation.function
    with function.subject.entered() as invocation:
        outputs, upstream = invocation.forward(), function.upstream_tensors(expectation.upstream)
        used = [i for i in function.kept if outputs[i].requires_grad]
        # With copies saved, backward may write in place to whatever it likes.
        with _tapped(places, taps), torch.autograd.graph.saved_tensors_hooks(_copy, lambda saved: saved):
            gradients = torch_private.differentiate(
                [outputs[i] for i in used], [upstream[i].to(outputs[i]) for i in used], invocation.leaves
            )
        pairs = zip(gradients, invocation.leaves, strict=True)
        return torch.cat([(torch.zeros_like(leaf) if one is None else one).flatten().double() for one, leaf in pairs])


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


@contextlib.contextmanager
def _tapped(places: Sequence[Place], tap: Callable[[int, Any], Any]) -> Iterator[None]:
    """Send the value of each of these expressions through `tap`, with its place in the list."""
    by_function: dict[Editable, dict[int, ast.expr]] = defaultdict(dict)
    for number, (statement, node) in enumerate(places):
        by_function[statement.function][number] = node
    with Patches() as patches:
        setattr(builtins, _TAP, tap)
        patches.callback(delattr, builtins, _TAP)
        for function, nodes in by_function.items():
            patches.enter_context(function.edited(_with_taps(function, nodes)))
        yield


def _with_taps(function: Editable, nodes: Mapping[int, ast.expr]) -> Edit:
    insertions = []
    for number, node in nodes.items():
        start, end = function.file.span(node)
        insertions += [(start, -end, f"{_TAP}({number}, "), (end, -sys.maxsize, ")")]
    insertions.sort()  # of two that begin together, the outer one comes first
    first = position = insertions[0][0]
    text = ""
    for offset, _, inserted in insertions:
        text, position = text + function.file.text[position:offset] + inserted, offset
    return Edit(first, position, text)
