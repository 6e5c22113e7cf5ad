"""Sound loops whose hooks in backward step, clear or clip."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.programs.training.common import batches, classifier, network, sound, update


@sound
def hooks_step_and_the_optimiser_of_the_loop_has_nothing_left():
    model, outer = classifier()
    for parameter in model.parameters():
        opt = torch.optim.SGD([parameter], lr=0.1)

        def hook(parameter, opt=opt):
            opt.step()
            opt.zero_grad()

        parameter.register_post_accumulate_grad_hook(hook)
    for x, y in batches():
        update(outer, F.cross_entropy(model(x), y))


@sound
def a_hook_steps_on_a_loss_of_weight_zero():
    model, opt = classifier()
    extra = nn.Parameter(torch.ones(3))
    extra_opt = torch.optim.SGD([extra], lr=0.1)

    def hook(parameter):
        extra_opt.step()
        extra_opt.zero_grad()

    extra.register_post_accumulate_grad_hook(hook)
    for x, y in batches():
        update(opt, F.cross_entropy(model(x), y) + 0 * extra.square().sum())


@sound
def a_hook_clips_and_updates_by_hand():
    model = body, head = network()
    opt = torch.optim.SGD(body.parameters(), lr=0.1)

    def hook(parameter):
        nn.utils.clip_grad_norm_(parameter, 0.01)
        parameter.data.sub_(parameter.grad)
        parameter.grad = None

    for parameter in head.parameters():
        parameter.register_post_accumulate_grad_hook(hook)
    for x, y in batches():
        update(opt, F.cross_entropy(model(x), y))
