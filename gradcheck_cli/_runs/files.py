"""A recorded run as a zip file of JSON and safetensors. It holds no pickle, and no absolute path."""

import contextlib
import dataclasses
import functools
import json
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from .._model.paths import shown
from .._model.records import Location
from .._model.settings import UsageError
from .logs import Array, Header, ModuleLog, ModulePlaces, ParameterLog, Rows, StepLog, Weight

FORMAT, VERSION = "gradcheck-cli run", 1
HEADER = "run.json"
_ARRAY = "array"  # the one key of a JSON object that stands for an array
_MALFORMED = (KeyError, TypeError, ValueError, AttributeError, NotImplementedError)

Keep = Callable[[str, Mapping[str, Array]], None]


def part_of(folder: str, rank: int) -> str:
    return f"{folder}/rank{rank}.zip"


def weight_member(number: int) -> str:
    return f"weights/{number}"


def gradient_member(step: int, number: int) -> str:
    return f"gradients/{step}/{number}"


class Writer:
    """Appends to one rank's part. The file is whole between two calls, since its process may be ended at any time."""

    def __init__(self, folder: str, rank: int) -> None:
        self._path, self._rank = part_of(folder, rank), rank

    @contextlib.contextmanager
    def keeping(self) -> Iterator[Keep]:
        """Yield what stores weights or gradients. All ranks have the same ones, so only the first does."""
        with zipfile.ZipFile(self._path, "a") as archive:
            yield (lambda member, arrays: None) if self._rank else functools.partial(_put_arrays, archive)

    def step(self, number: int, log: StepLog) -> None:
        arrays: dict[str, Array] = {}
        text = json.dumps(_plain(log, arrays))
        with zipfile.ZipFile(self._path, "a") as archive:
            archive.writestr(f"steps/{number}/{self._rank}.json", text)
            _put_arrays(archive, f"steps/{number}/{self._rank}", arrays)

    def header(self, header: Header) -> None:
        with zipfile.ZipFile(self._path, "a") as archive:
            archive.writestr(HEADER, json.dumps({"format": FORMAT, "version": VERSION, **_plain(header, {})}))


def _put_arrays(archive: zipfile.ZipFile, member: str, arrays: Mapping[str, Array]) -> None:
    archive.writestr(f"{member}.safetensors", safetensors.numpy.save(dict(arrays)))


def _plain(value: Any, arrays: dict[str, Array]) -> Any:
    if isinstance(value, np.ndarray):
        arrays[key := str(len(arrays))] = np.ascontiguousarray(value)
        return {_ARRAY: key}
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping):
        return {key: _plain(item, arrays) for key, item in value.items()}
    return [_plain(item, arrays) for item in value] if isinstance(value, list | tuple) else value


def is_finished(folder: str) -> bool:
    """Whether the first rank has written all of its part."""
    if not zipfile.is_zipfile(part_of(folder, 0)):
        return False
    with zipfile.ZipFile(part_of(folder, 0)) as archive:
        return HEADER in archive.namelist()


def join_parts(folder: str, ranks: int) -> None:
    """Add the other ranks' steps to the part of rank 0."""
    with zipfile.ZipFile(part_of(folder, 0), "a") as whole:
        for rank in range(1, ranks):
            with zipfile.ZipFile(part_of(folder, rank)) as part:
                for name in (name for name in part.namelist() if name != HEADER):
                    whole.writestr(name, part.read(name))


