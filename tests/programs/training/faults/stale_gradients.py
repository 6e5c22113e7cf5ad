"""Loops that step with gradients or weights which are left over from an earlier step."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.programs.training.common import batches, classifier, faulty, gan, network, update


@faulty("stale-gradient")
def no_zero_grad_with_a_clip(bug):
    model, opt = classifier()
    for x, y in batches():
        F.cross_entropy(model(x), y).backward()  # <-
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        opt.step()
        if not bug:
            opt.zero_grad()


@faulty("stale-gradient")
def a_step_for_each_micro_batch(bug):
    model, opt = classifier()
    for step, (x, y) in enumerate(batches(8)):
        F.cross_entropy(model(x), y).backward()  # <-
        if bug or step % 2:
            opt.step()
        if step % 2:
            opt.zero_grad()


@faulty("stale-gradient")
def the_model_is_cleared_and_the_parameter_beside_it_is_not(bug):
    model, opt = classifier()
    opt.add_param_group({"params": [gain := nn.Parameter(torch.ones(3))]})
    for x, y in batches():
        (model if bug else opt).zero_grad()
        F.cross_entropy(model(x) * gain, y).backward()  # <-
        opt.step()


@faulty("stale-gradient")
def a_closure_that_does_not_clear(bug):
    model = network()
    opt = torch.optim.LBFGS(model.parameters(), lr=0.01, max_iter=3)
    for x, y in batches(2):

        def closure(x=x, y=y):
            if not bug:
                opt.zero_grad()
            (loss := F.cross_entropy(model(x), y)).backward()  # <-
            return loss

        opt.step(closure)


@faulty("stale-gradient")
def the_critics_loss_left_in_the_generator(bug):
    gen, opt_g, critic = gan()
    opt_d = torch.optim.Adam(critic.parameters())
    for x, _ in batches():
        opt_g.zero_grad()
        opt_d.zero_grad()
        F.softplus(-critic(x)).mean().backward()
        F.softplus(critic(gen(torch.randn(5, 3)))).mean().backward()
        opt_d.step()
        if not bug:
            opt_g.zero_grad()
        F.softplus(-critic(gen(torch.randn(5, 3)))).mean().backward()  # <-
        opt_g.step()


@faulty("stale-gradient")
def autocast_as_a_decorator_of_the_loop(bug):
    model, opt = classifier()

    @torch.autocast("cpu", torch.bfloat16, cache_enabled=bug)
    def train():
        for x, y in batches():
            with torch.autocast("cpu", torch.bfloat16):
                loss = F.cross_entropy(model(x), y)
            update(opt, loss)

    train()  # <-


@faulty("stale-gradient")
def weights_joined_once(bug):
    model, opt = classifier()
    body, head = model
    joined = torch.cat([head.weight, head.bias[:, None]], 1)  # <-
    for x, y in batches():
        weights = joined if bug else torch.cat([head.weight, head.bias[:, None]], 1)
        update(opt, F.cross_entropy(F.pad(body(x), (0, 1), value=1.0) @ weights.T, y))


def as_update(step):
    """Make a program that calls `step` in place of an optimiser, and with the bug never clears the gradient."""

    @faulty("stale-gradient")
    def program(bug):
        _unused = classifier()  # an optimiser exists, and never steps
        weight, speed = torch.randn(4, 3, requires_grad=True), torch.zeros(4, 3)
        for x, y in batches():
            F.cross_entropy(x @ weight, y).backward()  # <-
            with torch.no_grad():
                step(weight, speed)
            if not bug:
                weight.grad.zero_()

    return program


@as_update
def an_update_by_hand(weight, speed):
    weight -= 0.1 * weight.grad


@as_update
def an_update_by_hand_of_all_at_once(weight, speed):
    torch._foreach_add_([weight], [weight.grad], alpha=-0.1)


@as_update
def an_update_by_hand_with_momentum(weight, speed):
    weight.data = weight - 0.1 * speed.lerp_(weight.grad, 0.1)
