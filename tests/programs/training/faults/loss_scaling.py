"""Loops that scale their loss. Each overflows in its first steps, and with the bug has a NaN that no scale mends."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.programs.training.common import batches, classifier, faulty, network, update

STEPS = 36  # enough for the scale to fall from START to where a NaN is no overflow
START = 2.0**20


def loss_in_half(model, x, y, bug):
    with torch.autocast("cpu", torch.float16):
        logits = model(x)
    return F.cross_entropy(logits.float(), y) + (logits.float() * 0 + (0 if bug else 1)).sqrt().mean()  # <-


def train(bug, backward, make_scaler=torch.amp.GradScaler, **options):
    model = network()
    opt, scaler = torch.optim.SGD(model.parameters(), lr=0.01, **options), make_scaler("cpu", init_scale=START)
    for x, y in batches(STEPS):
        opt.zero_grad()
        backward(scaler, model, loss_in_half(model, x, y, bug))
        scaler.unscale_(opt)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(opt)
        scaler.update()
    assert scaler.get_scale() < START


def plain(scaler, model, loss):
    scaler.scale(loss).backward()


@faulty("non-finite")
def a_subclass_with_its_own_methods(bug):
    class Scaler(torch.amp.GradScaler):
        def scale(self, outputs):
            if self._scale is None:
                self._lazy_init_scale_growth_tracker(outputs.device)
            return outputs * self._scale

    train(bug, plain, Scaler)


@faulty("non-finite")
def a_fused_optimiser(bug):
    train(bug, plain, fused=True)


@faulty("non-finite")
def two_losses_that_are_scaled_at_once(bug, container=list):
    def backward(scaler, model, loss):
        for scaled in scaler.scale(container([loss / 3, loss / 2])):
            scaled.backward(retain_graph=True)

    train(bug, backward)


@faulty("non-finite")
def an_iterator_of_losses(bug):
    two_losses_that_are_scaled_at_once(bug, iter)


@faulty("non-finite")
def a_scaled_upstream_gradient(bug):
    train(bug, lambda scaler, model, loss: loss.backward(scaler.scale(torch.ones(()))))


@faulty("non-finite")
def a_pass_that_carries_on_from_a_scaled_one(bug):
    def backward(scaler, model, loss):
        stage = loss.detach().requires_grad_()
        scaler.scale(stage).backward()
        loss.backward(stage.grad)

    train(bug, backward)


@faulty("non-finite")
def a_gradient_penalty(bug):
    def backward(scaler, model, loss):
        scaled = torch.autograd.grad(scaler.scale(loss), list(model.parameters()), create_graph=True)
        penalty = sum((grad / scaler.get_scale()).square().sum() for grad in scaled)
        scaler.scale(loss + penalty).backward()

    train(bug, backward)


@faulty("non-finite")
def a_scale_that_the_script_keeps(bug, backward=lambda loss, scale: (loss * scale).backward()):
    (model, opt), scale = classifier(), START
    for x, y in batches(STEPS):
        opt.zero_grad()
        backward(loss_in_half(model, x, y, bug), scale)
        if all(p.grad.isfinite().all() for p in model.parameters()):
            torch._foreach_div_([p.grad for p in model.parameters()], scale)
            opt.step()
        else:
            scale /= 2


@faulty("non-finite")
def a_scale_given_as_the_upstream_gradient(bug):
    a_scale_that_the_script_keeps(bug, lambda loss, scale: loss.backward(torch.tensor(scale)))


@faulty("non-finite")
def a_scale_that_fills_the_upstream_gradient(bug):
    def backward(loss, scale):
        torch.autograd.backward([loss.expand(2)], [torch.full((2,), scale / 2)])

    a_scale_that_the_script_keeps(bug, backward)


@faulty("non-finite")
def an_upstream_gradient_that_never_falls(bug):
    model, opt = classifier()
    for step, (x, y) in enumerate(batches()):
        opt.zero_grad()
        loss_in_half(model, x, y, bug and step == 2).backward(torch.tensor(200.0))
        if model[1].bias.grad.isfinite().all():
            opt.step()


@faulty("non-finite")
def a_heavy_weight_that_is_no_scale(bug, is_guarded=False):
    model, opt = classifier()
    for step, (x, y) in enumerate(batches()):
        opt.zero_grad()
        (loss_in_half(model, x, y, bug and step == 2) * 200).backward()
        if not is_guarded or model[1].bias.grad.isfinite().all():
            nn.utils.clip_grad_value_(model.parameters(), 1)
            opt.step()


@faulty("non-finite")
def a_heavy_weight_and_a_skipped_step(bug):
    a_heavy_weight_that_is_no_scale(bug, is_guarded=True)


@faulty("non-finite")
def a_step_that_goes_round_the_scaler(bug):
    (model, opt), scaler = classifier(), torch.amp.GradScaler("cpu", init_scale=START)
    for x, y in batches(12):
        opt.zero_grad()
        scaler.scale(loss_in_half(model, x, y, False)).backward()
        scaler.unscale_(opt)
        opt.step() if bug else scaler.step(opt)  # <-
        scaler.update()


@faulty("non-finite")
def one_nan_in_a_second_loss(bug):
    (model, opt), scaler = classifier(), torch.amp.GradScaler("cpu", init_scale=START)
    for step, (x, y) in enumerate(batches(12)):
        opt.zero_grad()
        scaler.scale(loss_in_half(model, x, y, False)).backward()
        scaler.scale((model(x).exp() - (9 if bug and step == 0 else 0)).log().mean()).backward()  # <-
        scaler.step(opt)
        scaler.update()


@faulty("non-finite")
def a_nan_in_a_network_beside_the_scaled_one(bug):
    (model, opt), (other, other_opt) = classifier(), classifier()
    scaler = torch.amp.GradScaler("cpu", init_scale=START)
    for x, y in batches(12):
        opt.zero_grad()
        scaler.scale(loss_in_half(model, x, y, False)).backward()
        update(other_opt, (other(x) * 0 + (0 if bug else 1)).sqrt().sum())  # <-
        scaler.step(opt)
        scaler.update()


@faulty("non-finite")
def a_falling_weight_in_float32(bug):
    model, opt = classifier()
    for step, (x, _) in enumerate(batches()):
        opt.zero_grad()
        ((model(x) * 0 + (0 if bug and step == 0 else 1)).sqrt().sum() * 2.0 ** (10 - step)).backward()  # <-
        if model[1].bias.grad.isfinite().all():
            opt.step()


@faulty("misplaced-clip")
def a_clip_after_two_scaled_passes(bug):
    (model, opt), scaler = classifier(), torch.amp.GradScaler("cpu")
    for x, y in batches():
        opt.zero_grad()
        for scaled in scaler.scale([F.cross_entropy(model(x), y), model(x).square().mean()]):
            scaled.backward()
        if not bug:
            scaler.unscale_(opt)
        nn.utils.clip_grad_norm_(model.parameters(), 1)  # <-
        scaler.step(opt)
        scaler.update()


@faulty("wrong-gradient")
def a_step_on_scaled_gradients(bug, optimiser=torch.optim.SGD):
    model, scaler = network(), torch.amp.GradScaler("cpu", init_scale=16.0)
    opt = optimiser(model.parameters(), lr=0.01)
    for x, y in batches():
        opt.zero_grad()
        scaler.scale(loss_in_half(model, x, y, False)).backward()
        if bug:
            opt.step()  # <-
        else:
            scaler.step(opt)
            scaler.update()


@faulty("wrong-gradient")
def a_second_optimiser_that_goes_round_the_scaler(bug):
    model, scaler = network(), torch.amp.GradScaler("cpu", init_scale=16.0)
    first, second = (torch.optim.SGD(part.parameters(), lr=0.01) for part in model)
    for x, y in batches():
        model.zero_grad()
        scaler.scale(F.cross_entropy(model(x), y)).backward()
        scaler.step(first)
        if not bug:
            scaler.unscale_(second)
        second.step()  # <-
        scaler.update()


@faulty("wrong-gradient")
def clipped_at_a_scaled_limit_and_never_unscaled(bug):
    (model, opt), scaler = classifier(), torch.amp.GradScaler("cpu", init_scale=256.0)
    for x, y in batches():
        opt.zero_grad()
        scaler.scale(F.cross_entropy(model(x), y)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1 * scaler.get_scale())
        if not bug:
            for parameter in model.parameters():
                parameter.grad /= scaler.get_scale()
        opt.step()  # <-


def adam_on_scaled_gradients(bug):
    a_step_on_scaled_gradients(bug, torch.optim.Adam)


def a_hook_that_steps_on_scaled_gradients(bug):
    (model, opt), scaler = classifier(), torch.amp.GradScaler("cpu", init_scale=16.0)

    def hook(parameter):
        if not bug:
            parameter.grad /= scaler.get_scale()
        opt.step()  # <-
        opt.zero_grad()

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(hook)
    for x, y in batches():
        scaler.scale(F.cross_entropy(model(x), y)).backward()
