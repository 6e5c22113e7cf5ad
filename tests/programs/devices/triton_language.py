"""Each part of Triton's language on the simulated device, against torch. Prints how each one fared, as JSON."""

import contextvars
import json
import traceback

import pytest
import torch
import triton
import triton.language as tl
from triton.language import exp2
from triton.language.extra import libdevice
from triton.language.extra.libdevice import log1p
from triton.tools.tensor_descriptor import TensorDescriptor

from gradcheck_cli import _engine
from gradcheck_cli._engine.devices import kernels
from gradcheck_cli._model.settings import Monitor, Settings

SCALE = tl.constexpr(3)
torch.manual_seed(0)
X = torch.randn(16, 16)
INTS = torch.randint(-50, 50, (16, 16), dtype=torch.int32)
TRIALS = {}


@triton.jit
def apply(x_ptr, out_ptr, body: tl.constexpr):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(out_ptr + at, body(tl.load(x_ptr + at)))


def gives(expected, x=X, exactly=False):
    def register(body):
        def trial():
            out = torch.zeros(16, 16, dtype=expected.dtype, device="cuda")
            apply[(1,)](x.cuda(), out, body)
            torch.testing.assert_close(out.cpu(), expected.expand(16, 16), **{"rtol": 0, "atol": 0} if exactly else {})

        TRIALS[body.__name__] = trial
        return body

    return register


def trial(function):
    TRIALS[function.__name__] = function


@gives(X.sigmoid() * 3 + X.exp2() - X.abs().sqrt() + X.erf())
@triton.jit
def functions_members_and_globals(x):
    return x.sigmoid() * SCALE + exp2(x) + -tl.sqrt(x.abs()) + tl.erf(x)


@gives(X.tanh() + X.abs().log1p() + X.abs() ** 1.5 + X.round() + X.erfc() + X.exp() + X.atan())
@triton.jit
def external_functions(x):
    y = libdevice.tanh(x) + log1p(x.abs()) + libdevice.pow(x.abs(), 1.5) + libdevice.rint(x) + libdevice.erfc(x)
    return y + libdevice.fast_expf(x) + tl.extra.cuda.libdevice.atan(x)


@gives((X.bfloat16() * X.bfloat16() + 1).float(), exactly=True)
@triton.jit
def bfloat16_rounds_each_step(x):
    narrow = x.to(tl.bfloat16)
    return narrow * narrow + 1


@gives(
    torch.tensor([1.0, 1 + 2**-6]).repeat(8).bfloat16(), torch.tensor([1 + 2**-8, 1 + 3 * 2**-8]).repeat(16, 8), True
)
@triton.jit
def bfloat16_ties_go_to_even(x):
    return x


@gives(X.bfloat16().float() @ X.bfloat16().float().T + 1, X.bfloat16())
@triton.jit
def bfloat16_dot(x):
    return tl.dot(x, x.T, tl.full([16, 16], 1, tl.float32))


@gives((X.view(torch.int32) & -(2**16)).view(torch.float32), exactly=True)
@triton.jit
def rounding_towards_zero(x):
    return x.to(tl.bfloat16, fp_downcast_rounding="rtz")


@gives(X.to(torch.float8_e4m3fn).float(), exactly=True)
@triton.jit
def float8(x):
    return x.to(tl.float8e4nv).to(tl.float32)


@gives(X.bfloat16().view(torch.int16).int() + (X < 0), exactly=True)
@triton.jit
def bitcasts_and_shifts(x):
    return x.to(tl.bfloat16).to(tl.int16, bitcast=True) + (x.to(tl.uint32, bitcast=True) >> 31).to(tl.int32)


@gives(INTS.div(7, rounding_mode="trunc") * 100 + INTS.fmod(7) + (INTS >> 2) + INTS / 4, INTS)
@triton.jit
def integers_divide_as_in_c(x):
    total = tl.zeros(x.shape, tl.float32)
    for _ in range(2):  # the second time, each operator takes its short way
        total += x // 7 * 100 + x % 7 + (x >> 2) + x / 4
    return total / 2


@gives((INTS * 2**30).long() + INTS.long() * 2**30, INTS)
@triton.jit
def int32_overflows(x):
    return (x * 2**30).to(tl.int64) + x.to(tl.int64) * 2**30


@gives(X.softmax(1) + X.amin(0) + X.sum() + X.argmax(1, True))
@triton.jit
def reductions(x):
    weights = tl.exp(x - tl.max(x, 1, keep_dims=True))
    return weights / weights.sum(1)[:, None] + tl.min(x, 0) + tl.sum(x) + tl.argmax(x, 1)[:, None]


