"""Every match on the text of an error. Only errors that torch raised are ever matched, and never the user's own."""

import dis
import re

import torch
import torch.distributed as dist
from torch.utils.checkpoint import CheckpointError

from ..._model.frames import is_machinery

LEAF_WRITTEN = r"leaf Variable that requires grad"
VIEW_WRITTEN = r"is a view and (is being|its base).*modified inplace"
NO_GRAPH = r"does not require grad and does not have a grad_fn|appears to not have been used in the graph"
INFERENCE_TENSOR = r"Inference tensors cannot be saved"
NUMPY_OF_GRAPH = r"Can't call numpy\(\) on Tensor that requires grad"
SCALAR_LOSS_NEEDED = r"implicitly created only for scalar"
GRAPH_FREED = r"backward through the graph a second time"
READY_TWICE = r"mark a variable ready only once"
SAVED_TENSOR_WRITTEN = r"modified by an inplace operation"
SAVED_TENSOR_SIZES = r"(?:Tensor|Type) ?\[([\d, ]*)\]"
NO_DERIVATIVE = r"derivative for .* is not implemented|not implemented for.*backward"
COMPILED_TWICE = r"aot_autograd does not currently support double backward|donated buffers"
NESTED_FORWARD_MODE = r"Nested forward mode AD"
NEEDS_SETUP_CONTEXT = r"must override the setup_context"
NO_FAKE = r"no fake impl|does not support running with fake tensors|UnsupportedOperatorException"
NO_BACKWARD = r"must implement|no autograd formula|not implemented"
ARGUMENT_COUNT = r"positional argument"
GRADIENT_COUNT = r"^(function)?.*incorrect number of gradients \(expected (\d+)[^,]*, got (\d+)"
GRADIENT_OF_NON_TENSOR = r"gradient different than None at position (\d+)"
GRADIENT_SHAPE = r"returned an invalid gradient.*shape"
FUSED_ATTENTION = r"derivative for aten::_scaled_dot_product\w+ is not implemented"
SCALAR_TYPE = r"expected scalar type (\w+) but found (\w+)"
RECOMPUTED = r"(?s)saved metadata: (\{.*?\}).*?recomputed metadata: (\{.*?\})"
NO_CUDA = (
    r"Found no NVIDIA driver|not compiled with CUDA|No CUDA GPUs|deserialize object on a CUDA device"
    r"|driver version is insufficient|no CUDA-capable device"
    r"|NCCL is only supported with GPUs|doesn't have NCCL built in"
)
NOT_LAUNCHED = r"environment variable \w+ expected, but not set"
OUT_OF_DOMAIN = r"between 0 and 1|out of (bounds|range)|probability tensor|invalid multinomial|p_in >= 0"
PEER_GONE = r"gloo/transport/.*(Connection (closed|reset)|Timed out waiting|Broken pipe)|remote process exit"
ALLOCATION_FAILED = r"^\[enforce fail at alloc_cpu\.cpp"
WANTS_CPU = r"should be a 1D CPU|to be on cpu"
NO_SIM_HOOKS = r"PrivateUse1HooksInterface.*(?:getDeviceFromPtr|getPinnedMemoryAllocator)"
NO_SIM_KERNEL = (
    r"ATen_cuda library|PrivateUse1|'sim' backend|torch\.sim\b|_overrideable|[Dd]evice type SIM|device_type.*\bsim\b"
)
ABOUT_VALUES = r"(?i)\b(nans?|infs?)\b|finite|constraint|between 0 and 1|converge|positive.definite|diverge"

REMOVED = r"(?s)deprecated.*\bremoved"
MODULE_CALLED = r"^'module' object is not callable"
OLD_STYLE_FUNCTION = r"Legacy autograd function"
SCALAR_INDEXED = r"invalid index of a 0-dim tensor"
REAL_STFT = r"\bstft requires the return_complex"
REAL_ISTFT = r"istft requires a complex-valued input"
FFI_REMOVED = r"torch\.utils\.ffi is deprecated"
MASK_SUBTRACTED = r"Subtraction, the `-` operator, with a bool tensor"

MAX_TEXT = 600  # characters of an error that are shown, and matched

