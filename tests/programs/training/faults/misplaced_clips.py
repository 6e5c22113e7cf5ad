"""Loops that clip the wrong gradients, or at the wrong time."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import clip_grad_norm_

from tests.programs.training.common import batches, classifier, faulty, gan, update


@faulty("misplaced-clip")
def by_value_after_the_step(bug):
    model, opt = classifier()
    for x, y in batches():
        opt.zero_grad()
        F.cross_entropy(model(x), y).backward()
        if bug:
            opt.step()
        nn.utils.clip_grad_value_(model.parameters(), 0.01)  # <-
        if not bug:
            opt.step()


@faulty("misplaced-clip")
def by_hand_after_the_step(bug):
    model, opt = classifier()
    for x, y in batches():
        update(opt, F.cross_entropy(model(x), y))
        if bug:
            for p in model.parameters():
                p.grad.data.clamp_(-0.01, 0.01)  # <-


@faulty("misplaced-clip")
def before_backward(bug):
    model, opt = classifier()
    for x, y in batches():
        opt.zero_grad()
        loss = F.cross_entropy(model(x), y)
        if not bug:
            loss.backward()
        clip_grad_norm_(model.parameters(), 1.0)  # <-
        if bug:
            loss.backward()
        opt.step()


@faulty("misplaced-clip")
def of_the_other_network(bug):
    gen, opt_g, critic = gan()
    opt_d = torch.optim.Adam(critic.parameters())
    for x, _ in batches():
        opt_d.zero_grad()
        (critic(gen(torch.randn(5, 3)).detach()) - critic(x)).mean().backward()
        opt_d.step()
        opt_g.zero_grad()
        opt_d.zero_grad()
        (-critic(gen(torch.randn(5, 3)))).mean().backward()
        nn.utils.clip_grad_norm_((critic if bug else gen).parameters(), 0.01)  # <-
        opt_g.step()


@faulty("misplaced-clip")
def of_a_generator_that_is_used_up(bug):
    model, opt = classifier()
    parameters = (iter if bug else list)(model.parameters())
    for x, y in batches():
        opt.zero_grad()
        F.cross_entropy(model(x), y).backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)  # <-
        opt.step()


@faulty("misplaced-clip")
def in_two_halves_after_the_step(bug):
    model, opt = classifier()
    for x, y in batches():
        opt.zero_grad()
        F.cross_entropy(model(x), y).backward()
        norm = nn.utils.get_total_norm([p.grad for p in model.parameters()])
        if bug:
            opt.step()
        nn.utils.clip_grads_with_norm_(model.parameters(), 0.01, norm)  # <-
        if not bug:
            opt.step()


def as_clip(clip):
    """Make a program that calls `clip` under a GradScaler, and with the bug does not unscale first."""

    @faulty("misplaced-clip")
    def program(bug):
        model, opt = classifier()
        scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
        for x, y in batches():
            opt.zero_grad()
            scaler.scale(F.cross_entropy(model(x), y)).backward()
            if not bug:
                scaler.unscale_(opt)
            clip(model)
            scaler.step(opt)
            scaler.update()

    return program


@as_clip
def by_norm_while_scaled(model):
    nn.utils.clip_grad_norm_(model.parameters(), 5.0)  # <-


@as_clip
def by_value_while_scaled(model):
    nn.utils.clip_grad_value_(model.parameters(), 1.0)  # <-


@faulty("misplaced-clip")
def of_the_gradients_in_place_of_the_parameters(bug):
    model, opt = classifier()
    for x, y in batches():
        opt.zero_grad()
        F.cross_entropy(model(x), y).backward()
        clip_grad_norm_([p.grad if bug else p for p in model.parameters()], 0.01)  # <-
        opt.step()
