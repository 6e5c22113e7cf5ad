"""Seeded random programs, each with a twin whose gradient is off by a factor for one input and one output.

`python -m tests.support.random_programs FIRST LAST` judges the programs of those seeds and prints the figures.
"""

import random
import sys
from collections import Counter
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from tests.support.gallery import examine, only, opaque

REAL = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
DTYPES = [*REAL, torch.complex128, torch.complex64]
ANY_FIELD = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b / 2,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / (1 + b.abs()),
    "gram": lambda a, b: a @ b.mT @ b / 16,
    "square": lambda a, b: a * a,
    "roll": lambda a, b: a.roll(1, -1),
    "cumsum": lambda a, b: a.cumsum(-1),
    "centre": lambda a, b: a - a.mean(-1, keepdim=True),
    "normalise": lambda a, b: F.normalize(a, dim=-1),
    "shift": lambda a, b: a + 1,
}
REAL_ONLY = {
    "tanh": lambda a, b: a.tanh(),
    "sigmoid": lambda a, b: a.sigmoid(),
    "sin": lambda a, b: (a / (1 + a.abs() / 8)).sin(),
    "relu": lambda a, b: a.relu(),
    "gelu": lambda a, b: F.gelu(a),
    "softplus": lambda a, b: F.softplus(a),
    "softmax": lambda a, b: a.softmax(-1),
    "layer-norm": lambda a, b: F.layer_norm(a, a.shape[-1:]),
    "maximum": torch.maximum,
    "clamp": lambda a, b: a.clamp(-1, 1),
    "log": lambda a, b: a.abs().log1p(),
    "sort": lambda a, b: a.sort().values,
}
COMPLEX_ONLY = {"conj": lambda a, b: a.conj() * b, "turn": lambda a, b: a * (0.6 + 0.8j)}
ENDINGS = [lambda a: a * 1, lambda a: a * 1, torch.mean, lambda a: a.sum(-1), lambda a: a.abs().square().mean()]
# As torch's own ops; as one Function; as one that refuses other dtypes; as a kernel that autograd cannot follow.
STYLES = ["plain", "function", "one dtype", "kernel", "one-dtype kernel"]


