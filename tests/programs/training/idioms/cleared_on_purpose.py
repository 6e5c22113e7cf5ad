"""Sound loops that clear some gradients without a step."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.programs.training.common import batches, classifier, network, sound, update


@sound
def an_attack_by_backward_then_a_clean_step():
    model, opt = classifier()
    for x, y in batches():
        F.cross_entropy(model(x.requires_grad_()), y).backward()
        attacked = x.detach() + 0.1 * x.grad.data.sign()
        update(opt, F.cross_entropy(model(attacked), y))


@sound
def sharpness_aware_steps():
    model, opt = classifier()
    for x, y in batches():
        F.cross_entropy(model(x), y).backward()
        with torch.no_grad():
            moves = [0.05 * p.grad for p in model.parameters()]
            torch._foreach_add_(list(model.parameters()), moves)
        opt.zero_grad()
        F.cross_entropy(model(x), y).backward()
        with torch.no_grad():
            torch._foreach_sub_(list(model.parameters()), moves)
        opt.step()
        opt.zero_grad()


@sound
def gradients_that_are_kept_and_combined():
    model, opt = classifier()
    for x, y in batches():
        kept = []
        for sign in (1, -1):
            opt.zero_grad()
            F.cross_entropy(model(sign * x), y).backward()
            kept.append([p.grad for p in model.parameters()])
        for p, first, second in zip(model.parameters(), *kept, strict=True):
            p.grad = first + second
        opt.step()


@sound
def clipping_for_each_sample():
    model, opt = classifier()
    for x, y in batches(3):
        total = [torch.zeros_like(p) for p in model.parameters()]
        for row in range(3):
            opt.zero_grad()
            F.cross_entropy(model(x[row]), y[row]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            torch._foreach_add_(total, [p.grad for p in model.parameters()])
        for p, gradient in zip(model.parameters(), total, strict=True):
            p.grad.copy_(gradient)
        opt.step()


@sound
def a_pass_for_the_hooks_alone():
    model, opt = classifier()
    head = model[1]
    seen = []
    head.register_full_backward_hook(lambda module, inputs, outputs: seen.append(outputs[0].square().mean()))
    for x, y in batches():
        model(x).logsumexp(1).mean().backward()
        update(opt, F.cross_entropy(model(x), y))


@sound
def passes_for_their_norms_alone_through_the_function_that_trains():
    model, opt = classifier()
    head = model[1]

    def norm_of(x, y, task, penalty):
        opt.zero_grad()
        (task * F.cross_entropy(model(x), y) + penalty * model(x).square().mean()).backward()
        return head.weight.grad.norm()

    for x, y in batches():
        balance = norm_of(x, y, 1, 0) / norm_of(x, y, 0, 1)
        norm_of(x, y, 1, balance)
        opt.step()


@sound
def an_optimiser_that_is_held_back_at_first_by_clearing():
    model = network()
    body, head = model
    first, second = (torch.optim.SGD(part.parameters(), lr=0.1) for part in (body, head))
    for step, (x, y) in enumerate(batches(8)):
        F.cross_entropy(model(x), y).backward()
        if step < 5:
            second.zero_grad()
        first.step()
        second.step()
        model.zero_grad()


@sound
def saliency_after_training():
    model, opt = classifier()
    for x, y in batches():
        update(opt, F.cross_entropy(model(x), y))
    for x, _ in batches(20):
        model.zero_grad()
        model(x).sum().backward()


@sound
def a_network_that_rests_while_another_warms_up_and_a_clip_of_frozen_layers():
    model, opt = classifier()
    critic, frozen = nn.Linear(3, 1), nn.Linear(1, 1).requires_grad_(False)
    opt_d = torch.optim.Adam(critic.parameters())
    for step, (x, _) in enumerate(batches(12)):
        opt.zero_grad()
        critic(model(x)).mean().backward()
        nn.utils.clip_grad_norm_(frozen.parameters(), 1.0)
        if step >= 8:
            opt.step()
        opt_d.zero_grad()
        critic(model(x).detach()).square().mean().backward()
        opt_d.step()
