"""What the trace needs to know about torch's functions, by name."""

from typing import Any

from . import torch_functions

# These read or set metadata, and compute nothing.
_PASSIVE = {
    *("size", "dim", "numel", "stride", "ndimension", "nelement", "element_size", "storage_offset", "get_device"),
    *("is_contiguous", "is_floating_point", "is_complex", "__len__", "__hash__", "__repr__", "__format__"),
    *("_has_compatible_shallow_copy_type", "retain_grad", "device", "_is_view"),
    *("__reduce_ex__", "__dir__", "untyped_storage", "has_names", "is_inference", "_is_zerotensor"),
}
_TENSOR_ATTRIBUTES = {"data", "T", "mT", "H", "mH", "real", "imag"}

ESCAPES = {"item", "tolist", "numpy", "__array__", "__float__", "__complex__", "__dlpack__", "data_ptr"}
TO_NUMPY = {"numpy", "__array__", "__dlpack__", "data_ptr"}
SCALAR_READS = {"__bool__", "item", "__float__", "allclose", "equal"}
DETACHES = {
    "detach",
    "detach_",
    "data",
    "set_data",
    "Parameter",
    "Variable",
    "__deepcopy__",
    "_values",
    "_make_subclass",
}
VIEWS = {"view", "view_as", "transpose", "permute", "t", "T", "mT", "squeeze", "unsqueeze", "expand", "expand_as"}
UNLINKS = {"detach_", "requires_grad_"}  # in place, but they leave the values alone
# These build a tensor from plain numbers, and so from the mere values of any tensors that they are given.
CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor", "from_numpy", "full", "linspace", "logspace", "arange"}
# These are straight-through estimators: gumbel_softmax only if it is hard.
STRAIGHT_THROUGH = {"gumbel_softmax", "fake_quantize_per_tensor_affine", "fake_quantize_per_channel_affine"}
# These draw from a distribution, and give its parameters a gradient of zero.
SAMPLERS = {"normal"}
# Their gradient is that of the distribution's quantile, and not of the sampler at a fixed seed.
IMPLICIT = {"_standard_gamma", "_Dirichlet", "_sample_dirichlet"}
RANDOM = {
    *("rand", "rand_like", "randn", "randn_like", "normal", "bernoulli", "multinomial", "poisson", "dropout"),
    *("uniform_", "normal_", "bernoulli_", "exponential_"),
}
DROPOUTS = {"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"}
# With these, a value can fall on one side of an edge in float32 and on the other in float64.
DISCRETISING = {
    *("floor", "ceil", "round", "trunc", "floor_divide", "remainder", "fmod", "frac", "sign"),
    *("grid_sample", "rms_norm", "pinv", "lstsq"),
}
KINKED = {
    "relu",
    "relu_",
    "abs",
    "clamp",
    "clamp_min",
    "clamp_max",
    "clip",
    "maximum",
    "minimum",
    "max",
    "min",
    "sign",
    "norm",
}
UNINITIALISED = {"empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided"}
# These take only the shape, dtype and device of their first operand.
TEMPLATED = {
    *("zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "randint_like"),
    *("new", "new_zeros", "new_ones", "new_full", "new_tensor", *UNINITIALISED),
}
# These take only those of their second.
BORROWING = {"to", "type_as", "view_as", "expand_as", "reshape_as"}
ASSIGNING = {
    *("__setitem__", "index_put_", "index_put", "scatter_", "scatter"),
    *("index_copy_", "index_copy", "put_", "copy_"),
}
SYMMETRIC = {"cholesky", "cholesky_ex", "eigh", "eigvalsh", "lobpcg"}
SYMMETRIC_NODES = ("LinalgEighBackward", "LinalgCholeskyExBackward", "CholeskyBackward")
RAW_MEMORY = {"as_strided", "data_ptr", "storage"}
SUMS = {"add", "add_", "__radd__", "sub", "sub_", "__rsub__", "stack", "cat"}
ADDITIONS = {"add", "add_", "__radd__", "sub", "sub_", "__rsub__", "rsub", "sum", "mean", "cumsum", "diff", "addcmul"}
QUOTIENTS = {"div", "div_", "true_divide"}  # of their first argument by their second
DIVISIONS = {"div", "div_", "rdiv", "true_divide", "reciprocal"}  # as labels
MIXING = {
    *(
        "svd",
        "svdvals",
        "eig",
        "eigh",
        "eigvals",
        "eigvalsh",
        "qr",
        "cholesky",
        "inv",
        "inverse",
        "pinv",
        "solve",
        "det",
    ),
    *("slogdet", "logdet", "matmul", "mm", "bmm", "linear", "conv1d", "conv2d", "conv3d", "einsum", "cdist"),
}
RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
# These apply a layer's weights to its input.
LAYERS = {
    *("linear", "bilinear", "embedding", "embedding_bag", "addmm", "mm", "bmm", "matmul", "__matmul__", "einsum"),
    *(f"{kind}{dims}d" for kind in ("conv", "conv_transpose") for dims in "123"),
    *("batch_norm", "layer_norm", "group_norm", "instance_norm", "rms_norm", "multi_head_attention_forward"),
    *(*RECURRENT, "lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"),
}
# These measure how far apart their first two operands are.
DISTANCES = {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "dist", "pairwise_distance", "cosine_similarity"}
SCALINGS = {"mul", "mul_", "__rmul__", "div", "div_", "true_divide", "neg", "sum", "mean", "to", "float", "squeeze"}

_TORCH_NAMESPACES = {
    *("prim", "prims", "quantized", "quantized_decomposed"),
    *("c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd", "_dtensor", "fsdp"),
}

_names: dict[Any, str | None] = {}


def name_of(func: Any) -> str | None:
    """Return the name to show for a function, or None if there is nothing to trace in it."""
    try:
        return _names[func]
    except KeyError:
        if len(_names) > 10_000:  # functions made on the fly
            _names.clear()
        return _names.setdefault(func, _name(func))


def _name(func: Any) -> str | None:
    if operator := torch_functions.operator_name(func):
        return None if operator.startswith("profiler::") else operator.removeprefix("aten::")
    name = getattr(func, "__name__", type(func).__name__)
    if name in ("__get__", "__set__", "__delete__"):
        attribute = getattr(func.__self__, "__name__", "")
        if name == "__set__":
            return "set_data" if attribute == "data" else None
        return attribute if name == "__get__" and attribute in _TENSOR_ATTRIBUTES else None
    return None if name in _PASSIVE else name.removeprefix("linalg_").removeprefix("special_")


def is_custom_op(name: str) -> bool:
    return "::" in name and name.partition("::")[0] not in _TORCH_NAMESPACES


def writes_in_place(name: str) -> bool:
    return name in ("set_data", "__setitem__") or (name.endswith("_") and not name.endswith("__"))


_SPELLINGS = {
    "__getitem__": "indexing",
    "__setitem__": "indexed assignment",
    "data": ".data",
    "set_data": ".data =",
    "to": ".to()",
}


def spelled(name: str) -> str:
    """Return an op's name as a user would say it."""
    if name.startswith("__") and name not in _SPELLINGS:
        name = name.strip("_")
        return name[1:] if name in ("radd", "rsub", "rmul", "rdiv", "rtruediv", "rpow", "rmatmul") else name
    return _SPELLINGS.get(name, name)
