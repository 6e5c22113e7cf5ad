"""Loops in which some of the loss, or of the model, is cut from the graph."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.programs.training.common import batches, classifier, faulty, update


@faulty("graph-cut")
def encoder_detached(bug):
    model, opt = classifier()
    body, head = model
    for x, y in batches():
        features = body(x).detach() if bug else body(x)  # <-
        update(opt, F.cross_entropy(head(features), y))


@faulty("graph-cut")
def encoder_through_numpy(bug):
    model, opt = classifier()
    body, head = model

    def flip(h):
        array = h.detach().cpu().numpy()  # <-
        return torch.from_numpy(np.flip(array, 1).copy())

    for x, y in batches():
        update(opt, F.cross_entropy(head(flip(body(x)) if bug else body(x).flip(1)), y))


@faulty("graph-cut")
def loss_wrapped_in_a_new_leaf(bug):
    model, opt = classifier()
    for x, y in batches():
        loss = F.cross_entropy(model(x), y)
        update(opt, torch.tensor(loss.item(), requires_grad=True) if bug else loss)  # <-


@faulty("graph-cut")
def loss_of_an_argmax(bug):
    model, opt = classifier()
    for x, y in batches():
        guess = model(x).argmax(1) if bug else model(x)[:, 0]  # <-
        update(opt, F.mse_loss(guess.float(), y.float()))


@faulty("graph-cut")
def penalty_as_a_number(bug):
    model, opt = classifier()
    for x, y in batches():
        penalty = 0
        for p in model.parameters():
            penalty += p.square().sum().item() if bug else p.square().sum()  # <-
        update(opt, F.cross_entropy(model(x), y) + 0.01 * penalty)


@faulty("graph-cut")
def penalty_on_data(bug):
    model, opt = classifier()
    for x, y in batches():
        penalty = sum((p.data if bug else p).abs().sum() for p in model.parameters())  # <-
        loss = F.cross_entropy(model(x), y)
        loss += 0.01 * penalty
        update(opt, loss / 2)


@faulty("graph-cut")
def terms_stacked(bug):
    model, opt = classifier()
    for x, y in batches():
        logits = model(x)
        spread = logits.var().detach() if bug else logits.var()  # <-
        update(opt, torch.stack([F.cross_entropy(logits, y), spread]).sum())


@faulty("graph-cut")
def gradient_penalty_without_create_graph(bug):
    model, opt = classifier()
    for x, _ in batches():
        score = model(x.requires_grad_()).mean()
        (slope,) = torch.autograd.grad(score, x, retain_graph=True, create_graph=not bug)  # <-
        update(opt, score + (slope.norm(dim=1) - 1).square().mean())


@faulty("graph-cut")
def encoder_detached_after_a_straight_through_estimator(bug):
    model, opt = classifier()
    body, head = model
    for x, y in batches():
        h = body(x)
        h = h + (h.round() - h).detach()
        features = h.detach() if bug else h  # <-
        update(opt, F.cross_entropy(head(features), y))


@faulty("graph-cut")
def reentrant_checkpoint_of_plain_data(bug):
    model, opt = classifier()
    body, head = model
    for x, y in batches():
        update(opt, F.cross_entropy(head(checkpoint(body, x, use_reentrant=bug)), y))  # <-


@faulty("graph-cut")
def a_branch_under_no_grad_after_layers_that_learn(bug):
    model, opt = classifier()
    body, head = model
    opt.add_param_group({"params": list((branch := nn.Linear(8, 8)).parameters())})
    for x, y in batches():
        features = body(x)
        with torch.set_grad_enabled(not bug):  # <-
            change = branch(features)
        update(opt, F.cross_entropy(head(features * change), y))
