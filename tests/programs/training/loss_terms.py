"""Loops that add a cut value to their loss. Each takes the name of the block that lies in the middle of its model."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.programs.training.common import batches, classifier, faulty, sound, update

BLOCKS = ("transformer", "straight-through", "spectral norm", "more cuts than are remembered")


def straight_through(h):
    return h + (h.round() - h).detach()


def classifier_with(block):
    """A forward function whose block makes harmless cuts of its own, and an optimiser."""
    (body, head), opt = classifier()
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)
    normed = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
    layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(12))
    opt.add_param_group({"params": [*layer.parameters(), *normed.parameters(), *layers.parameters()]})

    def quantised(h):
        h = layer(h)
        for linear in layers:
            h = linear(h)
            h = h + (h.round() - h).detach()
        return h

    middle = dict(zip(BLOCKS, (layer, straight_through, normed, quantised), strict=True))[block]
    return lambda x: head(middle(body(x))), opt


def terms(logits, y):
    return F.cross_entropy(logits, y), logits.square().mean()


@faulty("graph-cut")
def rebound(block, bug):
    forward, opt = classifier_with(block)
    for x, y in batches(4):
        logits = forward(x)
        fit, penalty = terms(logits, y)
        penalty = penalty.detach() if bug else penalty  # <-
        update(opt, fit + 0.1 * penalty)


@faulty("graph-cut")
def rebound_as_a_number(block, bug):
    forward, opt = classifier_with(block)
    for x, y in batches(4):
        logits = forward(x)
        fit, penalty = terms(logits, y)
        penalty = penalty.item() if bug else penalty  # <-
        update(opt, fit + penalty)


@faulty("graph-cut")
def a_scaled_number_then_logging(block, bug):
    forward, opt = classifier_with(block)
    for x, y in batches(4):
        logits = forward(x)
        fit, penalty = terms(logits, y)
        penalty = penalty.item() if bug else penalty  # <-
        _logged = fit.item()
        update(opt, fit + 0.1 * penalty)


@faulty("graph-cut")
def in_place(block, bug):
    forward, opt = classifier_with(block)
    for x, y in batches(4):
        logits = forward(x)
        fit, penalty = terms(logits, y)
        penalty = penalty.detach_() if bug else penalty  # <-
        update(opt, penalty + fit)


@faulty("graph-cut")
def with_a_detached_target_of_its_own(block, bug):
    forward, opt = classifier_with(block)
    for x, y in batches(4):
        logits = forward(x)
        fit, _ = terms(logits, y)
        penalty = F.mse_loss(logits, forward(-x).detach())
        penalty = penalty.detach() if bug else penalty  # <-
        update(opt, fit + penalty)


@faulty("graph-cut")
def with_a_weight_that_both_sides_share(block, bug):
    forward, opt = classifier_with(block)
    for x, y in batches(4):
        logits = forward(x)
        fit, penalty = terms(logits, y)
        penalty = penalty.detach() if bug else penalty  # <-
        weight = 1 / fit.detach()
        update(opt, weight * fit + weight * penalty)


@faulty("graph-cut")
def before_later_cuts_and_reshaped(block, bug):
    forward, opt = classifier_with(block)
    for x, y in batches(4):
        logits = forward(x)
        fit, penalty = terms(logits, y)
        penalty = penalty.detach() if bug else penalty  # <-
        fit = fit + F.cross_entropy(forward(-x), y)
        update(opt, (fit + penalty).clone().reshape(1).mean())


@sound
def a_shift_that_is_older_than_the_other_cuts(block):
    forward, opt = classifier_with(block)
    for x, y in batches(4):
        logits = forward(x)
        terms(logits, y)
        peak = logits.max().detach()
        update(opt, peak + (logits - peak + forward(-x)).exp().sum().log())


@sound
def the_entropy_of_a_teacher(block):
    forward, opt = classifier_with(block)
    for x, y in batches(4):
        logits = forward(x)
        terms(logits, y)
        with torch.no_grad():
            teacher = forward(-x).softmax(1)
        update(opt, (teacher * teacher.log()).sum() - (teacher * forward(x).log_softmax(1)).sum())


@sound
def a_value_that_is_also_added_whole(block):
    forward, opt = classifier_with(block)
    for x, y in batches(4):
        logits = forward(x)
        fit, _ = terms(logits, y)
        penalty = F.mse_loss(logits, forward(-x).detach())
        update(opt, fit - penalty.detach() + penalty)


@sound
def a_running_baseline(block):
    forward, opt = classifier_with(block)
    baseline = 0.0
    for x, y in batches(4):
        logits = forward(x)
        fit, _ = terms(logits, y)
        update(opt, fit - baseline)
        baseline = fit.detach()
