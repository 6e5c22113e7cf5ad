"""Sound code that is silently wrong outside what its example shows. The search must not accuse it."""

import itertools

import torch
from torch import nn

from tests.support.gallery import leaf
from tests.support.search_gallery import op, presumes


@presumes
def test_targets_that_sum_to_one():
    def backward(g, x, target):
        return g[..., None] * (x.softmax(-1) - target), None

    return op(lambda x, t: -(t * x.log_softmax(-1)).sum(-1), backward), (leaf(3, 5), torch.randn(3, 5).softmax(-1))


@presumes
def test_targets_that_sum_to_one_along_the_given_dim():
    def backward(g, x, target, dim):
        return g.unsqueeze(dim) * (x.softmax(dim) - target), None, None

    loss = op(lambda x, target, dim: -(target * x.log_softmax(dim)).sum(dim), backward)
    return loss, (leaf(3, 5), torch.randn(3, 5).softmax(1), 1)


@presumes
def test_an_orthogonal_matrix():
    rotation = torch.linalg.qr(torch.randn(4, 4)).Q
    return op(lambda x, q: torch.linalg.solve(q, x), lambda g, x, q: (q @ g, None)), (leaf(4, 3), rotation)


@presumes
def test_a_triangular_matrix():
    def backward(g, x, lower):
        return torch.linalg.solve_triangular(lower.mT, g, upper=True), None

    lower = torch.randn(4, 4).tril() / 4 + 2 * torch.eye(4)
    return op(lambda x, lower: torch.linalg.solve(lower, x), backward), (leaf(4, 2), lower)


@presumes
def test_a_symmetric_adjacency():
    edges = torch.rand(5, 5)
    return op(lambda x, a: a @ x, lambda g, x, a: (a @ g, None)), (leaf(5, 3), edges + edges.T)


@presumes
def test_a_permutation_and_its_inverse():
    order = torch.tensor([4, 0, 5, 2, 1, 3])
    gather = op(lambda x, order, inverse: x[order], lambda g, x, order, inverse: (g[inverse], None, None))
    return gather, (leaf(6, 3), order, order.argsort())


@presumes
def test_offsets_that_span_the_rows():
    def forward(x, offsets):
        return torch.stack([x[a:b].sum(0) for a, b in itertools.pairwise(offsets)])

    def backward(g, x, offsets):
        return g.repeat_interleave(offsets.diff(), 0), None

    return op(forward, backward), (leaf(9, 2), torch.tensor([0, 2, 5, 9]))


@presumes
def test_lengths_that_are_within_the_steps():
    def live(x, lengths):
        return torch.arange(x.shape[1]) < lengths[:, None]

    mean = op(
        lambda x, n: (x * live(x, n)).sum(1) / live(x, n).sum(1), lambda g, x, n: ((g / n)[:, None] * live(x, n), None)
    )
    return mean, (leaf(3, 7), torch.tensor([4, 7, 2]))


@presumes
def test_a_count_that_only_backward_reads():
    return op(lambda x, n: x.mean(), lambda g, x, n: (g.expand_as(x) / n, None)), (leaf(3, 4), 12)


@presumes
def test_a_reciprocal_that_only_backward_reads():
    return op(lambda x, share: x.mean(-1), lambda g, x, share: (g[..., None].expand_as(x) * share, None)), (
        leaf(3, 4),
        0.25,
    )


@presumes
def test_a_width_that_forward_takes_on_trust():
    return op(lambda x, n: x.sum(-1) / n, lambda g, x, n: (g[..., None].expand_as(x) / x.shape[-1], None)), (
        leaf(3, 5),
        5,
    )


@presumes
def test_a_scale_and_its_reciprocal():
    return op(lambda x, scale, inverse: x / scale, lambda g, x, s, inverse: (g * inverse, None, None)), (
        leaf(7),
        0.4,
        2.5,
    )


@presumes
def test_a_width_that_is_a_power_of_two():
    def hadamard(x):
        if x.shape[-1] <= 1:
            return x.clone()
        low, high = map(hadamard, x.chunk(2, -1))
        return torch.cat([low + high, low - high], -1)

    return op(hadamard, lambda g, x: hadamard(g)), (leaf(3, 4),)


@presumes
def test_bounds_that_are_in_order():
    def backward(g, low, high):
        return -g / (high - low), g / (high - low)

    low = torch.randn(3, 4)
    width = op(lambda low, high: (high - low).clamp_min(1e-6).log(), backward)
    return width, (low.requires_grad_(), (low.detach() + 0.5 + torch.rand(3, 4)).requires_grad_())


@presumes
def test_probabilities():
    def backward(g, p):
        return g / (p * (1 - p))

    return op(lambda p: p.logit(1e-6), backward), ((0.1 + 0.8 * torch.rand(3, 4)).requires_grad_(),)


@presumes
def test_an_option_that_asks_for_a_straight_through_gradient():
    def fn(x, hard=False):
        soft = x.sigmoid()
        return op(torch.round, lambda g, x: g)(soft) if hard else soft

    return fn, (leaf(3, 4),)


@presumes
def test_an_option_that_asks_for_a_write_in_place():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Dropout(0.3), nn.LayerNorm(4)), (leaf(5, 3),)


@presumes
def test_an_optional_mask_of_zeros_and_ones():
    def backward(g, x, mask):
        return 2 * x * g * (1 if mask is None else mask), None

    def fn(x, mask=None):
        return op(lambda x, mask: (x if mask is None else x * mask) ** 2, backward)(x, mask)

    return fn, (leaf(3, 4),)


@presumes
def test_a_root_that_has_no_slope_at_zero():
    return (lambda x: x.abs().sqrt()), (leaf(3, 4),)


def rotary(turn, table):
    def forward(x, cos, sin):
        return x * cos + turn(x) * sin

    angles = table(torch.randn(5, 3))
    rope = op(forward, lambda g, x, cos, sin: (g * cos - turn(g) * sin, None, None))
    return rope, (leaf(2, 5, 6), angles.cos(), angles.sin())


@presumes
def test_rotary_tables_with_equal_halves():
    return rotary(lambda x: torch.cat([-x.chunk(2, -1)[1], x.chunk(2, -1)[0]], -1), lambda half: half.repeat(1, 2))


@presumes
def test_rotary_tables_with_equal_neighbours():
    def turn(x):
        return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)

    return rotary(turn, lambda half: half.repeat_interleave(2, 1))


@presumes
def test_edges_in_both_directions():
    def gather(x, edges):
        return torch.zeros_like(x).index_add(0, edges[0], x[edges[1]])

    edges = torch.tensor([[0, 1, 2, 0], [1, 2, 3, 4]])
    return op(gather, lambda g, x, edges: (gather(g, edges), None)), (leaf(5, 3), torch.cat([edges, edges.flip(0)], 1))


@presumes
def test_weights_whose_kernel_goes_by_an_attribute():
    return nn.LSTM(5, 3), (leaf(2, 4, 5),)


@presumes
def test_an_option_that_tells_torch_to_scale_a_gradient():
    return nn.Embedding(6, 3), (torch.tensor([1, 1, 4]),)


@presumes
def test_an_option_that_tells_torch_to_overwrite_a_weight():
    return nn.functional.embedding, (torch.tensor([1, 1, 4]), leaf(6, 3))


@presumes
def test_a_mean_over_an_axis_that_is_never_empty():
    return lambda x, w: x * (x.mean(-1, keepdim=True) * w).sigmoid(), (leaf(2, 3, 4), leaf(3, 1))
