"""What becomes of an error of ours between torch and a Function's backward."""

import contextlib
import sys

import pytest
import torch

import gradcheck_cli
from gradcheck_cli._engine.compat import torch_functions
from gradcheck_cli._engine.hooks import canary, intercept
from tests.support.gallery import leaf, op


def by_check(sine):
    gradcheck_cli.check(sine, leaf(3))


def by_watch(sine):
    with gradcheck_cli.watch(), contextlib.suppress(Exception):
        sine(leaf(3)).sum().backward()


@pytest.mark.parametrize("way", [by_check, by_watch])
def test_our_error_before_a_backward_is_not_the_users(monkeypatch, way):
    canary.require_support()
    planted, user_backward = AttributeError("planted"), torch_functions.user_backward

    def failing(cls):
        if sys._getframe(1).f_code.co_filename == intercept.__file__:
            raise planted
        return user_backward(cls)

    monkeypatch.setattr(torch_functions, "user_backward", failing)
    with pytest.raises(AttributeError) as raised:
        way(op(torch.sin, lambda grad, x: grad * x.cos()))
    assert raised.value is planted
