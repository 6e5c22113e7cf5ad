"""Each pattern matches the error that the installed torch really raises."""

import functools
import re

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from gradcheck_cli._engine.compat import torch_messages
from tests.support.gallery import leaf, op

ones = torch.ones


def backward_twice():
    loss = leaf(2).exp().sum()
    loss.backward()
    loss.backward()


def overwrite_saved():
    leaf(2, 3).exp().add_(1).sum().backward()


def save_inference_tensor():
    with torch.inference_mode():
        made = ones(2)
    return leaf(2) * made


def nest_forward_mode():
    with forward_ad.dual_level(), forward_ad.dual_level():
        pass


def backward_returning(result, *others):
    op(lambda x, *_: 2 * x, lambda *_: result)(leaf(2), *others).sum().backward()


def attention_twice():
    x = leaf(1, 1, 4, 8)
    (gradient,) = torch.autograd.grad(F.scaled_dot_product_attention(x, x, x).sum(), x, create_graph=True)
    gradient.sum().backward()


def recompute_otherwise():
    sizes = [2, 3]
    checkpoint(lambda x: x[: sizes.pop()].exp(), leaf(3), use_reentrant=False).sum().backward()


def function(**methods):
    methods = {"forward": lambda ctx, x: 2 * x, **methods}
    return type("Op", (torch.autograd.Function,), {name: staticmethod(fn) for name, fn in methods.items()})


def call_old_style():
    with pytest.warns(DeprecationWarning):
        instance = function()()
    instance(ones(1))


def join_without_launcher():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("RANK", raising=False)
        torch.distributed.init_process_group("gloo")


