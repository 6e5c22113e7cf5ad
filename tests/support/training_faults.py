"""Training loops with a fault that `BUG` switches on. Each follows `SETUP`, and `# <-` marks the line to blame."""

SETUP = """
import copy, sys
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
BUG = "bug" in sys.argv
body, head = nn.Sequential(nn.Linear(4, 8), nn.Tanh()), nn.Linear(8, 3)
model = nn.Sequential(body, head)
opt = torch.optim.SGD(model.parameters(), lr=0.1)

def batches(count=6):
    for _ in range(count):
        yield torch.randn(5, 4), torch.randint(3, (5,))

def update(loss):
    opt.zero_grad()
    loss.backward()
    opt.step()
"""
WRONG_LATER = """
class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.gain = gain
        return x * gain + 0 * torch.rand(())

    @staticmethod
    def backward(ctx, grad):
        return grad * (1 if BUG else ctx.gain), None  # <-

for step, (x, y) in enumerate(batches(40)):
    update(F.cross_entropy(Scale.apply(model(x), 1.0 if step < 20 else 0.5), y))
"""

FAULTS = {
    "wrong after step 20": ("wrong-gradient", WRONG_LATER),
    "wrong for one shape": (
        "wrong-gradient",
        """
        class Mean(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.size = len(x)
                return x.mean()

            @staticmethod
            def backward(ctx, grad):
                return grad.expand(ctx.size) / (5 if BUG else ctx.size)  # <-

        for step, (x, y) in enumerate(batches(70)):
            size = 2 if step == 67 else 5
            update(Mean.apply(F.cross_entropy(model(x), y, reduction="none")[:size]))
        """,
    ),
    "a Function that is given a module and its parameters": (
        "wrong-gradient",
        """
        class Recompute(torch.autograd.Function):
            @staticmethod
            def forward(ctx, module, x, *parameters):
                ctx.module, ctx.x = module, x
                return module(x)

            @staticmethod
            def backward(ctx, grad):
                with torch.enable_grad():
                    weight, bias = torch.autograd.grad(ctx.module(ctx.x), list(ctx.module.parameters()), grad)
                return None, None, weight, bias * (2 if BUG else 1)  # <-

        weight = body[0].weight
        for x, y in batches():
            update(F.cross_entropy(head(Recompute.apply(body, x, *body.parameters())), y))
        assert body[0].weight is weight
        """,
    ),
    "state on the class": (
        "shared-state",
        """
        class Sine(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                Sine.x = ctx.x = x
                return x.sin()

            @staticmethod
            def backward(ctx, grad):
                return grad * (Sine if BUG else ctx).x.cos()  # <-

        for x, y in batches():
            update((Sine.apply(model(x)) - Sine.apply(model(-x))).square().mean())
        """,
    ),
    "encoder detached": (
        "graph-cut",
        """
        for x, y in batches():
            features = body(x).detach() if BUG else body(x)  # <-
            update(F.cross_entropy(head(features), y))
        """,
    ),
    "encoder through numpy": (
        "graph-cut",
        """
        def flip(h):
            array = h.detach().cpu().numpy()  # <-
            return torch.from_numpy(np.flip(array, 1).copy())

        for x, y in batches():
            update(F.cross_entropy(head(flip(body(x)) if BUG else body(x).flip(1)), y))
        """,
    ),
    "loss wrapped in a new leaf": (
        "graph-cut",
        """
        for x, y in batches():
            loss = F.cross_entropy(model(x), y)
            update(torch.tensor(loss.item(), requires_grad=True) if BUG else loss)  # <-
        """,
    ),
    "loss of an argmax": (
        "graph-cut",
        """
        for x, y in batches():
            guess = model(x).argmax(1) if BUG else model(x)[:, 0]  # <-
            update(F.mse_loss(guess.float(), y.float()))
        """,
    ),
    "penalty as a number": (
        "graph-cut",
        """
        for x, y in batches():
            penalty = 0
            for p in model.parameters():
                penalty += p.square().sum().item() if BUG else p.square().sum()  # <-
            update(F.cross_entropy(model(x), y) + 0.01 * penalty)
        """,
    ),
    "penalty on .data": (
        "graph-cut",
        """
        for x, y in batches():
            penalty = sum((p.data if BUG else p).abs().sum() for p in model.parameters())  # <-
            loss = F.cross_entropy(model(x), y)
            loss += 0.01 * penalty
            update(loss / 2)
        """,
    ),
    "terms stacked": (
        "graph-cut",
        """
        for x, y in batches():
            logits = model(x)
            spread = logits.var().detach() if BUG else logits.var()  # <-
            update(torch.stack([F.cross_entropy(logits, y), spread]).sum())
        """,
    ),
    "gradient penalty without create_graph": (
        "graph-cut",
        """
        for x, y in batches():
            score = model(x.requires_grad_()).mean()
            (slope,) = torch.autograd.grad(score, x, retain_graph=True, create_graph=not BUG)  # <-
            update(score + (slope.norm(dim=1) - 1).square().mean())
        """,
    ),
    "loss accumulated over steps": (
        "graph-reused",
        """
        total = 0
        for x, y in batches():
            total = (total if BUG else 0) + F.cross_entropy(model(x), y)  # <-
            update(total)
        """,
    ),
    "two backwards through one trunk": (
        "graph-reused",
        """
        for x, y in batches():
            logits = model(x)
            logits.square().mean().backward(retain_graph=not BUG)  # <-
            F.cross_entropy(logits, y).backward()
            opt.step()
            opt.zero_grad()
        """,
    ),
    "fused step between two backwards": (
        "inplace-modified",
        """
        opt = torch.optim.Adam(model.parameters(), foreach=True)
        for x, y in batches():
            opt.zero_grad()
            logits = model(x)
            logits.square().mean().backward(retain_graph=True)
            opt.step()  # <-
            update(F.cross_entropy(logits if BUG else model(x), y))
        """,
    ),
    "queue updated before backward": (
        "inplace-modified",
        """
        queue = torch.randn(3, 7)
        for x, y in batches():
            logits = model(x) @ (queue if BUG else queue.clone())
            queue[:, 0] = 1  # <-
            update(F.cross_entropy(logits, y))
        """,
    ),
    "nan in a late batch": (
        "non-finite",
        """
        for step, (x, y) in enumerate(batches()):
            if BUG and step == 4:
                x[2, 1] = float("nan")  # <-
            update(F.cross_entropy(model(x), y))  # <-
        """,
    ),
    "nan that a GradScaler cannot scale away": (
        "non-finite",
        """
        scaler = torch.amp.GradScaler("cpu")
        for x, y in batches(30):
            loss = (model(x) * 0 + (0 if BUG else 1)).sqrt().mean()  # <-
            opt.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(opt)
            scaler.update()
        """,
    ),
    "nan inside a checkpoint": (
        "non-finite",
        """
        from torch.utils.checkpoint import checkpoint

        def root(h):
            return (h.relu() + (0 if BUG else 1)).sqrt().sum(1, keepdim=True) * (h * 0 + (0 if BUG else 1)).sqrt()  # <-

        for x, y in batches():
            update(F.cross_entropy(head(checkpoint(root, body(x), use_reentrant=True)), y))
        """,
    ),
    "nan after a reentrant checkpoint": (
        "non-finite",
        """
        from torch.utils.checkpoint import checkpoint

        for x, y in batches():
            logits = checkpoint(lambda h: checkpoint(head, h, use_reentrant=True), body(x), use_reentrant=True)
            spread = (logits - logits + (0 if BUG else 1)).square().sum().sqrt()  # <-
            update(F.cross_entropy(logits, y) + spread)
        """,
    ),
    "nan between two reentrant checkpoints": (
        "non-finite",
        """
        from torch.utils.checkpoint import checkpoint

        for x, y in batches():
            h = checkpoint(body, x.requires_grad_(), use_reentrant=True)
            h = (h * 0 + (0 if BUG else 1)).sqrt()  # <-
            update(F.cross_entropy(checkpoint(head, h, use_reentrant=True), y))
        """,
    ),
    "encoder detached after a straight-through estimator": (
        "graph-cut",
        """
        for x, y in batches():
            h = body(x)
            h = h + (h.round() - h).detach()
            features = h.detach() if BUG else h  # <-
            update(F.cross_entropy(head(features), y))
        """,
    ),
    "nan that trips a validation before the loss": (
        "non-finite",
        """
        for x, y in batches():
            spread = (model(x) - 9 if BUG else model(x).exp()).sqrt()  # <-
            update(-torch.distributions.Normal(0, spread).log_prob(x[:, :3]).mean())
        """,
    ),
    "nan made by the optimiser": (
        "non-finite",
        """
        opt = torch.optim.Adam(model.parameters(), eps=0 if BUG else 1e-8)
        for x, y in batches():
            opt.zero_grad()
            model(x)[:, 0].mean().backward()
            opt.step()  # <-
        """,
    ),
    "reentrant checkpoint of plain data": (
        "graph-cut",
        """
        from torch.utils.checkpoint import checkpoint

        for x, y in batches():
            update(F.cross_entropy(head(checkpoint(body, x, use_reentrant=BUG)), y))  # <-
        """,
    ),
    "a branch under no_grad, after layers that learn": (
        "graph-cut",
        """
        opt.add_param_group({"params": list((branch := nn.Linear(8, 8)).parameters())})
        for x, y in batches():
            features = body(x)
            with torch.set_grad_enabled(not BUG):  # <-
                change = branch(features)
            update(F.cross_entropy(head(features * change), y))
        """,
    ),
    "wrong second derivative under a gradient penalty": (
        "wrong-second-order",
        """
        class Sine(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return x.sin()

            @staticmethod
            def backward(ctx, grad):
                (x,) = ctx.saved_tensors
                return grad * (x.detach() if BUG else x).cos()  # <-

        for x, y in batches(2):
            (slope,) = torch.autograd.grad(Sine.apply(model(x.requires_grad_())).sum(), x, create_graph=True)
            update(slope.square().mean())
        """,
    ),
    "label out of range": (
        "index-range",
        """
        for step, (x, y) in enumerate(batches()):
            labels = y + (BUG and step == 3)
            update(F.cross_entropy(model(x), labels))  # <-
        """,
    ),
    "backward on a vector": (
        "backward-error",
        """
        for x, y in batches():
            F.cross_entropy(model(x), y, reduction="none" if BUG else "mean").backward()  # <-
            opt.step(), opt.zero_grad()
        """,
    ),
}