_COMPILER_ERROR = re.compile(r"\S{0,200} (?:fatal )?error: ")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_QUOTES_A_SHAPE = r"constraint|between 0 and 1|be (odd|even|positive)"  # but is about values
_BAD_CALL = r"argument|operand type"
HOST_POINTER = "cannot be accessed from Triton"
NO_BACKEND = "No backend type associated with device type"
TO_NUMPY = r"device type tensor"
_PROPERTIES = {
    "device-mismatch": (
        r"same device|two devices|expected device|device type tensor"
        r"|is on \w+.*, different from|device type for generator|cannot be accessed from Triton|must be a CUDA tensor"
        f"|{NO_BACKEND}"
        # The two types of a convolution's operands, of which only one is CUDA's.
        r"|[Ii]nput type \((torch\.cuda\.|CUDA)\w+\) and \w+ type \((torch\.|CPU)\w+\)"
        r"|[Ii]nput type \((torch\.|CPU)\w+\) and \w+ type \((torch\.cuda\.|CUDA)\w+\)"
    ),
    "dtype-mismatch": (
        r"dtype|scalar type|not implemented for '|[Ii]nput type|result type|can't be cast"
        r"|\b(b?float(16|32|64)|u?int(8|32|64))\b|\b(Double|Float|Half|BFloat16|Long)\b"
    ),
    "shape-mismatch": (
        r"shape|\bsizes?\b|[Dd]imension|\bdims?\b|broadcast|\b\d-?D\b|channels|batch_size|elements"
        r"|must be a matrix|non-empty"
    ),
}


def _whole_text(error: BaseException) -> str:
    try:
        text = str(error)
    except Exception:
        return ""
    return _COLOUR.sub("", text).partition("\nException raised from")[0].strip()


def text_of(error: BaseException) -> str:
    """The error's message, bounded and without a C++ stack."""
    text = _whole_text(error)
    if len(text) <= MAX_TEXT:
        return text
    # A compiler's point is its first error, after a long command. Others make theirs at the start or at the end.
    half = MAX_TEXT // 2
    point = _COMPILER_ERROR.search(text, half)
    return f"{text[:half]} [...] {text[point.start() :][:half] if point else text[-half:]}"


def is_users_own(error: BaseException) -> bool:
    """Whether the user or a library chose the error's words: with raise or assert, or through `torch._assert`."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None:
        return False
    code = last.tb_frame.f_code
    if code.co_filename == torch.__file__:  # `_assert` and the `_check` family raise their caller's message
        return code.co_name.startswith(("_assert", "_check"))
    return not is_machinery(code.co_filename) and dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def says(error: BaseException, pattern: str) -> re.Match[str] | None:
    """Search the text of an error that torch raised. The user's own errors never match."""
    return None if is_users_own(error) else re.search(pattern, _whole_text(error)[:MAX_TEXT])


def code_of(error: BaseException) -> str | None:
    """Return the finding's code for the shape, dtype or device that torch complains of, if it does."""
    checks_tensors = isinstance(error, RuntimeError | ValueError | TypeError | IndexError | AssertionError)
    if not checks_tensors or isinstance(error, RecursionError | CheckpointError) or says(error, _QUOTES_A_SHAPE):
        return None
    if isinstance(error, TypeError) and says(error, _BAD_CALL):
        return "device-mismatch" if says(error, TO_NUMPY) else None
    return next((code for code, pattern in _PROPERTIES.items() if says(error, pattern)), None)


def is_peer_error(error: BaseException) -> bool:
    """Whether the error only says that another rank has gone, or has not come."""
    is_of_store = dist.is_available() and isinstance(error, dist.DistNetworkError | dist.DistStoreError)
    return is_of_store or bool(says(error, PEER_GONE))


def is_device_error(error: BaseException) -> bool:
    """Whether the error says that a kernel has failed on a device. That may surface in any later call."""
    return isinstance(error, torch.AcceleratorError)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed. The CPU's allocator has no exception type of its own."""
    by_allocator = type(error) is RuntimeError and re.search(ALLOCATION_FAILED, str(error)) is not None
    return by_allocator or isinstance(error, MemoryError | torch.OutOfMemoryError)