@functools.cache
def bare_operator():
    @torch.library.custom_op("gradcheck_messages::bare", mutates_args=())
    def bare(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    return bare


def compiled_twice():
    x = leaf(2)
    (gradient,) = torch.autograd.grad(torch.compile(torch.sin, backend="aot_eager")(x).sum(), x, create_graph=True)
    gradient.sum().backward()


PROVOKED = [
    ("LEAF_WRITTEN", lambda: leaf(2).add_(1)),
    ("VIEW_WRITTEN", lambda: leaf(2).clone().unbind()[0].add_(1)),
    ("NO_GRAPH", lambda: ones(()).backward()),
    ("NO_GRAPH", lambda: torch.autograd.grad(leaf(1).sum(), leaf(1))),
    ("INFERENCE_TENSOR", save_inference_tensor),
    ("NUMPY_OF_GRAPH", lambda: leaf(2).numpy()),
    ("SCALAR_LOSS_NEEDED", lambda: leaf(2).exp().backward()),
    ("GRAPH_FREED", backward_twice),
    ("SAVED_TENSOR_WRITTEN", overwrite_saved),
    ("SAVED_TENSOR_SIZES", overwrite_saved),
    ("NO_DERIVATIVE", lambda: torch.igamma(leaf(2), ones(2)).sum().backward()),
    ("NESTED_FORWARD_MODE", nest_forward_mode),
    ("NEEDS_SETUP_CONTEXT", lambda: torch.func.vmap(function().apply)(ones(2, 2))),
    ("NO_BACKWARD", lambda: function().apply(leaf(2)).sum().backward()),
    ("ARGUMENT_COUNT", lambda: function(backward=lambda ctx: None).apply(leaf(2)).sum().backward()),
    ("GRADIENT_COUNT", lambda: backward_returning(ones(2), leaf(2))),
    ("GRADIENT_OF_NON_TENSOR", lambda: backward_returning((ones(2), ones(2)), 3)),
    ("GRADIENT_SHAPE", lambda: backward_returning(ones(3))),
    ("FUSED_ATTENTION", attention_twice),
    ("SCALAR_TYPE", lambda: F.nll_loss(ones(1, 2), ones(1).long(), ones(2).double())),
    ("RECOMPUTED", recompute_otherwise),
    ("NOT_LAUNCHED", join_without_launcher),
    ("OUT_OF_DOMAIN", lambda: ones(2)[torch.tensor([2])]),
    ("OUT_OF_DOMAIN", lambda: F.binary_cross_entropy(2 * ones(1), ones(1))),
    ("OUT_OF_DOMAIN", lambda: torch.multinomial(-ones(2), 1)),
    ("OUT_OF_DOMAIN", lambda: torch.bernoulli(2 * ones(1))),
    ("ALLOCATION_FAILED", lambda: torch.empty(2**60, dtype=torch.uint8)),
    ("WANTS_CPU", lambda: torch.nn.utils.rnn.pack_padded_sequence(ones(1, 1), ones(1, 1))),
    ("WANTS_CPU", lambda: ones(2).tensor_split(ones(1, dtype=torch.long, device="meta"))),
    ("ABOUT_VALUES", lambda: torch.linalg.cholesky(-ones(1, 1))),
    ("ABOUT_VALUES", lambda: torch.distributions.Normal(ones(1), -ones(1), validate_args=True)),
    ("REMOVED", lambda: torch.symeig(ones(1, 1))),
    ("MODULE_CALLED", lambda: torch.fft(ones(2))),
    ("OLD_STYLE_FUNCTION", call_old_style),
    ("SCALAR_INDEXED", lambda: ones(())[0]),
    ("REAL_STFT", lambda: torch.stft(ones(8), 4, window=ones(4))),
    ("REAL_ISTFT", lambda: torch.istft(ones(3, 2, 2), 4, window=ones(4))),
    ("MASK_SUBTRACTED", lambda: 1 - ones(1).bool()),
    ("TO_NUMPY", lambda: ones(1, device="meta").numpy()),
]
PROVOKED_SLOWLY = [  # they import the compiler
    ("COMPILED_TWICE", compiled_twice),
    ("NO_FAKE", lambda: bare_operator()(ones(1, device="meta"))),
    ("NO_BACKWARD", lambda: bare_operator()(leaf(1)).sum().backward()),
]
NOT_PROVOKED = {
    "NO_BACKEND": "it takes NCCL",
    "NO_CUDA": "it has a test of its own, for a machine without a GPU",
    "PEER_GONE": "it takes a second rank, as in the tests of ranks",
    "NO_SIM_KERNEL": "it takes the simulated device, as in the tests of devices",
    "NO_SIM_HOOKS": "it takes a C++ extension that calls from_blob on the simulated device",
    "HOST_POINTER": "Triton's launcher raises it, on a GPU",
    "READY_TWICE": "it takes DistributedDataParallel, as in the tests of first lines",
    "FFI_REMOVED": "only versions of torch that still have the module raise it",
}


def text_raised_by(provoke):
    with pytest.raises(Exception) as raised:
        provoke()
    return torch_messages._whole_text(raised.value)[: torch_messages.MAX_TEXT]


@pytest.mark.parametrize(
    ("name", "provoke"), [*PROVOKED, *(pytest.param(*pair, marks=pytest.mark.thorough) for pair in PROVOKED_SLOWLY)]
)
def test_a_pattern_matches_the_real_error(name, provoke):
    text = text_raised_by(provoke)
    assert re.search(getattr(torch_messages, name), text), text


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_the_lack_of_cuda_is_recognised():
    assert re.search(torch_messages.NO_CUDA, text_raised_by(lambda: ones(1).cuda()))


def test_no_pattern_is_left_out():
    patterns = {name for name, value in vars(torch_messages).items() if name[0].isupper() and isinstance(value, str)}
    assert patterns == {name for name, _ in (*PROVOKED, *PROVOKED_SLOWLY)} | NOT_PROVOKED.keys()


@pytest.mark.parametrize(
    ("code", "provoke"),
    [
        ("shape-mismatch", lambda: ones(2) + ones(3)),
        ("shape-mismatch", lambda: ones(2, 3) @ ones(2, 3)),
        ("dtype-mismatch", lambda: ones(2, 2) @ ones(2, 2).double()),
        ("dtype-mismatch", lambda: ones(2).long().add_(0.5)),
        ("device-mismatch", lambda: ones(2, device="meta").numpy()),
        (None, lambda: F.binary_cross_entropy(2 * ones(1), ones(1))),
        (None, lambda: torch.sin("text")),
    ],
)
def test_the_property_that_torch_complains_of_is_recognised(code, provoke):
    with pytest.raises(Exception) as raised:
        provoke()
    assert torch_messages.code_of(raised.value) == code
