"""Code that starts a process, writes the file `waiting` and waits: between two sound cases, or as a script."""

import pathlib
import subprocess
import time

import torch


def wait():
    subprocess.Popen(["sleep", "600"])
    pathlib.Path("waiting").touch()
    time.sleep(600)


def point():
    return (torch.randn(3, requires_grad=True),)


def case_first():
    return torch.sin, point()


def case_slow():
    def fn(x):
        wait()
        return x.sin()

    return fn, point()


def case_last():
    return torch.sin, point()


if __name__ == "__main__":
    try:
        wait()
    finally:
        print("checkpoint saved")
