"""A script that trains with a wrong Function, and then aborts."""

import os

import torch
from mixed import Reverse

weight = torch.randn(3, requires_grad=True)
Reverse.apply(weight).sin().sum().backward()
print("trained")
os.abort()
