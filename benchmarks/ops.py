"""Forward plus backward of each op beside its peer: `python -m benchmarks.ops [--device cuda] [--cpu-time]`.

The two sides take turns, so that a busy machine slows both alike, and each pair of turns gives one ratio.
"""

import argparse
import functools
import math
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from gradcheck_cli import ops
from gradcheck_cli.ops._backends import build, cpu

THREADS = 2
WARM_UPS = 2
BUILD_SECONDS = 300  # a first build must not be timed, nor the portable path in its place
IGNORED = 255
CPU_TARGETS = {"maxpool": 6, "roi": 5, "psroi": 4}
GPU_TARGET = 1.5
NARROW_TARGET = 1.3  # the most that bfloat16 may take, in units of float32's time


@dataclass(frozen=True)
class Contest:
    name: str
    ours: Callable[..., Any]
    peer: Callable[..., Any]
    peer_name: str
    arguments: tuple[Any, ...]
    target: float | None
    peer_arguments: tuple[Any, ...] | None = None  # if they are not the same


def main(repeats: int = 21, device: str = "cpu", *, cpu_time: bool = False) -> None:
    """`cpu_time` is for a busy machine, on which threads mostly wait for each other: it uses one, and its own clock."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1 if cpu_time else THREADS)
    clock = time.thread_time if cpu_time else time.perf_counter
    on_cpu = torch.device(device).type == "cpu"
    if on_cpu:
        cpu._loader = build.Loader(BUILD_SECONDS)
    hardware = (
        f"{torch.backends.cpu.get_cpu_capability()}, {'CPU time of 1 thread' if cpu_time else f'{THREADS} threads'}"
        if on_cpu
        else torch.cuda.get_device_name(device)
    )
    print(f"torch {torch.__version__}, {hardware}, medians of {repeats}\n")
    print("| Op | Peer | Ours, ms | Peer, ms | Ratio (quartiles) | Target |\n|---|---|--:|--:|--:|--:|")
    try:
        for contest in _contests(torch.device(device)):
            print(_row(contest, repeats, clock), flush=True)
    finally:
        torch.set_num_threads(threads)
    print(f"\n{ops.kernel_path(device, torch.float32)} kernels")  # last, since one that fails to compile changes it


def _row(contest: Contest, repeats: int, clock: Callable[[], float]) -> str:
    sides = [_step(contest.ours, contest.arguments), _step(contest.peer, contest.peer_arguments or contest.arguments)]
    turns = [[_milliseconds(side, clock) for side in sides] for _ in range(WARM_UPS + repeats)][WARM_UPS:]
    ours, peer = (statistics.median(times) for times in zip(*turns, strict=True))
    low, ratio, high = statistics.quantiles([theirs / mine for mine, theirs in turns], n=4)
    target = "" if contest.target is None else f"{contest.target:.2g}×{'' if ratio >= contest.target else ', missed'}"
    cells = (contest.name, contest.peer_name, f"{ours:.3g}", f"{peer:.3g}", f"{ratio:.2f}× ({low:.2f}–{high:.2f})")
    return f"| {' | '.join(cells)} | {target} |"


def _step(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Callable[[], None]:
    """It returns once the device has finished."""
    inputs = [each for each in arguments if isinstance(each, Tensor) and each.requires_grad]
    outputs = function(*arguments)
    upstream = [torch.randn_like(each) for each in (outputs if isinstance(outputs, tuple) else (outputs,))]

    def step() -> None:
        torch.autograd.grad(function(*arguments), inputs, upstream)
        if inputs[0].is_cuda:
            torch.cuda.synchronize(inputs[0].device)

    return step


def _milliseconds(step: Callable[[], None], clock: Callable[[], float]) -> float:
    start = clock()
    step()
    return (clock() - start) * 1e3


def _contests(device: torch.device) -> Iterator[Contest]:
    torch.manual_seed(0)
    pools = list(_pooling(torch.contiguous_format, device))
    yield from pools
    for pool in pools:
        narrow = (pool.arguments[0].detach().bfloat16().requires_grad_(), *pool.arguments[1:])
        yield Contest(
            f"{pool.name}, bfloat16", pool.ours, pool.ours, "ours in float32", narrow, 1 / NARROW_TARGET, pool.arguments
        )
    yield from _pooling(torch.channels_last, device)
    if device.type == "cpu":
        masks = [torch.randn(8, 63 * 63, 25, 25, requires_grad=True) for _ in range(2)]
        sides = (masks[0], _positives(), masks[1], _positives())
        yield Contest("mask-pair", ops.select_mask_pairs, _looped_mask_pairs, "permute, then a loop", sides, 5)
        logits = torch.randn(2, 12, 60, 36, 60, requires_grad=True)
        target = torch.randint(1, 12, (2, 60, 36, 60)) * (torch.rand(2, 60, 36, 60) < 0.02)
        yield Contest(
            "ce3d", ops.sampled_cross_entropy3d, _dense_cross_entropy, "`F.cross_entropy`", (logits, target), 1.2
        )


def _pooling(layout: torch.memory_format, device: torch.device) -> Iterator[Contest]:
    suffix = ", channels-last" if layout == torch.channels_last else ""

    def contest(name: str, ours: Any, peer: Any, peer_name: str, shape: tuple[int, ...], *others: Any) -> Contest:
        maps = torch.randn(shape).to(device, memory_format=layout).requires_grad_()
        target = None if suffix else CPU_TARGETS[name] if device.type == "cpu" else GPU_TARGET
        return Contest(name + suffix, ours, peer, f"`{peer_name}`", (maps, *others), target)

    yield contest("maxpool", ops.last_index_max_pool2d, F.max_pool2d, "F.max_pool2d", (16, 64, 112, 112), 3, 2, 1)
    try:
        from torchvision.ops import ps_roi_pool, roi_pool  # type: ignore[import-untyped]
    except ImportError:
        print(f"| roi and psroi{suffix} | not run: torchvision is not installed | | | | |")
        return
    boxes = _boxes(300, 38, 50).to(device)
    yield contest("roi", ops.roi_pool, roi_pool, "roi_pool", (1, 256, 38, 50), boxes, 7)
    # torchvision leaves a box's ends out, so it needs them one further on to pool the same pixels.
    peer = functools.partial(_with_boxes, ps_roi_pool, boxes + torch.tensor([0, 0, 0, 1, 1], device=device))
    yield contest("psroi", ops.psroi_pool, peer, "ps_roi_pool", (1, 1029, 38, 50), boxes, 7)


def _with_boxes(pool: Callable[..., Tensor], boxes: Tensor, input: Tensor, _: Tensor, size: int) -> Tensor:
    return pool(input, boxes, size)


def _boxes(count: int, height: int, width: int) -> Tensor:
    """Boxes between two pixels drawn uniformly from the map."""
    xs, ys = (torch.randint(limit, (count, 2)).sort(dim=1).values for limit in (width, height))
    return torch.stack((torch.zeros(count), xs[:, 0], ys[:, 0], xs[:, 1], ys[:, 1]), dim=1)


def _positives() -> Tensor:
    positions = torch.rand(8, 625).argsort(dim=1)[:, :8]
    return torch.zeros(8, 625).scatter(1, positions, 1.0).view(8, 1, 25, 25)


def _looped_mask_pairs(mask_1: Tensor, weight_1: Tensor, mask_2: Tensor, weight_2: Tensor) -> tuple[Tensor, ...]:
    """The usual way: move the channels last, and then select sample by sample."""
    masks = [mask.permute(0, 2, 3, 1).contiguous().view(len(mask), -1, 1, 63, 63) for mask in (mask_1, mask_2)]
    selected: tuple[list[Tensor], list[Tensor]] = ([], [])
    for sample in range(len(mask_1)):
        positions = [(weight[sample].flatten() == 1).nonzero().flatten() for weight in (weight_1, weight_2)]
        count = min(map(len, positions))
        for side in range(2):
            selected[side].append(masks[side][sample].index_select(0, positions[side][:count]))
    return tuple(F.interpolate(torch.cat(side), 127, mode="bilinear", align_corners=True)[:, 0] for side in selected)


def _dense_cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    """Draw the same sample, and relabel the empty voxels that it leaves out."""
    labels = target.flatten().clone()
    empty = (labels == 0).nonzero().flatten()
    quota = math.floor(2.0 * int(((labels > 0) & (labels != IGNORED)).sum()))
    labels[empty[torch.randperm(len(empty))[quota:]]] = IGNORED
    return F.cross_entropy(logits, labels.view_as(target), ignore_index=IGNORED)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=21, choices=range(2, 1001), metavar="N")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--cpu-time", action="store_true", help="one thread's CPU time, for a busy machine")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    if options.device == "cuda" and options.cpu_time:
        parser.error("--cpu-time would not see the GPU's work")
    main(options.repeats, options.device, cpu_time=options.cpu_time)
