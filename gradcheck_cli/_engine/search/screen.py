"""A quick look at a variant: one backward against one difference. It only chooses what gets the full check."""

import contextlib
from collections.abc import Hashable, Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..call.constraints import is_symmetric
from ..call.repeatable import Raised, RepeatableCall
from ..call.traced_run import random_upstream
from ..devices.kernels import KernelLog
from ..trace.finite import is_bad
from ..util.precision import Array, norm
from ..util.tensors import from_array, laid_out_like, plain, to_array
from .mutations import Invalid, Variant, key_of
from .variants import Staged, VariantRunner

Symptom = Literal["invalid", "sound", "raises", "non-finite", "mismatch", "hazard", "unknown"]
Slope = Literal["smooth", "kinked", "infinite"]


class Level(NamedTuple):
    widens: bool
    step: float
    tolerance: float
    afresh: bool = False  # backward runs again, in float64 and a little to one side, away from kinks and rounding


# The first that passes the example with room to spare is used. With none, every variant gets the full check.
LEVELS = (
    Level(True, 1e-6, 1e-4),
    Level(True, 1e-3, 4e-3),
    Level(False, 1e-2, 4e-3),
    Level(True, 1e-3, 3e-2),
    Level(True, 1e-8, 1e-4, afresh=True),
)
ASIDE = 1e-4
MARGIN = 4


