"""A penalty that is cut from the graph outside any function."""

import torch.nn.functional as F

from tests.programs.training.common import batches, classifier, update

model, opt = classifier()
for x, y in batches():
    logits = model(x)
    penalty = logits.square().mean().item()  # <-
    update(opt, F.cross_entropy(logits, y) + penalty)
