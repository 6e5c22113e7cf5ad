"""Old code: what torch has removed, and what replaces it."""

import re
from types import ModuleType
from typing import Any

import torch

from ..._model.records import Finding
from ..compat import torch_messages
from ..compat.torch_messages import says, text_of
from ..util import source

_STATIC = (
    "Make forward and backward @staticmethods whose first argument is ctx, pass the constructor's arguments to "
    "forward, keep state on ctx, and call {how}."
)
_BACK_END_NAMES = ("_thnn", "thnn", "_backend", "type2backend")
_BACK_END = "Call the matching function of torch.nn.functional, which has its own backward."
# The kernels of the old back end, by the start of their names.
_KERNELS = {
    "SpatialAdaptiveMaxPooling": "adaptive_max_pool2d",
    "SpatialAdaptiveAveragePooling": "adaptive_avg_pool2d",
    "SpatialDilatedMaxPooling": "max_pool2d",
    "SpatialMaxPooling": "max_pool2d",
    "SpatialAveragePooling": "avg_pool2d",
    "SpatialMaxUnpooling": "max_unpool2d",
    "SpatialConvolution": "conv2d",
    "SpatialUpSampling": "interpolate",
    "SpatialGridSampler": "grid_sample",
    "SpatialCrossMapLRN": "local_response_norm",
    "Im2Col": "unfold",
    "Col2Im": "fold",
}
REPLACEMENTS = {
    "rfft": "Use torch.fft.rfft or rfftn (fft or fftn for onesided=False), and torch.view_as_real for the old layout.",
    "irfft": "Use torch.fft.irfft or irfftn on torch.view_as_complex(x).",
    "fft": "torch.fft is a module now. Use torch.fft.fft or fftn on a complex tensor.",
    "ifft": "Use torch.fft.ifft or ifftn on a complex tensor.",
    "symeig": "Use torch.linalg.eigh, or eigvalsh for the values alone.",
    "eig": "Use torch.linalg.eig, which returns complex tensors.",
    "solve": "Use torch.linalg.solve(A, B); the arguments are the other way round.",
    "gesv": "Use torch.linalg.solve(A, B); the arguments are the other way round.",
    "lstsq": "Use torch.linalg.lstsq(A, B).solution; the arguments are the other way round.",
    "gels": "Use torch.linalg.lstsq(A, B).solution; the arguments are the other way round.",
    "matrix_rank": "Use torch.linalg.matrix_rank.",
    "cholesky": "Use torch.linalg.cholesky.",
    "qr": "Use torch.linalg.qr.",
    "potrf": "Use torch.linalg.cholesky.",
    "potrs": "Use torch.cholesky_solve.",
    "potri": "Use torch.cholesky_inverse.",
    "trtrs": "Use torch.linalg.solve_triangular.",
    "btrifact": "Use torch.linalg.lu_factor.",
    "btrisolve": "Use torch.linalg.lu_solve.",
    "chain_matmul": "Use torch.linalg.multi_dot.",
    "pstrf": "Use torch.linalg.cholesky_ex, or torch.linalg.ldl_factor for a matrix that is only semidefinite.",
    "btriunpack": "Use torch.lu_unpack.",
    "masked_copy_": "Use masked_scatter_.",
    "saved_variables": "Use ctx.saved_tensors.",
    "creator": "Use .grad_fn.",
    "reinforce": "Use torch.distributions, and minimise -log_prob(action) * reward.",
    "zero_gradients": "Set tensor.grad = None.",
    **dict.fromkeys(_BACK_END_NAMES, _BACK_END),
    "legacy": "Use torch.nn.",
    "_six": "Use the standard library: collections.abc, math.inf and str.",
    "ffi": "Build the extension with torch.utils.cpp_extension.",
    "serialization": "Convert the file with an old release; torch no longer reads Lua checkpoints.",
}
_BY_MESSAGE = {
    torch_messages.OLD_STYLE_FUNCTION: (
        "an old-style Function is instantiated and called",
        _STATIC.format(how="the class with .apply(...)"),
    ),
    torch_messages.SCALAR_INDEXED: (
        "[0] is applied to a tensor with no dimensions",
        "Use .item() for a number, or the tensor itself to keep its gradient.",
    ),
    torch_messages.REAL_STFT: (
        "torch.stft no longer returns real pairs by default",
        "Pass return_complex=True.",
    ),
    torch_messages.REAL_ISTFT: (
        "torch.istft no longer takes real pairs",
        "Pass torch.view_as_complex(x).",
    ),
    torch_messages.FFI_REMOVED: ("torch.utils.ffi was removed", REPLACEMENTS["ffi"]),
    torch_messages.MASK_SUBTRACTED: (
        "a mask is inverted by subtraction, which worked for uint8 masks",
        "Use ~mask.",
    ),
}


