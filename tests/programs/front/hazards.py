"""Cases that die, hang or disturb their process. They run in this order, in one worker until it is lost."""

import ctypes
import os
import pathlib
import resource
import signal
import sys
import threading
import time

import torch


def point():
    return (torch.randn(3, requires_grad=True),)


def case_segfault():
    def fn(x):
        ctypes.string_at(0)  # <-
        return x.sin()

    return fn, point()


def case_abort():
    def fn(x):
        print("last words")
        os.abort()  # <-
        return x.sin()

    return fn, point()


def case_exit():
    def fn(x):
        os._exit(0)  # <-
        return x.sin()

    return fn, point()


def case_terminate():
    def fn(x):
        os.kill(os.getpid(), signal.SIGTERM)  # <-
        time.sleep(60)  # <-
        return x.sin()

    return fn, point()


def case_keyboard():
    def fn(x):
        raise KeyboardInterrupt  # <-

    return fn, point()


def case_hang():
    def fn(x):
        time.sleep(600)  # <-
        return x.sin()

    return fn, point()


def case_memory():
    def fn(x):
        _kept = [torch.ones(10_000_000) for _ in range(100)]  # <-
        time.sleep(2)  # <-
        return x.sin()

    return fn, point()


def case_prompt():
    def fn(x):
        input("continue? ")  # <-
        return x.sin()

    return fn, point()


def case_killed():
    def fn(x):
        os.kill(os.getpid(), signal.SIGKILL)
        return x.sin()

    return fn, point()


def case_host():
    def fn(x):
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(60)
        return x.sin()

    return fn, point()


def case_noisy():
    def fn(x):
        print('{"kind": "ended"}' * 5000)
        os.write(1, b"\xff")
        return x.sin()

    return fn, point()


def case_daemon():
    os.system("setsid sleep 600 & echo $! > daemon")
    return torch.sin, point()


def case_leaves_dtype():
    torch.set_default_dtype(torch.float64)
    return torch.sin, point()


def case_after_dtype():
    assert torch.get_default_dtype() == torch.float32
    return torch.sin, point()


def case_leaves_folder():
    os.chdir(os.sep)
    return torch.sin, point()


def case_after_folder():
    assert os.path.exists("hazards.py")
    return torch.sin, point()


def case_leaves_variable():
    os.environ["LEFT"] = "1"
    return torch.sin, point()


def case_after_variable():
    assert "LEFT" not in os.environ
    return torch.sin, point()


def case_leaves_anomaly():
    torch.set_anomaly_enabled(True)
    return torch.sin, point()


def case_after_anomaly():
    assert not torch.is_anomaly_enabled()
    return torch.sin, point()


def case_leaves_precision():
    torch.set_float32_matmul_precision("high")
    return torch.sin, point()


def case_after_precision():
    assert torch.get_float32_matmul_precision() == "highest"
    return torch.sin, point()


def case_leaves_patch():
    torch.cosh = torch.sinh
    return torch.sin, point()


def case_after_patch():
    assert torch.cosh is not torch.sinh
    return torch.sin, point()


def case_leaves_borrowed():
    torch.sinh = os.path.basename
    return torch.sin, point()


def case_after_borrowed():
    assert torch.sinh is not os.path.basename
    return torch.sin, point()


def case_leaves_hook():
    torch.nn.modules.module.register_module_forward_hook(lambda *_: 7)
    return torch.sin, point()


def case_after_hook():
    assert torch.nn.Identity()(1) == 1
    return torch.sin, point()


def case_leaves_mode():
    torch.set_default_device("meta")
    return torch.sin, point()


def case_after_mode():
    assert torch.ones(1).device.type == "cpu"
    return torch.sin, point()


def case_leaves_thread():
    threading.Timer(600, print).start()
    return torch.sin, point()


def case_after_thread():
    assert not any(type(t) is threading.Timer for t in threading.enumerate())
    return torch.sin, point()


def case_leaves_saved():
    torch.autograd.graph.saved_tensors_hooks(torch.zeros_like, torch.clone).__enter__()
    return torch.sin, point()


def case_after_saved():
    assert torch.ones(1, requires_grad=True).sin().grad_fn._saved_self == 1
    return torch.sin, point()


def case_leaves_limit():
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
    return torch.sin, point()


def case_after_limit():
    assert pathlib.Path("hazards.py").read_text()
    return torch.sin, point()


def case_leaves_stdout():
    sys.stdout.close()
    return torch.sin, point()


def case_after_stdout():
    assert print("still open") is None
    return torch.sin, point()
