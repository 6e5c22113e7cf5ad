"""What a backward may assume about its use, and the evidence for it. `EVIDENCE` is the one list, for every way in.

An assumption that is declared, or that the code or the running program shows, can excuse a failure. One that is guessed
from values can only make the result inconclusive.
"""

import contextlib
import enum
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._model.declarations import AssumptionKind, declares
from ..compat import op_names, torch_nodes
from ..trace.dependence import sources_of
from ..trace.symmetry import is_symmetric
from ..util.precision import TOLERANCE
from ..util.signatures import argument_names
from ..util.tensors import differing, laid_out_like
from .constraints import input_bit
from .edits import PlainMode, under
from .repeatable import Raised, RepeatableCall, floating_outputs
from .structure import is_constant, is_diagonal, looks_constrained
from .targets import Target
from .traced_run import TracedRun, observe, random_upstream

TRIANGLE_MOVE = 2.0**-5  # of the largest element, which is several roundings even in bfloat16
UNIT_LENGTH = 1e-3  # how near to 1 the rows of an orthogonal matrix come in float32, with room to spare
ROOT_OPS = {"eigh", "svd", "lobpcg"}  # a Cholesky factor is the only one of its kind
OF_OUTPUTS = ("unused", "root")  # the other kinds are about inputs


class Basis(enum.Enum):
    DECLARED = enum.auto()
    CODE = enum.auto()
    PROGRAM = enum.auto()
    VALUES = enum.auto()


@dataclass(frozen=True)
class Assumption:
    kind: AssumptionKind
    basis: Basis
    index: int | None  # of the input or the output; None for a matrix that forward assembles itself
    name: str


class Evidence(NamedTuple):
    kind: AssumptionKind
    basis: Basis
    find: Callable[[Target], Iterable[int | None]]  # gives the inputs or outputs that it is there for


def _symmetric_inputs(target: Target) -> list[int]:
    return [i for i, value in enumerate(target.run.subject.inputs) if is_symmetric(value)]


def _reaching_a_factorisation(run: TracedRun) -> list[int]:
    """Return the inputs that reach `cholesky`, `eigh` or the like, which take their operand to be symmetric."""
    reaching = sources_of(op.operands[0] for op in run.trace.ops if op.name in op_names.SYMMETRIC and op.operands)
    nodes = map(torch_nodes.builtin_name, run.backward.graph.notes if run.backward.graph else ())
    if not reaching and any(name.startswith(op_names.SYMMETRIC_NODES) for name in nodes):
        reaching = -1  # the op is in TorchScript or C++, where the trace cannot tell which inputs reach it
    return [i for i in range(len(run.subject.inputs)) if reaching & input_bit(i)]


def _is_factorised(target: Target) -> list[int]:
    reaching = _reaching_a_factorisation(target.run)
    return [i for i in _symmetric_inputs(target) if i in reaching and not _is_symmetrised_first(target.run, i)]


def _is_symmetrised_first(run: TracedRun, index: int) -> bool:
    """Tell whether forward makes the matrix symmetric itself before it factorises it, and so takes any."""
    if not any(op.name in op_names.SYMMETRIC for op in run.trace.ops):
        return False
    inputs = list(run.subject.inputs)
    inputs[index] = laid_out_like(
        value := inputs[index], value + TRIANGLE_MOVE * value.abs().max() * torch.ones_like(value).triu(1)
    )
    moved = run.subject.with_inputs(inputs)
    try:
        pairs = zip(moved.evaluate().outputs, under(moved, _Symmetriser).evaluate().outputs, strict=True)
    except Raised:
        return False
    return all((ours - theirs).norm() <= TOLERANCE[run.lowest_precision] * theirs.norm() for ours, theirs in pairs)


def _is_assembled_and_factorised(target: Target) -> list[None]:
    """Find a matrix that forward builds from pieces, which has no symmetric input to move as one."""
    has_pieces = set(_reaching_a_factorisation(target.run)) - set(_symmetric_inputs(target))
    return [None] if has_pieces and target.call else []


