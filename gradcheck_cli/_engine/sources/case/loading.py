"""From a case function to a subject."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ...._model.case import Case
from ...._model.declarations import parse_declaration
from ...._model.records import Finding
from ...._model.settings import Settings
from ... import devices
from ...call.repeatable import Meter, Raised, RepeatableCall
from ...compat.bugs import raise_pending
from ...compat.torch_messages import text_of
from ...devices.backend import Backend
from ...messages.cases import STILL_LAZY, TAKES_ARGUMENTS, malformed, not_a_case
from ...messages.errors import load_failure
from ...trace.tracer import Tracer
from ...util import source
from ...util.precision import DIFFERENCING, dtype_name
from ...util.signatures import is_function_class, signature_of
from ...util.tensors import is_dense
from ...util.trees import size_of


class Unusable(Exception):
    """The case cannot be checked: through a fault of its own (a finding), or through a limit of ours (a reason)."""

    def __init__(self, reason: Finding | str) -> None:
        self.reason = reason


def load_case(build: Callable[[], Any], trace: Tracer, backend: Backend) -> Case:
    """The case is built under the trace, so that a finding can say where a tensor of it was made."""
    try:
        with torch.enable_grad(), trace.active():
            built = source.enter(build)
    except (Exception, SystemExit) as error:
        raise_pending()
        if isinstance(error, TypeError) and not source.frames(error) and _needs_arguments(build):
            raise Unusable(TAKES_ARGUMENTS) from None
        raise Unusable(backend.refusal(error) or load_failure(error, "")) from None
    if isinstance(built, tuple | list) and size_of(built) == 2:
        built = Case(*built)
    if not isinstance(built, Case):
        raise Unusable(not_a_case(built))
    names = {field: _several(getattr(built, field)) for field in ("ignore", "keep", "replicated", "assume")}
    if finding := malformed(case := replace(built, **names)):  # type: ignore[arg-type]
        raise Unusable(finding)
    if case.skip is not None:
        return case
    args = tuple(case.args) if type(case.args) in (tuple, list) else (case.args,)
    case = replace(case, assume=tuple(map(parse_declaration, case.assume)))
    return replace(case, fn=_applied(case.fn), args=args, reference=_applied(case.reference))


def _several(names: Any) -> tuple[Any, ...]:
    return tuple(names) if isinstance(names, tuple | list | set | frozenset) else (names,)


def _needs_arguments(build: Callable[..., Any]) -> bool:
    try:
        signature_of(build).bind()
    except TypeError:
        return True
    return False


def _applied(fn: Any) -> Any:
    """A Function's `apply`, looked up afresh: one that was bound before the hooks went in would escape them."""
    owner: Any = getattr(fn, "__self__", None) if getattr(fn, "__name__", None) == "apply" else fn
    return owner.apply if is_function_class(owner) else fn


def make_subject(
    case: Case, settings: Settings, meter: Meter, device: torch.device
) -> tuple[RepeatableCall, RepeatableCall | None]:
    """Return the call to check, and its twin on the CPU if it runs elsewhere."""
    _initialise_lazy(case, meter)
    subject = RepeatableCall.of(case.fn, case.args, case.kwargs, meter, helpers=[case.reference])
    for name, value in zip(subject.names, subject.inputs, strict=True):
        if not is_dense(value):
            kind = (
                "nested" if value.is_nested else "meta" if value.is_meta else str(value.layout).removeprefix("torch.")
            )
            raise Unusable(
                f"{name} is a {kind} tensor, which cannot be differenced; "
                "pass its values as a dense tensor and build it inside the function"
            )
        if value.dtype.to_real() not in DIFFERENCING and settings.dtype is None:
            raise Unusable(
                f"{name} is {dtype_name(value.dtype)}, which is too coarse to difference; use --dtype float32"
            )
    if settings.dtype is not None:
        subject = subject.cast(getattr(torch, settings.dtype).to_real())
    backend = devices.backend_of(device)
    if backend.is_host:
        return subject, None
    if not backend.has_float64 and any(value.dtype in (torch.float64, torch.complex128) for value in subject.values):
        raise Unusable(f"{device.type.upper()} has no float64; use --dtype float32")
    try:
        return subject.moved(device), subject.moved(torch.device("cpu"))
    except (RuntimeError, TypeError) as error:
        raise Unusable(f"the inputs cannot be moved to {device}: {text_of(error)[:200]}") from None


def warm_up(case: Case, meter: Meter) -> None:
    """Call the function once, and keep whatever it builds on its first call."""
    with contextlib.suppress(Raised), meter.user_code(backward=False), torch.no_grad():
        source.enter(case.fn, *case.args, **case.kwargs)


def _initialise_lazy(case: Case, meter: Meter) -> None:
    owner = getattr(case.fn, "__self__", case.fn)
    if isinstance(owner, torch.nn.Module) and any(map(torch.nn.parameter.is_lazy, owner.parameters())):
        warm_up(case, meter)
        if any(map(torch.nn.parameter.is_lazy, owner.parameters())):
            raise Unusable(STILL_LAZY)
