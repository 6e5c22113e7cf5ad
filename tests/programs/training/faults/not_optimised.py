"""Loops in which a tensor gets gradients that no optimiser applies."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from tests.programs.training.common import batches, classifier, faulty, gan, network, update


def train(net, opt):
    for x, y in batches():
        net.zero_grad()
        F.cross_entropy(net(x), y).backward()
        print(nn.utils.clip_grad_norm_(net.parameters(), 1.0))
        opt.step()


@faulty("not-optimised")
def layers_in_a_dict(bug):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = network()
            self.extra = (dict if bug else nn.ModuleDict)({"a": nn.Linear(3, 3)})  # <-

        def forward(self, x):
            return self.extra["a"](self.model(x))

    net = Net()
    opt = torch.optim.Adam(net.parameters())
    train(net, opt)


@faulty("not-optimised")
def parameters_in_a_list(bug):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = network()
            self.gains = (list if bug else nn.ParameterList)([nn.Parameter(torch.ones(3))])  # <-

        def forward(self, x):
            return self.gains[0] * self.model(x)

    net = Net()
    opt = torch.optim.Adam(net.parameters())
    train(net, opt)


@faulty("not-optimised")
def a_tensor_that_is_no_parameter(bug):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = network()
            self.gain = torch.ones(3, requires_grad=True) if bug else nn.Parameter(torch.ones(3))  # <-

        def forward(self, x):
            return self.gain * self.model(x)

    net = Net()
    opt = torch.optim.Adam(net.parameters())
    train(net, opt)


@faulty("not-optimised")
def a_parameter_that_was_then_converted(bug):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = network()
            self.gain = nn.Parameter(torch.ones(3).double()).float() if bug else nn.Parameter(torch.ones(3))  # <-

        def forward(self, x):
            return self.gain + self.model(x)

    net = Net()
    opt = torch.optim.Adam(net.parameters())
    train(net, opt)


@faulty("not-optimised")
def a_buffer(bug):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = network()
            (self.register_buffer if bug else self.register_parameter)("gain", nn.Parameter(torch.ones(3)))  # <-

        def forward(self, x):
            return self.gain * self.model(x)

    net = Net()
    opt = torch.optim.Adam(net.parameters())
    train(net, opt)


@faulty("not-optimised")
def a_layer_built_in_forward(bug):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = network()
            self.last = nn.Linear(3, 3)

        def forward(self, x):
            return (nn.Linear(3, 3) if bug else self.last)(self.model(x))  # <-

    net = Net()
    opt = torch.optim.Adam(net.parameters())
    train(net, opt)


@faulty("not-optimised")
def the_centres_of_a_loss(bug):
    model = network()

    class Centres(nn.Module):
        def __init__(self):
            super().__init__()
            self.centres = torch.eye(3, requires_grad=True) if bug else nn.Parameter(torch.eye(3))  # <-

    criterion = Centres()
    opt = torch.optim.Adam([*model.parameters(), *criterion.parameters()])
    for x, y in batches():
        update(opt, F.cross_entropy(model(x) @ criterion.centres, y))


@faulty("not-optimised")
def a_layer_built_at_the_first_call(bug):
    model, opt = classifier()
    for x, y in batches():
        if bug and not hasattr(model[1], "gain"):
            model[1].gain = nn.Parameter(torch.ones(3))  # <-
        update(opt, F.cross_entropy(model(x) * getattr(model[1], "gain", 1), y))


@faulty("not-optimised")
def a_head_that_was_built_first_and_put_in_later(bug):
    model = network()
    other = nn.Linear(8, 3)
    opt = torch.optim.SGD([*model.parameters(), *([] if bug else other.parameters())], lr=0.1)  # <-
    model[1] = other
    for x, y in batches():
        update(opt, F.cross_entropy(model(x), y))


@faulty("not-optimised")
def a_copy_of_the_model(bug):
    model = network()
    opt = torch.optim.Adam(model.parameters())  # <-
    net = copy.deepcopy(model) if bug else model
    for x, y in batches():
        update(opt, F.cross_entropy(net(x), y))


@faulty("not-optimised")
def weights_loaded_with_assign(bug):
    model = network()
    opt = torch.optim.Adam(model.parameters())  # <-
    model.load_state_dict({name: 2 * value for name, value in model.state_dict().items()}, assign=bug)
    for x, y in batches():
        update(opt, F.cross_entropy(model(x), y))


@faulty("not-optimised")
def a_temperature_beside_the_model(bug):
    model = network()
    temperature = torch.zeros((), requires_grad=True)  # <-
    opt = torch.optim.SGD([*model.parameters(), *([] if bug else [temperature])], lr=0.1)
    for x, y in batches():
        update(opt, F.cross_entropy(model(x) * temperature.exp(), y))


@faulty("not-optimised")
def layers_thawed_after_many_steps(bug):
    model = network()
    body = model[0]
    body.requires_grad_(False)
    opt = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
    for step, (x, y) in enumerate(batches(55)):
        if step == 45:
            for p in body.parameters():
                p.requires_grad = True  # <-
            if not bug:
                opt.add_param_group({"params": list(body.parameters())})
        update(opt, F.cross_entropy(model(x), y))


@faulty("not-optimised")
def a_group_from_a_generator_that_is_used_up(bug):
    model = network()
    named = (iter if bug else list)(model.named_parameters())
    groups = [{"params": [p for name, p in named if name.endswith(end)]} for end in ("weight", "bias")]
    opt = torch.optim.AdamW(groups)  # <-
    for x, y in batches():
        update(opt, F.cross_entropy(model(x), y))


@faulty("not-optimised")
def no_step(bug):
    model, opt = classifier()
    for x, y in batches():
        opt.zero_grad()
        F.cross_entropy(model(x), y).backward()  # <-
        if not bug:
            opt.step()


@faulty("not-optimised")
def two_optimisers_for_the_generator(bug):
    gen, opt_g, critic = gan()
    opt_d = torch.optim.Adam((gen if bug else critic).parameters())  # <-
    for x, _ in batches():
        fake = gen(torch.randn(5, 3))
        opt_d.zero_grad()
        (F.softplus(-critic(x)) + F.softplus(critic(fake.detach()))).mean().backward()
        opt_d.step()
        opt_g.zero_grad()
        F.softplus(-critic(fake)).mean().backward()
        opt_g.step()
