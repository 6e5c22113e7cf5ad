"""One case that passes and one that fails."""

import torch


def case_sound():
    return torch.tanh, (torch.randn(3, requires_grad=True),)


def case_cut():
    return (lambda x: x * x.detach()), (torch.randn(3, requires_grad=True),)  # <-