def _is_read_by_one_triangle(target: Target) -> Iterator[int]:
    """Find the symmetric inputs of which forward reads one triangle only, as LAPACK does.

    Backward has to give that triangle a gradient: one that gives it to the other alone is simply transposed.
    """
    run = target.run
    for i in _symmetric_inputs(target):
        value, gradient = run.subject.inputs[i], run.evaluation.gradients[i]
        size = TRIANGLE_MOVE * float(value.abs().max())
        move = size * random_upstream([value], np.random.default_rng(0))[0]
        triangles = functools.partial(torch.triu, diagonal=1), functools.partial(torch.tril, diagonal=-1)
        read = [triangle for triangle in triangles if _changes_the_outputs(run, i, value + triangle(move))]
        if len(read) == 1 and gradient is not None and read[0](gradient).any():
            yield i


def _changes_the_outputs(run: TracedRun, index: int, value: Tensor) -> bool:
    inputs = [laid_out_like(own, value) if i == index else own for i, own in enumerate(run.subject.inputs)]
    try:
        outputs = run.subject.with_inputs(inputs).evaluate().outputs
    except Raised:
        return True
    pairs = zip(outputs, run.evaluation.outputs, strict=False)
    return any(ours.shape != theirs.shape or differing(ours, theirs).any() for ours, theirs in pairs)


def _is_kept_symmetric(target: Target) -> list[int]:
    return [i for i, is_kept in target.usage.symmetry.items() if is_kept]


def _happens_to_be_symmetric(target: Target) -> Iterator[int]:
    """Find the symmetric inputs that may be meant to stay so.

    A plain formula that gives a free matrix an asymmetric gradient refutes that itself: one step would undo it.
    """
    run = target.run
    for i in _symmetric_inputs(target):
        gradient, is_free = run.evaluation.gradients[i], target.usage.symmetry.get(i, False) is False
        if not is_free or run.trace.loops.counts or (gradient is not None and is_symmetric(gradient)):
            yield i


def twin_of(subject: RepeatableCall, index: int) -> int | None:
    """Return the first other input that holds the same values."""
    value = subject.inputs[index]
    alike = (
        (i, other)
        for i, other in enumerate(subject.inputs)
        if (other.device, other.dtype) == (value.device, value.dtype)
    )
    return next((i for i, other in alike if i != index and other.equal(value)), None)


def _twinned_inputs(target: Target) -> list[int]:
    subject = target.run.subject
    return [i for i in range(len(subject.inputs)) if twin_of(subject, i) is not None]


def _stands_in_for_its_twin(target: Target) -> Iterator[int]:
    """Find the inputs that equal another, and that forward does not read because it reads the other."""
    run = target.run
    if target.call is None:
        return
    for i in _twinned_inputs(target):
        value, twin = run.subject.inputs[i], twin_of(run.subject, i)
        assert twin is not None
        if not _changes_the_outputs(run, i, value / 2) and _changes_the_outputs(run, twin, value / 2):
            yield i


def _tracked_outputs(target: Target) -> list[int]:
    return [i for i, output in enumerate(target.run.forward.outputs) if output.tracked]


def _matrix_outputs(target: Target) -> list[int]:
    return [i for i in _tracked_outputs(target) if target.run.evaluation.outputs[i].dim() >= 2]


def _looks_like_a_root(target: Target) -> list[int]:
    """Find the outputs of a decomposition that a rotation would leave as good as they are."""
    run = target.run
    decomposes = run.trace.loops.counts or any(op.name in ROOT_OPS for op in run.trace.ops)
    roots = {i: run.evaluation.outputs[i] for i in _matrix_outputs(target)} if target.call else {}
    return [
        i for i, root in roots.items() if _could_be_rotated(root) and (decomposes or _squares_to_an_input(run, root))
    ]


def _squares_to_an_input(run: TracedRun, root: Tensor) -> bool:
    square = root @ root.mH
    alike = (value.to(square) for value in run.subject.inputs if value.shape == square.shape)
    return any((square - value).norm() <= UNIT_LENGTH * value.norm() for value in alike)


