"""A cut inside torch is a cut, unless it is part of how a layer is defined."""

import torch
from torch import nn
from torch.distributions import Beta

from tests.support.gallery import fault, leaf, sound


@fault("graph-cut")
def test_a_penalty_on_a_total_norm(bug):
    def loss(w):
        norm = nn.utils.get_total_norm([w]) if bug else w.norm()  # <-
        return w.sin().sum() + norm

    return loss, (leaf(4),)


@fault("graph-cut")
def test_a_sample_of_a_beta(bug):
    def gate(a, values):
        beta = Beta(a.exp(), 2.0)
        return (beta.sample() if bug else beta.rsample()) * values  # <-

    return gate, (leaf(5), leaf(5))


@sound
def test_a_spectral_norm():
    return nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3)), (torch.randn(5, 4),)
