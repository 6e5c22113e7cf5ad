"""Loops whose optimisers step from hooks in backward, or have step hooks of their own."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.checkpoint import checkpoint

from tests.programs.training.common import batches, classifier, faulty, network, update


def step_in_backward(model, clear, period=1):
    """Give each parameter an optimiser, which steps at every `period`th gradient and is then passed to `clear`."""
    for parameter in model.parameters():
        opt, seen = torch.optim.SGD([parameter], lr=0.1), []

        def hook(parameter, opt=opt, seen=seen):
            seen.append(None)
            if len(seen) % period == 0:
                opt.step()
                clear(opt, parameter)

        parameter.register_post_accumulate_grad_hook(hook)


def keep(opt, parameter):
    pass


def set_to_none(opt, parameter):
    parameter.grad = None


@faulty("stale-gradient")
def never_cleared(bug, clear=lambda opt, parameter: opt.zero_grad(), period=1):
    model = network()
    step_in_backward(model, keep if bug else clear, period)
    for x, y in batches(8):
        F.cross_entropy(model(x), y).backward()  # <-


@faulty("stale-gradient")
def never_set_to_none_after_accumulating(bug):
    never_cleared(bug, set_to_none, period=2)


@faulty("stale-gradient")
def never_decayed(bug):
    never_cleared(bug, lambda opt, parameter: parameter.grad.mul_(0.5))


@faulty("stale-gradient")
def never_cleared_after_the_pass(bug):
    model = network()
    step_in_backward(model, keep)
    for x, y in batches():
        F.cross_entropy(model(x), y).backward()  # <-
        if not bug:
            model.zero_grad()


@faulty("stale-gradient")
def never_zeroed_with_two_steps_in_each_pass(bug):
    model = network()
    step_in_backward(model, keep if bug else lambda opt, parameter: parameter.grad.zero_())
    for x, _ in batches():
        first, second = (checkpoint(model[0][0], part.requires_grad_(), use_reentrant=True) for part in (x, -x))
        # The loss is small, since the second checkpoint runs again on weights that have had a step.
        (1e-3 * (first + 2 * second).square().mean()).backward()  # <-


@faulty("graph-cut")
def a_layer_whose_hook_never_runs(bug):
    model = body, head = network()
    step_in_backward(model, set_to_none)
    for x, y in batches():
        hidden = body(x).detach() if bug else body(x)  # <-
        F.cross_entropy(head(hidden), y).backward()


@faulty("non-finite")
def a_nan_that_a_hook_steps_on_and_clears(bug):
    model = network()
    step_in_backward(model, set_to_none)
    (model(torch.randn(4)) * 0 + (0 if bug else 1)).sqrt().sum().backward()  # <-


@faulty("misplaced-clip")
def a_clip_after_the_pass_that_steps(bug):
    model = network()
    for parameter in model.parameters():
        parameter.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    step_in_backward(model, set_to_none)
    for x, y in batches():
        F.cross_entropy(model(x), y).backward()
        if bug:
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)  # <-


@faulty("misplaced-clip")
def a_clip_in_a_post_hook(bug, clip=nn.utils.clip_grad_norm_, before=None):
    model, opt = classifier()

    def hook(*args):
        clip(model.parameters(), 0.01)  # <-

    with (opt.register_step_post_hook if bug else before or opt.register_step_pre_hook)(hook):
        for x, y in batches():
            update(opt, F.cross_entropy(model(x), y))


@faulty("misplaced-clip")
def a_clip_by_value_in_a_post_hook_and_not_a_global_pre_hook(bug):
    a_clip_in_a_post_hook(bug, nn.utils.clip_grad_value_, register_optimizer_step_pre_hook)


@faulty("discarded-gradient")
def cleared_in_a_pre_hook(bug):
    model, opt = classifier()
    register = opt.register_step_pre_hook if bug else opt.register_step_post_hook
    register(lambda opt, *args: opt.zero_grad())  # <-
    for x, y in batches():
        F.cross_entropy(model(x), y).backward()
        opt.step()


@faulty("stale-gradient")
def a_step_from_the_hook_of_another_optimiser(bug):
    model = body, head = network()
    first, second = (torch.optim.SGD(part.parameters(), lr=0.1) for part in (body, head))
    first.register_step_post_hook(lambda *args: second.step())
    for x, y in batches():
        (first if bug else model).zero_grad()
        F.cross_entropy(model(x), y).backward()  # <-
        first.step()


def train_with_hooks(hook, register=torch.Tensor.register_post_accumulate_grad_hook, count=4):
    """Give each parameter an optimiser, and call `hook(opt, parameter)` in each backward pass."""
    model = network()
    for parameter in model.parameters():
        opt = torch.optim.SGD([parameter], lr=0.1)
        register(parameter, lambda _, opt=opt, parameter=parameter: hook(opt, parameter))
    for x, y in batches(count):
        F.cross_entropy(model(x), y).backward()


@faulty("discarded-gradient")
def cleared_before_the_step_in_a_hook(bug, set_to_none=True, **options):
    def hook(opt, parameter):
        if bug:
            opt.zero_grad(set_to_none)  # <-
        opt.step()
        opt.zero_grad(set_to_none)

    train_with_hooks(hook, **options)


@faulty("discarded-gradient")
def zeroed_before_the_step_in_a_hook(bug):
    cleared_before_the_step_in_a_hook(bug, set_to_none=False)


@faulty("discarded-gradient")
def cleared_in_a_hook_that_steps_on_the_last_pass(bug):
    cleared_before_the_step_in_a_hook(bug, register=torch.Tensor.register_hook)


@faulty("discarded-gradient")
def the_biases_are_set_to_none_before_the_step_in_a_hook(bug):
    def hook(opt, parameter):
        if bug and parameter.dim() == 1:
            parameter.grad = None
        opt.step()  # <-
        opt.zero_grad()

    train_with_hooks(hook)


@faulty("discarded-gradient")
def cleared_in_a_hook_before_a_step_after_the_pass(bug):
    model, opt = classifier()

    def hook(parameter):
        if bug:
            opt.zero_grad()  # <-

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(hook)
    for x, y in batches():
        update(opt, F.cross_entropy(model(x), y))


@faulty("misplaced-clip")
def a_clip_after_the_step_in_a_hook(bug, clip="clip_grad_norm_", is_cleared_first=False):
    def hook(opt, parameter):
        if bug:
            opt.step()
        if bug and is_cleared_first:
            opt.zero_grad()
        getattr(nn.utils, clip)(parameter, 0.01)  # <-
        if not bug:
            opt.step()
        parameter.grad = None

    train_with_hooks(hook)


@faulty("misplaced-clip")
def a_clip_by_value_after_the_step_in_a_hook(bug):
    a_clip_after_the_step_in_a_hook(bug, "clip_grad_value_")


@faulty("misplaced-clip")
def a_clip_after_zero_grad_in_a_hook(bug):
    a_clip_after_the_step_in_a_hook(bug, is_cleared_first=True)


@faulty("misplaced-clip")
def a_clip_in_a_hook_that_runs_before_the_gradient_is_stored(bug):
    model, opt = classifier()

    def clip(parameter):
        nn.utils.clip_grad_norm_(parameter, 0.01)  # <-

    for parameter in model.parameters():
        register = parameter.register_hook if bug else parameter.register_post_accumulate_grad_hook
        register(lambda _, parameter=parameter: clip(parameter))
    for x, y in batches():
        update(opt, F.cross_entropy(model(x), y))
