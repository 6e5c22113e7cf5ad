"""Loops in which a NaN appears."""

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.programs.training.common import batches, classifier, faulty, network, update


@faulty("non-finite")
def nan_in_a_late_batch(bug):
    model, opt = classifier()
    for step, (x, y) in enumerate(batches()):
        if bug and step == 4:
            x[2, 1] = float("nan")  # <-
        update(opt, F.cross_entropy(model(x), y))  # <-


@faulty("non-finite")
def nan_that_a_grad_scaler_cannot_scale_away(bug):
    model, opt = classifier()
    scaler = torch.amp.GradScaler("cpu")
    for x, _ in batches(30):
        loss = (model(x) * 0 + (0 if bug else 1)).sqrt().mean()  # <-
        opt.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(opt)
        scaler.update()


@faulty("non-finite")
def nan_inside_a_checkpoint(bug):
    model, opt = classifier()
    body, head = model

    def root(h):
        return (h.relu() + (0 if bug else 1)).sqrt().sum(1, keepdim=True) * (h * 0 + (0 if bug else 1)).sqrt()  # <-

    for x, y in batches():
        update(opt, F.cross_entropy(head(checkpoint(root, body(x), use_reentrant=True)), y))


@faulty("non-finite")
def nan_after_a_reentrant_checkpoint(bug):
    model, opt = classifier()
    body, head = model
    for x, y in batches():
        logits = checkpoint(lambda h: checkpoint(head, h, use_reentrant=True), body(x), use_reentrant=True)
        spread = (logits - logits + (0 if bug else 1)).square().sum().sqrt()  # <-
        update(opt, F.cross_entropy(logits, y) + spread)


@faulty("non-finite")
def nan_between_two_reentrant_checkpoints(bug):
    model, opt = classifier()
    body, head = model
    for x, y in batches():
        h = checkpoint(body, x.requires_grad_(), use_reentrant=True)
        h = (h * 0 + (0 if bug else 1)).sqrt()  # <-
        update(opt, F.cross_entropy(checkpoint(head, h, use_reentrant=True), y))


@faulty("non-finite")
def nan_that_trips_a_validation_before_the_loss(bug):
    model, opt = classifier()
    for x, _ in batches():
        spread = (model(x) - 9 if bug else model(x).exp()).sqrt()  # <-
        update(opt, -torch.distributions.Normal(0, spread).log_prob(x[:, :3]).mean())


@faulty("non-finite")
def nan_made_by_the_optimiser(bug):
    model = network()
    opt = torch.optim.Adam(model.parameters(), eps=0 if bug else 1e-8)
    for x, _ in batches():
        opt.zero_grad()
        model(x)[:, 0].mean().backward()
        opt.step()  # <-


@faulty("non-finite")
def nan_in_gradients_that_the_script_assigns(bug):
    model, opt = classifier()
    loss = (model(torch.randn(4)) * 0 + (0 if bug else 1)).sqrt().sum()  # <-
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    for parameter, gradient in zip(model.parameters(), gradients, strict=True):
        parameter.grad = gradient
    opt.step()
