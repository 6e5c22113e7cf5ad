"""Loops in which a parameter only ever gets a gradient of zero."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.programs.training.common import batches, classifier, faulty, update


@faulty("zero-gradient")
def one_class(bug):
    model, opt = classifier()
    for x, y in batches():
        logits = model(x)
        update(opt, F.cross_entropy(logits[:, :1] if bug else logits, 0 * y))  # <-


@faulty("zero-gradient")
def round_inside_a_reentrant_checkpoint(bug):
    model, opt = classifier()
    body, head = model

    def block(x):
        return body(x).round() if bug else body(x)  # <-

    for x, y in batches():
        update(opt, F.cross_entropy(head(checkpoint(block, x.requires_grad_(), use_reentrant=True)), y))


@faulty("zero-gradient")
def a_parameter_outside_its_clamp(bug):
    model, opt = classifier()
    opt.add_param_group({"params": [gain := nn.Parameter(torch.full((3,), 5.0 if bug else 1.0))]})
    for x, y in batches():
        update(opt, F.cross_entropy(model(x) * gain.clamp(max=2), y))  # <-


@faulty("zero-gradient")
def both_factors_start_at_zero(bug):
    model, opt = classifier()
    down, up = nn.Parameter(torch.randn(4, 2) * (not bug)), nn.Parameter(torch.zeros(2, 3))
    opt.add_param_group({"params": [down, up]})
    for x, y in batches():
        update(opt, F.cross_entropy(model(x) + x @ down @ up, y))  # <-


def as_gate(flat):
    """Make a program that gates the logits by a side layer's scores: through `flat` with the bug, else a sigmoid."""

    @faulty("zero-gradient")
    def program(bug):
        model, opt = classifier()
        side = nn.Linear(4, 3)
        opt.add_param_group({"params": list(side.parameters())})
        for x, y in batches():
            scores = side(x)
            gate = flat(scores, x) if bug else scores.sigmoid()
            update(opt, F.cross_entropy(model(x) * gate, y))

    return program


@as_gate
def rounding(scores, x):
    return (4 * scores).round()  # <-


@as_gate
def sign(scores, x):
    return scores.sign()  # <-


@as_gate
def floor_division(scores, x):
    return scores.div(0.1, rounding_mode="floor")  # <-


@as_gate
def a_threshold(scores, x):
    return (scores.sigmoid() > 0.5).float()  # <-


@as_gate
def a_draw(scores, x):
    return torch.bernoulli(scores.sigmoid())  # <-


@as_gate
def where_of_constants(scores, x):
    return torch.where(scores > 0, 1.0, 0.5)  # <-


@as_gate
def argmax(scores, x):
    return F.one_hot(scores.argmax(1), 3)  # <-


@as_gate
def top_k_indices(scores, x):
    return torch.zeros(5, 3).scatter(1, scores.topk(2).indices, 1.0)  # <-


@as_gate
def a_cast_to_integers(scores, x):
    return (4 * scores).long()  # <-


@as_gate
def softmax_over_one(scores, x):
    return scores[:, None].softmax(1)[:, 0]  # <-


@as_gate
def a_layer_norm_over_one(scores, x):
    return F.layer_norm(scores[:, :1], (1,), torch.tensor([0.7]), torch.ones(1))  # <-


@as_gate
def attention_over_one_key(scores, x):
    return F.scaled_dot_product_attention(*[scores[:, None]] * 2, x[:, None, :3])[:, 0]  # <-
