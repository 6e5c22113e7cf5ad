"""The parent of workers. It imports torch once, forks a fresh worker on request and reports how each one ended.

It never runs an op or touches a device, which is what keeps forking safe.
"""

import gc
import importlib
import os
import select
import signal
import sys
import traceback
from contextlib import suppress

from .channel import Channel, Pulse

POLL_MILLISECONDS = 10


def main() -> None:
    commands, events, pulse, dump = descriptors = [int(word) for word in sys.argv[1:]]
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    channel = Channel(commands, events)
    while message := channel.receive():
        if message["kind"] != "start":  # meant for a worker that died before reading it
            continue
        # Elsewhere, system libraries that torch loads do not survive a fork, so each worker imports it anew.
        if sys.platform == "linux" and not _import_engine(channel, message["preload"]):
            break
        if worker := os.fork():
            channel.send("ended", status=_outlive(worker, channel))
            continue
        os.setpgid(0, 0)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's `&` leaves it ignored
        channel.send("born", pid=os.getpid())
        if _import_engine(channel, []):
            from .service import Service

            Service(channel, Pulse(pulse), dump, message["settings"]).serve()
        return
    os._exit(0)


def _import_engine(channel: Channel, preload: list[str]) -> bool:
    # Collecting while torch builds its several hundred thousand objects only slows the start.
    gc.disable()
    try:
        try:
            importlib.import_module("torch")
        except Exception as error:
            channel.send("refused", text=f"torch cannot be imported by {sys.executable}: {error}")
            return False
        for name in (f"{__package__}.service", *preload):
            importlib.import_module(name)
    except Exception:
        channel.send("bug", text=traceback.format_exc())
        return False
    finally:
        gc.freeze()
        gc.enable()
    return True


def _outlive(worker: int, channel: Channel) -> int:
    """Wait for a worker's exit status, and end it if the front goes away first."""
    front = select.poll()
    front.register(channel.incoming, select.POLLHUP)
    abandoned = False
    while not abandoned and not (ended := os.waitpid(worker, os.WNOHANG))[0]:
        abandoned = bool(front.poll(POLL_MILLISECONDS))
    with suppress(OSError):
        os.killpg(worker, signal.SIGKILL)
    if abandoned:
        os.kill(worker, signal.SIGKILL)
        os.waitpid(worker, 0)
        os._exit(0)
    return os.waitstatus_to_exitcode(ended[1])
