"""A sound Function with side effects on the script's globals, which the checks must not repeat."""

import torch
import torch.nn.functional as F

from tests.programs.training.common import batches, classifier, update

calls, shapes = 0, []


class Double(torch.autograd.Function):
    backwards = 0

    @staticmethod
    def forward(ctx, x):
        global calls
        calls += 1
        shapes.append(x.shape)
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        Double.backwards += 1
        return 2 * grad


model, opt = classifier()
for x, y in batches():
    update(opt, F.cross_entropy(Double.apply(model(x)), y))
assert calls == len(shapes) == Double.backwards == 6
