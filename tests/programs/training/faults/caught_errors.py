"""Loops that catch an error of a backward pass or a step, and go on without it."""

import contextlib

import torch
import torch.nn.functional as F

from tests.programs.training.common import batches, classifier, faulty, gan, network, update


@faulty("inplace-modified")
def every_backward_raises(bug, count=6, period=1):
    (body, head), opt = classifier()
    for step, (x, y) in enumerate(batches(count)):
        try:
            hidden = body(x)
            hidden = hidden.add_(1) if bug and step % period == 0 else hidden + 1  # <-
            update(opt, F.cross_entropy(head(hidden), y))
        except RuntimeError:
            continue


@faulty("inplace-modified")
def the_only_backward_raises(bug):
    every_backward_raises(bug, count=1)


@faulty("inplace-modified")
def every_other_backward_raises(bug):
    every_backward_raises(bug, count=8, period=2)


@faulty("graph-reused")
def every_backward_but_the_first_raises(bug):
    model, opt = classifier()
    total = 0
    for x, y in batches():
        total = (total if bug else 0) + F.cross_entropy(model(x), y)  # <-
        with contextlib.suppress(Exception):
            update(opt, total)


@faulty("graph-cut")
def the_backward_of_one_of_two_networks_raises(bug):
    gen, gen_opt, critic = gan()
    critic_opt = torch.optim.Adam(critic.parameters())
    for x, _ in batches():
        fake = gen(torch.randn(5, 3))
        update(critic_opt, critic(fake.detach()).mean() - critic(x).mean())
        score = critic(fake).mean()
        score = score.detach() if bug else score  # <-
        with contextlib.suppress(RuntimeError):
            update(gen_opt, -score)


@faulty("backward-error")
def a_hook_raises_in_every_backward(bug):
    model, opt = classifier()
    model[1].bias.register_hook(lambda grad: grad * [1.0][bug])  # <-
    for x, y in batches():
        with contextlib.suppress(IndexError):
            update(opt, F.cross_entropy(model(x), y))


@faulty("forward-error")
def every_step_raises(bug):
    model = network()
    opt = (torch.optim.SparseAdam if bug else torch.optim.Adam)(model.parameters())
    for x, y in batches():
        opt.zero_grad()
        F.cross_entropy(model(x), y).backward()
        with contextlib.suppress(RuntimeError):
            opt.step()  # <-


@faulty("shape-mismatch")
def every_forward_but_the_first_raises(bug):
    model, opt = classifier()
    for step, (x, y) in enumerate(batches()):
        with contextlib.suppress(RuntimeError):
            logits = model(x.T if bug and step else x)  # <-
            update(opt, F.cross_entropy(logits, y))
