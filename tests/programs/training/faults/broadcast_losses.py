"""Loops whose loss compares every prediction with every target, because a column meets a row."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.programs.training.common import batches, classifier, faulty, update


@faulty("broadcast-loss")
def a_target_with_an_axis(bug):
    model, opt = classifier()
    for x, _ in batches():
        column, target = model(x)[:, :1], x.sum(1)
        loss = F.l1_loss(column.squeeze(1), target.unsqueeze(1) if bug else target)  # <-
        update(opt, loss)


@faulty("broadcast-loss")
def labels_that_are_made_a_column(bug):
    model, opt = classifier()
    for x, y in batches():
        labels = (y > 0).float().view(-1, 1) if bug else (y > 0).float()
        chance = model(x)[:, 0].sigmoid()
        update(opt, -(labels * chance.log() + (1 - labels) * (1 - chance).log()).mean())  # <-


@faulty("broadcast-loss")
def a_target_that_is_spread_out_first(bug):
    model, opt = classifier()
    for x, y in batches():
        with torch.no_grad():
            target = x[:, 0] + 0.9 * model(-x).max(1, keepdim=bug).values  # <-
        update(opt, (model(x).gather(1, y[:, None]).squeeze(1) - target).pow(2).mean())


def as_regression(criterion):
    """Make a program that gives `criterion` a row of targets, and predictions that with the bug are a column."""

    @faulty("broadcast-loss")
    def program(bug):
        model, opt = classifier()
        for x, _ in batches():
            column, target = model(x)[:, :1], x.sum(1)
            value = column if bug else column[:, 0]
            update(opt, criterion(value, target))

    return program


@as_regression
def mse_loss(value, target):
    return nn.MSELoss()(value, target)  # <-


@as_regression
def smooth_l1_loss(value, target):
    return F.smooth_l1_loss(value, target, reduction="none").mean()  # <-


@as_regression
def absolute_error(value, target):
    return (target - value).abs().sum() / 5  # <-


@as_regression
def root_mean_square(value, target):
    return torch.sqrt(torch.mean((value - target) ** 2))  # <-


@as_regression
def policy_gradient(value, target):
    return -(F.logsigmoid(value) * target).mean()  # <-


@as_regression
def cross_entropy_by_hand(value, target):
    return -(target * F.logsigmoid(value) + (1 - target) * F.logsigmoid(-value)).mean()  # <-


@as_regression
def gaussian_nll_loss(value, target):
    return F.gaussian_nll_loss(value, target, torch.ones_like(value))  # <-


@as_regression
def a_hinge(value, target):
    return F.relu(1 - target.sign() * value).mean()  # <-


@as_regression
def a_clipped_ratio(value, target):
    return -torch.min((r := (value - target).exp()), r.clamp(0.8, 1.2)).mean()  # <-
