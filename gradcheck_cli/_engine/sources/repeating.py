"""Repeating a call from the middle of a program, with all that was switched on around it set aside."""

import contextlib
import io
import itertools
import logging
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from .. import devices
from ..call.isolating import call_subject
from ..call.repeatable import Meter, RepeatableCall
from ..compat import torch_private, torch_transforms
from ..hooks import compiling, intercept
from ..trace.facts import Sample
from ..util.tensors import is_dense
from ..util.trees import map_tensors, named_leaves, tensors_in


@contextlib.contextmanager
def repeating(sample: Sample, meter: Meter) -> Iterator[RepeatableCall]:
    """Make the sample repeatable, hidden from the trace, the logs and the program's autocast and transforms."""
    with intercept.suspended(), contextlib.redirect_stdout(io.StringIO()), contextlib.ExitStack() as undo:
        undo.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        for scope in (
            np.errstate(all="ignore"),
            torch_transforms.outside_transforms(),
            torch_private.outside_the_running_pass(),
            compiling.eagerly(),
            _mocks_undisturbed(),
            *(torch.autocast(kind, enabled=False) for kind in devices.autocast_types()),
        ):
            undo.enter_context(scope)
        for device in {tensor.device for tensor in tensors_in(sample.args, sample.kwargs)}:
            undo.enter_context(devices.backend_of(device).exact_arithmetic())
        subject = call_subject(sample, meter, live=True)
        undo.callback(subject.random.restore)
        undo.enter_context(_other_gradients_kept(subject))
        yield subject


@contextlib.contextmanager
def _other_gradients_kept(subject: RepeatableCall) -> Iterator[None]:
    """A backward that runs a pass of its own, as a checkpoint's does, may reach tensors that the subject does not know.

    Their `.grad` is put back, and what the program's graph has saved is not freed.
    """
    known = {id(slot.tensor) for slot in subject.slots}
    earlier: WeakTensorKeyDictionary = WeakTensorKeyDictionary()

    def set_aside(leaves: Iterable[Tensor]) -> None:
        for leaf in leaves:
            if id(leaf) not in known and leaf not in earlier:
                earlier[leaf], leaf.grad = leaf.grad, None

    try:
        with torch_private.retaining_graphs(set_aside):
            yield
    finally:
        for leaf, gradient in list(earlier.items()):
            leaf.grad = gradient


@contextlib.contextmanager
def _mocks_undisturbed() -> Iterator[None]:
    """Make a mock that gives out a series of results keep its place in it, so that each call gets the same."""
    mixin: Any = mock.CallableMixin
    execute = mixin._execute_mock_call

    def without_advancing(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self.side_effect, Iterator):
            return execute(self, *args, **kwargs)
        kept, self.side_effect = itertools.tee(self.side_effect)
        try:
            return execute(self, *args, **kwargs)
        finally:
            self.side_effect = kept

    with mock.patch.object(mixin, "_execute_mock_call", without_advancing):
        yield


@contextlib.contextmanager
def lending(sample: Sample, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[Sample]:
    """The sample with the caller's own tensors as its arguments, which for the while hold what the copies held.

    A solver is given both a closure and the tensors that it reads, and the closure has to see each probe. Whoever else
    refers to those tensors, autograd included, finds them unchanged afterwards.
    """
    trees = (named_leaves((tuple(args), dict(kwargs))), named_leaves((sample.args, sample.kwargs)))
    originals = {id(copy): (own, copy) for (_, own), (_, copy) in zip(*trees, strict=True) if _can_lend(own)}
    with contextlib.ExitStack() as undo:
        lent = {
            key: own for key, (own, copy) in originals.items() if undo.enter_context(torch_private.swapped(own, copy))
        }
        own_args, own_kwargs = map_tensors((sample.args, sample.kwargs), lambda copy: lent.get(id(copy), copy))
        leaves = tuple((leaf, lent.get(id(copy), copy)) for leaf, copy in sample.leaves)
        yield replace(sample, args=own_args, kwargs=own_kwargs, leaves=leaves)


def _can_lend(value: object) -> bool:
    return isinstance(value, Tensor) and type(value) in (Tensor, torch.nn.Parameter) and is_dense(value)
