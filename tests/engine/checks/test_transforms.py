"""The rules that an op declares besides its backward: jvp, vmap, fake kernel and schema."""

import itertools

import numpy as np
import pytest
import torch
from torch import Tensor

from tests.support.gallery import assert_clean, examine, fault, leaf, op, sound, statuses, summary

_SERIALS = itertools.count()


def fresh(name):
    return f"rules::{name}{next(_SERIALS)}"


def ruled(forward, backward, **rules):
    """A Function with setup_context. `backward(upstream, *args)`, `jvp(tangents, *args)` and `vmap(dims, *args)`."""

    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)
        ctx.set_materialize_grads(rules.get("materialize", True))

    methods = {"forward": forward, "setup_context": setup_context}
    methods["backward"] = lambda ctx, upstream: backward(upstream, *ctx.saved_tensors)
    methods |= {name: rules[name] for name in ("jvp", "vmap") if name in rules}
    members = {name: staticmethod(method) for name, method in methods.items()}
    return type("Ruled", (torch.autograd.Function,), {**members, "generate_vmap_rule": "generated" in rules}).apply


def product(**rules):
    return ruled(lambda x, y: x * y, lambda g, x, y: (g * y, g * x), **rules)


@fault("wrong-jvp")
def test_jvp_lacks_a_term(bug):
    def jvp(ctx, dx, dy):
        x, y = ctx.saved_tensors
        return dx * y + (0 if bug else dy * x)  # <-

    apply = product(jvp=jvp)
    return lambda x, y: apply(x.sin(), y).sum(), (leaf(3, 4), leaf(3, 4))


@fault("wrong-jvp")
def test_jvp_off_by_a_thousandth(bug):
    def jvp(ctx, dx):
        return dx * ctx.saved_tensors[0].cos() * (1.001 if bug else 1)  # <-

    return ruled(lambda x: x.sin(), lambda g, x: g * x.cos(), jvp=jvp), (leaf(5),)


@fault("wrong-jvp")
def test_jvp_wrong_in_one_element(bug):
    def jvp(ctx, dx):
        tangent = dx * ctx.saved_tensors[0].cos()
        tangent[-1, -1] *= not bug
        return tangent  # <-

    return ruled(lambda x: x.sin(), lambda g, x: g * x.cos(), jvp=jvp), (leaf(60, 70),)


@fault("wrong-jvp")
def test_jvp_copied_from_backward(bug):
    def jvp(ctx, dx):
        return dx.flip(0).cumsum(0).flip(0) if bug else dx.cumsum(0)  # <-

    return ruled(lambda x: x.cumsum(0), lambda g, x: g.flip(0).cumsum(0).flip(0), jvp=jvp), (leaf(6),)


@fault("wrong-jvp")
def test_jvp_conjugates(bug):
    def jvp(ctx, dz):
        slope = ctx.saved_tensors[0].exp()
        return dz * (slope.conj() if bug else slope)  # <-

    return ruled(lambda z: z.exp(), lambda g, z: g * z.exp().conj(), jvp=jvp), (leaf(4, dtype=torch.complex64),)


@fault("wrong-jvp")
def test_jvp_trips_over_an_absent_tangent(bug):
    def jvp(ctx, dx, dy):
        x, y = ctx.saved_tensors
        dx, dy = (t if bug or t is not None else 0 for t in (dx, dy))
        return dx * y + dy * x  # <-

    return product(jvp=jvp, materialize=False), (leaf(3), leaf(3))


@fault("wrong-jvp")
def test_jvp_is_nan_at_zero(bug):
    def jvp(ctx, dx):
        (x,) = ctx.saved_tensors
        return dx * (2 * x * x / x if bug else 2 * x)  # <-

    return ruled(lambda x: x * x, lambda g, x: 2 * g * x, jvp=jvp), (torch.tensor([0.0, 1, -2], requires_grad=True),)


@fault("wrong-jvp")
def test_jvp_in_sixteen_bits_only(bug):
    def forward(x):
        assert x.dtype == torch.bfloat16
        return x.tanh()

    def jvp(ctx, dx):
        return dx * (1 - ctx.saved_tensors[0].tanh() ** (1 if bug else 2))  # <-

    return ruled(forward, lambda g, x: g * (1 - x.tanh() ** 2), jvp=jvp), (leaf(8, 8, dtype=torch.bfloat16),)


