"""Backwards that are right only for the losses that they were written for.

Our own upstream gradients are arbitrary, and the program's are not. Such a call is checked again within its limits, and
fails once the program sends it a gradient from outside them.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..base.randomness import probe_generator
from ..subject.constraints import is_symmetric
from ..subject.observation import Observation, observe
from ..subject.parts import Part
from ..subject.subject import Raised, Subject, floating_outputs

ROUNDING = 1e-3  # of a product of float32 matrices, relative to the product of their norms, with room to spare


@dataclass(frozen=True)
class Proviso:
    note: str
    part: Part  # the call within the limits
    allows: Mapping[int, Callable[[Tensor], bool]]  # by output, whether an upstream gradient keeps within them


def provisos(part: Part, seed: int) -> Iterator[Proviso]:
    if part.call is not None and len(part.seen.forward.outputs) == len(part.call.output_numbers):
        yield from filter(None, (find(part, seed) for find in (_without_statistics, _up_to_rotation)))


def _without_statistics(part: Part, seed: int) -> Proviso | None:
    """Attention returns its log-sum-exp beside its result, and its backward does not read the gradient of that."""
    seen = part.seen

    def is_ignored(index: int) -> bool:
        alone = [given if i == index else torch.zeros_like(given) for i, given in enumerate(seen.upstream)]
        return not any(gradient.any() for gradient in seen.subject.evaluate(alone).gradients if gradient is not None)

    tracked = [index for index, output in enumerate(seen.forward.outputs) if output.tracked]
    try:
        ignored = list(filter(is_ignored, tracked)) if len(tracked) > 1 else []
    except Raised:
        return None
    if ignored in ([], tracked):
        return None
    within = _observed(part, replace(seen.subject, left_out=seen.subject.left_out | set(ignored)), seed)
    note = f"backward ignores the gradient of {_names(seen, ignored)}, so a loss must not depend on that"
    return Proviso(note, within, dict.fromkeys(ignored, lambda upstream: not upstream.any())) if within else None


def _up_to_rotation(part: Part, seed: int) -> Proviso | None:
    """Any rotation of a matrix's root R is a root too, so its backward need be right only for R @ R.mT."""
    seen = part.seen
    outputs = enumerate(zip(seen.forward.outputs, seen.evaluation.outputs, strict=True))
    roots = {index: value for index, (output, value) in outputs if output.tracked and _could_be_rotated(value)}

    def products(returned: Any, leaves: Sequence[Tensor]) -> list[Tensor]:
        return [t @ t.mH if i in roots else t for i, (_, t) in enumerate(floating_outputs(returned))]

    subject = replace(seen.subject.transformed(products, {}), left_out=seen.subject.left_out)
    within = _observed(part, subject, seed) if roots else None
    if within is None or _loses_an_input(seen, within.seen):
        return None
    note = f"backward takes {_names(seen, list(roots))} for a root R, so a loss must depend on R @ R.mT alone"
    return Proviso(note, within, {index: _blind_to_rotations_of(root) for index, root in roots.items()})


def _could_be_rotated(matrix: Tensor) -> bool:
    """A triangular or symmetric root is the only one of its kind, and an orthogonal matrix is all rotation."""
    if matrix.dim() < 2 or min(matrix.shape[-2:]) < 2 or not matrix.numel():
        return False
    if is_symmetric(matrix) or not matrix.triu(1).any() or not matrix.tril(-1).any():
        return False
    lengths = torch.linalg.vector_norm(matrix, dim=-1)
    return bool((lengths - 1).abs().max() > ROUNDING)


def _loses_an_input(before: Observation, after: Observation) -> bool:
    """One that only rotates the output, such as an angle, would go unchecked."""
    pairs = zip(before.evaluation.gradients, after.evaluation.gradients, strict=True)
    scale = max(float(output.abs().max()) for output in before.evaluation.outputs if output.numel())
    return any(new is None or new.norm() < ROUNDING * scale * old.norm() for old, new in pairs if old is not None)


def _blind_to_rotations_of(root: Tensor) -> Callable[[Tensor], bool]:
    def allows(upstream: Tensor) -> bool:
        product = root.mH @ upstream.to(root)
        return bool((product - product.mH).norm() <= ROUNDING * root.norm() * upstream.norm())

    return allows


def _observed(part: Part, subject: Subject, seed: int) -> Part | None:
    seen = observe(subject, probe_generator(seed, "isolate"))
    subject = replace(seen.subject, symmetric=part.seen.subject.symmetric)
    return None if seen.raised else replace(part, seen=replace(seen, subject=subject, changes=part.seen.changes))


def _names(seen: Observation, outputs: Sequence[int]) -> str:
    return " and ".join(seen.forward.outputs[index].name for index in outputs)