@triton.jit
def compose(a, b, c, d):
    return a * c, b * c + d


def recurrence(x):
    rows = [x[0]]
    for row in x[1:]:
        rows.append(rows[-1] * 0.5 + row)
    return torch.stack(rows)


@gives(recurrence(X) + recurrence(X.flip(0)).flip(0) + X.cumsum(1) + recurrence(X)[-1])
@triton.jit
def scans_keep_their_order(x):
    pair = tl.full(x.shape, 0.5, x.dtype), x
    _, forward = tl.associative_scan(pair, 0, compose)
    _, backward = tl.associative_scan(pair, 0, compose, reverse=True)
    return forward + backward + tl.cumsum(x, 1) + tl.reduce(pair, 0, compose)[1]


@triton.jit
def larger(a, b):
    if a > b:
        return a
    return b


@gives(X.amax(1, True))
@triton.jit
def a_combination_that_branches(x):
    return x.reduce(1, larger, keep_dims=True)


@gives(X.sort(1).values + X.flip(1) + X.T + X.view(16, 8, 2).flip(2).reshape(16, 16))
@triton.jit
def rearrangements(x):
    even, odd = tl.split(tl.reshape(x, (16, 8, 2)))
    return tl.sort(x, 1) + tl.flip(x, 1) + tl.trans(x) + tl.join(odd, even).reshape(16, 16)


@gives(X.clamp(-0.5, 0.5) + (5 + 3 + 1) + (0 + 1 + 2) + 4 + ((X > 0) & (X < 1)))
@triton.jit
def control_flow(x):
    total = tl.clamp(x, -0.5, 0.5)
    for i in tl.range(5, 0, -2, num_stages=2):
        total += i.to(tl.float32)
    for j in tl.static_range(3):
        total += j
    turns = 0
    while turns < min(4, x.shape[0]) and not turns > 9:
        turns += 1
    return total + max(turns, 2) + ((x > 0) & ~(x >= 1))


@trial
def random_numbers_are_philox():
    @triton.jit
    def kernel(bits_ptr, uniform_ptr):
        tl.store(bits_ptr, tl.randint(0, tl.program_id(0)))
        tl.store(uniform_ptr + tl.arange(0, 4096), tl.rand(1, tl.arange(0, 4096)))

    bits, uniform = torch.zeros(1, dtype=torch.int64, device="cuda"), torch.zeros(4096, device="cuda")
    kernel[(1,)](bits, uniform)
    assert bits.item() % 2**32 == 0x6627E8D5  # Philox4x32-10 of a zero key and counter
    assert abs(uniform.mean().item() - 0.5) < 0.02 and 0 <= uniform.min() < uniform.max() < 1


@trial
def atomics_with_repeated_addresses():
    @triton.jit
    def kernel(x_ptr, sums_ptr, top_ptr, count_ptr, tickets_ptr):
        at = tl.program_id(0) * 16 + tl.arange(0, 16)
        tl.atomic_add(sums_ptr + at % 4, tl.load(x_ptr + at))
        tl.atomic_max(top_ptr + at % 2, tl.load(x_ptr + at) - 9)
        tl.store(tickets_ptr + at, tl.atomic_add(count_ptr + at * 0, 1))

    sums, top = torch.zeros(4, device="cuda"), torch.full((2,), -99.0, device="cuda")
    count, tickets = (torch.zeros(n, dtype=torch.int32, device="cuda") for n in (1, 256))
    kernel[(16,)](X.cuda(), sums, top, count, tickets)
    torch.testing.assert_close((sums.cpu(), top.cpu()), (X.view(-1, 4).sum(0), X.view(-1, 2).amax(0) - 9))
    assert sorted(tickets.tolist()) == list(range(256))


@trial
def block_pointers():
    @triton.jit
    def kernel(x_ptr, out_ptr, rows, gain):
        source = tl.make_block_ptr(x_ptr, (rows, 16), (16, 1), (0, 0), (8, 16), (1, 0))
        block = tl.load(tl.advance(source, (8, 0)), boundary_check=(0,), padding_option="zero")
        target = tl.make_block_ptr(out_ptr, (7, 16), (16, 1), (0, 0), (8, 16), (1, 0))
        tl.store(target, block * gain.to(tl.float32) + 1, boundary_check=(0, 1))

    kernel[(1,)](X.cuda(), out := torch.zeros(8, 16, device="cuda"), 12, 2.0)
    torch.testing.assert_close(out.cpu(), torch.cat([X[8:12] * 2 + 1, torch.ones(3, 16), torch.zeros(1, 16)]))


