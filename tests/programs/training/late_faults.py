"""Long loops that go wrong at one late step.

The same ops run at every step, so nothing wakes the trace. Only the values change.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.programs.training.common import batches, classifier, update

LATE_STEP = 45


def batches_with_a_late_one():
    """Each batch, and a number that is 1 at the late step and otherwise 0."""
    for step, (x, y) in enumerate(batches(48)):
        yield x, y, float(step == LATE_STEP)


def nan_in_forward():
    model, opt = classifier()
    for x, _, late in batches_with_a_late_one():
        out = (model(x).exp() - 9 * late).log()  # <-
        update(opt, (2 * out).relu_().mean())


def nan_in_the_data():
    model, opt = classifier()
    for x, y, late in batches_with_a_late_one():
        x = x / (1 - late)  # <-
        update(opt, F.cross_entropy(model(x), y))


def nan_from_a_write():
    model, opt = classifier()
    for x, y, late in batches_with_a_late_one():
        x[2, 1] = np.log(1 - 2 * late)  # <-
        update(opt, F.cross_entropy(model(x), y))


def nan_from_the_first_of_two_writes():
    model, opt = classifier()
    for x, y, late in batches_with_a_late_one():
        x[:, :1].div_(1 - late)  # <-
        x[:, 1:].mul_(2)
        update(opt, F.cross_entropy(model(x), y))


def nan_copied_into_a_buffer():
    model, opt = classifier()
    for x, y, late in batches_with_a_late_one():
        buffer = torch.empty_like(x)
        buffer[:, 0] = x[:, 0]
        buffer[:, 1] = (x[:, 1].exp() * (1 - 2 * late)).sqrt()  # <-
        buffer[:, 2:] = x[:, 2:]
        update(opt, F.cross_entropy(model(buffer), y))


def nan_made_in_a_buffer():
    model, opt = classifier()
    for x, y, late in batches_with_a_late_one():
        buffer = torch.empty_like(x)
        buffer[:, :2] = x[:, :2]
        buffer[:, :2].div_(1 - late)  # <-
        buffer[:, 2:] = x[:, 2:]
        update(opt, F.cross_entropy(model(buffer), y))


class Tagged(torch.Tensor):
    pass


def nan_in_a_subclass():
    model, opt = classifier()
    for x, _, late in batches_with_a_late_one():
        out = model(x).as_subclass(Tagged) / (1 - late)  # <-
        update(opt, (out.as_subclass(torch.Tensor) - 1).square().mean())


class Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sqrt()

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            x = ctx.saved_tensors[0].detach().requires_grad_()
            y = x.sqrt()  # <-
            copy = x * 1
        (first,) = torch.autograd.grad(y, x, grad)
        return torch.autograd.grad(copy, x, first)


def nan_in_an_inner_call_of_grad():
    model, opt = classifier()
    for x, _, late in batches_with_a_late_one():
        update(opt, Recomputed.apply(model(x).exp() * (1 - late)).mean())


def nan_in_backward():
    model, opt = classifier()
    for x, _, late in batches_with_a_late_one():
        out = (model(x).exp() * (1 - late)).sqrt()  # <-
        update(opt, out.mean())


def nan_inside_a_composite_op():
    model, opt = classifier()
    for x, _, late in batches_with_a_late_one():
        out = torch.pow(model(x).exp() * (1 - late), 0.5).view(-1)  # <-
        update(opt, out.mean())


def nan_masked_out_of_the_loss():
    model, opt = classifier()
    body, head = model
    for x, _, late in batches_with_a_late_one():
        x = (x.abs() - 9 * late * (torch.arange(5)[:, None] == 0)).sqrt()  # <-
        update(opt, head(body[0](x))[1:].mean())


def nan_in_a_checkpoint():
    model, opt = classifier()
    for x, _, late in batches_with_a_late_one():

        def root(h, late=late):
            return (h.exp() * (1 - late)).sqrt()  # <-

        update(opt, checkpoint(root, model(x), use_reentrant=True).mean())


def overflow():
    model, opt = classifier()
    for x, _, late in batches_with_a_late_one():
        out = model(x) * 1e-30  # <-
        update(opt, (out * (1 + 1e30 * late) * 1e20).mean())  # <-


def label_out_of_range():
    model, opt = classifier()
    for x, y, late in batches_with_a_late_one():
        update(opt, F.cross_entropy(model(x), y + 3 * int(late)))  # <-


def write_on_a_new_line():
    model, opt = classifier()
    for x, _, late in batches_with_a_late_one():
        out = model(x).exp()
        if late:
            out.add_(1)  # <-
        update(opt, out.mean())


def write_on_a_known_line():
    model, opt = classifier()
    for x, _, late in batches_with_a_late_one():
        out = model(x).exp()
        (out if late else 1 * out).add_(1)  # <-
        update(opt, out.mean())


def batch_of_one_squeezed():
    model, opt = classifier()
    for x, y, late in batches_with_a_late_one():
        out = model(x[: 5 - 4 * int(late)]).squeeze()
        update(opt, F.cross_entropy(out, y))  # <-


def output_of_the_last_step():
    model, opt = classifier()
    for x, _, late in batches_with_a_late_one():
        if not late:
            out = model(x)
        opt.zero_grad()
        out.exp().mean().backward()  # <-
        opt.step()
