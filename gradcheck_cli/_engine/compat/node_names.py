"""What the rules of `diagnose` know about autograd's built-in nodes, by their kind: `Mul` for `MulBackward0`.

`capabilities` confirms that torch has a node of each kind in `KINDS`.
"""

ADDMM = "Addmm"  # its edges are the bias, and then the two factors
CAST = "ToCopy"
DIVISION = "Div"
LAYER_NORM = "NativeLayerNorm"
LOG_SOFTMAX = "LogSoftmax"
LOGSUMEXP = "Logsumexp"
PRODUCT = "Mul"
SIGMOID = "Sigmoid"
SOFTMAX = "Softmax"
ATTENTION_PREFIX = "ScaledDotProduct"  # each fused kernel has a kind of its own

# Their derivative is zero everywhere.
FLAT = {"Round", "Floor", "Ceil", "Trunc", "Sign", "Bernoulli", "Poisson", "Normal"}
SOFTMAXES = {SOFTMAX, LOG_SOFTMAX, "SafeSoftmax"}
CLAMPS = {"Clamp", "ClampMin", "ClampMax", "Hardtanh"}
PLAIN_PRODUCTS = {"Mul", "Mm", "Bmm"}
# The two edges of each product that are its factors.
FACTOR_EDGES = {**dict.fromkeys(PLAIN_PRODUCTS, (0, 1)), ADDMM: (1, 2), "Convolution": (0, 1)}
# These turn zeros into zeros.
KEEPING_ZERO = {
    *("T", "Transpose", "View", "UnsafeView", "Expand", "Permute", CAST),
    *("Tanh", "Relu", "LeakyRelu", "Gelu", "Silu"),
}
# These give each element of their one operand at most once.
COPIES = {
    *("View", "UnsafeView", "ReshapeAlias", "T", "Transpose", "Permute", "Squeeze", "Unsqueeze", "Alias", "Clone"),
    *(CAST, "Select", "Slice", "Split", "SplitWithSizes", "Unbind", "Flip"),
}
# With one operand in the graph, these can give any result near the one that they gave.
SHIFTS = {"Add", "Sub", "Rsub", "Neg", "Exp", "Softplus"}
# These move values about and keep them as they are, or nearly.
MOVES = {
    *(*COPIES, "Index", "Stack", "Cat", "Expand"),
    *("IndexSelect", "MaskedSelect", "Mean", "AvgPool2D", "AdaptiveAvgPool2D"),
    *("UpsampleNearest2D", "UpsampleNearest3D", "UpsampleLinear1D", "UpsampleBilinear2D", "UpsampleTrilinear3D"),
}
MIXES = {"Add", "Mul", DIVISION, "Sum", "Clamp", "ClampMin"}  # as in the weighted mean of an ensemble
SCALINGS = {PRODUCT, DIVISION, CAST}  # what a loss goes through when it is scaled
LAYERS = {ADDMM, "Mm", "Bmm", "Convolution", "Embedding"}
LOGARITHMS = {LOG_SOFTMAX, "Log", "Log1P", LOGSUMEXP, "LogSigmoid", "Softplus", "Logaddexp"}

KINDS = {
    *(LAYER_NORM, SIGMOID, f"{ATTENTION_PREFIX}FlashAttentionForCpu"),
    *(*FLAT, *SOFTMAXES, *CLAMPS, *FACTOR_EDGES, *KEEPING_ZERO, *MOVES, *MIXES, *SHIFTS, *LAYERS, *LOGARITHMS),
}


def kind_of(node_class: type) -> str:
    """Return `Mul` for the class `MulBackward0`."""
    return node_class.__name__.rstrip("0123456789").removesuffix("Backward")
