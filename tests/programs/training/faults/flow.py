"""Models that cannot learn, or not in all their layers."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.programs.training.common import batches, classifier, faulty, network, update, warns


def fit(model, opt, steps=8, scale=1.0):
    for x, y in batches(steps):
        update(opt, F.cross_entropy(model(scale * x).float(), y))


def stack(block, depth):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), *(block() for _ in range(depth)), nn.Linear(8, 3))


def deep_sigmoids(optimiser, depth):
    @warns("vanishing-gradient")
    def program(bug):
        model = stack(lambda: nn.Sequential(nn.Sigmoid() if bug else nn.LayerNorm(8), nn.Linear(8, 8)), depth)  # <-
        fit(model, optimiser(model.parameters(), lr=0.01))

    return program


sigmoids_under_sgd, sigmoids_under_adamw = deep_sigmoids(torch.optim.SGD, 8), deep_sigmoids(torch.optim.AdamW, 16)


@warns("vanishing-gradient", cause="underflow")
def float16_without_a_scaler(bug):
    opt = torch.optim.Adam((model := network()).parameters(), eps=1e-20)
    for x, y in batches():
        with torch.autocast("cpu", torch.float16 if bug else torch.bfloat16):
            logits = model(x)  # <-
        update(opt, 1e-7 * F.cross_entropy(logits.float(), y))


@warns("exploding-gradient")
def wide_initial_weights(bug):
    model = stack(lambda: nn.Linear(8, 8), 14)  # <-
    for layer in model:
        nn.init.normal_(layer.weight, std=1.0 if bug else 0.3)
    fit(model, torch.optim.Adam(model.parameters()))


@warns("exploding-gradient")
def a_rate_that_diverges(bug):
    torch.manual_seed(0)
    model = nn.Linear(4, 1)
    opt = torch.optim.SGD(model.parameters(), lr=5.0 if bug else 0.05)  # <-
    for x, _ in batches(9):
        update(opt, F.mse_loss(model(x), x[:, :1]))


@warns("dead-units")
def inputs_that_are_not_scaled(bug):
    torch.manual_seed(0)
    first, head = layers = nn.Sequential(nn.Linear(4, 32), nn.Linear(32, 3))
    fit(lambda x: head(first(x).tanh()), torch.optim.SGD(layers.parameters(), lr=0.01), scale=1e6 if bug else 1)  # <-


@warns("dead-units")
def channels_that_are_all_off(bug):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Unflatten(1, (1, 4)), nn.Conv1d(1, 6, 2), nn.ReLU(), nn.Flatten(), nn.Linear(18, 3))  # <-
    nn.init.constant_(model[1].bias, -9.0 if bug else 0.0)
    fit(model, torch.optim.Adam(model.parameters()))


@warns("lost-update", cause="rounding")
def gains_in_bfloat16(bug):
    model = stack(lambda: nn.RMSNorm(8), 1)
    model[1].to(torch.bfloat16 if bug else torch.float32)  # <-
    opt = torch.optim.AdamW(model.parameters())
    fit(lambda x: model[2](model[1](model[0](x).to(model[1].weight.dtype)).float()), opt)


@faulty("lost-update")
def a_warm_up_that_is_never_stepped(bug):
    model, opt = classifier()
    schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda step: min(step / 5, 1))  # <-
    for x, y in batches(12):
        update(opt, F.cross_entropy(model(x), y))
        if not bug:
            schedule.step()


@warns("lost-update", cause="tiny-rate")
def a_decay_for_each_epoch_at_each_batch(bug):
    model = network()
    opt = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.StepLR(opt, 1 if bug else 20, gamma=0.1)  # <-
    for x, y in batches(24):
        update(opt, F.cross_entropy(model(x), y))
        schedule.step()


def a_recurrence(kind, optimiser):
    @warns("exploding-gradient")
    def program(bug):
        torch.manual_seed(0)
        cell = nn.RNN(4, 32, nonlinearity=kind)  # <-
        nn.init.normal_(cell.weight_hh_l0, std=(1.0 if kind == "tanh" else 0.45) if bug else 0.1)
        opt = optimiser(cell.parameters(), lr=1e-3)
        for _ in range(3):
            update(opt, cell(torch.randn(40, 8, 4))[0][-1].square().mean())

    return program


a_recurrence_that_one_step_wrecks = a_recurrence("tanh", torch.optim.SGD)
a_recurrence_that_overflows_adam = a_recurrence("relu", torch.optim.Adam)


@warns("dead-units")
def an_output_that_is_off(bug):
    (body, head), opt = classifier()
    nn.init.constant_(head.bias, -9.0 if bug else 1.0)
    for x, y in batches():
        update(opt, F.mse_loss(head(body(x))[:, 0].relu(), y + 1.0))  # <-


@warns("dead-units")
def a_probability_that_is_saturated(bug):
    model, opt = classifier()
    nn.init.constant_(model[1].bias, 200.0 if bug else 0.0)
    for x, y in batches():
        update(opt, F.binary_cross_entropy(model(x).sigmoid(), F.one_hot(y, 3).float()))  # <-
