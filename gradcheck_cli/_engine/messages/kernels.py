"""Wording what is wrong inside a kernel. What is particular to CUDA and C++ is in `native`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from ..._model.records import Finding
from ..._model.wording import count
from ..call.writers import KernelStore
from ..devices.kernels import FILLER, Access, Hazard, KernelLaunch, KernelLog, Rejection, UninitialisedRead
from ..numeric.closeness import Difference
from ..trace.facts import NonFiniteOrigin
from ..util import source
from ..util.precision import dtype_name
from ..util.source import Label, Site
from ..util.tensors import element
from . import native
from .labels import labels_of


def _launched(launch: KernelLaunch) -> Label:
    return native.launched(launch) if launch.is_native else (launch.site, f"{launch.kernel} is launched here")


def _program(access: Access) -> str:
    return f"program {access.program[0] if len(access.program) == 1 else access.program}"


def _evidence(launch: KernelLaunch, **details: Any) -> dict[str, Any]:
    config = {"config": launch.tuning.config} if launch.tuning and launch.tuning.config else {}
    known = {name.replace("_", " "): value for name, value in details.items() if value is not None}
    return {"kernel": launch.kernel, **known, **config}


def rejected_finding(launch: KernelLaunch, rejection: Rejection) -> Finding:
    if launch.is_native:
        return native.refused_finding(launch, rejection)
    hint = (
        "Use smaller blocks, or fewer stages or warps."
        if "shared memory" in rejection.reason
        else "Mend what the compiler refuses. TRITON_INTERPRET=1 accepts more than it does."
    )
    places = source.locations([(rejection.site, "this is refused"), _launched(launch)])
    message = f"{launch.kernel} would not run on an sm_90 GPU: {rejection.reason}"
    return Finding("kernel-compile", message, hint, places, _evidence(launch), names=(launch.kernel,))


def hazard_finding(launch: KernelLaunch, hazard: Hazard) -> Finding:
    if launch.is_native:
        return native.hazard_finding(launch, hazard)
    return _stray(launch, hazard) if hazard.other is None else _race(launch, hazard, hazard.other)


def _stray(launch: KernelLaunch, hazard: Hazard) -> Finding:
    access, extent = hazard.access, hazard.extent
    where = f"outside its storage, which spans offsets {extent.start} to {extent.stop - 1}"
    if hazard.argument is None:
        where = "far from all of its arguments"
    elif not extent:
        where = "although it is empty"
    message = f"{_program(access)} of {launch.kernel} {access.verb} {hazard.element}, {where}"
    hint = "Mask the lanes beyond the end, or mend the offset: compare the grid and the strides with the shape."
    places = source.locations([(access.site, f"this {access.verb} out of bounds"), _launched(launch)])
    evidence = _evidence(launch, argument=hazard.argument, element=hazard.element, program=list(access.program))
    return Finding("out-of-bounds", message, hint, places, evidence, names=(launch.kernel,))


def _race(launch: KernelLaunch, hazard: Hazard, other: Access) -> Finding:
    access = hazard.access
    message = (
        f"{_program(other)} of {launch.kernel} {other.verb} {hazard.element}, and {_program(access)} {access.verb} it, "
        "in no fixed order"
    )
    hint = (
        "Accumulate with tl.atomic_add into a buffer that is zeroed before the launch, give each program its own "
        "elements, or split the work into two launches."
    )
    if other is access:
        message = f"two lanes of {_program(access)} of {launch.kernel} store different values to {hazard.element}"
        hint = "Only one of them lands. Use tl.atomic_add where indices repeat."
    # The plain store is the line to edit.
    ordered = sorted([access, other], key=lambda one: one.verb != "stores")
    places = source.locations([*((one.site, f"{_program(one)} {one.verb} it") for one in ordered), _launched(launch)])
    evidence = _evidence(
        launch,
        argument=hazard.argument,
        element=hazard.element,
        program=list(access.program),
        other_program=list(other.program),
    )
    return Finding("data-race", message, hint, places, evidence, names=(launch.kernel,))


def blank_finding(launch: KernelLaunch, blank: UninitialisedRead, difference: Difference) -> Finding:
    if launch.is_native:
        return native.blank_finding(launch, blank, difference)
    made: Label = blank.made, "it is allocated here, and not filled"
    if access := blank.access:
        message = f"{_program(access)} of {launch.kernel} {access.verb} {blank.element}, which nothing has written"
        labels = [(access.site, "it is read here"), made]
    else:
        message = f"{launch.kernel} leaves {count(blank.elements, 'element')} unwritten, from {blank.element} on"
        labels = [made, *[(site, "this stores the rest") for site, to in launch.stores.items() if to == blank.argument]]
    hint = "Allocate it with torch.zeros, or make the grid and the masks cover every element."
    program = list(access.program) if access else None
    evidence = _evidence(launch, argument=blank.argument, element=blank.element, program=program)
    places = source.locations([*labels, _launched(launch)])
    message += f", and {difference.what} depends on that"
    return Finding("uninitialised-read", message, hint, places, evidence, names=(launch.kernel,))


def masked_finding(launch: KernelLaunch, argument: str, access: Access, difference: Difference) -> Finding:
    if launch.is_native:
        return native.shuffle_finding(launch, access, difference)
    message = (
        f"{launch.kernel} loads {argument} with a mask and no other=, and the masked lanes reach {difference.what}"
    )
    hint = (
        "They are undefined, and 0 on NVIDIA's GPUs. Give other= a value that changes nothing: "
        '0 for a sum, float("-inf") for a maximum.'
    )
    places = source.locations([(access.site, "the masked lanes are undefined"), _launched(launch)])
    evidence = _evidence(launch, argument=argument, program=list(access.program))
    evidence |= difference.evidence("with 0", f"with {FILLER:g}")
    return Finding("uninitialised-read", message, hint, places, evidence, "warning", names=(launch.kernel,))


def from_kernel(finding: Finding, origin: NonFiniteOrigin | None, kernel_log: KernelLog) -> Finding:
    """Blame a non-finite finding on the kernel that stored the value, if one did.

    The trace does not see a kernel fill a buffer, and takes it to be uninitialised.
    """
    if kernel_log.nonfinite is None or (origin is not None and origin.kind != "uninitialised"):
        return finding
    launch, (access, where, value) = kernel_log.nonfinite
    hint = "Look above that line for an exp that overflows, a division by 0, a log of 0, or inf - inf."
    if launch.is_native:
        actor, place = native.actor_in(launch, access), native.place_of(access)
    else:
        actor, place = f"{_program(access)} of {launch.kernel}", {"program": list(access.program)}
        hint += " Masked lanes take part in all of those, with the value of other=."
    message = f"{actor} {access.verb} {where}, which becomes {value}"
    places = source.locations([(access.site, f"this writes {value}"), _launched(launch)])
    evidence = _evidence(launch, element=where, **place)
    names = (*finding.names, launch.kernel)
    return Finding("non-finite", message, hint, places, evidence, names=names)


def kernel_narrows(launch: KernelLaunch, narrow: torch.dtype, given: torch.dtype) -> Finding:
    message = f"{launch.kernel} rounds values to {dtype_name(narrow)}, although the inputs are {dtype_name(given)}"
    hint = f"Keep to the dtype of its pointers. If it is meant, waive it with --ignore precision-loss:{launch.kernel}."
    places = source.locations([(launch.narrowings[narrow], "the values are narrowed here"), _launched(launch)])
    evidence = _evidence(launch, inputs=dtype_name(given), computed_in=dtype_name(narrow))
    return Finding("precision-loss", message, hint, places, evidence, "warning", names=(launch.kernel,))


def trials_remain(launch: KernelLaunch, difference: Difference) -> Finding:
    """The finding for a result that is changed by the trial runs of autotune."""
    assert launch.tuning is not None
    message = f"the trial runs that autotune makes of {launch.kernel} change {difference.what}"
    hint = (
        "The first call with each new key runs the kernel many times. Give triton.autotune reset_to_zero for what it "
        "accumulates into, and restore_value for what it updates in place."
    )
    stores = [(site, f"this writes {argument}") for site, argument in launch.stores.items()]
    places = source.locations([(launch.tuning.site, "it is autotuned here"), *stores[-1:], _launched(launch)])
    evidence = {"kernel": launch.kernel, **difference.evidence("first call", "later calls")}
    return Finding("nondeterministic", message, hint, places, evidence, names=(launch.kernel, difference.name))


def config_differs(
    launch: KernelLaunch, firsts: Mapping[Site, KernelLaunch], difference: Difference, writer: KernelStore | None
) -> Finding:
    assert launch.tuning is not None
    first = firsts[launch.tuning.site].tuning
    assert first is not None
    message = (
        f"{difference.what} is {difference.ours:.6g} at {element(difference.name, difference.index)} "
        f"where {first.config} gives {difference.theirs:.6g}"
    )
    hint = "Any config can win on some GPU. Look for a loop count, a grid or a mask that suits only one block size."
    stores = [(site, f"this stores {argument}") for site, argument in launch.stores.items()]
    own = (
        [_written(writer, difference.role, difference.name, difference.index)]
        if writer and writer.site in launch.stores
        else stores
    )
    places = source.locations([*own[-1:], (launch.tuning.site, "it is autotuned here"), _launched(launch)])
    evidence = _evidence(launch) | difference.evidence("with this config", "with the first")
    return Finding(f"wrong-{difference.role}", message, hint, places, evidence, names=(launch.kernel, difference.name))


def in_config(finding: Finding, launch: KernelLaunch) -> Finding:
    assert launch.tuning is not None
    message = f"{finding.message}, if autotune picks {launch.tuning.config} for {launch.kernel}"
    return replace(finding, message=message, evidence={**finding.evidence, "config": launch.tuning.config})


def _written(writer: KernelStore, role: str, name: str, index: list[int]) -> Label:
    where = element(name, index) if role == "output" else f"the gradient at {element(name, index)}"
    return writer.site, f"this stores {where}" if writer.has_stored else f"nothing stored {where}; this stores the rest"


def with_writer(finding: Finding, writer: KernelStore | None) -> Finding:
    """Add to a wrong gradient's finding the kernel's store that wrote the element.

    A store in forward comes second, since backward may have misused what it stored.
    """
    if writer is None:
        return finding
    stores = writer.launch.stores
    labels = [label for label in labels_of(finding) if all(label[0] != site._replace(function="") for site in stores)]
    written = _written(writer, "gradient", finding.evidence["input"], finding.evidence["index"])
    if writer.launch.in_backward:
        labels.insert(0, written)
    else:
        labels.insert(1, (writer.site, "backward uses what this stores"))
    hint = finding.hint
    if not writer.has_stored and writer.launch.in_backward:
        limits = "the launch's size and the loops" if writer.launch.is_native else "the grid and the masks"
        labels.insert(1, _launched(writer.launch))
        hint = f"Nothing stored that element: compare {limits} with the shape. {hint}".strip()
    evidence = {**finding.evidence, **_evidence(writer.launch)}
    return replace(finding, hint=hint, locations=source.locations(labels), evidence=evidence)


def at_writer(finding: Finding, kernel_log: KernelLog, difference: Difference, writer: KernelStore | None) -> Finding:
    """Lead with the store that wrote the element that differs, in place of whichever store came last."""
    if writer is None:
        return finding
    stores = {site._replace(function="") for launch in kernel_log.launches.values() for site in launch.stores}
    written = _written(writer, difference.role, difference.name, difference.index)
    labels = [written, *(label for label in labels_of(finding) if label[0] not in stores)]
    return replace(finding, locations=source.locations(labels))


def written_by(finding: Finding, writer: KernelStore) -> Finding:
    """Put the store that overwrote a tensor of the caller's first, and the launch that gave it that tensor next."""
    labels = [(writer.site, f"this overwrites it, as {writer.launch.stores[writer.site]}"), _launched(writer.launch)]
    return replace(finding, locations=source.locations([*labels, *labels_of(finding)[:1]]))