def _could_be_rotated(matrix: Tensor) -> bool:
    """Rule out a triangular or symmetric root, which is the only one of its kind, and a matrix that is all rotation."""
    if min(matrix.shape[-2:]) < 2 or not matrix.numel():
        return False
    if is_symmetric(matrix) or not matrix.triu(1).any() or not matrix.tril(-1).any():
        return False
    return bool((torch.linalg.vector_norm(matrix, dim=-1) - 1).abs().max() > UNIT_LENGTH)


# A row whose basis is DECLARED gives the inputs or outputs that a declaration can apply to.
EVIDENCE = (
    Evidence("symmetric", Basis.DECLARED, _symmetric_inputs),
    Evidence("symmetric", Basis.CODE, _is_factorised),
    Evidence("symmetric", Basis.CODE, _is_assembled_and_factorised),
    Evidence("symmetric", Basis.CODE, _is_read_by_one_triangle),
    Evidence("symmetric", Basis.PROGRAM, _is_kept_symmetric),
    Evidence("symmetric", Basis.VALUES, _happens_to_be_symmetric),
    Evidence("unused", Basis.DECLARED, _tracked_outputs),
    Evidence("unused", Basis.PROGRAM, lambda target: target.usage.unused & set(_tracked_outputs(target))),
    Evidence("unused", Basis.VALUES, lambda target: target.usage.zeroed),
    Evidence("equal", Basis.DECLARED, _twinned_inputs),
    Evidence("equal", Basis.VALUES, _stands_in_for_its_twin),
    Evidence("root", Basis.DECLARED, _matrix_outputs),
    Evidence("root", Basis.VALUES, _looks_like_a_root),
    Evidence("constrained", Basis.DECLARED, lambda target: range(len(target.run.subject.inputs))),
)


def constraints_of(target: Target) -> Iterator[Assumption]:
    """Guess the constraints that an ordinary point would break, although the given one is right without them."""
    subject = target.run.subject
    for index, (name, value) in enumerate(zip(subject.names, subject.inputs, strict=True)):
        if looks_constrained(value):
            yield Assumption("constrained", Basis.VALUES, index, name)
        elif is_symmetric(value) and not is_diagonal(value) and not is_constant(value):
            yield Assumption("symmetric", Basis.VALUES, index, name)


def assumptions_of(target: Target, declarations: Collection[str]) -> list[Assumption]:
    """Return each assumption that there is evidence for, once, on its strongest basis."""
    found: dict[tuple[AssumptionKind, int | None], Assumption] = {}
    for kind, basis, find in EVIDENCE:
        if basis is Basis.DECLARED and not declarations:
            continue
        for index in find(target):
            assumption = Assumption(kind, basis, index, _name(target, kind, index))
            if basis is not Basis.DECLARED or _is_declared(target, assumption, declarations):
                found.setdefault((kind, index), assumption)
    return list(found.values())


def _name(target: Target, kind: AssumptionKind, index: int | None) -> str:
    if index is None:
        return ""
    return target.run.forward.outputs[index].name if kind in OF_OUTPUTS else target.run.subject.names[index]


def _is_declared(target: Target, assumption: Assumption, declarations: Collection[str]) -> bool:
    """Tell whether a declaration names it. An input of a case that is passed straight to a Function has two names."""
    kind, index, name = assumption.kind, assumption.index, assumption.name
    spellings: list[tuple[Sequence[str], str]] = [(target.names, name)]
    if kind not in OF_OUTPUTS and index is not None:
        if index in target.usage.sources:
            spellings.append(((), target.usage.sources[index]))
        spellings += _as_arguments(target.run, index)
    elif index is not None:
        spellings += _as_results(target.run, index)
    return any(declares(declarations, kind, functions, spelled) for functions, spelled in spellings)


def _as_arguments(run: TracedRun, index: int) -> Iterator[tuple[Sequence[str], str]]:
    """Yield each Function, and its name for each argument, that is computed from this input alone."""
    for call in run.calls:
        for name, info in zip(argument_names(call.fn, len(call.arguments)), call.arguments, strict=True):
            if info and info.lineage.sources == input_bit(index):
                yield call.names, name


