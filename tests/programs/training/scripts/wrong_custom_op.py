"""A custom op whose gradient is half of what it should be."""

import torch


@torch.library.custom_op("saving::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


twice.register_autograd(lambda ctx, grad: grad)
model = torch.nn.Linear(4, 3)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(6):
    opt.zero_grad()
    twice(model(torch.randn(5, 4))).sum().backward()
    opt.step()
