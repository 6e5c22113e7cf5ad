"""Errors, NaNs and cuts: the right code, on the line to edit."""

import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gradcheck_cli import Case
from tests.support.gallery import assert_found, examine, fault, leaf, op

LABELS = torch.tensor([0, 2, 1])
FAMILIES = {
    "index-range": [
        lambda x: x.index_select(1, LABELS + 2),
        lambda x: x.gather(1, LABELS[:, None] - 1),
        lambda x: x.scatter(1, LABELS[:, None] * 2, 1.0),
        lambda x: x.index_add(0, LABELS + 1, x),
        lambda x: x[..., LABELS * 3],
        lambda x: x[None, :, [0, 9]],
        lambda x: x[np.array([3])],
        lambda x: x[3],
        lambda x: x.clone().index_put_((LABELS + 1,), x),
        lambda x: x.take(LABELS + 11),
        lambda x: F.embedding(LABELS + 1, x),
        lambda x: F.one_hot(LABELS + 2, 4) * x,
        lambda x: F.nll_loss(x, LABELS - 1),
        lambda x: nn.CrossEntropyLoss(ignore_index=4)(x, LABELS + 3),
    ],
    "index-rank": [
        lambda x: torch.index_select(x, dim=0, index=LABELS[None]),
        lambda x: x.gather(1, LABELS),
        lambda x: x[0, 0, 0],
        lambda x: F.cross_entropy(x, LABELS[:, None]),
    ],
    "index-dtype": [
        lambda x: x.gather(1, LABELS[:, None].float()),
        lambda x: x[LABELS.double()],
        lambda x: F.embedding(LABELS.float(), x),
        lambda x: F.one_hot(LABELS.int()) @ x,
        lambda x: F.cross_entropy(x, LABELS.float()),
        lambda x: F.cross_entropy(x, LABELS.int()),
        lambda x: x.masked_fill(torch.ones(3, 4), 0),
        lambda x: torch.where(torch.ones(3, 4), x, x),
    ],
    "mask-shape": [
        lambda x: F.scaled_dot_product_attention(x, x, x, torch.ones(2, 3, dtype=torch.bool)),
        lambda x: x[torch.ones(4, dtype=torch.bool)],
        lambda x: x[:, LABELS > 0],
        lambda x: x.masked_fill(LABELS > 0, 0),
        lambda x: x.masked_select(LABELS > 0),
        lambda x: torch.where(LABELS > 0, x, 0),
    ],
    "shape-mismatch": [
        lambda x: x @ x,
        lambda x: torch.cat([x, x.T]),
        lambda x: torch.stack([x, x[1:]]),
        lambda x: x.view(5, -1),
        lambda x: x.sum(2),
        lambda x: x.permute(0, 2, 1),
        lambda x: nn.Linear(3, 2)(x),
        lambda x: nn.Conv2d(2, 2, 1)(x[None, None]),
        lambda x: nn.BatchNorm2d(4)(x),
        lambda x: nn.BatchNorm1d(4)(x[:1]),
        lambda x: nn.LSTM(5, 2)(x),
        lambda x: nn.MultiheadAttention(2, 1)(x, x, x),
        lambda x: F.cross_entropy(x, LABELS[:2]),
        lambda x: F.binary_cross_entropy_with_logits(x, x[0]),
        lambda x: F.max_pool2d(x[None], 5),
        lambda x: torch.einsum("ij,jk", x, x),
        lambda x: x.clone().add_(x[:, :, None]),
    ],
    "dtype-mismatch": [
        lambda x: x @ x.T.double(),
        lambda x: nn.Linear(4, 2)(x.double()),
        lambda x: nn.Conv1d(3, 2, 1)(x.to(torch.uint8)),
        lambda x: nn.LSTM(4, 2)(x.double()),
        lambda x: F.binary_cross_entropy(x.sigmoid(), torch.ones(3, 4, dtype=torch.long)),
        lambda x: LABELS.clone().mul_(x[:, 0]),
        lambda x: x * LABELS.mean(),
    ],
    "legacy-api": [
        lambda x: torch.symeig(x),
        lambda x: x.eig(),
        lambda x: torch.solve(x, x),
        lambda x: torch.fft(x, 1),
        lambda x: x.sum().data[0],
        lambda x: __import__("torch._six"),
        lambda x: x * (1 - (x > 0)),
    ],
    "forward-error": [lambda x: x.no_such_method(), lambda x: {}["size"], lambda x: x.sum(axes=1), lambda x: 1 / 0],
    "graph-cut": [
        lambda x: x + x.detach().sin(),
        lambda x: x + x.data.sin(),
        lambda x: x / x.norm().item(),
        lambda x: x * math.exp(x[0, 0]),
        lambda x: x + torch.tensor(x.tolist()),
        lambda x: x + torch.tensor(x),
        lambda x: x + x.new_tensor([x[0, 0]]),
        lambda x: x + torch.Tensor([x[0, 0]]),
        lambda x: x + torch.as_tensor([x.sum(), x.mean()]).sum(),
        lambda x: x + torch.from_numpy(np.sin(x.detach().numpy())),
        lambda x: x + nn.Parameter(x * 2),
        lambda x: x + torch.autograd.Variable(x * 2, requires_grad=True),
        lambda x: x + torch.no_grad()(torch.sin)(x),
        lambda x: x + copy.deepcopy(x),
        lambda x: x + (2 * x).detach_(),
        lambda x: x + (x.round() - x).detach(),
        lambda x: x.sum().detach().requires_grad_(),
        lambda x: x.sum().item(),
        lambda x: np.sin(x),
        lambda x: F.mse_loss(x.argmax(1).float(), torch.ones(3)),
        lambda x: F.gumbel_softmax(x, hard=True),
    ],
    "non-finite": [
        lambda x: x.log(),
        lambda x: x / (x - x),
        lambda x: (x * 1e4).exp(),
        lambda x: (x * 0).sqrt(),
        lambda x: x[x > 99].mean(),
        lambda x: x[:1].std(0),
        lambda x: (x / x.abs()).acos(),
        lambda x: torch.where(x > 0, x.sqrt(), x),
        lambda x: x * torch.tensor([1, math.nan, 1, 1]),
        lambda x: (x * torch.tensor([1, math.nan, 1, 1])).nansum(),
        lambda x: (x + torch.full((4,), -math.inf)).softmax(-1),
        lambda x: (x.half() * 1e3).square().float(),
    ],
    "inplace-modified": [
        lambda x: x.sigmoid().mul_(2),
        lambda x: F.dropout(x.relu(), inplace=True),
        lambda x: (y := x * 2).sin() + y[0].zero_(),
        lambda x: (y := x * 2).sin() + y.detach().zero_(),
    ],
}
ONE_LINERS = [pytest.param(code, fn, id=f"{code}-{i}") for code, fns in FAMILIES.items() for i, fn in enumerate(fns)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("code", "fn"), ONE_LINERS)
def test_each_member_of_a_family(code, fn):
    assert_found(examine(lambda: (fn, (leaf(3, 4),))), code, [fn.__code__.co_firstlineno])


