"""Cases with Triton kernels, for test_triton.py. A comment names the fault whose first location is its line."""

import torch
import triton
import triton.language as tl
from torch.library import triton_op, wrap_triton

BLOCKS = [triton.Config({"BLOCK": block}, num_warps=warps) for block in (4, 8) for warps in (1, 2)]
PLAIN_GLOBAL = 2.0


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype).requires_grad_()


def squaring(backward, *shape, dtype=torch.float32):
    """A case for x * x, whose gradient `backward(x, dy, dx)` fills in or returns."""

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x.contiguous())
            return x * x

        @staticmethod
        def backward(ctx, dy):
            dx = dy.new_empty(dy.shape)  # <- tail_never_stored
            returned = backward(*ctx.saved_tensors, dy.contiguous(), dx)
            return returned if isinstance(returned, torch.Tensor) else dx

    return Square.apply, (leaf(*shape or (12,), dtype=dtype),)


@triton.jit
def doubled(x, FAULT: tl.constexpr):
    if FAULT == "plain_global":
        return x * PLAIN_GLOBAL  # <- plain_global
    return x * 2


@triton.jit
def square_kernel(x_ptr, dy_ptr, dx_ptr, n, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = at < n
    if FAULT == "load_before_the_start":
        at -= 1
    x = tl.load(x_ptr + at, mask=live, other=0.0)  # <- load_before_the_start
    dx = doubled(x, FAULT) * tl.load(dy_ptr + at, mask=live, other=0.0)
    if FAULT == "narrowed":
        dx = dx.to(tl.float16)  # <- narrowed
    if FAULT == "wrong_factor":
        dx *= 1.01
    if FAULT == "overflow":
        dx *= tl.exp(x * x + 100)
    if FAULT == "odd_block":
        dx += tl.sum(tl.arange(0, 3)) * 0  # <- odd_block
    if FAULT == "loop_changes_type":
        for _ in range(n):  # <- loop_changes_type
            dx = dx.to(tl.float64)
    if FAULT == "assembly":
        dx = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [dx], tl.float32, True, 1)
    if FAULT == "store_past_the_end":
        tl.store(dx_ptr + at, dx)  # <- store_past_the_end
    if FAULT == "store_far_away":
        tl.store(dx_ptr + at.to(tl.int64) * 2**55, dx, mask=live)  # <- store_far_away
    if FAULT == "lanes_collide":
        tl.store(dx_ptr + at // 2, dx, mask=live)  # <- lanes_collide
    tl.store(dx_ptr + at, dx, mask=live)  # <- wrong_factor tail_left_zero overflow


def square(fault, programs=2, zeros=False, dtype=torch.float32):
    def backward(x, dy, dx):
        square_kernel[(programs,)](x, dy, dx.zero_() if zeros else dx, len(x), fault, BLOCK=8)

    return squaring(backward, dtype=dtype)


def case_load_before_the_start():
    return square("load_before_the_start")


def case_store_past_the_end():
    return square("store_past_the_end")


def case_store_far_away():
    return square("store_far_away")


def case_lanes_collide():
    return square("lanes_collide")


def case_narrowed():
    return square("narrowed")


def case_wrong_factor():
    return square("wrong_factor")


def case_overflow():
    return square("overflow")


def case_odd_block():
    return square("odd_block")


def case_loop_changes_type():
    return square("loop_changes_type")


def case_plain_global():
    return square("plain_global")


def case_assembly():
    return square("assembly")


def case_tail_never_stored():
    return square("", programs=1)


def case_tail_left_zero():
    return square("", programs=1, zeros=True)


def case_fine_square():
    return square("")


def case_fine_bfloat16():
    return square("", dtype=torch.bfloat16)


def case_fine_float64():
    return square("", dtype=torch.float64)


def case_grid_too_tall():
    def backward(x, dy, dx):
        square_kernel[1, 70_000](x, dy, dx, len(x), "", BLOCK=16)  # <- grid_too_tall

    return squaring(backward)


def case_pointer_to_the_cpu():
    def backward(x, dy, dx):
        square_kernel[(1,)](x.cpu(), dy, dx, len(x), "", BLOCK=16)  # <- pointer_to_the_cpu

    return squaring(backward)


@triton.jit
def gain_kernel(x_ptr, dy_ptr, dw_ptr, lock_ptr, HOW: tl.constexpr):
    cols = tl.arange(0, 4)
    share = tl.load(x_ptr + tl.program_id(0) * 4 + cols) * tl.load(dy_ptr + tl.program_id(0) * 4 + cols)
    if HOW == "locked":
        while tl.atomic_cas(lock_ptr, 0, 1) == 1:
            pass
        tl.store(dw_ptr + cols, tl.load(dw_ptr + cols) + share)
        tl.atomic_xchg(lock_ptr, 0)
    elif HOW == "plain" or HOW == "counted":
        if HOW == "counted":
            tl.atomic_add(lock_ptr, 1)
        tl.store(dw_ptr + cols, tl.load(dw_ptr + cols) + share)  # <- lost_update race_after_a_counter
    else:
        if HOW == "first zeroes" and tl.program_id(0) == 0:
            tl.store(dw_ptr + cols, 0.0)  # <- first_program_zeroes
        if HOW == "equal stores":
            tl.store(lock_ptr, 7)
        if HOW == "waits":
            while tl.atomic_add(lock_ptr, 0) == 0:
                pass
        tl.atomic_add(dw_ptr + cols, share)  # <- adds_to_empty


RESET = triton.autotune(BLOCKS, key=[], reset_to_zero=["dw_ptr"])


@triton.autotune(BLOCKS, key=[])  # <- no_reset
@triton.jit
def tuned_gain_kernel(x_ptr, dy_ptr, dw_ptr, lock_ptr, HOW: tl.constexpr, BLOCK: tl.constexpr):
    gain_kernel(x_ptr, dy_ptr, dw_ptr, lock_ptr, HOW)


def gain(how, allocate=torch.zeros, kernel=gain_kernel):
    class Gain(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x.contiguous(), w)
            return x * w

        @staticmethod
        def backward(ctx, dy):
            x, w = ctx.saved_tensors
            dw, lock = allocate(4, dtype=w.dtype, device="cuda"), torch.zeros(1, dtype=torch.int32, device="cuda")
            kernel[(len(x),)](x, dy.contiguous(), dw, lock, how)
            return dy * w, dw

    return Gain.apply, (leaf(3, 4), leaf(4))


def case_lost_update():
    return gain("plain")


def case_race_after_a_counter():
    return gain("counted")


def case_first_program_zeroes():
    return gain("first zeroes")


def case_adds_to_empty():
    return gain("atomic", torch.empty)


def case_no_reset():
    return gain("atomic", kernel=tuned_gain_kernel)


def case_waits_for_ever():
    return gain("waits")


def case_fine_locked():
    return gain("locked")


def case_fine_equal_stores():
    return gain("equal stores")


def case_fine_reset():
    return gain("atomic", kernel=RESET(tuned_gain_kernel.fn))


@triton.autotune(BLOCKS, key=["n"])
@triton.heuristics({"EVEN": lambda args: args["n"] % args["BLOCK"] == 0})
@triton.jit
def looping_kernel(x_ptr, dy_ptr, dx_ptr, n, HOW: tl.constexpr, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    if HOW == "refuses":
        tl.static_assert(EVEN)
    for block in range(n // BLOCK if HOW == "rounds down" or HOW == "refuses" else tl.cdiv(n, BLOCK)):
        at = block * BLOCK + tl.arange(0, BLOCK)
        live = at < (2 * n if HOW == "strays" else n)
        dx = 2 * tl.load(x_ptr + at, live, 0.0) * tl.load(dy_ptr + at, live, 0.0)  # <- one_config_strays
        tl.store(dx_ptr + at, dx, mask=at < n)  # <- one_config_wrong


def looping(how):
    return squaring(lambda x, dy, dx: looping_kernel[(1,)](x, dy, dx.zero_(), len(x), how))


def case_one_config_wrong():
    return looping("rounds down")


def case_one_config_strays():
    return looping("strays")


def case_fine_configs():
    return looping("")


def case_fine_config_that_refuses():
    return looping("refuses")


@triton.jit
def padded_kernel(x_ptr, dy_ptr, out_ptr, n, HOW: tl.constexpr):
    at = tl.arange(0, 16)
    x = tl.load(x_ptr + at, mask=at < n)  # <- masked_lanes_summed
    if HOW == "selected":
        x = tl.where(at < n, x, 0.0)
    spare = tl.where(at < n, x * tl.load(dy_ptr + at, mask=at < n, other=0.0), tl.load(out_ptr + at))
    tl.store(out_ptr + at, 2 * spare + tl.sum(x) - tl.sum(tl.where(at < n, x, 0.0)), mask=at < n)


def padded(how):
    def backward(x, dy, dx):
        padded_kernel[(1,)](x, dy, out := x.new_empty(16), len(x), how)
        return out[: len(x)]

    return squaring(backward)


def case_masked_lanes_summed():
    return padded("")


def case_fine_undefined_values_unused():
    return padded("selected")


@triton.jit
def partial_kernel(x_ptr, dy_ptr, parts_ptr, n):
    at = tl.arange(0, 16)
    half = tl.load(x_ptr + at, at < n, 0.0) * tl.load(dy_ptr + at, at < n, 0.0)
    tl.store(parts_ptr + at, half * half, mask=at < n)  # <- wrong_partial_sum


def case_wrong_partial_sum():
    def backward(x, dy, dx):
        partial_kernel[(1,)](x, dy, parts := torch.stack([x * dy] * 2), len(x))
        return parts.sum(0)

    return squaring(backward)


@triton.jit
def hungry_kernel(x_ptr, n):  # <- too_much_shared_memory
    rows, inner = tl.arange(0, 64), tl.arange(0, 1024)
    a = tl.load(x_ptr + rows[:, None] + inner[None, :], mask=rows[:, None] + inner[None, :] < n, other=0.0)
    b = tl.load(x_ptr + inner[:, None] + rows[None, :], mask=inner[:, None] + rows[None, :] < n, other=0.0)
    tl.store(x_ptr, tl.sum(tl.dot(a, b)))


def case_too_much_shared_memory():
    def backward(x, dy, dx):
        hungry_kernel[(1,)](x.half(), len(x), num_warps=16)
        return 2 * x * dy

    return squaring(backward)


@triton_op("triton_faults::twice_product", mutates_args=())
def twice_product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    out = a.new_empty(a.shape)
    wrap_triton(square_kernel)[(2,)](a.contiguous(), b.contiguous(), out, len(a), "", BLOCK=8)
    return out


twice_product.register_autograd(
    lambda ctx, dy: tuple(twice_product(dy, saved) for saved in reversed(ctx.saved_tensors)),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def case_fine_triton_op():
    return twice_product, (leaf(12), leaf(12))


@triton.jit
def pair_kernel(dy_ptr, x_ptr, y_ptr, dx_ptr, other_ptr, stride, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    dy = tl.load(dy_ptr + at)
    tl.store(dx_ptr + at, dy * tl.load(y_ptr + at * stride))  # <- first_of_two_gradients first_of_two_outputs
    tl.store(other_ptr + at, dy * tl.load(x_ptr + at))


def both_products(dy, x, y, stride):
    first, second = x.new_empty(8), x.new_empty(8)
    pair_kernel[(1,)](dy.contiguous(), x.contiguous(), y, first, second, stride, BLOCK=8)
    return first, second


def product(stride_of):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, y):
            ctx.save_for_backward(x, y)
            return x * y

        @staticmethod
        def backward(ctx, dy):
            x, y = ctx.saved_tensors
            return both_products(dy, x, y, stride_of(y))

    return Product.apply, (leaf(8), leaf(8))


def case_first_of_two_gradients():
    return product(lambda y: 1)


def case_fine_two_gradients():
    return product(lambda y: y.stride(0))


def case_first_of_two_outputs():
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, y):
            return both_products(torch.full_like(x, 2), x, y, 1)

        @staticmethod
        def backward(ctx, of_y, of_x):
            return 2 * of_x, 2 * of_y

    return Scaled.apply, (leaf(8), leaf(8))
