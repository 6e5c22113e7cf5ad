"""The time of a search beside that of one check, on small sound cases. They take turns; medians of CPU time."""

import statistics
import time

import torch
from torch.nn import functional as F

from gradcheck_cli import check

REPEATS = 9


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, scale, causal):
        scores = q @ k.mT * scale
        if causal:
            scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
        p = scores.softmax(-1)
        ctx.save_for_backward(q, k, v, p)
        ctx.scale = scale
        return p @ v

    @staticmethod
    def backward(ctx, g):
        q, k, v, p = ctx.saved_tensors
        dp = g @ v.mT
        ds = p * (dp - (p * dp).sum(-1, keepdim=True)) * ctx.scale
        return ds @ k, ds.mT @ q, p.mT @ g, None, None


def attention(q, k, v, scale=0.4, causal=False):
    return Attention.apply(q, k, v, scale, causal)


def convolution(image, kernel, stride=1, padding=0, dilation=1):
    return F.conv2d(image, kernel, None, stride, padding, dilation).tanh()


CASES = {
    "Attention, with a hand-written backward": (attention, [(2, 5, 3), (2, 6, 3), (2, 6, 4)]),
    "A convolution with three options": (convolution, [(2, 3, 7, 8), (4, 3, 2, 2)]),
}


def timed(fn, args, **options):
    started = time.process_time()
    result = check(fn, args, **options)
    assert result.verdict == "pass"
    return time.process_time() - started, result


def main() -> None:
    torch.set_num_threads(1)
    print("| Case | One check | A search | Ratio | Variants |\n|---|--:|--:|--:|---|")
    for name, (fn, shapes) in CASES.items():
        torch.manual_seed(0)
        args = tuple(torch.randn(shape, requires_grad=True) for shape in shapes)
        _, result = timed(fn, args, search=True)
        turns = [(timed(fn, args)[0], timed(fn, args, search=True)[0]) for _ in range(REPEATS)]
        once, searching = map(statistics.median, zip(*turns, strict=True))
        counts = (
            next(note for note in result.notes if "tried" in note).split(",")[0].removeprefix("the search checked ")
        )
        print(f"| {name} | {once:.3f} s | {searching:.2f} s | {searching / once:.0f}× | {counts} |", flush=True)


if __name__ == "__main__":
    main()
