import torch


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(x)
        ctx.gain = gain
        return gain * x * x

    @staticmethod
    def backward(ctx, upstream):
        (x,) = ctx.saved_tensors
        return ctx.gain * x * upstream, None


model = torch.nn.Linear(4, 3)
optimiser = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(3):
    optimiser.zero_grad()
    Square.apply(model(torch.randn(5, 4)), 0.5).mean().backward()
    optimiser.step()