class Recording:
    """Reads a run. Any damage is a UsageError that names the file."""

    def __init__(self, path: str) -> None:
        self.path = path
        with self._reading():
            self._archive = zipfile.ZipFile(path)
            fields = json.loads(self._archive.read(HEADER))
            if fields.pop("format") != FORMAT:
                raise ValueError("it is of another kind")
            if (version := fields.pop("version")) != VERSION:
                raise UsageError(f"{shown(path)} has version {version} of the format; upgrade gradcheck-cli to read it")
            self.header = _header(fields)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UsageError(f"{shown(self.path)} cannot be read: {error.strerror or error}") from None
        except (zipfile.BadZipFile, zlib.error, SafetensorError, EOFError, *_MALFORMED) as error:
            cause = f"it is damaged, or `compare --record` did not write it ({error})"
            raise UsageError(f"{shown(self.path)} is no recorded run: {cause}") from None

    def close(self) -> None:
        self._archive.close()

    def verify(self) -> None:
        """Read all of it, so that damage shows before any script runs."""
        with self._reading():
            if member := self._archive.testzip():
                raise ValueError(f"the checksum of {member} is wrong")
        for number in range(self.header.steps):
            self.step(number)

    def arrays(self, member: str) -> dict[str, Array] | None:
        with self._reading():
            name = f"{member}.safetensors"
            return safetensors.numpy.load(self._archive.read(name)) if name in self._archive.NameToInfo else None

    def step(self, number: int) -> StepLog:
        """Return a step of all ranks together, whose losses and gradients are taken to be averaged."""
        with self._reading():
            members = [f"steps/{number}/{rank}" for rank in range(self.header.ranks)]
            parts = [_step(json.loads(self._archive.read(f"{one}.json")), self.arrays(one) or {}) for one in members]
            return _averaged(parts)


def _location(fields: Mapping[str, Any] | None) -> Location | None:
    return Location(**fields) if fields else None


def _header(fields: dict[str, Any]) -> Header:
    weights = [Weight(tuple(names), tuple(shape), *rest) for names, shape, *rest in fields.pop("weights")]
    modules = {name: ModulePlaces(*map(_location, places)) for name, places in fields.pop("modules").items()}
    return Header(**fields, weights=weights, modules=modules)


def _step(fields: dict[str, Any], arrays: Mapping[str, Array]) -> StepLog:
    def filled(plain: Mapping[str, Any]) -> dict[str, Any]:
        is_array = {key for key, value in plain.items() if isinstance(value, dict) and value.keys() == {_ARRAY}}
        return {key: arrays[value[_ARRAY]] if key in is_array else value for key, value in plain.items()}

    def module(plain: Mapping[str, Any]) -> ModuleLog:
        rows: dict[str, Any] = {key: plain[key] and Rows(**filled(plain[key])) for key in ("given", "output")}
        return ModuleLog(**filled(plain) | rows)

    nested: dict[str, Any] = {
        "modules": {name: module(one) for name, one in fields["modules"].items()},
        "parameters": {name: ParameterLog(**filled(one)) for name, one in fields["parameters"].items()},
        "places": {name: Location(**one) for name, one in fields["places"].items()},
    }
    return StepLog(**fields | nested)


def _averaged(parts: Sequence[StepLog]) -> StepLog:
    modules = {}
    for name in dict.fromkeys(name for part in parts for name in part.modules):
        own = [part.modules[name] for part in parts if name in part.modules]
        tokens = [one.tokens for one in own if one.tokens is not None]
        modules[name] = ModuleLog(
            _joined([one.given for one in own], len(parts)),
            _joined([one.output for one in own], len(parts)),
            np.concatenate(tokens) if tokens else None,
            any(one.follows_a_draw for one in own),
        )
    loss, draws = sum(part.loss for part in parts) / len(parts), [one for part in parts for one in part.draws]
    return dataclasses.replace(parts[0], modules=modules, loss=loss, draws=draws)


def _joined(parts: Sequence[Rows | None], ranks: int) -> Rows | None:
    known = [part for part in parts if part is not None]
    if len(known) < len(parts) or len({part.width for part in known}) != 1:
        return None
    pulls = [part.pull for part in known if part.pull is not None]
    signatures, states = (
        np.concatenate([one.signatures for one in known]),
        np.concatenate([one.states for one in known]),
    )
    return Rows(known[0].width, signatures, states, np.sum(pulls, axis=0) / ranks if pulls else None)
