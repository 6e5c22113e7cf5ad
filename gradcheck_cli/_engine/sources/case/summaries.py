"""The table of a case's inputs, outputs and gradients."""

from collections.abc import Iterable, Iterator
from typing import Literal

import torch
from torch import Tensor

from ...._model.records import TensorSummary
from ...call.traced_run import TracedRun
from ...devices import shown
from ...util.precision import dtype_name
from ...util.tensors import is_dense


def summaries(run: TracedRun) -> Iterator[TensorSummary]:
    subject, evaluation = run.subject, run.evaluation
    pairs = zip(subject.slots, subject.values, strict=True)
    yield from _summaries(
        "input", ((slot.name, value) for slot, value in pairs if slot.kind in ("argument", "parameter"))
    )
    yield from _summaries(
        "output", zip((output.name for output in run.forward.outputs), evaluation.outputs, strict=True)
    )
    yield from _summaries("gradient", zip(subject.names, evaluation.gradients, strict=False))


def _summaries(
    role: Literal["input", "output", "gradient"], named: Iterable[tuple[str, Tensor | None]]
) -> Iterator[TensorSummary]:
    for name, tensor in named:
        if tensor is None or tensor.is_nested:
            continue
        low = high = None
        if is_dense(tensor) and tensor.numel():
            values = tensor.detach().cpu()
            values = values.abs() if values.is_complex() else values
            low, high = (
                float(end)
                for end in (values if values.dtype in (torch.float32, torch.float64) else values.double()).aminmax()
            )
        yield TensorSummary(
            role, name, tuple(tensor.shape), dtype_name(tensor.dtype), str(shown(tensor.device)), low, high
        )