@dataclass
class Program:
    style: str
    inputs: list
    steps: list
    outputs: list
    pair: tuple

    @classmethod
    def of(cls, seed):
        rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        dtype, shape = rng.choice(DTYPES), (rng.randint(1, 12), rng.randint(2, 12))
        wide = torch.complex128 if dtype.is_complex else torch.float64
        scales = [10.0 ** rng.choice([0, rng.randint(-6, 6)]) for _ in range(rng.randint(1, 3))]
        inputs = [(scale * torch.randn(shape, dtype=wide, generator=generator)).to(dtype) for scale in scales]
        names = sorted(ANY_FIELD | (COMPLEX_ONLY if dtype.is_complex else REAL_ONLY))
        ends = range(len(inputs), len(inputs) + rng.randint(3, 10))
        steps = [(rng.choice(names), rng.randint(max(end - 3, 0), end - 1), rng.randrange(end)) for end in ends]
        casts = [None, None, *([torch.complex64] if dtype.is_complex else REAL)]
        outputs = [(-1 - i, rng.choice(ENDINGS), rng.choice(casts)) for i in range(rng.choice([1, 1, 2, 3]))]
        return cls(
            rng.choice(STYLES), inputs, steps, outputs, (rng.randrange(len(inputs)), rng.randrange(len(outputs)))
        )

    def compute(self, *inputs, carried=None):
        """`carried` is the dtype to compute in, as a kernel does that rounds only its results."""
        values = [value.to(carried or value.dtype) for value in inputs]
        for name, a, b in self.steps:
            values.append((ANY_FIELD | REAL_ONLY | COMPLEX_ONLY)[name](values[a], values[b]))
        results = [(end(values[place]), cast or inputs[0].dtype) for place, end, cast in self.outputs]
        return tuple(result.to(dtype if result.is_complex() else dtype.to_real()) for result, dtype in results)

    @property
    def wide(self):
        return torch.complex128 if self.inputs[0].is_complex() else torch.float64

    def gradient(self, inputs, output, upstream, carried=None):
        with torch.enable_grad():
            leaves = [value.detach().requires_grad_() for value in inputs]
            result = self.compute(*leaves, carried=carried)[output]
            return torch.autograd.grad(result, leaves, upstream.to(result.dtype), materialize_grads=True)

    def fn(self, factor):
        carried = self.wide if "kernel" in self.style else None
        if self.style == "plain":
            return self.compute if factor == 1 else lambda *inputs: self._hooked(inputs, factor)

        def forward(*inputs):
            return self.compute(*inputs, carried=carried)

        def backward(ctx, *upstream):
            inputs = [value.to(carried or value.dtype) for value in ctx.saved_tensors]
            parts = [self.gradient(inputs, output, given, carried) for output, given in enumerate(upstream)]
            scaled = [
                [g * (factor if (i, o) == self.pair else 1) for i, g in enumerate(part)] for o, part in enumerate(parts)
            ]
            return tuple(sum(column) for column in zip(*scaled, strict=True))

        kernel = opaque(forward) if carried else forward
        kernel = only(self.inputs[0].dtype, kernel) if "one" in self.style else kernel
        methods = {
            "forward": lambda ctx, *inputs: ctx.save_for_backward(*inputs) or kernel(*inputs),
            "backward": backward,
        }
        return type("Fused", (torch.autograd.Function,), {k: staticmethod(v) for k, v in methods.items()}).apply

    def _hooked(self, inputs, factor):
        """No Function is there to check alone, so only the whole can show this fault."""
        (i, o), tampered = self.pair, inputs[self.pair[0]].clone()
        tampered.register_hook(lambda gradient: None if gradient is None else gradient * factor)
        outputs = list(self.compute(*inputs))
        outputs[o] = self.compute(*inputs[:i], tampered, *inputs[i + 1 :])[o]
        return tuple(outputs)

    def _upstream(self, output):
        return torch.randn(self.compute(*self.inputs)[output].shape, generator=torch.Generator().manual_seed(0))

    def _gradients(self, output):
        """In the program's own dtype, and in the widest."""
        upstream = self._upstream(output)
        carried = self.wide if "kernel" in self.style else None
        wide = [value.to(self.wide) for value in self.inputs]
        return self.gradient(self.inputs, output, upstream, carried), self.gradient(wide, output, upstream)

    def is_finite(self):
        """With room to spare. A program that overflows has a real fault."""
        outputs = self.compute(*self.inputs, carried=self.wide if "kernel" in self.style else None)
        gradients = [g for output in range(len(outputs)) for g in self._gradients(output)[0]]
        return all((16 * tensor).isfinite().all() for tensor in (*self.inputs, *outputs, *gradients))

    def can_be_tampered(self):
        """A factor changes nothing in a gradient that is zero, underflows, or is all rounding."""
        own, exact = (gradients[self.pair[0]].to(self.wide) for gradients in self._gradients(self.pair[1]))
        size = (
            self.compute(*self.inputs)[self.pair[1]].to(self.wide).norm()
            / self.inputs[self.pair[0]].to(self.wide).norm()
        )
        representable = exact.abs().max() > torch.finfo(self.inputs[0].dtype).smallest_normal
        moved = [
            value.to(self.wide) * (1 + 1e-11 * (1 + value.abs().to(self.wide.to_real()).cos())) for value in self.inputs
        ]
        again = self.gradient(moved, self.pair[1], self._upstream(self.pair[1]))[self.pair[0]]
        return bool(
            representable
            and (again - exact).norm() < 1e-4 * exact.norm()
            and exact.norm() > 1e-9 * max(size, 1e-4)
            and (own - exact).norm() < 0.05 * exact.norm()
        )


def judge(seed):
    """The verdicts on a program and on its twin. Either is None where there is nothing to judge."""
    program = Program.of(seed)
    if not program.is_finite():
        return None, None

    def run(factor):
        return examine(
            lambda: (program.fn(factor), [value.clone().requires_grad_() for value in program.inputs]), seed=seed
        )

    sound = run(1)
    if sound.verdict != "pass" or not program.can_be_tampered():
        return sound, None
    (sensitivity,) = [check.sensitivity for check in sound.checks if check.name == "gradient"]
    return sound, run(1 + (-1) ** seed * 1.1 * (sensitivity or 0.5))


if __name__ == "__main__":
    torch.set_num_threads(1)
    counts = Counter()
    for seed in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
        sound, twin = judge(seed)
        counts.update(f"{role} {result.verdict}" for role, result in (("sound", sound), ("twin", twin)) if result)
        counts.update(["not finite"] * (sound is None))
        if sound and (sound.verdict == "fail" or (twin and twin.verdict == "pass")):
            program, shown = Program.of(seed), twin or sound
            print(
                seed,
                program.style,
                program.inputs[0].dtype,
                shown.verdict,
                *(f.message for f in shown.findings),
                *shown.notes,
                flush=True,
            )
        if seed % 100 == 99 or seed == int(sys.argv[2]):
            print(f"up to {seed}:", dict(sorted(counts.items())), flush=True)
