"""A script that runs ops for ever, and takes no training step."""

import time

import torch

while True:
    torch.randn(3, requires_grad=True).sin()
    time.sleep(0.01)
