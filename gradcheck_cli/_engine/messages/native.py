"""Wording what is wrong inside a CUDA kernel or a C++ function."""

from typing import Any

from ..._model.records import Finding, Location
from ..._model.wording import count
from ..devices.kernels import FILLER, Access, Hazard, KernelLaunch, Rejection, UninitialisedRead
from ..devices.native.errors import CompileError
from ..numeric.closeness import Difference
from ..util import source
from ..util.source import Label

_TO_EDIT = ("stores", "loads", "atomically updates")  # of two racing accesses, the likelier line to edit first
_BARRIER_HINT = "Every thread of the block must reach the same barrier. Move it out of the condition or the loop."


def _numbers(index: tuple[int, ...]) -> str:
    return str(index[0] if len(index) == 1 else index)


def actor(access: Access) -> str:
    """Who makes an access, without the kernel's name."""
    if access.thread:
        return f"thread {_numbers(access.thread)} of block {_numbers(access.program)}"
    return f"task {access.program[0]}" if access.program else "it"


def actor_in(launch: KernelLaunch, access: Access) -> str:
    if access.thread:
        return f"{actor(access)} of {launch.kernel}"
    return f"{actor(access)} of a parallel loop in {launch.kernel}" if access.program else launch.kernel


def launched(launch: KernelLaunch) -> Label:
    return launch.site, f"{launch.kernel} is {'launched' if launch.language == 'CUDA' else 'reached from'} here"


def place_of(access: Access, prefix: str = "") -> dict[str, Any]:
    """The evidence for who made an access."""
    if access.thread:
        return {f"{prefix}block": list(access.program), f"{prefix}thread": list(access.thread)}
    return {f"{prefix}task": access.program[0]} if access.program else {}


def _finding(code: str, message: str, hint: str, launch: KernelLaunch, hazard: Hazard, *labels: Label) -> Finding:
    evidence = {"kernel": launch.kernel, **place_of(hazard.access)}
    if hazard.argument:
        evidence |= {"argument": hazard.argument, "element": hazard.element}
    if hazard.other:
        evidence |= place_of(hazard.other, "other ")
    places = source.locations([*labels, (hazard.access.caller, "called from here"), launched(launch)])
    severity = "warning" if hazard.kind == "lockstep" else "error"
    return Finding(code, message, hint, places, evidence, severity, names=(launch.kernel,))  # type: ignore[arg-type]


def hazard_finding(launch: KernelLaunch, hazard: Hazard) -> Finding:
    if hazard.kind in ("stray", "freed", "past an array"):
        return _stray(launch, hazard)
    if hazard.other is None:
        return _refused_access(launch, hazard)
    if hazard.kind in ("race", "lockstep"):
        return _race(launch, hazard, hazard.other)
    return _divergence(launch, hazard, hazard.other)


def _stray(launch: KernelLaunch, hazard: Hazard) -> Finding:
    access, extent = hazard.access, hazard.extent
    where = f"outside its storage, which spans offsets {extent.start} to {extent.stop - 1}"
    hint = "Compare the index with the size of the tensor, and the strides with its layout."
    if launch.language == "CUDA":
        hint = f"Let the threads beyond the end do nothing. {hint}"
    if hazard.kind == "freed":
        where = "after its tensor was freed"
        hint = "Keep the tensor in a variable for as long as its pointer is used. x.contiguous() may be a temporary."
    elif hazard.argument is None:
        where = "far from every tensor"
    elif not extent:
        where = "although it is empty"
    if hazard.cast:
        hint = "A tensor of floats is read as integers, which makes wild indices. Convert it, or keep it in int64."
    message = f"{actor_in(launch, access)} {access.verb} {hazard.element}, {where}"
    role = f"this {access.verb} out of bounds"
    if hazard.kind == "past an array":
        message, role = f"{actor_in(launch, access)} uses {hazard.element}", "this index is out of bounds"
        hint = "Make the array as long as its loop or its index needs, or refuse larger sizes before the call."
    labels = [(access.site, role), *filter(None, [hazard.cast])]
    return _finding("out-of-bounds", message, hint, launch, hazard, *labels)


def _refused_access(launch: KernelLaunch, hazard: Hazard) -> Finding:
    access, code = hazard.access, "backward-error" if launch.in_backward else "forward-error"
    subject = actor_in(launch, access)
    message, hint = f"{subject} {hazard.element}", "Mend what leads there, or refuse such an input before the call."
    if hazard.kind == "wrong type":
        code, message = "dtype-mismatch", f"{subject} asks for the pointer of {hazard.argument}: {hazard.element}"
        hint = "Convert the tensor, or ask for a pointer to the type that it has."
    elif hazard.kind == "misaligned":
        message = f"{subject} {access.verb} {hazard.element}, which is a misaligned address on a GPU"
        hint = "A contiguous view can start anywhere. Check the pointer's alignment, or clone the tensor."
    elif hazard.kind == "wrong space" and launch.language == "CUDA":
        code, message = "device-mismatch", f"{subject} {access.verb} {hazard.element}, which is in the host's memory"
        hint = "Move the tensor to the device before the launch, and pass small arrays by value."
    elif hazard.kind == "wrong space":
        code, message = (
            "device-mismatch",
            f"{subject} {access.verb} {hazard.element} on the host, but it is on the device",
        )
        hint = "Copy it with .cpu() or .item() first, or read it in a kernel."
    return _finding(code, message, hint, launch, hazard, (access.site, "it fails here"))