def test_a_bad_index_is_shown_with_its_position_its_range_and_its_maker():
    def pick(x):
        rows = torch.tensor([[0, 1], [7, 2]])
        return x[rows]

    (finding,) = examine(lambda: (pick, (leaf(3, 4),))).findings
    assert [finding.evidence[key] for key in ("value", "position", "valid")] == [7, [1, 0], "-3 to 2"]
    assert [place.line - pick.__code__.co_firstlineno for place in finding.locations] == [2, 1]


@fault("index-rank", severity="warning")
def test_index_squeezed_to_nothing(bug):
    def pick(x):
        kept = torch.tensor([0, 1, 0]).nonzero().squeeze(*([] if bug else [1]))  # <-
        return x.index_select(0, kept)

    return pick, (leaf(3),)


@fault("shape-mismatch")
def test_the_line_that_made_the_operand(bug):
    def centre(x):
        mean = x.mean(1, keepdim=not bug)  # <=
        return x - mean  # <-

    return centre, (leaf(3, 4),)


@fault("dtype-mismatch")
def test_dtype_is_traced_to_where_it_began(bug):
    def project(x):
        basis = torch.from_numpy(np.eye(4, dtype=np.float64 if bug else np.float32))  # <=
        basis = basis.flip(0) * 2
        return x @ basis  # <-

    return project, (leaf(3, 4),)


