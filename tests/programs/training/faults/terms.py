"""Loops in which one term of the loss trains nothing, or less than it should."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical, Normal, kl_divergence
from torch.utils.checkpoint import checkpoint

from tests.programs.training.common import batches, classifier, faulty, gan, network, update, warns


@faulty("graph-cut")
def on_a_detached_output_that_another_term_reaches(bug):
    model, opt = classifier()
    features = nn.Linear(3, 6).requires_grad_(False)
    for x, y in batches():
        logits = model(x)
        perceptual = features(logits.detach() if bug else logits).square().mean()  # <-
        update(opt, F.cross_entropy(logits, y) + perceptual)


@faulty("graph-cut")
def under_a_learned_weight(bug):
    model, opt = classifier()
    opt.add_param_group({"params": [spread := nn.Parameter(torch.ones(2))]})
    for x, y in batches():
        logits = model(x)
        size = logits.square().mean().detach() if bug else logits.square().mean()  # <-
        update(opt, F.cross_entropy(logits, y) / spread[0] + size / (2 * spread[1] ** 2) + spread.log().sum())


@faulty("graph-cut")
def of_a_threshold(bug):
    model, opt = classifier()
    for x, y in batches():
        logits = model(x)
        chosen = (logits.detach() > 0).float() if bug else logits.sigmoid()  # <-
        update(opt, F.cross_entropy(logits, y) + chosen.mean())


@faulty("graph-cut")
def of_an_argmax(bug):
    model, opt = classifier()
    for x, y in batches():
        logits = model(x)
        guess = logits.argmax(1).float() if bug else logits.softmax(1) @ torch.arange(3.0)  # <-
        update(opt, F.cross_entropy(logits, y) + (guess - y).abs().mean())


@faulty("graph-cut")
def that_reaches_only_the_critic(bug):
    gen, opt, critic = gan()
    critic_opt = torch.optim.SGD(critic.parameters(), lr=0.1)
    for real, _ in batches():
        fake = gen(torch.randn(5, 3))
        update(critic_opt, critic(fake.detach()).mean() - critic(real).mean())
        adversarial = -critic(fake.detach() if bug else fake).mean()  # <-
        update(opt, F.l1_loss(fake, real) + 0.1 * adversarial)


@faulty("graph-cut")
def an_encoder_behind_a_sample(bug):
    (body, head), opt = classifier()
    for x, y in batches():
        posterior = Normal(body(x), 1.0)
        update(opt, F.cross_entropy(head(posterior.sample() if bug else posterior.rsample()), y))  # <-


@warns("graph-cut")
def a_sample_beside_a_prior_that_trains_the_encoder(bug):
    (body, head), opt = classifier()
    for x, y in batches():
        posterior = Normal(body(x), 1.0)
        code = posterior.sample() if bug else posterior.rsample()  # <-
        update(opt, F.cross_entropy(head(code), y) + kl_divergence(posterior, Normal(0.0, 1.0)).mean())


@warns("graph-cut")
def a_residual_without_create_graph(bug):
    model, opt = classifier()
    for x, _ in batches():
        u = model(x.requires_grad_())[:, 0]
        (slope,) = torch.autograd.grad(u.sum(), x, retain_graph=True, create_graph=not bug)  # <-
        update(opt, (slope[:, 0] + u).square().mean())


@warns("zero-gradient")
def a_policy_against_itself(bug):
    model, opt = classifier()
    for x, y in batches():
        logits = model(x)
        earlier = Categorical(logits=logits if bug else x[:, :3])
        update(opt, F.cross_entropy(logits, y) + kl_divergence(earlier, Categorical(logits=logits)).mean())  # <-


@warns("zero-gradient")
def consistency_of_two_equal_views(bug):
    model, opt = classifier()
    for x, y in batches():
        consistency = F.mse_loss(model(x), model(x if bug else x + 0.1).detach())  # <-
        update(opt, F.cross_entropy(model(x), y) + consistency)


def with_checkpoint(reentrant):
    @faulty("wrong-gradient")
    def program(bug):
        (body, head), opt = classifier()
        generator = torch.Generator() if bug else None

        def block(x):
            return body(x) * torch.rand(5, 8, generator=generator)  # <-

        for x, y in batches():
            update(opt, F.cross_entropy(head(checkpoint(block, x.requires_grad_(), use_reentrant=reentrant)), y))

    return program


a_checkpoint_that_draws_again, a_reentrant_one = with_checkpoint(False), with_checkpoint(True)


@faulty("wrong-gradient")
def a_checkpoint_that_reads_a_changed_setting(bug):
    (body, head), opt = classifier()
    for x, y in batches():
        gain = [1.0]
        hidden = checkpoint(lambda x, gain=gain: (gain[0] * body(x)).tanh(), x, use_reentrant=False)  # <-
        gain[0] = 2.0 if bug else 1.0
        update(opt, F.cross_entropy(head(hidden), y))


@warns("not-optimised")
def a_head_that_the_optimiser_lacks(bug):
    model = network()
    opt = torch.optim.SGD((model[0] if bug else model).parameters(), lr=0.1)  # <-
    for x, y in batches():
        update(opt, F.cross_entropy(model(x), y))


@warns("broadcast-loss")
def a_clipped_value_loss(bug):
    model, opt = classifier()
    for x, _ in batches():
        value, returns, old = model(x)[:, :1] if bug else model(x)[:, 0], x[:, 0], x[:, 1]
        plain = (value - returns) ** 2  # <-
        clipped = (old + (value - old).clamp(-0.2, 0.2) - returns) ** 2
        update(opt, torch.max(plain, clipped).mean())


@faulty("graph-cut")
def that_is_told_to_require_grad_again(bug):
    model, opt = classifier()
    for x, y in batches():
        size = (logits := model(x)).square().mean()
        size = torch.tensor(size.item(), requires_grad=True) if bug else size  # <-
        update(opt, F.cross_entropy(logits, y) + 0.5 * size)


@faulty("graph-cut")
def of_a_bonus_for_each_sample(bug):
    model, opt = classifier()
    for x, y in batches():
        entropy = Categorical(logits=(logits := model(x))).entropy()
        entropy = entropy.detach() if bug else entropy  # <-
        update(opt, (F.cross_entropy(logits, y, reduction="none") - 0.1 * entropy).mean())


@faulty("graph-cut")
def of_rounded_scores(bug):
    model, opt = classifier()
    for x, y in batches():
        scores = (logits := model(x)).sigmoid()
        scores = scores.round() if bug else scores  # <-
        update(opt, F.cross_entropy(logits, y) + (1 - scores.mean()))


@warns("graph-cut")
def drawn_with_torch_normal(bug):
    (body, head), opt = classifier()
    for x, y in batches():
        mean = body(x)
        code = torch.normal(mean, 0.1) if bug else mean + 0.1 * torch.randn_like(mean)  # <-
        update(opt, F.cross_entropy(head(code), y) + mean.square().mean())


@warns("zero-gradient")
def an_estimate_of_the_kl_with_itself(bug):
    model, opt = classifier()
    reference = model if bug else network()
    for x, y in batches():
        own = model(x).log_softmax(1).gather(1, y[:, None])
        with torch.no_grad():
            other = reference(x).log_softmax(1).gather(1, y[:, None])
        kl = (other - own).exp() - (other - own) - 1  # <-
        update(opt, (0.1 * kl - own).mean())


@warns("not-optimised")
def a_head_that_is_a_module_of_its_own(bug):
    torch.manual_seed(0)
    body, head = nn.Linear(4, 8), nn.Linear(8, 3)
    opt = torch.optim.SGD([*body.parameters(), *([] if bug else head.parameters())], lr=0.1)  # <-
    for x, y in batches():
        update(opt, F.cross_entropy(head(body(x)), y))