@fault("wrong-jvp")
def test_jvp_of_a_function_that_runs_only_in_backward(bug):
    def refuse(*args):
        raise NotImplementedError

    def jvp(ctx, dg, dx):
        g, x = ctx.saved_tensors
        return dg * x.cos() + (1 if bug else -1) * dx * g * x.sin()  # <-

    slope = ruled(lambda g, x: g * x.cos(), refuse, jvp=jvp)
    return op(torch.sin, lambda g, x: slope(g, x)), (leaf(3, 4),)


@fault("wrong-jvp")
def test_jvp_that_calls_torch_func_itself(bug):
    def jvp(ctx, dx):
        return torch.func.jvp(torch.cos if bug else torch.sin, ctx.saved_tensors, (dx,))[1]  # <-

    return ruled(lambda x: x.sin(), lambda g, x: g * x.cos(), jvp=jvp), (leaf(4),)


@sound
def test_jvp_takes_the_other_side_of_a_kink():
    apply = ruled(lambda x: x.relu(), lambda g, x: g * (x > 0), jvp=lambda ctx, dx: dx * (ctx.saved_tensors[0] >= 0))
    return apply, (torch.tensor([0.0, 0.0, 1.0, -1.0], requires_grad=True),)


@sound
def test_jvp_in_numpy_that_ignores_a_constant():
    def jvp(ctx, dx, _):
        return torch.from_numpy(dx.detach().numpy() * ctx.saved_tensors[1].numpy())

    return ruled(lambda x, mask: x * mask, lambda g, x, mask: (g * mask, None), jvp=jvp), (leaf(4), torch.rand(4))


@sound
def test_jvp_in_place_and_beside_an_output_without_gradient():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            largest = x.max()
            ctx.mark_dirty(x.mul_(2))
            ctx.mark_non_differentiable(largest)
            return x, largest

        backward = staticmethod(lambda ctx, g, _: 2 * g)
        jvp = staticmethod(lambda ctx, dx: (dx.mul_(2), None))

    return lambda x: Double.apply(x.sin())[0], (leaf(4),)


def test_a_waived_surrogate_covers_the_jvp_that_matches_it():
    def build(factor):
        return ruled(lambda x: x.round(), lambda g, x: g, jvp=lambda ctx, dx: dx * factor), (leaf(5),)

    same, other = (examine(lambda f=f: build(f), ignore=("wrong-gradient",)) for f in (1, 2))
    assert (same.verdict, statuses(same)["jvp"]) == ("pass", "pass")
    assert [f.code for f in other.findings if f.severity == "error"] == ["wrong-jvp"]
    assert examine(lambda: build(2), ignore=("wrong-gradient", "wrong-jvp:Ruled")).verdict == "pass"


def test_a_rule_that_declines_is_not_called_checked():
    def decline(*args):
        raise NotImplementedError

    result = examine(lambda: (product(jvp=decline, vmap=decline), (leaf(3), leaf(3))))
    assert_clean(result)
    assert (statuses(result)["jvp"], statuses(result)["vmap"]) == ("skipped", "skipped")
    assert sum("was not checked" in note for note in result.notes) == 2


def test_a_case_with_no_rule_has_none_of_these_checks():
    result = examine(lambda: (product(), (leaf(3), leaf(3))))
    assert not {"jvp", "vmap", "fake", "schema", "compile"} & statuses(result).keys()


def front(tensor, dim, size):
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


@fault("wrong-vmap")
def test_vmap_reduces_over_the_samples(bug):
    def vmap(info, dims, x):
        x = x.movedim(dims[0], 0)
        return x - (x.mean() if bug else x.mean((1, 2), keepdim=True)), 0  # <-

    return ruled(lambda x: x - x.mean(), lambda g, x: g - g.mean(), vmap=vmap), (leaf(2, 4),)


@fault("wrong-vmap")
def test_vmap_names_the_wrong_output_dimension(bug):
    def vmap(info, dims, x):
        return x.sin(), 0 if bug else dims[0]  # <-

    return ruled(lambda x: x.sin(), lambda g, x: g * x.cos(), vmap=vmap), (leaf(3, 3),)


