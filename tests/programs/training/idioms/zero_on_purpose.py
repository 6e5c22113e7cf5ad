"""Sound loops in which gradients are zero for a while, or on purpose."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.programs.training.common import batches, classifier, sound, update


@sound
def zeros_that_pass_or_are_meant():
    model, opt = classifier()
    late, unused, gate = nn.Linear(4, 3), nn.Linear(4, 3), nn.Parameter(torch.zeros(()))
    nn.init.zeros_(unused.weight)
    nn.init.zeros_(unused.bias)
    opt.add_param_group({"params": [*late.parameters(), *unused.parameters(), gate]})
    for step, (x, y) in enumerate(batches(50)):
        extra = late(x)
        extra = extra * (step > 40) + extra.round()
        update(opt, F.cross_entropy(model(x) + extra + 0 * gate * unused(x)[:, :1].exp() + 0 * unused(x), y))


@sound
def pseudo_labels_and_a_router_with_weights():
    model, opt = classifier()
    opt.add_param_group({"params": list((router := nn.Linear(4, 3)).parameters())})
    for x, _ in batches():
        weights, chosen = router(x).softmax(1).topk(2)
        logits = model(x)
        update(opt, F.cross_entropy(logits, logits.argmax(1)) + (logits.gather(1, chosen) * weights).square().mean())


@sound
def a_fourth_derivative_with_biases_that_start_at_zero():
    model, opt = classifier()
    for bias in (model[0][0].bias, model[1].bias):
        nn.init.zeros_(bias)
    for x, _ in batches(4):
        derivative = model(x.requires_grad_())
        edge = derivative[0].square().sum() * 0
        for _ in range(4):
            (derivative,) = torch.autograd.grad(derivative.sum(), x, create_graph=True)
        update(opt, (derivative - 1).square().mean() + edge)
