"""One side of `compare`: a command as it would be typed, or a recorded run."""

import os
import re
import shlex
from dataclasses import dataclass, field

from ..._model.options import parse_options
from ..._model.settings import UsageError
from . import modules, targets

_VARIABLE = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_PYTHON = re.compile(r"python[\d.]*")
_SHELL = {"|", "||", "&", "&&", ";", ">", ">>", "<", "2>", "2>&1"}
# Those of torchrun's options that only say where ranks meet. We see to that ourselves.
_MEETING = {"--master-port", "--master-addr", "--rdzv-backend", "--rdzv-endpoint", "--rdzv-id", "--node-rank"}


@dataclass
class Command:
    text: str
    script: str = ""
    module: str | None = None
    args: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    ranks: int | None = None


def is_recording(text: str) -> bool:
    """A recording is named by its path alone, spaces and all."""
    path = os.path.expanduser(text)
    return not text.endswith(".py") and (os.path.isfile(path) or (text.endswith(".run") and ".py " not in text))


def parse(text: str) -> Command:
    try:
        words = [text] if os.path.isfile(text) else shlex.split(text)
    except ValueError as error:
        raise UsageError(f"{text!r} is not a whole command: {str(error).lower()}") from None
    if shell := _SHELL.intersection(words):
        raise UsageError(f"{text!r} uses {shell.pop()}, and each side is one command with no shell")
    command = Command(text)
    while words and (match := _VARIABLE.fullmatch(words[0])):
        command.variables[match[1]], words = match[2], words[1:]
    words = _without_launcher(words, command)
    is_module = words[:1] in (["-m"], ["--module"])
    if not (words := words[is_module:]):
        raise UsageError(f"{text!r} names no script")
    target, *command.args = words
    command.script, command.module = modules.find(target) if is_module else (os.path.expanduser(target), None)
    if not is_module and not target.endswith(".py") and not os.path.exists(command.script):
        raise UsageError(f"{text!r} has to run a Python script: by itself, with python or with torchrun")
    targets.require_script(command.script)
    return command


def _without_launcher(words: list[str], command: Command) -> list[str]:
    program = os.path.basename(words[0]) if words else ""
    if _PYTHON.fullmatch(program):
        words = words[2:] if words[1:2] == ["-u"] else words[1:]
        if words[:2] != ["-m", "torch.distributed.run"]:
            return words
        return _without_torchrun(words[2:], command)
    return _without_torchrun(words[1:], command) if program == "torchrun" else words


def _without_torchrun(words: list[str], command: Command) -> list[str]:
    command.ranks = 1
    while words and words[0].startswith("--") and words[0] != "--module":
        flag, has_value, value = words.pop(0).partition("=")
        flag = flag.replace("_", "-")
        if flag == "--standalone":
            continue
        value = value if has_value or not words else words.pop(0)
        if flag in ("--nproc-per-node", "--nproc"):
            number = int(value) if value.isdecimal() else value
            command.ranks = parse_options({"ranks": number}, lambda _: "torchrun --nproc-per-node")["ranks"]
        elif flag not in _MEETING and (flag, value) != ("--nnodes", "1"):
            raise UsageError(f"{command.text!r}: compare starts the ranks itself, on this machine; leave out {flag}")
    return words
