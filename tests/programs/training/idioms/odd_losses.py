"""Sound loops whose losses broadcast, or take unusual inputs, on purpose."""

import torch
import torch.nn.functional as F

from tests.programs.training.common import batches, classifier, sound, update


@sound
def pairs_on_purpose():
    model, opt = classifier()
    for x, y in batches():
        column, target = model(x)[:, :1], x.sum(1)
        row, lifted = column[:, 0], target[:, None]
        nearest = (column - target).square().min(1).values.mean()
        kernel = (-((column - target) ** 2)).exp().mean()
        masked = ((column - target).square() * (y[:, None] == y)).mean()
        explicit = (row.unsqueeze(1) - target).square().mean() + (row - lifted).square().mean()
        hinge = (1 - (column - target)).clamp(min=0).mean() + F.softplus(column - target).mean()
        print((column - target).square().mean())
        update(opt, nearest + kernel + masked + explicit + hinge)


@sound
def losses_that_are_given_what_they_take():
    model, opt = classifier()
    for x, y in batches():
        logits = model(x)
        logs = logits.log_softmax(1)
        focal = F.nll_loss((1 - logs.exp()) ** 2 * logs, y) + F.cross_entropy(logs, y)
        written_out = F.nll_loss(logits, y) + logits.logsumexp(1).mean()
        picked = F.nll_loss(logits.softmax(1), y, reduction="none").neg().log().mean()
        mixture = F.nll_loss((logits.softmax(1) + model(-x).softmax(1)).log(), y)
        soft = F.cross_entropy(logits, model(-x).softmax(1)) + F.cross_entropy(logits.sigmoid() * 30, y)
        soft = soft - torch.distributions.Categorical(logits=logs).entropy().mean()
        print(F.cross_entropy(logits.softmax(1), y))
        update(opt, focal + written_out - picked + mixture + soft)
