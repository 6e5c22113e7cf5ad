"""Which arguments the source of a call passes through `.contiguous()`."""

import pytest

from gradcheck_cli._engine.util.call_sites import made_contiguous
from gradcheck_cli._engine.util.source import Site
from tests.support.gallery import marked_lines


def on_the_line(kernel, x, y):
    return kernel.apply(x.contiguous(), y).sum(0, True)  # <-


def assigned(kernel, x, y):
    x, y = x.contiguous(), y.float()
    return kernel.apply(x, y)  # <-


def guarded(kernel, x, y):
    if not x.is_contiguous():
        x = x.contiguous()
    return kernel.apply(x, y)  # <-


def all_at_once(kernel, x, y):
    x, y = (tensor.contiguous() for tensor in (x, y))
    return kernel.apply(x, y)  # <-


def thrown_away(kernel, x, y):
    x.contiguous()
    return kernel.apply(x, y)  # <-


def on_one_branch(kernel, x, y):
    if y.dim() == 2:
        x = x.contiguous()
    return kernel.apply(x, y)  # <-


def changed_since(kernel, x, y):
    x = x.contiguous()
    x = x.T
    return kernel.apply(x, y)  # <-


def too_late(kernel, x, y):
    result = kernel.apply(x, y)  # <-
    x = x.contiguous()
    return result + x


PLACES = {on_the_line: {0}, assigned: {0}, guarded: {0}, all_at_once: {0, 1}}


@pytest.mark.parametrize("caller", [*PLACES, thrown_away, on_one_branch, changed_since, too_late])
def test_the_arguments_that_are_sure_to_be_contiguous(caller):
    assert made_contiguous(Site(__file__, min(marked_lines(caller))), 2) == PLACES.get(caller, set())


def test_a_call_with_no_source():
    assert made_contiguous(Site("<string>", 1), 2) == made_contiguous(None, 2) == set()
