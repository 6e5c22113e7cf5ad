"""A script that uses what `python` gives it: its folder, name, arguments, stdin and exit handlers."""

import atexit
import sys

import torch
from near import GREETING

log = open("log.txt", "w")  # noqa: SIM115
log.write("never closed")
atexit.register(print, "at exit")
print(GREETING, __name__, sys.argv, input())
torch.randn(3, requires_grad=True).sin().sum().backward()