@fault("non-finite")
def test_overflow_is_blamed_and_not_the_division_after_it(bug):
    def softmax(x):
        weights = (x if bug else x - x.max()).exp()  # <-
        return weights / weights.sum()

    return softmax, (torch.tensor([1.0, 100.0, 99.0], requires_grad=True),)


@fault("non-finite")
def test_nan_made_inside_a_backward(bug):
    def backward(g, x):
        others = x.prod() / x if bug else x.flip(0)  # <-
        return g * others

    return op(torch.prod, backward), (torch.tensor([0.0, 2.0], requires_grad=True),)


@fault("non-finite")
def test_nan_made_in_numpy(bug):
    def forward(x):
        return torch.from_numpy(np.log(x.detach().numpy() + (0 if bug else 9)))  # <-

    return op(forward, lambda g, x: g / (x + 9)), (torch.tensor([-1.0, 2.0], requires_grad=True),)


@fault("graph-cut")
def test_the_harmful_cut_is_told_from_the_harmless_one(bug):
    def normalise(x):
        weights = (x - x.max().detach()).exp()
        total = weights.sum().detach() if bug else weights.sum()  # <-
        return weights / total

    return normalise, (leaf(5),)


@fault("graph-cut")
def test_weight_generated_into_data(bug):
    layer = nn.Linear(3, 2)

    def hyper(weight, x):
        if bug:
            layer.weight.data = weight.tanh()  # <-
        return F.linear(x, layer.weight if bug else weight.tanh())

    return hyper, (leaf(2, 3), leaf(4, 3))


@fault("graph-cut")
def test_penalty_on_a_gradient_made_without_create_graph(bug):
    def loss(x):
        y = x.sin().sum()
        (slope,) = torch.autograd.grad(y, x, retain_graph=True, create_graph=not bug)  # <-
        return y + slope.square().sum()

    return loss, (leaf(4),)


@fault("graph-cut")
def test_saved_result_changed_through_data(bug):
    def clipped(x):
        y = x.exp()
        y.data.clamp_(max=1 if bug else 1e9)  # <-
        return y

    return clipped, (leaf(20),)


@fault("graph-cut")
def test_part_of_a_result_overwritten_under_no_grad(bug):
    def blend(a, b):
        out = a * 1
        with torch.set_grad_enabled(not bug):  # <-
            out[0] = b[0]  # <=
        return out

    return blend, (leaf(3), leaf(3))


@pytest.mark.parametrize("factor", [1, 2])
def test_the_rest_is_verified_around_a_waived_cut(factor):
    sine = op(torch.sin, lambda g, x: factor * g * x.cos())
    result = examine(lambda: Case(lambda x: sine(x) * x.exp().detach(), (leaf(4),), ignore=("graph-cut",)))
    expected = [("wrong-gradient", "error")] * (factor == 2) + [("graph-cut", "waived")]
    assert [(finding.code, finding.severity) for finding in result.findings] == expected


@fault("graph-reused")
def test_state_carried_from_an_earlier_batch(bug):
    class Recurrent(nn.RNNCell):
        state = None

        def forward(self, x):
            self.state = super().forward(x, self.state)  # <-
            return self.state

    cell = Recurrent(2, 3)
    cell(torch.randn(1, 2)).sum().backward()
    cell.state = cell.state if bug else cell.state.detach()
    return cell, (leaf(1, 2),)


