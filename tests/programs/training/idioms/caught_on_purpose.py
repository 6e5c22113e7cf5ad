"""Sound loops that catch an error of a forward or backward pass."""

import contextlib

import torch
import torch.nn.functional as F

from tests.programs.training.common import batches, classifier, sound, update


def train_with_failures(error, fails):
    """Train for 12 batches, and skip those whose backward is made to raise `error`."""

    def refuse(grad):
        raise error("no room")

    model, opt = classifier()
    for step, (x, y) in enumerate(batches(12)):
        loss = F.cross_entropy(model(x), y)
        if fails(step):
            loss.register_hook(refuse)
        with contextlib.suppress(error):
            update(opt, loss)


@sound
def batches_that_run_out_of_memory():
    train_with_failures(torch.OutOfMemoryError, lambda step: step % 3 == 0)


@sound
def a_search_for_the_batch_size():
    train_with_failures(RuntimeError, lambda step: step < 8)


@sound
def a_test_for_unused_parameters():
    model, opt = classifier()
    for x, y in batches():
        loss = F.cross_entropy(model(x), y)
        for parameter in (torch.ones(1, requires_grad=True), model[1].bias):
            with contextlib.suppress(RuntimeError):
                torch.autograd.grad(loss, parameter, retain_graph=True)
        update(opt, loss)


@sound
def a_jitter_that_grows_until_it_is_enough():
    def factor(matrix):
        for jitter in (0, 0.01, 0.1, 100):
            with contextlib.suppress(torch.linalg.LinAlgError):
                return torch.linalg.cholesky(matrix + (jitter - 9) * torch.eye(3))
        return None

    model, opt = classifier()
    for x, _ in batches():
        update(opt, factor(model(x).T @ model(x) / 5).sum())
    factor(model[1].weight @ model[1].weight.T)
