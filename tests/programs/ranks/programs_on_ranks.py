"""Cases for any number of ranks. A case's name begins with the code that it must draw, and `# <-` marks its line."""

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.nn.functional as differentiable
from torch import nn
from torch.autograd import Function

from gradcheck_cli import Case


def leaves(*shapes):
    return tuple(torch.randn(shape, requires_grad=True) for shape in shapes)


def is_last():
    return dist.get_rank() == dist.get_world_size() - 1


def summed(x):
    x = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(x)  # <- timeout_meets_another_shape
    return x


def gathered(x):
    parts = [torch.empty(x.shape, dtype=x.dtype, device=x.device) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, x.contiguous())  # <- graph_cut_by_a_plain_gather graph_cut_undeclared
    return torch.stack(parts)


class Gather(Function):
    forward = staticmethod(lambda ctx, x: gathered(x))  # <- wrong_output_against_a_reference
    backward = staticmethod(lambda ctx, grad: summed(grad)[dist.get_rank()])


class GatherOwn(Gather):
    @staticmethod
    def backward(ctx, grad):
        return grad[dist.get_rank()]  # <- wrong_gradient_keeps_its_share


class GatherLost(Gather):
    @staticmethod
    def backward(ctx, grad):
        total = grad.mT.contiguous().mT
        dist.all_reduce(total.contiguous())  # <- wrong_gradient_reduces_a_copy
        return total[dist.get_rank()]


class GatherOverwriting(Gather):
    @staticmethod
    def backward(ctx, grad):
        dist.all_reduce(grad := grad.contiguous())  # <- mutates_upstream_in_place
        return grad[dist.get_rank()]


class GatherSkipping(Gather):
    @staticmethod
    def backward(ctx, grad):
        if is_last():
            return grad[dist.get_rank()]  # <- timeout_skips_a_collective
        return summed(grad)[dist.get_rank()]


class GatherInAnyLayout(Gather):
    @staticmethod
    def backward(ctx, grad):
        dist.all_reduce(total := grad.clone())  # <- layout_dependent_reduces_a_clone
        return total[dist.get_rank()]


def shifted(x, by):
    received, rank, size = torch.empty_like(x), dist.get_rank(), dist.get_world_size()
    for work in [dist.irecv(received, (rank - by) % size), dist.isend(x, (rank + by) % size)]:
        work.wait()
    return received


class Ring(Function):
    forward = staticmethod(lambda ctx, x: shifted(x, 1))
    backward = staticmethod(lambda ctx, grad: shifted(grad, -1))


class Enter(Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: summed(grad))


class EnterAlone(Enter):
    @staticmethod
    def backward(ctx, grad):
        return grad  # <- wrong_gradient_is_not_summed


class Leave(Function):
    forward = staticmethod(lambda ctx, x: summed(x))
    backward = staticmethod(lambda ctx, grad: grad)  # <- wrong_gradient_undeclared


class LeaveTwice(Leave):
    @staticmethod
    def backward(ctx, grad):
        return summed(grad)  # <- wrong_gradient_is_summed_twice


class OffOnOne(Function):
    forward = staticmethod(lambda ctx, x: 2 * x)

    @staticmethod
    def backward(ctx, grad):
        return grad * (2.02 if is_last() else 2)  # <- wrong_gradient_on_one_rank


def scores(gather):
    return (lambda queries, keys: (queries @ gather(keys).flatten(0, 1).T).log_softmax(1)), leaves((2, 3), (2, 3))


def mlp(enter=Enter.apply, leave=Leave.apply, replicated=("x", "out*"), **options):
    def layer(x, up, down):
        return leave((enter(x) @ up).tanh() @ down)  # <- wrong_gradient_has_no_entry replica_divergence_of_an_output

    return Case(layer, leaves((2, 3), (3, 2), (2, 3)), replicated=replicated, **options)


def case_sound_gather():
    return scores(Gather.apply)


def case_sound_mlp():
    return mlp()


def case_sound_ring():
    return (lambda x: Ring.apply(x) * x), leaves((2, 2))


def case_sound_without_collectives():
    return torch.tanh, leaves(3)


def case_sound_uneven_rows_with_dropout():
    def centred(x):
        return nn.functional.dropout(x, 0.3).relu() - differentiable.all_reduce(x.sum(0))

    return centred, leaves((2 + dist.get_rank(), 3))


