"""Cases for test_devices.py. Each is right on the CPU; the marked ones are not on a device."""

import torch
import torch.nn.functional as F
from torch import nn

WINDOW = torch.hann_window(4)  # <- global_constant


def inputs(*shape):
    return (torch.randn(shape or (3, 4), requires_grad=True),)


def case_made_without_a_device():
    def ramped(x):
        ramp = torch.arange(4)  # <- made_without_a_device
        ramp = ramp * 2
        return x * ramp

    return ramped, inputs()


def case_global_constant():
    return lambda x: x * WINDOW, inputs()


class Masked(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.mask = torch.ones(4, 4).tril()  # <- attribute_that_is_no_buffer

    def forward(self, x):
        return F.linear(x, self.weight * self.mask)


def case_attribute_that_is_no_buffer():
    return Masked(), inputs()


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = [nn.Linear(4, 4)]  # <- layers_in_a_plain_list

    def forward(self, x):
        return self.layers[0](x)


def case_layers_in_a_plain_list():
    return Stack(), inputs()


class Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sum()

    @staticmethod
    def backward(ctx, grad):
        return torch.full((3, 4), float(grad))  # <- gradient_on_the_cpu


def case_gradient_on_the_cpu():
    return Total.apply, inputs()


def case_numpy_without_cpu():
    return lambda x: x * x.detach().numpy().shape[0], inputs()  # <- numpy_without_cpu


def case_bad_index():
    labels = torch.tensor([0, 9, 1])
    return lambda x, labels: F.cross_entropy(x, labels), (*inputs(), labels)  # <- bad_index


def case_other_branch():
    def activation(x):
        h = x * 2
        h = F.softplus(h, beta=1.01) if x.is_cuda else F.softplus(h)  # <- other_branch
        return h.cumsum(1)

    return activation, inputs()


def case_fine_scalars_and_indices():
    return lambda x: (x * torch.tensor(2.0))[torch.tensor([0, 2])] * torch.tensor([x.shape[0], 1]).sum(), inputs()


def case_fine_closure():
    model, target = nn.Linear(4, 2), torch.randn(3, 2)
    return lambda x: F.mse_loss(model(x), target), inputs()


def case_fine_summation_order():
    return lambda x: (x.cumsum(0)[-1] if x.is_cuda else x.sum()).sin(), inputs(5000)


def case_fine_ties():
    return lambda x: (x.flip(0) if x.is_cuda else x).max(0).values, (torch.zeros(3, 4, requires_grad=True),)


def case_fine_random_stream():
    return lambda x: F.dropout(x + 0 * torch.rand(9 if x.is_cuda else 1, device=x.device)[0]), inputs(40)


def case_fine_tied_weights_moved_by_the_case():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    model.cuda()
    assert model[2].weight is model[0].weight and torch.cuda.is_available()
    return model, (torch.randn(3, 4, device="cuda"),)


def case_fine_assignment_to_data():
    x = torch.zeros(4).to("cuda")
    x.data = torch.ones(4, device="cuda:0")
    assert x.tolist() == [1, 1, 1, 1]
    return torch.sin, (x.requires_grad_(),)


def case_fine_device_only():
    def kernel(x):
        assert x.is_cuda
        return x.sin() * torch.ones(4).cuda()

    return kernel, inputs()


def case_fine_recurrent():
    return nn.GRU(2, 3), (nn.utils.rnn.pack_padded_sequence(torch.randn(3, 2, 2), [3, 2]),)


def case_fine_convolutional():
    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.MaxPool2d(2)), inputs(2, 1, 6, 6)


def case_fine_attention():
    return nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0), inputs(3, 2, 4)


def case_needs_the_runtime():
    return lambda x: x * torch.rand(4, device=x.device, generator=torch.Generator(x.device).manual_seed(0)), inputs()


@torch.library.custom_op("devices::host_only", mutates_args=(), device_types="cpu")
def host_only(x: torch.Tensor) -> torch.Tensor:
    return x * 2


host_only.register_autograd(lambda ctx, grad: grad * 2)


def case_op_for_the_cpu_alone():
    return lambda x: host_only(x), inputs()  # <- op_for_the_cpu_alone