def _race(launch: KernelLaunch, hazard: Hazard, other: Access) -> Finding:
    access = hazard.access
    message = (
        f"{actor_in(launch, other)} {other.verb} {hazard.element}, and {actor(access)} {access.verb} it, "
        "in no fixed order"
    )
    hint = "Give each task its own elements, as by sharing out the batch, or declare the variable inside the loop."
    if hazard.kind == "lockstep":
        hint = (
            "That is safe only while a warp's lanes move in step, which no GPU since Volta promises. Add __syncwarp()."
        )
    elif access.thread:
        hint = "Accumulate with atomicAdd into zeros, give each thread its own elements, or use two launches."
        if access.program == other.program:
            hint += " If one is meant to come first, put __syncthreads() between them."
    ordered = sorted([access, other], key=lambda one: _TO_EDIT.index(one.verb))
    labels = [(one.site, f"{actor(one)} {one.verb} it") for one in ordered]
    return _finding("data-race", message, hint, launch, hazard, *labels)


def _divergence(launch: KernelLaunch, hazard: Hazard, other: Access) -> Finding:
    waits, hint = f"{actor_in(launch, hazard.access)} waits", _BARRIER_HINT
    message = f"{waits} at a barrier that {actor(other)} goes round"
    if hazard.kind == "other barrier":
        message = f"{waits} at one barrier, and {actor(other)} at another"
    elif hazard.kind == "absent lane":
        message = f"{waits} for the lanes of its mask, and {actor(other)} is one of them but never comes"
        hint = "Let all lanes of the mask make the call, or take the mask from __ballot_sync before the condition."
    labels = [(one.site, f"{actor(one)} waits here") for one in (hazard.access, other)]
    return _finding("data-race", message, hint, launch, hazard, *labels)


def refused_finding(launch: KernelLaunch, rejection: Rejection) -> Finding:
    hint = "Return early if there is nothing to do. Otherwise use a smaller block, or a loop over the grid's size."
    if "shared memory" in rejection.reason:
        hint = "Ask for less, or raise the kernel's limit with cudaFuncSetAttribute, to 227 KiB at most."
    places = source.locations([(rejection.site, "this launch is refused")])
    message = f"{launch.kernel} would not run on an sm_90 GPU: {rejection.reason}"
    return Finding("kernel-compile", message, hint, places, {"kernel": launch.kernel}, names=(launch.kernel,))


def blank_finding(launch: KernelLaunch, blank: UninitialisedRead, difference: Difference) -> Finding:
    made: Label = blank.made, "it is allocated here, and not filled"
    evidence = {"kernel": launch.kernel, "argument": blank.argument, "element": blank.element}
    hint = "Allocate it with zeros, or see that every element is written."
    if access := blank.access:
        message = f"{actor_in(launch, access)} {access.verb} {blank.element}, which nothing has written"
        labels, evidence = [(access.site, "it is read here"), made], evidence | place_of(access)
        if blank.made is None:
            hint = "Shared memory and that from cudaMalloc start as garbage. Write a neutral value to each element."
    else:
        message = f"{launch.kernel} leaves {count(blank.elements, 'element')} unwritten, from {blank.element} on"
        labels = [made, *[(site, "this stores the rest") for site, to in launch.stores.items() if to == blank.argument]]
    message += f", and {difference.what} depends on that"
    places = source.locations([*labels, launched(launch)])
    return Finding("uninitialised-read", message, hint, places, evidence, names=(launch.kernel,))


def shuffle_finding(launch: KernelLaunch, access: Access, difference: Difference) -> Finding:
    message = f"{actor_in(launch, access)} shuffles from a lane that takes no part, and that reaches {difference.what}"
    hint = "The value is undefined. Let idle lanes take part with a neutral value, or ignore what comes from them."
    places = source.locations([(access.site, "this gets an undefined value"), launched(launch)])
    evidence = {"kernel": launch.kernel, **place_of(access), **difference.evidence("with 0", f"with about {FILLER:g}")}
    return Finding("uninitialised-read", message, hint, places, evidence, "warning", names=(launch.kernel,))


def compile_finding(error: CompileError) -> Finding:
    own = (Location.at(error.site.file, error.site.line, "the compiler stops here"),) if error.site else ()
    places = (*own, *source.locations([(source.raised_at(error), "it is built here")]))
    return Finding(
        "load-error", f"the extension does not compile: {error}", "Mend that; nothing could be checked.", places
    )
