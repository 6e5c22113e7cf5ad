"""A worker: it loads one file, or runs one script, and answers each command with one message."""

import atexit
import contextlib
import functools
import os
import random
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from types import ModuleType
from typing import NoReturn

import numpy
import torch

from .. import _engine
from .._model.ranks import seed_of_rank
from .._model.records import Outcome
from .._model.settings import CaseOrigin, Settings, Side, UsageError
from .._wire import launcher, stacks
from .._wire.channel import Channel, Heartbeat
from .._wire.messages import Message, Source, to_finding, to_source, with_tuples
from . import children, importing, torchrun, training_scripts
from .arguments import BareCase
from .leaving import flush_files
from .monitor import ChannelMonitor
from .state import ProcessState

# Torch imports these on first use, in a second or two. The host imports them for all once one worker has needed them.
LAZY_IMPORTS = ("sympy", "torch.fx.experimental.symbolic_shapes", "torch._dynamo")


class Service:
    """Handles the front's commands in one worker process."""

    def __init__(self, channel: Channel, heartbeat: Heartbeat, dump: int, settings: Message) -> None:
        self._channel, self._dump, self._pid = channel, dump, os.getpid()
        self._settings = Settings(**with_tuples(settings))
        self._monitor, self._heartbeat = ChannelMonitor(channel, heartbeat), heartbeat
        self._torchrun_rank = launcher.torchrun_rank()  # under the user's own
        self._builders: dict[str, Callable[[], object]] = {}
        self._origin: CaseOrigin | None = None
        self._state = ProcessState()
        self._link: _engine.Link | None = None  # to the other ranks

    def serve(self, *, runs_exit_handlers: bool = True) -> None:
        leave = os._exit
        handlers = {"prepare": self._prepare, "load": self._load, "examine": self._examine, "watch": self._watch}
        handlers |= {"open_store": self._open_store, "join": self._join, "pose": self._pose, "hand_in": self._hand_in}
        while (command := self._channel.receive()) and command["kind"] != "stop":
            answer = self._answer(handlers[command["kind"]], command)
            if os.getpid() != self._pid:  # the user's code forked, and both halves came back
                leave(0)
            self._channel.send(**answer, lazy=[name for name in LAZY_IMPORTS if name in sys.modules])
            if command["kind"] == "watch":
                return  # a script ends as under `python`: threads are joined and open files flushed
        if runs_exit_handlers:
            atexit._run_exitfuncs()
        leave(0)

    def _answer(self, handler: Callable[[Message], Message], command: Message) -> Message:
        try:
            return handler(command)
        except UsageError as error:
            return {"kind": "refused", "text": str(error)}
        except KeyboardInterrupt as error:
            frames = reversed(traceback.extract_tb(error.__traceback__))
            return {"kind": "interrupted", "stack": [(frame.filename, frame.lineno, frame.name) for frame in frames]}
        except Exception:
            return {"kind": "bug", "text": traceback.format_exc()}
        except BaseException as error:  # we raise none of these; `pytest.skip` and `sys.exit` do
            return self._failure(error, "")

    def _failure(self, error: BaseException, file: str) -> Message:
        return {"kind": "outcome", "outcome": _engine.import_outcome(error, file, self._settings.device)}

    def _prepare(self, command: Message) -> Message:
        _engine.prepare(self._settings, self._monitor, is_script=command["is_script"])
        stacks.dump_on_exit(self._dump)
        sys.meta_path.insert(0, self._monitor)
        return {"kind": "ready", "environment": _engine.environment(self._settings.device)}

    def _open_store(self, command: Message) -> Message:
        return {"kind": "opened", "port": _engine.meeting.open_store()}

    def _join(self, command: Message) -> Message:
        self._link, device = _engine.meeting.join(
            command["rank"], command["size"], command["port"], self._settings.device
        )
        self._settings = replace(self._settings, device=device)
        return {"kind": "joined"}

    def _load(self, command: Message) -> Message:
        source = to_source(command["source"])
        self._monitor.stage("import")
        self._seed()
        try:
            with training_scripts.stopping(source, functools.partial(self._go_on_from_here, source)):
                module = importing.load(source)
        except (UsageError, KeyboardInterrupt):
            raise
        except BaseException as error:
            return self._failure(error, source.path or source.label)
        return self._loaded(module, source)

    def _go_on_from_here(self, source: Source, so_far: Callable[[], ModuleType]) -> NoReturn:
        """Answer the front from the middle of an import that has begun to train, and never return to it."""
        answer = self._answer(lambda _: self._loaded(so_far(), source), {})
        self._channel.send(**answer)
        with torch.autocast("cpu", enabled=False):
            self.serve(runs_exit_handlers=False)
        os._exit(0)

    def _loaded(self, module: ModuleType, source: Source) -> Message:
        self._builders = importing.builders(module, source)
        self._origin = CaseOrigin(module.__name__, source.path and os.path.abspath(source.path), "", True)
        environment = self._kernels()
        self._state = ProcessState()
        places = {name: importing.defined_at(builder) for name, builder in self._builders.items()}
        file = source.path or getattr(module, "__file__", None) or source.label
        ranks = importing.ranks_of(module, source)
        return {"kind": "loaded", "file": file, "cases": places, "environment": environment, "ranks": ranks}

    def _seed(self) -> None:
        """Seed the generators before a file is imported, since the tensors that it draws then belong to the report."""
        seed = seed_of_rank(self._settings.seed, self._link.rank if self._link else 0)
        random.seed(seed)
        numpy.random.seed(seed % 2**32)
        torch.manual_seed(seed)

    def _kernels(self) -> dict[str, str]:
        if (ops := sys.modules.get("gradcheck_cli.ops")) is None:
            return {}
        dtype = getattr(torch, self._settings.dtype or "float32")
        return {"pooling_kernels": ops.kernel_path(self._settings.device, dtype)}

    def _examine(self, command: Message) -> Message:
        name, started = command["name"], time.perf_counter()
        if name not in self._builders:
            raise UsageError(
                f"{name} was gone when its file was imported again; a file must always hold the same cases"
            )
        self._monitor.stage("setup")
        self._monitor.is_apart = True
        build = self._builders[name]
        bare = build if isinstance(build, BareCase) else None
        origin = self._origin and replace(
            self._origin, name=name, is_case=not bare, is_class=bool(bare and bare.is_class)
        )
        settings = replace(
            self._settings,
            avoid=tuple((check, call) for check, call in command["avoid"]),
            lost=tuple((variant, to_finding(finding)) for variant, finding in command["lost"]),
            is_wary=command["is_wary"],
            origin=origin,
        )
        if self._link is None:
            outcome = _engine.examine(build, name, settings, self._monitor)
        else:
            outcome = _engine.examine_on_rank(build, name, settings, self._monitor, self._link)
        seconds = time.perf_counter() - started
        if not outcome.needs_new_process and not self._state.restore():
            outcome = replace(outcome, needs_new_process=True)
        return {"kind": "outcome", "outcome": bare.reviewed(outcome) if bare else outcome, "seconds": seconds}

    def _watch(self, command: Message) -> Message:
        script, module, folder = command["script"], command["module"], command["folder"]
        settings = replace(self._settings, seed=seed_of_rank(self._settings.seed, launcher.torchrun_rank() or 0))
        if self._torchrun_rank is not None:
            _engine.meeting.wait_in_collectives()
        settings = replace(settings, side=command["side"] and Side(*command["side"]))
        plan = children.ChildPlan(
            folder, os.path.abspath(script), module, settings, self._monitor, self._heartbeat.descriptor
        )
        others = contextlib.nullcontext() if self._torchrun_rank is None else torchrun.ending_with_the_others()
        with children.following(plan), others:
            outcome = _engine.watch(script, command["args"], settings, self._monitor, module, self._leave)
        return {"kind": "outcome", "outcome": outcome}

    def _leave(self, outcome: Outcome) -> NoReturn:
        """Hand in the outcome of a script that is stopped, and stand still until the front ends this process.

        The other ranks may yet need its sockets, and would take its end for an error to handle.
        """
        flush_files()
        self._channel.send("outcome", outcome=outcome, is_waiting=True)
        self._channel.receive()
        os._exit(0)

    def _pose(self, command: Message) -> Message:
        _engine.meeting.pose_as_launched(command["rank"], command["size"], command["port"])
        return {"kind": "posed"}

    def _hand_in(self, command: Message) -> Message:
        return {"kind": "outcomes", "outcomes": torchrun.hand_in(command["outcome"], self._torchrun_rank or 0)}
