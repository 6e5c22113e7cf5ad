"""Each way to sum rows, with its fault and without, as the backward of repeating a column."""

import functools
import re
from pathlib import Path

import row_sums
import torch

ON_THE_HOST = "last_row_left_out openmp mutex shared_scratch carried_over own_thread long_copy freed"
SOURCES = "".join(Path(__file__).with_name(name).read_text() for name in ("kernels.cu", "host.cpp"))


class Repeat(torch.autograd.Function):
    @staticmethod
    def forward(ctx, column, like, add):
        ctx.add = add
        return column[:, None] + 0 * like

    @staticmethod
    def backward(ctx, upstream):
        return ctx.add(upstream).to(upstream.device), None, None


def repeated(add, columns=37):
    return lambda column, like: Repeat.apply(column, like, add), (
        torch.randn(3, requires_grad=True),
        torch.ones(columns),
    )


def summing(way, bug):
    add = row_sums.on_the_host if way in ON_THE_HOST.split() else row_sums.on_the_device
    return repeated(lambda matrix: add(matrix, way, bug))


for way in re.findall(r"// <- (\w+)\n", SOURCES):
    globals()[f"case_{way}"] = functools.partial(summing, way, True)
    globals()[f"case_sound_{way}"] = functools.partial(summing, way, False)


def case_operator():
    return repeated(lambda matrix: torch.ops.row_sums.sum(matrix, "no_atomic", True))


def case_sound_operator():
    return repeated(lambda matrix: torch.ops.row_sums.sum(matrix, "no_atomic", False))


def case_sound_in_one_block():
    return repeated(lambda matrix: row_sums.on_the_device(matrix, "one_block", False), columns=5)


def case_sound_library_functions():
    values, places = torch.randn(50).cuda(), torch.arange(50, dtype=torch.int32).cuda()
    row_sums.sort_and_scan(values, places, sums := torch.empty_like(values), order := torch.empty_like(places))
    assert order.tolist() == values.argsort().tolist()
    torch.testing.assert_close(sums.cpu(), values.cpu().sort().values.cumsum(0), atol=1e-4, rtol=0)
    row_sums.narrow(values, rounded := values.new_empty(50, 2))
    assert rounded.T.tolist() == [(values.half() * 3).tolist(), (values.bfloat16() + 1).tolist()]
    return case_sound_in_one_block()


def case_sound_with_more_tensors_than_slots():
    kept = [torch.full((1, 2), float(i)).cuda() for i in range(1100)]
    assert [row_sums.on_the_device(one, "one_block", False).item() for one in kept] == list(range(0, 2200, 2))
    assert kept[1].tolist() == [[1, 1]]
    return case_sound_in_one_block()


def case_sound_with_memory_that_numpy_shares():
    matrix = torch.ones(2, 2)
    array = matrix.numpy()
    row_sums.on_the_host(matrix, "mutex", False)
    array += 1
    assert row_sums.on_the_host(matrix, "mutex", False).tolist() == [4, 4]
    return case_sound_in_one_block()
