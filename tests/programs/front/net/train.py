"""A script that runs only as a module of its package."""

import sys

import torch

from .layers import Halved

print(__name__, __package__, sys.argv[1:], file=sys.stderr)
Halved.apply(torch.randn(3, requires_grad=True)).sin().sum().backward()
