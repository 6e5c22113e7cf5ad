"""Sound loops with a hand-written Function that has side effects."""

import torch
import torch.nn.functional as F

from tests.programs.training.common import batches, classifier, sound, update


@sound
def a_function_that_writes_into_a_buffer_that_it_is_given():
    model, opt = classifier()

    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, out):
            ctx.save_for_backward(x)
            ctx.mark_dirty(out)
            return torch.sin(x, out=out)

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0].cos(), None

    for x, y in batches():
        update(opt, F.cross_entropy(Sine.apply(model(x), torch.empty(5, 3)), y))
