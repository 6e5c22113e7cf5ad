"""Hooks on every module that log its rows, and the gradients that come back to them."""

import contextlib
import functools
import hashlib
import marshal
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from ..._runs.logs import DEAD, LIVE, UNKNOWN, Array, ModuleLog, Rows
from ..compat import torch_private
from ..devices import in_use, is_foreign
from ..util import source
from ..util.randomness import RandomState
from ..util.source import Site
from ..util.tensors import is_readable
from ..util.trees import reachable_tensors, tensors_in
from .sketches import row_width, signatures

MAX_ROWS = 2**16  # of one module in one step. With more it is not compared

Hook = Callable[..., Any]


@dataclass
class _Call:
    signatures: Tensor
    states: Array
    is_training: bool  # it ran with gradients on, and so is no evaluation
    pull: Array | None = None
    tokens: Array | None = None
    source: int = 0  # the storage of those


@dataclass
class _Module:
    given: list[_Call] = field(default_factory=list)
    output: list[_Call] = field(default_factory=list)
    widths: dict[str, set[int]] = field(default_factory=lambda: {"given": set(), "output": set()})
    follows_a_draw: bool = False


def generator_state() -> str:
    return hashlib.blake2b(marshal.dumps(RandomState((), in_use()).fingerprint(), 2), digest_size=8).hexdigest()


class ModuleHooks:
    """Logs the modules that `name_of` has a name for. `guarded` keeps our errors from the user's code."""

    def __init__(self, name_of: Callable[[nn.Module], str | None], guarded: Callable[[Hook], Hook]) -> None:
        self.scale = 1.0  # of the running backward pass's loss
        self.first_call: str | None = None
        self.state_at_start: str | None = None  # of the generators, when the pass called its first module
        self.calls: dict[str, tuple[nn.Module, Site | None]] = {}  # each module, and a line that calls it
        self.dtypes: set[torch.dtype] = set()
        self.on_output: Callable[[str, nn.Module, Any], Any] = lambda name, module, output: None  # may replace it
        self._name_of, self._guarded, self._depth = name_of, guarded, 0
        self._open: dict[str, _Module] = {}
        self._returned: dict[str, _Module] = {}
        self._embedded: list[_Call] = []  # since the outermost call began
        self._called: set[str] = set()  # the same
        self._shared: set[str] = set()  # such as one ReLU for all layers, whose rows say nothing about a place

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with (
            register_module_forward_pre_hook(self._guarded(self._before)),
            register_module_forward_hook(self._guarded(self._after), with_kwargs=True, always_call=True),
        ):
            yield

    def _before(self, module: nn.Module, args: Sequence[Any]) -> None:
        self._depth += 1
        if torch_private.is_being_recorded() or (name := self._name_of(module)) is None:
            return
        self.state_at_start = self.state_at_start or generator_state()
        if self.first_call is None and torch.is_grad_enabled():
            self.first_call = name
        if name in self._called and next(module.parameters(), None) is None:
            self._shared.add(name)
        self._called.add(name)
        if name not in self.calls:
            self.calls[name] = module, source.nearest_line()
        self._log(self._open.setdefault(name, _Module()), "given", tensors_in(args))

    def _after(self, module: nn.Module, args: Sequence[Any], *rest: Any) -> Any:
        """torch passes the keywords and the output, but after an error only the output."""
        self._depth = max(self._depth - 1, 0)
        kwargs: Mapping[str, Any] = rest[0] if len(rest) > 1 else {}
        name, replaced = None if torch_private.is_being_recorded() else self._name_of(module), None
        if name in self._open and rest[-1] is not None:
            replaced = self._returns(name, module, args, kwargs, rest[-1])
        if not self._depth:
            arguments = set(map(torch_private.storage_key, tensors_in(args, kwargs)))
            for call in (call for call in self._embedded if call.source not in arguments):
                call.tokens = None  # they were made inside the model, as positions are
            self._embedded.clear()
            self._called.clear()
        return replaced

    def _returns(
        self, name: str, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], output: Any
    ) -> Any:
        log = self._returned.setdefault(name, self._open[name])
        if not args:
            self._log(log, "given", tensors_in((), kwargs))
        replaced = self.on_output(name, module, output)
        tensors = [tensor for _, tensor in reachable_tensors(output if replaced is None else replaced, "")]
        call = self._log(log, "output", tensors)
        if call and isinstance(module, nn.Embedding) and args and args[0].numel() == len(call.states):
            call.tokens, call.source = (
                args[0].detach().flatten().cpu().numpy().copy(),
                torch_private.storage_key(args[0]),
            )
            self._embedded.append(call)
        if not torch_private.in_autograd_engine():
            log.follows_a_draw = log.follows_a_draw or generator_state() != self.state_at_start
        return replaced

    def _log(self, log: _Module, side: str, tensors: Sequence[Tensor]) -> _Call | None:
        tensor, calls = next(filter(_has_rows, tensors), None), getattr(log, side)
        if tensor is None:
            return None
        self.dtypes.add(tensor.dtype)
        if sum(len(call.states) for call in calls) + tensor.numel() // row_width(tensor) > MAX_ROWS:
            log.widths[side].add(0)
            return None
        log.widths[side].add(row_width(tensor))
        rows = signatures(tensor)
        calls.append(call := _Call(rows, np.full(len(rows), UNKNOWN, np.int8), torch.is_grad_enabled()))
        if tensor.grad_fn is not None:
            call.states[:] = DEAD
            tensor.register_hook(self._guarded(functools.partial(self._came_back, call)))
        return call

    def _came_back(self, call: _Call, gradient: Tensor | None) -> None:
        if gradient is None or not _has_rows(gradient) or torch_private.is_being_recorded():
            return
        pulled = signatures(gradient).double() / self.scale
        call.states[pulled.any(1).numpy()] = LIVE
        rows = torch.cat([torch.ones_like(pulled[:, :1]), call.signatures.double()], 1)
        pull = (rows.T @ pulled).numpy()
        call.pull = pull if call.pull is None else call.pull + pull

    def take(self) -> dict[str, ModuleLog]:
        """Return what has been logged, and begin anew."""
        logs = {name: _as_log(module) for name, module in self._returned.items() if name not in self._shared}
        self._open, self._returned, self.first_call = {}, {}, None
        return logs


def _has_rows(tensor: Tensor) -> bool:
    is_plain = is_readable(tensor) and not is_foreign(tensor) and tensor.is_floating_point()
    return is_plain and tensor.dim() > 0 and tensor.numel() > 0


def _as_log(module: _Module) -> ModuleLog:
    embedded = [call for call in module.output if call.tokens is not None]
    embedded = [call for call in embedded if call.pull is not None] or embedded  # not those of an evaluation
    tokens = [np.stack([call.tokens, call.states], 1) for call in embedded if call.tokens is not None]
    given, output = _as_rows(module.given, module.widths["given"]), _as_rows(module.output, module.widths["output"])
    return ModuleLog(given, output, np.concatenate(tokens) if tokens else None, module.follows_a_draw)


def _as_rows(calls: Sequence[_Call], widths: set[int]) -> Rows | None:
    if len(widths) != 1 or not calls:
        return None
    calls = [call for call in calls if call.is_training] or calls
    pulls = [call.pull for call in calls if call.pull is not None]
    rows, states = torch.cat([call.signatures for call in calls]).numpy(), np.concatenate([one.states for one in calls])
    return Rows(next(iter(widths)), rows, states, np.sum(pulls, axis=0) if pulls else None)