@fault("wrong-vmap")
def test_vmap_needs_every_argument_mapped(bug):
    def vmap(info, dims, x, y):
        y = y.movedim(dims[1], 0) if bug else front(y, dims[1], info.batch_size)  # <-
        return front(x, dims[0], info.batch_size) * y, 0

    return product(vmap=vmap), (leaf(4), leaf(4))


@fault("wrong-vmap")
def test_vmap_loses_the_gradient(bug):
    def vmap(info, dims, x):
        return x * (x.detach() if bug else x), dims[0]  # <-

    return ruled(lambda x: x * x, lambda g, x: 2 * g * x, vmap=vmap), (leaf(4),)


@fault("wrong-vmap")
def test_vmap_uses_the_first_samples_indices(bug):
    def vmap(info, dims, x, index):
        x, index = front(x, dims[0], info.batch_size), front(index, dims[1], info.batch_size)
        return (x[:, index[0]] if bug else x.gather(1, index)), 0  # <-

    pick = ruled(lambda x, i: x[i], lambda g, x, i: (torch.zeros_like(x).index_add(0, i, g), None), vmap=vmap)
    return pick, (leaf(5), torch.tensor([3, 0, 4]))


@fault("wrong-vmap", severity="warning")
def test_a_generated_rule_over_numpy(bug):
    def backward(g, x):
        return g * (torch.from_numpy(np.cos(x.detach().numpy())) if bug else x.cos())  # <-

    return ruled(lambda x: x.sin(), backward, generated=True), (leaf(4),)


@fault("wrong-vmap")
def test_the_batching_rule_of_a_custom_op(bug):
    @torch.library.custom_op(fresh("order"), mutates_args=())
    def order(x: Tensor, dim: int) -> Tensor:
        return x.argsort(dim)

    @order.register_vmap
    def _(info, dims, x, dim):
        return order(x.movedim(dims[0], 0), dim + (not bug)), 0  # <-

    return lambda x: x.gather(0, order(x.detach(), 0)), (leaf(5, 2),)


@sound
def test_a_rule_that_draws_afresh_for_each_sample():
    def forward(x):
        return x + torch.randn(x.shape, dtype=torch.float32).to(x)

    return ruled(forward, lambda g, x: g, vmap=lambda info, dims, x: (forward(x), dims[0])), (leaf(4),)


@sound
def test_a_rule_that_needs_a_positive_definite_matrix():
    def vmap(info, dims, a):
        return 2 * torch.linalg.cholesky(a.movedim(dims[0], 0)).diagonal(0, 1, 2).log().sum(1), 0

    logdet = ruled(lambda a: a.logdet(), lambda g, a: g * a.inverse().T, vmap=vmap)
    return lambda x: logdet(x @ x.T + torch.eye(3)), (leaf(3, 3),)


@sound
def test_a_rule_that_sums_in_another_order():
    def vmap(info, dims, x):
        return x.movedim(dims[0], 0).flip(1).cumsum(1)[:, -1], 0

    return ruled(lambda x: x.sum(), lambda g, x: g.expand_as(x), vmap=vmap), (leaf(300, dtype=torch.bfloat16),)


def with_fake(kernel, fake):
    """A case that scales its input by a custom op's constant result."""
    defined = torch.library.custom_op(fresh("op"), kernel, mutates_args=(), schema="(Tensor x) -> Tensor")
    defined.register_fake(fake)
    given = torch.randn(5, 3).T
    return lambda x: x * defined(given).sum(), (leaf(2),)


