"""Loops that give a loss probabilities where it takes logits, or the like."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.programs.training.common import batches, classifier, faulty, update


def as_loss(criterion):
    """Make a program that trains on `criterion` with the bug, and on a plain cross entropy without it."""

    @faulty("loss-input")
    def program(bug):
        model, opt = classifier()
        for x, y in batches():
            logits = model(x)
            update(opt, criterion(logits, x, y) if bug else F.cross_entropy(logits, y))

    return program


@as_loss
def softmax_into_cross_entropy(logits, x, y):
    return nn.CrossEntropyLoss()(nn.Softmax(1)(logits).view(-1, 3), y)  # <-


@as_loss
def sigmoid_into_a_loss_of_logits(logits, x, y):
    return F.binary_cross_entropy_with_logits(logits.sigmoid()[:, 0], 0.5 * y)  # <-


@as_loss
def the_mean_of_an_ensemble(logits, x, y):
    return F.cross_entropy(torch.stack([logits, -logits]).softmax(2).mean(0), y)  # <-


@as_loss
def a_weighted_sum_of_probabilities(logits, x, y):
    return F.cross_entropy(0.7 * logits.softmax(1) + 0.3 * (-logits).softmax(1), y)  # <-


@as_loss
def scaled_logits_into_nll_loss(logits, x, y):
    return F.nll_loss(logits / 2 + x[:, :3], y)  # <-


@as_loss
def logits_into_nll_loss(logits, x, y):
    return F.nll_loss(logits, y)  # <-


@faulty("loss-input")
def logits_of_sequences_into_nll_loss(bug):
    model, opt = classifier()
    for x, y in batches():
        logits = model(x)
        update(opt, F.nll_loss(model(x[None]).flatten(0, 1), y) if bug else F.cross_entropy(logits, y))  # <-


@as_loss
def probabilities_into_nll_loss(logits, x, y):
    return F.nll_loss(logits.softmax(1), y)  # <-


@as_loss
def log_softmax_over_the_batch(logits, x, y):
    return F.nll_loss(logits.log_softmax(0), y)  # <-


@as_loss
def probabilities_as_the_logits_of_a_distribution(logits, x, y):
    return -torch.distributions.Categorical(logits=logits.softmax(1)).log_prob(y).mean()  # <-


@as_loss
def probabilities_that_are_resized(logits, x, y):
    return F.cross_entropy(F.interpolate(logits.softmax(1)[..., None, None], 2), y[:, None, None].expand(5, 2, 2))  # <-


@as_loss
def logits_into_ctc_loss(logits, x, y):
    return F.ctc_loss(logits[:, None], torch.tensor([[1, 2]]), (5,), (2,))  # <-


@as_loss
def probabilities_into_kl_div(logits, x, y):
    return F.kl_div(logits.softmax(1), x[:, :3].softmax(1), reduction="sum")  # <-
