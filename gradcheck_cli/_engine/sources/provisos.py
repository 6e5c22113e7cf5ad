"""Backwards that are right only for the losses that they were written for.

Our own upstream gradients are arbitrary, and the program's are not. Such a call is checked again within its limits, and
fails once the program sends it a gradient from outside them.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..call.constraints import is_symmetric
from ..call.repeatable import Raised, RepeatableCall, floating_outputs
from ..call.targets import Target
from ..call.traced_run import TracedRun, observe
from ..util.randomness import probe_generator

ROUNDING = 1e-3  # of a product of float32 matrices, relative to the product of their norms, with room to spare


@dataclass(frozen=True)
class Proviso:
    note: str
    target: Target  # the call within the limits
    allows: Mapping[int, Callable[[Tensor], bool]]  # by output, whether an upstream gradient keeps within them


def provisos(target: Target, seed: int) -> Iterator[Proviso]:
    if target.call is not None and len(target.run.forward.outputs) == len(target.call.output_numbers):
        yield from filter(None, (find(target, seed) for find in (_without_statistics, _up_to_rotation)))


def _without_statistics(target: Target, seed: int) -> Proviso | None:
    """Attention returns its log-sum-exp beside its result, and its backward does not read the gradient of that."""
    run = target.run

    def is_ignored(index: int) -> bool:
        alone = [given if i == index else torch.zeros_like(given) for i, given in enumerate(run.upstream)]
        return not any(gradient.any() for gradient in run.subject.evaluate(alone).gradients if gradient is not None)

    tracked = [index for index, output in enumerate(run.forward.outputs) if output.tracked]
    try:
        ignored = list(filter(is_ignored, tracked)) if len(tracked) > 1 else []
    except Raised:
        return None
    if ignored in ([], tracked):
        return None
    within = _observed(target, replace(run.subject, left_out=run.subject.left_out | set(ignored)), seed)
    note = f"backward ignores the gradient of {_names(run, ignored)}, so a loss must not depend on that"
    return Proviso(note, within, dict.fromkeys(ignored, lambda upstream: not upstream.any())) if within else None


def _up_to_rotation(target: Target, seed: int) -> Proviso | None:
    """Any rotation of a matrix's root R is a root too, so its backward need be right only for R @ R.mT."""
    run = target.run
    outputs = enumerate(zip(run.forward.outputs, run.evaluation.outputs, strict=True))
    roots = {index: value for index, (output, value) in outputs if output.tracked and _could_be_rotated(value)}

    def products(returned: Any, leaves: Sequence[Tensor]) -> list[Tensor]:
        return [t @ t.mH if i in roots else t for i, (_, t) in enumerate(floating_outputs(returned))]

    subject = replace(run.subject.transformed(products, {}), left_out=run.subject.left_out)
    within = _observed(target, subject, seed) if roots else None
    if within is None or _loses_an_input(run, within.run):
        return None
    note = f"backward takes {_names(run, list(roots))} for a root R, so a loss must depend on R @ R.mT alone"
    return Proviso(note, within, {index: _blind_to_rotations_of(root) for index, root in roots.items()})


def _could_be_rotated(matrix: Tensor) -> bool:
    """A triangular or symmetric root is the only one of its kind, and an orthogonal matrix is all rotation."""
    if matrix.dim() < 2 or min(matrix.shape[-2:]) < 2 or not matrix.numel():
        return False
    if is_symmetric(matrix) or not matrix.triu(1).any() or not matrix.tril(-1).any():
        return False
    lengths = torch.linalg.vector_norm(matrix, dim=-1)
    return bool((lengths - 1).abs().max() > ROUNDING)


def _loses_an_input(before: TracedRun, after: TracedRun) -> bool:
    """One that only rotates the output, such as an angle, would go unchecked."""
    pairs = zip(before.evaluation.gradients, after.evaluation.gradients, strict=True)
    scale = max(float(output.abs().max()) for output in before.evaluation.outputs if output.numel())
    return any(new is None or new.norm() < ROUNDING * scale * old.norm() for old, new in pairs if old is not None)


def _blind_to_rotations_of(root: Tensor) -> Callable[[Tensor], bool]:
    def allows(upstream: Tensor) -> bool:
        product = root.mH @ upstream.to(root)
        return bool((product - product.mH).norm() <= ROUNDING * root.norm() * upstream.norm())

    return allows


def _observed(target: Target, subject: RepeatableCall, seed: int) -> Target | None:
    run = observe(subject, probe_generator(seed, "isolate"))
    subject = replace(run.subject, symmetric=target.run.subject.symmetric)
    return None if run.raised else replace(target, run=replace(run, subject=subject, changes=target.run.changes))


def _names(run: TracedRun, outputs: Sequence[int]) -> str:
    return " and ".join(run.forward.outputs[index].name for index in outputs)
