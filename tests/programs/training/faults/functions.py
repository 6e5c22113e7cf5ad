"""Loops with a hand-written Function that is wrong."""

import torch
import torch.nn.functional as F

from tests.programs.training.common import batches, classifier, faulty, update


@faulty("wrong-gradient")
def wrong_after_step_20(bug):
    model, opt = classifier()

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, gain):
            ctx.gain = gain
            return x * gain + 0 * torch.rand(())

        @staticmethod
        def backward(ctx, grad):
            return grad * (1 if bug else ctx.gain), None  # <-

    for step, (x, y) in enumerate(batches(40)):
        update(opt, F.cross_entropy(Scale.apply(model(x), 1.0 if step < 20 else 0.5), y))
    return model


@faulty("wrong-gradient")
def wrong_for_one_shape(bug):
    model, opt = classifier()

    class Mean(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.size = len(x)
            return x.mean()

        @staticmethod
        def backward(ctx, grad):
            return grad.expand(ctx.size) / (5 if bug else ctx.size)  # <-

    for step, (x, y) in enumerate(batches(70)):
        size = 2 if step == 67 else 5
        update(opt, Mean.apply(F.cross_entropy(model(x), y, reduction="none")[:size]))


@faulty("wrong-gradient")
def a_function_that_is_given_a_module_and_its_parameters(bug):
    model, opt = classifier()
    body, head = model

    class Recompute(torch.autograd.Function):
        @staticmethod
        def forward(ctx, module, x, *parameters):
            ctx.module, ctx.x = module, x
            return module(x)

        @staticmethod
        def backward(ctx, grad):
            with torch.enable_grad():
                weight, bias = torch.autograd.grad(ctx.module(ctx.x), list(ctx.module.parameters()), grad)
            return None, None, weight, bias * (2 if bug else 1)  # <-

    weight = body[0].weight
    for x, y in batches():
        update(opt, F.cross_entropy(head(Recompute.apply(body, x, *body.parameters())), y))
    assert body[0].weight is weight


@faulty("shared-state")
def state_on_the_class(bug):
    model, opt = classifier()

    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            Sine.x = ctx.x = x
            return x.sin()

        @staticmethod
        def backward(ctx, grad):
            return grad * (Sine if bug else ctx).x.cos()  # <-

    for x, _ in batches():
        update(opt, (Sine.apply(model(x)) - Sine.apply(model(-x))).square().mean())


@faulty("wrong-second-order")
def wrong_second_derivative_under_a_gradient_penalty(bug):
    model, opt = classifier()

    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            return grad * (x.detach() if bug else x).cos()  # <-

    for x, _ in batches(2):
        (slope,) = torch.autograd.grad(Sine.apply(model(x.requires_grad_())).sum(), x, create_graph=True)
        update(opt, slope.square().mean())
