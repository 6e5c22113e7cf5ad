"""Sound loops that keep gradients from one pass to the next, or step in an unusual place."""

import contextlib

import torch
import torch.nn.functional as F
from torch import nn

from tests.programs.training.common import batches, classifier, network, sound, update


@sound
def a_perturbation_by_hand_with_every_pass_kept_for_the_step():
    model, opt = classifier()
    for x, y in batches(4):
        delta = torch.zeros_like(x, requires_grad=True)
        for _ in range(3):
            F.cross_entropy(model(x + delta), y).backward()
            delta.data += 0.1 * delta.grad.sign()
            delta.grad.zero_()
        opt.step()
        opt.zero_grad()


@sound
def gradients_that_decay_on_purpose():
    model, opt = classifier()
    for x, y in batches():
        F.cross_entropy(model(x), y).backward()
        opt.step()
        for p in model.parameters():
            p.grad.data.mul_(0.9)


@sound
def one_loss_for_two_optimisers_of_which_one_accumulates():
    model = network()
    body, head = model
    fast, slow = torch.optim.SGD(head.parameters(), lr=0.1), torch.optim.SGD(body.parameters(), lr=0.1)
    for step, (x, y) in enumerate(batches(12)):
        F.cross_entropy(model(x), y).backward()
        if step % 3 == 2:
            slow.step()
            slow.zero_grad()
        fast.step()
        fast.zero_grad()


@sound
def two_tasks_with_a_shared_trunk():
    model = network()
    body, head = model
    heads = [head, nn.Linear(8, 3)]
    trunk, *own = (torch.optim.SGD(part.parameters(), lr=0.1) for part in (body, *heads))
    for x, y in batches():
        for task, its in zip(heads, own, strict=True):
            F.cross_entropy(task(body(x)), y).backward()
            its.step()
            its.zero_grad()
        trunk.step()
        trunk.zero_grad()


@sound
def an_optimiser_in_each_gradient_hook():
    model = network()
    steppers = {p: torch.optim.Adam([p]) for p in model.parameters()}

    def step(p):
        steppers[p].step()
        steppers[p].zero_grad()

    for p in model.parameters():
        p.register_post_accumulate_grad_hook(step)
    for x, y in batches():
        F.cross_entropy(model(x), y).backward()


@sound
def a_wrapped_optimiser_and_a_step_that_raises():
    model, opt = classifier()

    class Wrapper(torch.optim.Optimizer):
        def __init__(self, inner):
            super().__init__(inner.param_groups, {})
            self.inner = inner

        def step(self, closure=None):
            if refuse:
                raise MemoryError
            return self.inner.step(closure)

    opt = Wrapper(opt)
    for step, (x, y) in enumerate(batches(8)):
        refuse = step == 2
        with contextlib.suppress(MemoryError):
            update(opt, F.cross_entropy(model(x), y))
