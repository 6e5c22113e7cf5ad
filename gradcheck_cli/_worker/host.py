"""The parent of workers. It imports torch once, forks a fresh worker on request and reports how each one ended.

It never runs an op or touches a device, which is what keeps forking safe.
"""

import ctypes
import gc
import importlib
import json
import os
import select
import signal
import sys
import time
import traceback
import weakref
from contextlib import suppress

from .._model.settings import UsageError
from .._wire.channel import Channel, Heartbeat
from .._wire.messages import Message
from .._wire.processes import kill_descendants

POLL_MILLISECONDS = 10
KILL_ROUNDS = 100  # a process that cannot be killed must not hold up the run
PR_SET_CHILD_SUBREAPER = 36
NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
# Elsewhere, system libraries such as Metal do not work in a fork, so each worker becomes a new program.
FORKS_SAFELY = sys.platform == "linux"
WORKER_SETTINGS = "GRADCHECK_CLI_WORKER"


def main() -> None:
    commands, events, heartbeat, dump = descriptors = [int(word) for word in sys.argv[1:]]
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    channel = Channel(commands, events)
    if (settings := os.environ.pop(WORKER_SETTINGS, None)) is not None:
        _be_the_worker(channel, heartbeat, dump, json.loads(settings))
        return
    _adopt_orphans()
    if FORKS_SAFELY and not _import_engine(channel, []):  # the front may still be reading its options
        os._exit(0)
    while message := channel.receive():
        if message["kind"] != "start":  # meant for a worker that died before reading it
            continue
        if FORKS_SAFELY and not _import_engine(channel, message["preload"]):
            break
        if worker := os.fork():
            status = _wait_for_worker(worker, channel)
            with suppress(BrokenPipeError):
                channel.send("ended", status=status)
            continue
        os.setpgid(0, 0)
        if not FORKS_SAFELY:
            for descriptor in descriptors:
                os.set_inheritable(descriptor, True)
            os.execve(sys.executable, sys.orig_argv, os.environ | {WORKER_SETTINGS: json.dumps(message["settings"])})
        _be_the_worker(channel, heartbeat, dump, message["settings"])
        return
    os._exit(0)


def _be_the_worker(channel: Channel, heartbeat: int, dump: int, settings: Message) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's `&` leaves it ignored
    channel.send("started", pid=os.getpid())
    if _import_engine(channel, []):
        from .service import Service

        Service(channel, Heartbeat(heartbeat), dump, settings).serve()


def _import_engine(channel: Channel, preload: list[str]) -> bool:
    # Collecting while torch builds its several hundred thousand objects only slows the start.
    gc.disable()
    # Should an import ask whether CUDA is there, this gets the answer without starting the driver before a fork.
    borrowed = NVML_CHECK not in os.environ
    os.environ.setdefault(NVML_CHECK, "1")
    try:
        try:
            importlib.import_module("torch")
        except Exception as error:
            channel.send("refused", text=f"torch cannot be imported by {sys.executable}: {error}")
            return False
        _keep_operators_to_the_end()
        for name in (f"{__package__}.service", *preload):
            importlib.import_module(name)
    except UsageError as error:  # the engine cannot work with this torch
        channel.send("refused", text=str(error))
        return False
    except Exception:
        channel.send("bug", text=traceback.format_exc())
        return False
    finally:
        if borrowed:
            del os.environ[NVML_CHECK]
        gc.freeze()
        gc.enable()
    return True


def _keep_operators_to_the_end() -> None:
    """torch would unregister its thousands of operators as each worker ends, which takes as long as a small case."""
    for finaliser in list(getattr(weakref.finalize, "_registry", ())):
        if (pending := finaliser.peek()) and getattr(pending[1], "__module__", None) == "torch.library":
            finaliser.atexit = False


def _adopt_orphans() -> None:
    """On Linux, keep whatever a worker starts below this process, even if it daemonises."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _wait_for_worker(worker: int, channel: Channel) -> int:
    """Wait for a worker's exit status, and end all that it started. If the front goes away, end everything."""
    front = select.poll()
    front.register(channel.incoming, select.POLLHUP)
    while (ended := os.waitpid(-1, os.WNOHANG))[0] != worker:
        if front.poll(POLL_MILLISECONDS):
            _kill_leftovers(worker)
            os._exit(0)
    _kill_leftovers(worker)
    return os.waitstatus_to_exitcode(ended[1])


def _kill_leftovers(worker: int) -> None:
    with suppress(OSError):
        os.killpg(worker, signal.SIGKILL)
    with suppress(ChildProcessError):  # none is left
        for _ in range(KILL_ROUNDS):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
            kill_descendants(os.getpid())
            time.sleep(POLL_MILLISECONDS / 1000)
