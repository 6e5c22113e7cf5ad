"""Sound loops that cut the graph on purpose."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from tests.programs.training.common import batches, classifier, sound, update


@sound
def logging_and_evaluation():
    model, opt = classifier()
    history, running = [], 0.0
    for x, y in batches():
        logits = model(x)
        loss = F.cross_entropy(logits, y)
        running += loss.item()
        history.append((logits.detach().numpy(), f"{loss:.3f}", loss.detach()))
        update(opt, loss + 0.0)
        with torch.no_grad():
            model(x).softmax(-1).log()
        with torch.inference_mode():
            model(torch.from_numpy(x.numpy())).argmax(1)


@sound
def targets_baselines_and_advantages():
    model, opt = classifier()
    for x, _ in batches():
        values = model(x)
        with torch.no_grad():
            target = 1 + 0.9 * model(x + 1).max(1).values
        advantage = (target - values[:, 0]).detach()
        policy = -(values.log_softmax(1)[:, 1] * advantage).mean()
        update(opt, policy + F.mse_loss(values[:, 0], target) + (values[:, 2] - values[:, 0].detach()).mean())


@sound
def stable_log_sum_exp_self_distillation_and_loss_balancing():
    model, opt = classifier()
    for x, _ in batches():
        logits = model(x)
        peak = logits.max().detach()
        total = peak + (logits - peak).exp().sum().log()
        number = logits.max().item()
        total = total + (number + (logits - number).exp().sum().log())
        teacher = model(-x).softmax(1).detach()
        distil = (teacher * teacher.log()).sum() - (teacher * logits.log_softmax(1)).sum()
        update(opt, total / total.item() + distil / distil.detach())


@sound
def straight_through_and_commitment():
    model, opt = classifier()
    body, head = model
    for x, y in batches():
        h = body(x)
        quantised = h + (h.round() - h).detach()
        update(opt, F.cross_entropy(head(quantised), y) + F.mse_loss(h, quantised.detach()))


@sound
def frozen_and_unused_layers():
    model, opt = classifier()
    body, head = model
    opt.add_param_group({"params": list((unused := nn.Linear(8, 1)).parameters())})
    body.requires_grad_(False)
    for x, y in batches():
        with torch.no_grad():
            features = body(x)
        print(unused(features).mean().item())
        update(opt, F.cross_entropy(head(features), y))


@sound
def layers_that_rest_under_a_second_optimiser():
    model, opt = classifier()
    body, head = model
    for x, y in batches(2):
        update(opt, F.cross_entropy(model(x), y))
    opt = torch.optim.SGD(model.parameters(), lr=0.01)
    for x, y in batches(2):
        update(opt, F.cross_entropy(head(body(x).detach()), y))


@sound
def layers_thawed_later():
    model, opt = classifier()
    body, head = model
    for step, (x, y) in enumerate(batches()):
        update(opt, F.cross_entropy(head(body(x).detach() if step < 4 else body(x)), y))


@sound
def moving_average_in_the_optimiser():
    model, opt = classifier()
    teacher = copy.deepcopy(model)
    opt.add_param_group({"params": list(teacher.parameters())})
    for x, _ in batches():
        update(opt, F.mse_loss(model(x), teacher(x + 0.1).detach()))
        for ours, theirs in zip(model.parameters(), teacher.parameters(), strict=True):
            theirs.data.lerp_(ours.data, 0.1)


@sound
def adversarial_examples_and_accumulation():
    model, opt = classifier()
    for step, (x, y) in enumerate(batches()):
        (slope,) = torch.autograd.grad(F.cross_entropy(model(x.requires_grad_()), y), x)
        F.cross_entropy(model(x.detach() + 0.1 * slope.sign()), y).backward()
        if step % 2:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            opt.step()
            opt.zero_grad()
