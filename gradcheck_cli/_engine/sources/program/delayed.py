"""Layers that return None for a weight and write its `.grad` themselves, during backward or after it.

Such a call cannot be judged alone. What every call owes the weight is added up, and compared with what the step gets.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...._model.records import Finding
from ...call.repeatable import Meter
from ...compat import torch_modes, torch_nodes, torch_private
from ...compat.bugs import OWN_CODE
from ...compat.torch_nodes import Node
from ...messages.steps import wrongly_written
from ...numeric.tolerances import VISIBLE
from ...trace.facts import Sample
from ...trace.graph import BackwardPass
from ...util.precision import TOLERANCE, epsilon
from ...util.source import Site
from ...util.tensors import is_readable
from ..modules import parameter_name
from .derivatives import Gradients, NoDerivative, sampled_upstream, true_derivative


@dataclass(eq=False)
class DelayedWrite:
    """A Function that has returned None for a parameter."""

    sample: Sample
    findings: dict[int, tuple[Sample, Finding]] = field(default_factory=dict)  # of a call by itself, by parameter
    matches: int = 0
    written: set[int] = field(default_factory=set)  # the parameters that have had more than autograd gave them


@dataclass(eq=False)
class _Account:
    """Of one parameter, since its gradient was last cleared or judged."""

    leaf: Tensor
    given: Tensor | None  # what it had to begin with, and what autograd has added
    owed: Tensor | None = None
    scale: float = 0.0  # the sum of the norms of what is owed
    dtypes: set[torch.dtype] = field(default_factory=set)
    debtors: set[Hashable] = field(default_factory=set)  # the Functions that returned None
    complete: bool = True  # each of their calls could be differentiated


class DelayedGradients:
    def __init__(self, meter: Meter, report: Callable[[Sample, Finding], None]) -> None:
        self.enabled = False  # only while someone calls `judge` at each step
        self.deferred: dict[Hashable, DelayedWrite] = {}  # by Function
        self._meter, self._report = meter, report
        self._accounts: dict[int, _Account] = {}
        self._writers: dict[int, Site | None] = {}  # by storage

    @property
    def any_open(self) -> bool:
        return bool(self._accounts)

    def codes_left(self, sample: Sample, leaf: Tensor) -> frozenset[str]:
        """Return the codes of the findings about this argument that would be left to the step."""
        identity, account = sample.call.callee.identity, self._accounts.get(id(leaf))
        if (deferred := self.deferred.get(identity)) is None or not isinstance(leaf, torch.nn.Parameter):
            return frozenset()
        if account is None or identity not in account.debtors:
            return frozenset({"backward-missing"} if id(leaf) in deferred.written else ())
        return frozenset({"backward-missing", "wrong-gradient"} if account.complete else {"backward-missing"})

    def defer(self, sample: Sample, finding: Finding, leaf: Tensor) -> None:
        """Keep such a finding, to report if the step gets no gradient for that parameter either."""
        identity, account = sample.call.callee.identity, self._accounts.get(id(leaf))
        if account is not None and identity in account.debtors:
            self.deferred[identity].findings.setdefault(id(leaf), (sample, finding))

    def written(self, storage: int, site: Site | None) -> None:
        if self._accounts:
            self._writers[storage] = site

    @contextlib.contextmanager
    def following(self, graph: BackwardPass) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            with OWN_CODE, torch_modes.untraced():
                for handle in self._hooks(graph):
                    undo.callback(handle.remove)
            yield
        self._accounts = {key: account for key, account in self._accounts.items() if account.debtors or graph.is_inner}

    def _hooks(self, graph: BackwardPass) -> Iterator[torch.utils.hooks.RemovableHandle]:
        for node, note in graph.notes.items():
            if note and note.op.call and torch_nodes.function_of(node) and (weights := _weights(node)):
                yield node.register_hook(functools.partial(self._after_call, graph, node))
                for leaf in weights.values():
                    self._accounts.setdefault(
                        id(leaf), _Account(leaf, None if leaf.grad is None else _dense(leaf.grad))
                    )
        for node in graph.notes:
            if type(node) is torch_nodes.LEAF_NODE and (account := self._accounts.get(id(node.variable))):
                yield node.register_prehook(functools.partial(self._accumulating, account))

    def _accumulating(self, account: _Account, gradients: Gradients) -> None:
        if gradients[0] is not None:
            with OWN_CODE, torch_modes.untraced():
                account.given = _plus(account.given, gradients[0])

    def _after_call(self, graph: BackwardPass, node: Node, returned: Gradients, upstream: Gradients) -> None:
        with OWN_CODE, torch.no_grad():
            owing = {
                edge: self._accounts.get(id(leaf)) for edge, leaf in _weights(node).items() if returned[edge] is None
            }
            if not owing or (op := graph.op(node)) is None or op.call is None:
                return
            true, dtype = self._true_gradients(sample := graph.sampled.get(node), node, len(upstream))
            if sample is not None:
                self.deferred.setdefault(op.call.callee.identity, DelayedWrite(sample))
            for edge, account in ((edge, account) for edge, account in owing.items() if account):
                account.debtors.add(op.call.callee.identity)
                account.complete &= true is not None
                if true is not None and (gradient := true[edge]) is not None:
                    account.owed, account.scale = _plus(account.owed, gradient), account.scale + _norm(gradient)
                    account.dtypes |= {dtype, gradient.dtype.to_real()}

    def _true_gradients(self, sample: Sample | None, node: Node, outputs: int) -> tuple[Gradients | None, torch.dtype]:
        with contextlib.suppress(NoDerivative):
            if sample is not None:
                derivative = true_derivative(sample, node, [sampled_upstream(sample, outputs)], self._meter)
                return derivative.gradients[0], derivative.lowest_precision
        return None, torch.float64

    def forget(self, leaves: Iterable[Tensor] | None = None) -> None:
        keys = list(self._accounts) if leaves is None else map(id, leaves)
        for key in keys:
            self._accounts.pop(key, None)
        if not self._accounts:
            self._writers.clear()

    def stored_in(self, storages: frozenset[int]) -> list[Tensor]:
        leaves = (account.leaf for account in self._accounts.values())
        return [leaf for leaf in leaves if leaf.grad is not None and torch_private.storage_key(leaf.grad) in storages]

    def judge(self, leaves: Iterable[Tensor]) -> bool:
        """Their gradients are final. Returns whether any was owed."""
        accounts = [account for leaf in leaves if (account := self._accounts.pop(id(leaf), None))]
        for account in accounts:
            for deferred in filter(None, map(self.deferred.get, account.debtors)):
                self._judge(account, deferred)
        return bool(accounts)

    def _judge(self, account: _Account, deferred: DelayedWrite) -> None:
        leaf, zeros = account.leaf, torch.zeros_like(account.leaf)
        given = zeros if account.given is None else account.given
        written = (zeros if leaf.grad is None else _dense(leaf.grad)) - given
        dtype = max((account.dtypes | {leaf.dtype.to_real()}) & TOLERANCE.keys(), key=epsilon, default=torch.bfloat16)
        rounding = VISIBLE * epsilon(leaf.dtype) * _norm(given)
        limit, size = VISIBLE * TOLERANCE[dtype] * account.scale + rounding, _norm(written)
        deferred.written |= {id(leaf)} if size > rounding else set()
        owed = zeros if account.owed is None else account.owed
        if id(leaf) not in deferred.written:
            if id(leaf) in deferred.findings:
                self._report(*deferred.findings.pop(id(leaf)))
        elif account.complete and (gap := _norm(written - owed)) > limit:
            writer = None if leaf.grad is None else self._writers.get(torch_private.storage_key(leaf.grad))
            share = gap / max(_norm(owed + given), _norm(written + given))
            self._report(deferred.sample, wrongly_written(deferred.sample.call, parameter_name(leaf), writer, share))
        elif account.complete and _norm(owed) > limit:
            deferred.matches += 1

    def finish(self) -> None:
        """What no step has judged stands as it was found, unless something did write a gradient."""
        for account in self._accounts.values():
            if account.leaf.grad is not None and account.given is None:
                for deferred in filter(None, map(self.deferred.get, account.debtors)):
                    deferred.written.add(id(account.leaf))
        for deferred in self.deferred.values():
            for key, (sample, finding) in deferred.findings.items():
                if key not in deferred.written or (finding.code == "wrong-gradient" and not deferred.matches):
                    self._report(sample, finding)
        self.forget()


def _weights(node: Node) -> dict[int, Tensor]:
    """The parameters that are arguments of a call, by their edges."""
    leaves = {edge: child.variable for edge, (child, _) in enumerate(node.next_functions) if hasattr(child, "variable")}
    return {edge: leaf for edge, leaf in leaves.items() if isinstance(leaf, torch.nn.Parameter) and is_readable(leaf)}


def _dense(tensor: Tensor) -> Tensor:
    return tensor.detach().to_dense().clone()


def _plus(total: Tensor | None, more: Tensor) -> Tensor:
    return _dense(more) if total is None else total + more.detach().to_dense()


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.detach().abs().cpu(), dtype=torch.float64))