def case_sound_collectives_of_torch():
    def every(x):
        rows, world = list(x.unbind()), dist.group.WORLD
        results = (
            differentiable.all_reduce(x),
            *differentiable.all_gather(x),
            differentiable.broadcast(x, 0),
            differentiable.all_to_all_single(torch.empty_like(x), x),
            differentiable.reduce_scatter(torch.empty_like(rows[0]), rows),
        )
        if hasattr(functional, "all_reduce_backward"):  # in torch 2.10 it does cut the graph
            results += (functional.all_reduce(x, "sum", world).sin(),)
        return torch.cat([result.flatten() for result in results])

    return every, leaves((dist.get_world_size(), 2))


def case_sound_second_order_with_a_reference():
    reference = lambda x: summed(x.detach() ** 3)  # noqa: E731
    return Case(lambda x: differentiable.all_reduce(x**3), leaves(3), order=2, reference=reference)


def case_sound_where_a_probe_raises_on_one_rank():
    def narrow(x):
        assert x.dtype == torch.float32 or not is_last()
        return Leave.apply(x * x)

    return Case(narrow, leaves(2), replicated="output")


def case_sound_subgroups():
    group, _ = dist.new_subgroups(2)
    return (lambda x: differentiable.all_reduce(x.sin(), group=group)), leaves(3)


def case_sound_waived():
    return Case(lambda x: Gather.apply(OffOnOne.apply(x) + x), leaves(3), ignore="wrong-gradient:OffOnOne")


def case_wrong_gradient_keeps_its_share():
    return scores(GatherOwn.apply)


def case_wrong_gradient_reduces_a_copy():
    return scores(GatherLost.apply)


def case_wrong_gradient_is_not_summed():
    return mlp(enter=EnterAlone.apply)


def case_wrong_gradient_has_no_entry():
    return mlp(enter=torch.sin)


def case_wrong_gradient_is_summed_twice():
    return mlp(leave=LeaveTwice.apply)


def case_wrong_gradient_on_one_rank():
    return scores(lambda keys: Gather.apply(OffOnOne.apply(keys)))


def case_wrong_gradient_undeclared():
    return mlp(replicated=())


def case_wrong_second_order_of_a_gather():
    class Square(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.slope = 2 * x
            return x * x

        backward = staticmethod(lambda ctx, grad: grad * ctx.slope)  # <- wrong_second_order_of_a_gather

    return Case(lambda x: differentiable.all_reduce(Square.apply(x)), leaves(3), order=2)


def case_wrong_output_against_a_reference():
    return Case(Gather.apply, leaves(3), reference=lambda x: gathered(x).flip(0))


def case_graph_cut_by_a_plain_gather():
    return scores(gathered)


def case_graph_cut_undeclared():
    def whole_loss(x):
        return torch.cat([x if rank == dist.get_rank() else part for rank, part in enumerate(gathered(x))]).logsumexp(0)

    return whole_loss, leaves(2)


def case_layout_dependent_reduces_a_clone():
    return GatherInAnyLayout.apply, leaves(3)


def case_graph_cut_by_detach():
    return scores(lambda keys: Gather.apply(keys.sin().detach() + keys))  # <- graph_cut_by_detach


def case_mutates_upstream_in_place():
    return GatherOverwriting.apply, leaves(3)


def case_replica_divergence_of_an_output():
    return mlp(leave=torch.clone)


def case_non_finite_on_one_rank():
    def logs(x):
        return Gather.apply((x.abs() - 100 * is_last()).log())  # <- non_finite_on_one_rank

    return logs, leaves(3)


def case_forward_error_on_one_rank():
    def fails(x):
        assert not is_last()  # <- forward_error_on_one_rank
        return Gather.apply(x)

    return fails, leaves(3)


def case_load_error_on_one_rank():
    assert not is_last()  # <- load_error_on_one_rank
    dist.barrier()
    return torch.sin, leaves(3)


def case_load_error_of_an_unknown_name():
    return mlp(replicated="y")  # <- load_error_of_an_unknown_name


def case_timeout_skips_a_collective():
    return scores(GatherSkipping.apply)


def case_timeout_meets_another_shape():
    return Leave.apply, leaves(3 + is_last())