class Screen:
    def __init__(self, bench: VariantRunner) -> None:
        self._bench = bench
        self._symptoms: dict[str, Symptom] = {}
        self._harmless = _undefined(bench.first.run.kernel_log)
        self._suspected: dict[str, set[Hashable]] = {}
        own = bench.first.run.subject
        self._symmetric = {own.names[index] for index in own.symmetric}
        self._level: Level | None = None
        for level in LEVELS:
            self._level = level._replace(tolerance=level.tolerance / MARGIN)
            if self._look(()) == "sound":
                self._level = level
                break
            self._level = None

    def of(self, variant: Variant) -> Symptom:
        if (key := key_of(variant)) not in self._symptoms:
            with self._bench.pace.timing(variant):
                self._symptoms[key] = self._look(variant) if self._bench.pace.affords(variant) else "invalid"
        return self._symptoms[key]

    def acquit(self, variant: Variant) -> None:
        """The variant passed the full check, so the undefined values of its kernels do no harm."""
        self._harmless |= self._suspected.pop(key_of(variant), set())

    def _look(self, variant: Variant) -> Symptom:
        rng = self._bench.example.rng("screen")
        try:
            with self._bench.staged(variant) as staged:
                return self._symptom(staged, variant, rng)
        except Invalid:
            return "invalid"

    def _symptom(self, staged: Staged, variant: Variant, rng: np.random.Generator) -> Symptom:
        subject = staged.subject
        try:
            with subject.entered() as invocation:
                invocation.kernel_log.watches = True
                returned = invocation.forward()
                outputs = [plain(output).clone() for output in returned]
                is_tracked = any(output.requires_grad for output in returned)
                is_usable = self._bench.are_usable(outputs) and (is_tracked or all(e.kind != "grad" for e in variant))
                if not is_usable and not _strays(invocation.kernel_log):
                    return "invalid"
                drawn = enumerate(random_upstream(outputs, rng))
                upstream = [torch.zeros_like(u) if i in subject.left_out else u for i, u in drawn]
                gradients = invocation.backward(returned, [tensor.clone() for tensor in upstream])
        except Raised as raised:
            return "raises" if raised.in_backward or self._bench.asks_cpu else "invalid"
        # Code need not give a gradient for what the example does not differentiate.
        thawed = [
            gradient for name, gradient in zip(subject.names, gradients, strict=True) if _is_thawed(name, variant)
        ]
        if any(gradient is None or is_bad(gradient) or not gradient.any() for gradient in thawed):
            return "invalid"
        if _strays(invocation.kernel_log):
            return "hazard"
        if any(gradient is not None and is_bad(gradient) for gradient in gradients):
            return "non-finite"
        if self._level is not None and not self._agrees(subject, self._level, upstream, gradients, rng):
            return "mismatch"
        if staged.case.reference is not None and len(variant) == 1:
            with contextlib.suppress(Raised):
                trusted = subject.calling(staged.case.reference).evaluate().outputs
                if self._bench.are_usable(trusted) and not self._bench.alike(outputs, trusted):
                    return "mismatch"
        if suspected := _undefined(invocation.kernel_log) - self._harmless:
            self._suspected[key_of(variant)] = suspected
        return "unknown" if suspected or self._level is None else "sound"

    def _agrees(
        self,
        subject: RepeatableCall,
        level: Level,
        upstream: Sequence[Tensor],
        gradients: Sequence[Tensor | None],
        rng: np.random.Generator,
    ) -> bool:
        if level.widens and subject.has_float64:
            subject = subject.upcast_inputs(torch.float64)
        if level.afresh:
            subject = subject.with_inputs(_moved(subject, self._directions(subject, rng), ASIDE))
            try:
                gradients = subject.evaluate(upstream).gradients
            except Raised:
                return False
        slopes = [None if gradient is None else to_array(gradient) for gradient in gradients]
        directions = self._directions(subject, rng)
        # All inputs move at once, so one with a large gradient moves less, or it would drown the rest.
        shares = [0.0 if g is None else norm(g * d) for g, d in zip(slopes, directions, strict=True)]
        least = max(min(filter(None, shares), default=0), max(shares) / 100)
        directions = [d * min(1, least / share) if share else d for d, share in zip(directions, shares, strict=True)]
        terms = np.concatenate([[], *(g * d for g, d in zip(slopes, directions, strict=True) if g is not None)])
        try:
            above, below = (_at(subject, directions, sign * level.step) for sign in (1, -1))
        except Raised:
            return False
        weights = np.concatenate([to_array(tensor) for tensor in upstream])
        if not above.shape == below.shape == weights.shape:
            return False
        changes = np.where(weights == 0, 0, (above - below) * weights) / (2 * level.step)
        rounding = 1e-15 / level.step * norm(np.where(weights == 0, 0, above))
        scale = max(norm(terms), norm(changes) / 10)
        return bool(abs(changes.sum() - terms.sum()) <= level.tolerance * scale + rounding)

    def _directions(self, subject: RepeatableCall, rng: np.random.Generator) -> list[Array]:
        directions = []
        for name, value in zip(subject.names, subject.inputs, strict=True):
            array = abs(to_array(value))
            finite = np.isfinite(array)
            sample = np.sort(array[finite][:: max(array.size // 64, 1)])
            drawn = rng.uniform(-0.5, 0.5, array.size)
            direction = (
                (sample[len(sample) // 2] or 1.0 if len(sample) else 1.0) * (drawn + np.sign(drawn) / 2) * finite
            )
            if name in self._symmetric and is_symmetric(value):
                square = from_array(direction, value)
                direction = to_array(square + square.mH)
            directions.append(direction)
        return directions

    def is_stepped(self, variant: Variant) -> bool:
        """Whether forward depends on some input, and yet is flat around its value."""
        with contextlib.suppress(Invalid, Raised), self._bench.staged(variant) as staged:
            subject = staged.subject
            directions = self._directions(subject, self._bench.example.rng("steps"))
            step = max(8 * torch.finfo(subject.dtype).eps, 1e-5)
            for moving in directions:
                alone = [direction * (direction is moving) for direction in directions]
                centre, near, far = (_at(subject, alone, distance) for distance in (0, step, 2))
                if centre.shape == near.shape and np.mean(centre != near) < 0.02 and not np.array_equal(centre, far):
                    return True
        return False

    def slope(self, variant: Variant) -> Slope:
        """How forward behaves around a variant whose gradient is not finite."""
        with contextlib.suppress(Invalid, Raised), self._bench.staged(variant) as staged:
            largest = torch.finfo(staged.subject.dtype).max
            subject = staged.subject.upcast_inputs(torch.float64)
            directions = self._directions(subject, self._bench.example.rng("slope"))
            centre = _at(subject, directions, 0)
            quotients = [(_at(subject, directions, step) - centre) / step for step in (1e-6, 1e-8, -1e-8)]
            if any(quotient.shape != centre.shape for quotient in quotients):
                return "kinked"
            far, near, other = (np.where(np.isfinite(centre), quotient, 0) for quotient in quotients)
            noise = 1e-6 * (1 + np.nan_to_num(abs(centre), posinf=0).max(initial=0))
            if not all(
                (abs(q) <= np.minimum(3 * abs(far).max(initial=0) + noise, largest)).all() for q in (near, other)
            ):
                return "infinite"
            return "smooth" if (abs(near - other) <= 1e-3 * abs(near) + noise).all() else "kinked"
        return "kinked"


def _moved(subject: RepeatableCall, directions: Sequence[Array], step: float) -> list[Tensor]:
    return [
        laid_out_like(value, value + from_array(step * direction, value).to(value.dtype).to(value.device))
        for value, direction in zip(subject.inputs, directions, strict=True)
    ]


def _at(subject: RepeatableCall, directions: Sequence[Array], step: float) -> Array:
    """All the outputs, at a step along the directions."""
    outputs = subject.evaluate(fresh_inputs=_moved(subject, directions, step)).outputs
    return np.concatenate([[], *map(to_array, outputs)])


def _is_thawed(name: str, variant: Variant) -> bool:
    return any(edit.enables_grad is not None and edit.enables_grad.name == name for edit in variant)


def _strays(kernel_log: KernelLog) -> bool:
    return any(launch.hazards for launch in kernel_log.launches.values())


def _undefined(kernel_log: KernelLog) -> set[Hashable]:
    """The loads and buffers that held undefined values."""
    return {*(site for launch in kernel_log.launches.values() for site in launch.masked), *kernel_log.blanks}