@trial
def tensor_descriptors():
    @triton.jit
    def kernel(source, out_ptr):
        target = tl.make_tensor_descriptor(out_ptr, [8, 16], [16, 1], [8, 16])
        target.store([0, 0], source.load([12, 0]) + 1)

    kernel[(1,)](TensorDescriptor.from_tensor(X.cuda(), [8, 16]), out := torch.zeros(8, 16, device="cuda"))
    torch.testing.assert_close(out.cpu(), torch.cat([X[12:], torch.zeros(4, 16)]) + 1)


@trial
def tuples_views_masks_and_pointer_casts():
    shift = tl.constexpr(1)

    @triton.jit
    def kernel(pointers, keep_ptr, out_ptr, bias_ptr=None):
        at = tl.arange(0, 16)
        chosen = tl.where(tl.load(keep_ptr + at), pointers[0] + at, pointers[1] + at)
        if bias_ptr is None:
            tl.store(out_ptr.to(tl.pointer_type(tl.float32)) + at, tl.load(chosen) + shift)

    x, out = X.cuda(), torch.zeros(16, dtype=torch.int32, device="cuda")
    kernel[(1,)]((x[3], x[5].clone()), x[0] > 0, out)
    torch.testing.assert_close(out.cpu().view(torch.float32), torch.where(X[0] > 0, X[3], X[5]) + 1)


@gives(((X > 0) ^ (X > 0.5)).float())
@triton.jit
def a_sum_of_booleans_wraps(x):
    return ((x > 0) + (x > 0.5)).to(tl.float32)


@gives(X + 3)
@triton.jit
def only_a_constant_step_counts_down(x):
    step = -1
    for _ in range(3, 0, step):
        x += 10
    for _ in range(3, 0, -1):
        x += 1
    return x


@gives(X + 1)
@triton.jit
def dtypes_keep_their_identity(x):
    zeros = tl.zeros((16, 16), tl.float32)
    return x + (x.dtype is tl.float32 and zeros.dtype is tl.float32 and x.to(tl.bfloat16).dtype is tl.bfloat16)


@gives(X + 4)
@triton.jit
def unpacked_constants_and_their_types(x):
    rows: tl.constexpr
    columns: tl.constexpr
    rows, columns = x.shape
    return x + tl.full((rows, columns), 4, tl.float32) + (rows.type is None)


@trial
def an_argument_of_one_is_a_constant_and_a_launch_returns_its_kernel():
    @triton.jit
    def kernel(out_ptr, step):
        for index in range(3, 0, -step):
            tl.store(out_ptr + index, 1.0)

    out = torch.zeros(4, device="cuda")
    launched = kernel[(1,)](out, 1)
    assert out.tolist() == [0, 1, 1, 1] and launched.metadata.num_warps == 4 and "tt.store" in launched.asm["ttir"]


@trial
def a_scalar_takes_more_colons_than_it_has_axes():
    @triton.jit
    def kernel(out_ptr):
        tl.store(out_ptr[None, None, :], tl.sum(tl.full((2, 4), 1.0, tl.float32), keep_dims=True))

    out = torch.zeros(1, device="cuda")
    kernel[(1,)](out)
    assert out.item() == 8


@trial
def a_descriptor_needs_an_allocator():
    @triton.jit
    def kernel(x_ptr):
        tl.store(x_ptr, tl.sum(tl.make_tensor_descriptor(x_ptr, [16, 16], [16, 1], [16, 16]).load([0, 0])))

    with pytest.raises(RuntimeError, match="no allocator was set"):
        contextvars.Context().run(kernel[(1,)], X.cuda())


def outcome(function):
    """The compiler must accept each kernel too, or the trial would say nothing about Triton."""
    try:
        with kernels.keeping(kernels.KernelLog(watches=True)) as kernel_log:
            function()
        problems = [(launch.compile(False), launch.hazards) for launch in kernel_log.launches.values()]
        assert problems == [(None, {})], problems
    except Exception:
        return traceback.format_exc()
    return "ok"


if __name__ == "__main__":
    _engine.prepare(Settings(device="sim"), Monitor())
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
    print(json.dumps({name: outcome(function) for name, function in TRIALS.items()}))