@fault("graph-reused")
def test_term_computed_once_from_a_parameter(bug):
    class Tied(nn.Linear):
        def __init__(self):
            super().__init__(3, 3)
            self.gain = self.weight.exp()  # <-

        def forward(self, x):
            return x @ (self.gain if bug else self.weight.exp())

    return Tied(), (leaf(2, 3),)


@fault("inplace-modified")
def test_tensor_saved_by_a_function_is_overwritten(bug):
    def fn(x):
        y = x * 2
        z = op(torch.sin, lambda g, y: g * y.cos())(y)
        y = y.add_(1) if bug else y + 1  # <-
        return y * z

    return fn, (leaf(3),)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: None, "returned None"),
        (lambda: (torch.sin, leaf(2), 3), "of 3 items"),
        (lambda: (leaf(2), torch.sin), "cannot be called"),
        (lambda: (torch.sin, (torch.randn(2),)), "nothing to differentiate"),
        (lambda: (torch.argmax, (leaf(2),)), "no tensor that can be differentiated"),
        (lambda: Case(torch.sin, (leaf(2),), ignore=("graph_cut",)), "not a finding code"),
        (lambda: Case(torch.sin, (leaf(2),), order=3), "must be 1 or 2"),
        (lambda: Case(torch.sin, (leaf(2),), reference=lambda: 0), "the reference raised"),
        (lambda size: None, "takes arguments"),
    ],
)
def test_a_case_that_cannot_be_checked_says_why(build, words):
    result = examine(build)
    assert_found(result, "load-error", None)
    assert words in result.findings[0].message


@fault("inplace-modified")
def test_tensor_kept_on_ctx_is_overwritten(bug):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.x = x
            return x * x

        backward = staticmethod(lambda ctx, grad: 2 * grad * ctx.x)

    def block(x):
        hidden = x.sin()
        square = Square.apply(hidden)
        return hidden.add_(square) if bug else hidden + square  # <-

    return block, (leaf(4),)


@fault("graph-cut")
def test_sample_that_is_not_reparameterised(bug):
    def draw(mean, spread):
        z = torch.normal(mean, spread.exp()) if bug else mean + spread.exp() * torch.randn_like(mean)  # <-
        return z.tanh()

    return draw, (leaf(4), leaf(4))


@fault("graph-cut")
def test_factor_made_in_inference_mode(bug):
    def gated(x):
        with torch.inference_mode(bug):
            gate = x.sigmoid()  # <-
        return x * gate

    return gated, (leaf(4),)


@fault("wrong-gradient", cause="scaled")
def test_module_hook_that_changes_the_gradient(bug):
    def hook(module, given, upstream):
        return (given[0] * (0.5 if bug else 1),)  # <-

    layer = nn.Linear(3, 3)
    layer.register_full_backward_hook(hook)
    return layer, (leaf(2, 3),)


@fault("non-finite")
def test_a_division_in_the_filled_part_of_a_buffer(bug):
    def fill(x):
        buffer = torch.empty_like(x)
        buffer[:, :2] = x[:, :2]
        buffer[:, :2].div_(0.0 if bug else 2.0)  # <-
        buffer[:, 2:] = x[:, 2:]
        return buffer

    return fill, (leaf(3, 4),)


@fault("non-finite")
def test_an_overflow_as_a_buffer_of_16_bits_is_filled(bug):
    def fill(x):
        buffer = torch.empty(x.shape, dtype=torch.float16)
        for i in range(len(x)):
            buffer[i] = x[i] * (1e9 if bug and i == 1 else 1.0)  # <-
        return buffer

    return (lambda x: fill(x.float())), (leaf(3, 4, dtype=torch.float16),)


def test_a_division_by_a_plain_zero_is_not_called_an_overflow():
    (finding,) = examine(lambda: (lambda x: x.sum() / len([]), (leaf(3),))).findings
    assert finding.code == "non-finite" and "a plain number that is 0" in finding.hint