@fault("fake-mismatch")
def test_fake_rounds_a_length_down(bug):
    def fake(x):
        return x.new_empty(x.shape[0], (x.shape[1] + (not bug)) // 2)  # <-

    return with_fake(lambda x: x[:, ::2].contiguous(), fake)


@fault("fake-mismatch")
def test_fake_keeps_the_strides_that_the_kernel_drops(bug):
    def fake(x):
        return torch.empty_like(x) if bug else x.new_empty(x.shape)  # <-

    return with_fake(lambda x: x.contiguous().sin(), fake)


@fault("fake-mismatch")
def test_fake_fixes_a_size_that_depends_on_the_values(bug):
    def fake(x):
        return x.new_empty(x.numel() if bug else torch.library.get_ctx().new_dynamic_size())  # <-

    return with_fake(lambda x: x[x > 0], fake)


@fault("fake-mismatch")
def test_fake_reads_values(bug):
    def fake(x):
        return torch.from_numpy(np.zeros_like(x.numpy())) if bug else torch.empty_like(x)  # <-

    return with_fake(lambda x: x.sin(), fake)


@sound
def test_fake_that_asks_for_the_device():
    def fake(x):
        torch._check(x.device.type != "meta")
        return torch.empty(x.shape[0], 1, dtype=x.dtype, device=x.device)

    return with_fake(lambda x: x.sum(1)[None].T, fake)


LIBRARY = torch.library.Library("rules", "FRAGMENT")


@fault("schema-mismatch")
def test_a_kernel_fills_a_buffer_through_numpy(bug):
    name = fresh("count").partition("::")[2]
    if bug:
        LIBRARY.define(name + "(Tensor x, Tensor[] counts) -> ()")  # <-
    else:
        LIBRARY.define(name + "(Tensor x, Tensor(a!)[] counts) -> ()")

    def count(x, counts):
        counts[1].numpy()[:] = x.numel()

    def scaled(x):
        counts = [torch.zeros(1), torch.zeros(1)]
        getattr(torch.ops.rules, name)(x.detach().cpu(), counts)
        return x * counts[1].to(x.device)

    LIBRARY.impl(name, count, "CPU")
    return scaled, (leaf(3),)


@fault("schema-mismatch")
@pytest.mark.filterwarnings("ignore")
def test_a_kernel_returns_its_argument_in_backward(bug):
    name = fresh("dense").partition("::")[2]

    def dense(x):
        return x.contiguous() if bug else x.clone()  # <-

    LIBRARY.define(name + "(Tensor x) -> Tensor")
    LIBRARY.impl(name, dense, "CompositeExplicitAutograd")
    return op(lambda x: x * 2, lambda g, x: getattr(torch.ops.rules, name)(g * 2)), (leaf(3),)


@sound
def test_a_declared_view_and_a_written_argument_passed_twice():
    view, add = (fresh(name).partition("::")[2] for name in ("view", "add"))
    LIBRARY.define(view + "(Tensor(a) x) -> Tensor(a)")
    LIBRARY.define(add + "(Tensor(a!) x, Tensor y) -> Tensor(a!)")
    LIBRARY.impl(view, lambda x: x.view(-1), "CompositeExplicitAutograd")
    LIBRARY.impl(add, lambda x, y: x.add_(y), "CompositeExplicitAutograd")

    def fn(x):
        ones = getattr(torch.ops.rules, view)(torch.ones_like(x))
        return x * getattr(torch.ops.rules, add)(ones, ones)

    return fn, (leaf(3),)


def test_torchvisions_kernels_keep_to_their_rules():
    ops = pytest.importorskip("torchvision.ops")
    boxes = torch.tensor([[0, 1.2, 1.1, 5.5, 6.3]])
    result = examine(lambda: (lambda x: ops.roi_align(x, boxes.to(x), 2), (leaf(1, 2, 8, 8),)), device="cpu")
    assert (result.verdict, statuses(result)["schema"], statuses(result)["fake"]) == ("pass",) * 3, summary(result)


def test_diagnose_checks_the_rules_of_the_calls_that_it_samples(diagnose):
    result = diagnose("""
        class Cube(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.slope = 3 * x * x
                return x**3

            @staticmethod
            def backward(ctx, g):
                return g * ctx.slope

            @staticmethod
            def jvp(ctx, dx):
                return ctx.slope.clone()  # <-

        @torch.library.custom_op("rules::live", mutates_args=())
        def double(x: torch.Tensor) -> torch.Tensor:
            return 2 * x

        @double.register_fake
        def fake(x):
            return x.new_empty(x.shape[0])  # <-

        double.register_autograd(lambda ctx, g: 2 * g)
        for x, y in batches(2):
            update(F.cross_entropy(double(Cube.apply(model(x))), y))
    """)
    found = sorted((finding.locations[0].line, finding.code) for finding in result.findings)
    assert found == list(zip(diagnose.marked, ("wrong-jvp", "fake-mismatch"), strict=True))
