"""Sound loops in which a tensor gets gradients and is left out of the optimiser on purpose."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from tests.programs.training.common import batches, classifier, network, sound, update


@sound
def a_loss_network_built_late_and_one_hidden_in_a_list():
    model, opt = classifier()
    features = nn.Sequential(nn.Linear(3, 6), nn.ReLU())
    model.judges = [nn.Linear(3, 1).eval()]
    for x, _ in batches():
        out = model(x)
        update(opt, F.mse_loss(features(out), features(x[:, :3])) + model.judges[0](out).mean())


@sound
def a_teacher_and_a_target_network_that_are_not_detached():
    model, opt = classifier()
    both = nn.ModuleDict({"student": model, "teacher": copy.deepcopy(model)})
    target = copy.deepcopy(model)
    for x, _ in batches(8):
        update(opt, F.mse_loss(model(x), both.teacher(-x)) + F.mse_loss(model(x), target(x + 1)))
        for ours, theirs in zip(model.parameters(), both.teacher.parameters(), strict=True):
            print(theirs.grad.square().sum())
            theirs.data.mul_(0.9).add_(0.1 * ours.data)


@sound
def a_multiplier_that_is_stepped_by_hand():
    model, opt = classifier()
    head = model[1]
    multiplier = nn.Parameter(torch.ones(()))
    for step, (x, y) in enumerate(batches(12)):
        update(opt, F.cross_entropy(model(x), y) + multiplier * head.weight.norm())
        if step % 6 == 5:
            multiplier.data += 0.01 * multiplier.grad
            multiplier.grad = None


@sound
def collocation_points():
    model, opt = classifier()
    model.register_buffer("points", torch.rand(5, 4, requires_grad=True))
    time = torch.zeros(1, requires_grad=True)
    for _ in range(6):
        slopes = torch.autograd.grad(model(model.points + time).sum(), (model.points, time), create_graph=True)
        update(opt, 0.01 * sum(slope.square().mean() for slope in slopes))


@sound
def one_batch_that_requires_grad():
    model, opt = classifier()
    x, y = next(batches())
    x.requires_grad_()
    for _ in range(6):
        update(opt, F.cross_entropy(model(x), y))


@sound
def an_image_that_is_optimised_through_a_network():
    model = network()
    opt = torch.optim.Adam([image := torch.randn(5, 4, requires_grad=True)])
    for _ in range(6):
        update(opt, model(image).square().mean())


@sound
def master_weights():
    model = network()
    masters = [p.detach().clone().requires_grad_() for p in model.parameters()]
    opt = torch.optim.SGD(masters, lr=0.1)
    for x, y in batches():
        model.zero_grad()
        F.cross_entropy(model(x), y).backward()
        for master, p in zip(masters, model.parameters(), strict=True):
            master.grad = p.grad.clone()
        nn.utils.clip_grad_norm_(masters, 0.1)
        opt.step()
        for master, p in zip(masters, model.parameters(), strict=True):
            p.data.copy_(master.data)


@sound
def first_order_meta_learning_on_copies():
    model, opt = classifier()
    for x, y in batches():
        learner = copy.deepcopy(model)
        inner = torch.optim.SGD(learner.parameters(), lr=0.1)
        F.cross_entropy(learner(x), y).backward()
        inner.step()
        inner.zero_grad()
        F.cross_entropy(learner(-x), y).backward()
        scout = copy.deepcopy(model)
        F.cross_entropy(scout(x), y).backward()
        for ours, first, second in zip(model.parameters(), learner.parameters(), scout.parameters(), strict=True):
            ours.grad = first.grad + second.grad
        opt.step()


@sound
def a_backbone_frozen_for_an_attack_and_put_back():
    model = network()
    head = model[1]
    opt = torch.optim.SGD(head.parameters(), lr=0.1)
    for x, y in batches():
        model.requires_grad_(False)
        F.cross_entropy(model(x.requires_grad_()), y).backward()
        model.requires_grad_(True)
        update(opt, F.cross_entropy(model(x.detach() + 0.1 * x.grad.sign()), y))


@sound
def a_head_alone_with_no_bias_for_its_second_group():
    model = network()
    head = model[1]
    head.bias = None
    opt = torch.optim.AdamW([{"params": [head.weight]}, {"params": [], "weight_decay": 0}])
    for x, y in batches():
        update(opt, F.cross_entropy(model(x), y))
