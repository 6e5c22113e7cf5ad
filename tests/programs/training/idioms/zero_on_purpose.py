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
