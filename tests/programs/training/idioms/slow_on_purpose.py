"""Sound loops with terms that rest, cuts that are meant, and gradients that are very large or very small."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Bernoulli, Normal
from torch.utils.checkpoint import checkpoint

from tests.programs.training.common import batches, classifier, network, sound, update


@sound
def a_hinge_at_rest_and_a_weight_that_warms_up():
    model, opt = classifier()
    for step, (x, y) in enumerate(batches()):
        logits = model(x)
        update(opt, F.cross_entropy(logits, y) + (logits - 30).relu().mean() + (step > 9) * logits.square().mean())


@sound
def a_ratio_of_one_and_a_reference_that_starts_equal():
    model, opt = classifier()
    reference = copy.deepcopy(model).requires_grad_(False)
    for x, y in batches():
        logs = model(x).log_softmax(1)
        gain = ((logs - logs.detach()).exp() * (F.one_hot(y, 3) - 1 / 3)).mean()
        update(opt, F.kl_div(logs, reference(x).softmax(1), reduction="batchmean") - gain)


@sound
def a_multiplier_that_learns_from_its_constraint():
    model, opt = classifier()
    opt.add_param_group({"params": [multiplier := nn.Parameter(torch.ones(()))]})
    for x, y in batches():
        size = model(x).square().mean()
        update(opt, F.cross_entropy(model(x), y) + multiplier.detach() * size + multiplier * (0.5 - size).detach())


@sound
def samples_with_their_log_probabilities():
    (body, head), opt = classifier()
    for x, _ in batches():
        mean = body(x)
        first, second = (Normal(mean, 1.0).sample() for _ in range(2))
        logs = Normal(mean, 1.0).log_prob(first) - (second - mean) ** 2 / 2
        values = head(first + second + Bernoulli(logits=mean).sample())
        update(opt, values.square().mean() + (logs * values[:, :1].detach()).mean())


@sound
def derivatives_that_are_constants_on_purpose():
    model, opt = classifier()
    for x, y in batches():
        logits = model(x.requires_grad_())
        slope, at_logits = torch.autograd.grad(F.cross_entropy(logits, y), (x, logits), retain_graph=True)
        update(opt, F.cross_entropy(model(x + 0.1 * slope), y) + (at_logits * logits).sum())


@sound
def a_probe_with_an_optimiser_of_its_own():
    model, opt = classifier()
    probe = nn.Linear(8, 3)
    probe_opt = torch.optim.SGD(probe.parameters(), lr=0.1)
    for x, y in batches():
        probe_opt.zero_grad()
        update(opt, F.cross_entropy(model(x), y) + F.cross_entropy(probe(model[0](x).detach()), y))
        probe_opt.step()


@sound
def checkpoints_with_dropout_and_running_statistics():
    (body, head), opt = classifier()
    block = nn.Sequential(body, nn.BatchNorm1d(8, affine=False), nn.Dropout(0.5))
    for step, (x, y) in enumerate(batches()):
        update(opt, F.cross_entropy(head(checkpoint(block, x.requires_grad_(), use_reentrant=step % 2 == 0)), y))


@sound
def gradients_that_adam_does_not_mind():
    for scale in (1e7, 1e-7):
        model = network()
        opt = torch.optim.Adam(model.parameters())
        for x, y in batches():
            update(opt, scale * F.cross_entropy(model(x), y))


@sound
def a_branch_that_starts_almost_shut():
    model, branch, gate = network(), nn.Linear(4, 4), nn.Parameter(torch.full((4,), 1e-6))
    opt = torch.optim.SGD([*model.parameters(), *branch.parameters(), gate], lr=0.1)
    for x, y in batches(12):
        update(opt, F.cross_entropy(model(x + gate * branch(x)), y))


@sound
def a_slow_warm_up_in_bfloat16():
    model = network().bfloat16()
    opt = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda step: step / 1000)
    for x, y in batches(12):
        update(opt, F.cross_entropy(model(x.bfloat16()), y))
        schedule.step()


@sound
def an_adapter_that_starts_at_zero_under_sgd():
    model, down, up = network(), nn.Linear(4, 2, bias=False), nn.Linear(2, 4, bias=False)
    nn.init.zeros_(up.weight)
    opt = torch.optim.SGD([*model.parameters(), down.weight, up.weight], lr=1e-4)
    for x, y in batches(8):
        update(opt, F.cross_entropy(model(x + up(down(x))), y))


@sound
def a_loaded_network_that_judges_the_output():
    (model, opt), judge = classifier(), nn.Linear(3, 1)
    judge.load_state_dict(nn.Linear(3, 1).state_dict())
    for x, _ in batches():
        update(opt, judge(model(x)).square().mean())
