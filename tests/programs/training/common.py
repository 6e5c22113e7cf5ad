"""What the training programs share: a small model, its data, and the decorators that list a program in its file.

A program is a function that the fixture `diagnose` runs as a script. A faulty one takes `bug`, which switches between
the fault and its mended twin, and has an arrow in a comment on the line to edit.
"""

import torch
from torch import nn


def faulty(code):
    """List `program(bug)` as one that draws `code` with the bug, and nothing without it."""

    def decorate(program):
        program.code = code
        return program

    return decorate


def warns(code, **expected):
    """Like `faulty`, for a warning."""

    def decorate(program):
        program.expected = {"severity": "warning", **expected}
        return faulty(code)(program)

    return decorate


def sound(program):
    """List `program()` as one that draws nothing."""
    program.code = None
    return program


def network():
    """A body and a head, from 4 features to 3 classes. The seed also fixes all that is drawn afterwards."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Sequential(nn.Linear(4, 8), nn.Tanh()), nn.Linear(8, 3))


def classifier():
    """The network and an optimiser of all its parameters."""
    model = network()
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


def gan():
    """A generator, its optimiser and a critic."""
    torch.manual_seed(0)
    gen, critic = nn.Linear(3, 4), nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    return gen, torch.optim.Adam(gen.parameters()), critic


def batches(count=6):
    for _ in range(count):
        yield torch.randn(5, 4), torch.randint(3, (5,))


def update(opt, loss):
    opt.zero_grad()
    loss.backward()
    opt.step()
