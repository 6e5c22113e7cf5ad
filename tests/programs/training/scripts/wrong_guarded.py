"""A wrong Function in a script that can be imported without training."""

import torch
import torch.nn.functional as F

model = torch.nn.Linear(4, 3)
opt = torch.optim.SGD(model.parameters(), lr=0.1)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        return x * gain + 0 * torch.rand(())

    @staticmethod
    def backward(ctx, grad):
        return grad * 1, None


if __name__ == "__main__":
    for step in range(40):
        opt.zero_grad()
        logits = Scale.apply(model(torch.randn(5, 4)), 1.0 if step < 20 else 0.5)
        F.cross_entropy(logits, torch.randint(3, (5,))).backward()
        opt.step()