def _as_results(run: TracedRun, index: int) -> Iterator[tuple[Sequence[str], str]]:
    """Yield the Function that returned this output, and its name for it."""
    for op in run.trace.ops:
        if op.call and run.forward.outputs[index].fact in op.results:
            place = op.results.index(run.forward.outputs[index].fact)
            yield op.call.names, f"output[{place}]" if len(op.results) > 1 else "output"


def unassuming(target: Target) -> Target:
    """Return the target with a gradient for every output, also for those that its program does not use."""
    subject, unused = target.run.subject, target.usage.unused & set(_tracked_outputs(target))
    return target.with_subject(replace(subject, left_out=subject.left_out - unused)) if unused else target


def restricted(target: Target, assumptions: Collection[Assumption], rng: np.random.Generator) -> Target | None:
    """Return the target within the assumptions. None if its call does not run so, or they leave nothing to check."""

    def indices(kind: AssumptionKind) -> set[int]:
        return {one.index for one in assumptions if one.kind == kind and one.index is not None}

    own = target.run.subject
    subject = replace(own, symmetric=own.symmetric | indices("symmetric"), left_out=own.left_out | indices("unused"))
    if indices("unused") and set(_tracked_outputs(target)) <= subject.left_out:
        return None
    if any(one.index is None for one in assumptions):
        subject = _symmetrising(target.run, subject)
    if not indices("equal") and not indices("root"):
        return target.with_subject(subject)
    subject = _with_twins_tied(subject, indices("equal"))
    if roots := indices("root"):
        subject = replace(subject.transformed(functools.partial(_products, roots), {}), left_out=subject.left_out)
    run = observe(subject, rng)
    is_guess = all(one.basis is Basis.VALUES for one in assumptions if one.kind == "root")
    if run.raised or (roots and is_guess and _loses_an_input(target.run, run)):
        return None
    return replace(target, run=run)


class _Symmetriser(PlainMode):
    """Hands `cholesky` and its kin the symmetric part of their operand, which is what torch differentiates."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op_names.name_of(func) in op_names.SYMMETRIC and args and isinstance(args[0], Tensor):
            args = ((args[0] + args[0].mH) / 2, *args[1:])
        return func(*args, **(kwargs or {}))


def _symmetrising(run: TracedRun, subject: RepeatableCall) -> RepeatableCall:
    """Return the call under `_Symmetriser`, unless that changes its outputs: the matrix was then not symmetric."""
    changed = under(subject, _Symmetriser)
    with contextlib.suppress(Raised):
        pairs = zip(changed.evaluate().outputs, run.evaluation.outputs, strict=True)
        tolerance = TOLERANCE[run.lowest_precision]
        if all((ours - theirs).norm() <= tolerance * theirs.norm() for ours, theirs in pairs):
            return changed
    return subject


def _with_twins_tied(subject: RepeatableCall, inputs: Collection[int]) -> RepeatableCall:
    slots = [i for i, slot in enumerate(subject.slots) if slot.differentiable]
    twins: dict[int, int] = {}
    for index in sorted(inputs, reverse=True):
        if (twin := twin_of(subject, index)) is not None and slots[twin] not in twins:
            twins[slots[index]] = slots[twin]
    return replace(subject, twins=twins)


def _products(roots: Collection[int], returned: Any, leaves: Sequence[Tensor]) -> list[Tensor]:
    return [t @ t.mH if i in roots else t for i, (_, t) in enumerate(floating_outputs(returned))]


def _loses_an_input(before: TracedRun, after: TracedRun) -> bool:
    """Tell whether an input no longer matters, as an angle that only rotates the output does. It would go unchecked."""
    scale = max((float(output.abs().max()) for output in before.evaluation.outputs if output.numel()), default=0.0)
    for old, new in zip(before.evaluation.gradients, after.evaluation.gradients, strict=True):
        if old is None or new is None or new.norm() <= UNIT_LENGTH * scale * old.norm():
            return True
    return False