def _removed_name(error: BaseException) -> str | None:
    """The name in torch that the failing code used, if the error looks like that of a name that was removed."""
    text = text_of(error)
    if isinstance(error, AttributeError) and error.name:
        return error.name if _belongs_to_torch(error.obj) else None
    if isinstance(error, ImportError) and (error.name or "").startswith("torch."):
        return _first_removed(text.partition("(")[0])
    if isinstance(error, RuntimeError) and says(error, torch_messages.REMOVED):
        return _first_removed(f"{text} {_line_that_raised(error)}")
    if isinstance(error, TypeError) and says(error, torch_messages.MODULE_CALLED):
        return "fft" if "torch.fft(" in _line_that_raised(error) else None
    return None


def _belongs_to_torch(owner: object) -> bool:
    if isinstance(owner, ModuleType):
        return getattr(owner, "__name__", "").startswith("torch")
    return isinstance(owner, torch.Tensor | torch.autograd.function.FunctionCtx)


def _first_removed(text: str) -> str | None:
    return next((word for word in re.findall(r"\w+", text) if word in REPLACEMENTS), None)


def _line_that_raised(error: BaseException) -> str:
    site = source.raised_at(error)
    return source.locations([(site, "")])[0].source if site else ""


def _moved(error: BaseException, name: str) -> str | None:
    """The hint for a function that has moved from torch into one of its submodules."""
    if not isinstance(error, AttributeError) or error.obj is not torch:
        return None
    modules = (module for module in (torch.linalg, torch.fft, torch.special) if hasattr(module, name))
    return next((f"Use {module.__name__}.{name}." for module in modules), None)


def _old_function(error: BaseException) -> type | None:
    """The class of the Function whose instance raised the error, if one did."""
    walk = error.__traceback__
    while walk is not None and walk.tb_next is not None:
        walk = walk.tb_next
    instance = walk.tb_frame.f_locals.get("self") if walk else None
    return type(instance) if isinstance(instance, torch.autograd.Function) else None


def _kernel_used(error: BaseException, cls: Any) -> str | None:
    """What replaces the kernel of the old back end that the code calls."""
    codes = [source.code_of(cls.forward) if cls else None, *(frame.f_code for frame, _ in source.frames(error)[:1])]
    names = [name for code in codes if code for name in code.co_names]
    found = next((new for old, new in _KERNELS.items() for name in names if name.startswith(old)), None)
    return found and f"Call torch.nn.functional.{found} instead, which has its own backward."


def legacy_finding(error: BaseException) -> Finding | None:
    """The finding for an error that comes from using what torch has removed, or None for any other error."""
    used = (source.raised_at(error), "it is used here")
    if (name := _removed_name(error)) and (hint := REPLACEMENTS.get(name) or _moved(error, name)):
        if name in _BACK_END_NAMES:
            hint = _kernel_used(error, None) or hint
        evidence = {"error": text_of(error).partition("\n")[0]}
        message = f"torch no longer has {name} in this form"
        return Finding("legacy-api", message, hint, source.locations([used]), evidence)
    if says(error, torch_messages.OLD_STYLE_FUNCTION) and (cls := _old_function(error)):
        return _old_style(error, cls, used)
    for pattern, (message, hint) in _BY_MESSAGE.items():
        if says(error, pattern):
            return Finding("legacy-api", message, hint, source.locations([used]))
    return None


def _old_style(error: BaseException, cls: Any, used: source.Label) -> Finding:
    name = cls.__name__
    message = f"{name} is an old-style Function, which torch no longer runs"
    hint = _kernel_used(error, cls) or _STATIC.format(how=f"{name}.apply(...) in place of {name}()(...)")
    places = source.locations([(source.defined_at(cls.forward), "forward takes self"), used])
    return Finding("legacy-api", message, hint, places, names=(name,))
