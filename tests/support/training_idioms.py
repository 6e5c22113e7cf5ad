"""Correct training loops that resemble a fault. Each follows `training_faults.SETUP`."""

IDIOMS = {
    "logging and evaluation": """
        history, running = [], 0.0
        for x, y in batches():
            logits = model(x)
            loss = F.cross_entropy(logits, y)
            running += loss.item()
            history.append((logits.detach().numpy(), f"{loss:.3f}", loss.detach()))
            update(loss + 0.0)
            with torch.no_grad():
                model(x).softmax(-1).log()
            with torch.inference_mode():
                model(torch.from_numpy(x.numpy())).argmax(1)
        """,
    "targets, baselines and advantages": """
        for x, y in batches():
            values = model(x)
            with torch.no_grad():
                target = 1 + 0.9 * model(x + 1).max(1).values
            advantage = (target - values[:, 0]).detach()
            policy = -(values.log_softmax(1)[:, 1] * advantage).mean()
            update(policy + F.mse_loss(values[:, 0], target) + (values[:, 2] - values[:, 0].detach()).mean())
        """,
    "stable log-sum-exp, self-distillation and loss balancing": """
        for x, y in batches():
            logits = model(x)
            peak = logits.max().detach()
            total = peak + (logits - peak).exp().sum().log()
            number = logits.max().item()
            total = total + (number + (logits - number).exp().sum().log())
            teacher = model(-x).softmax(1).detach()
            distil = (teacher * teacher.log()).sum() - (teacher * logits.log_softmax(1)).sum()
            update(total / total.item() + distil / distil.detach())
        """,
    "straight-through and commitment": """
        for x, y in batches():
            h = body(x)
            quantised = h + (h.round() - h).detach()
            update(F.cross_entropy(head(quantised), y) + F.mse_loss(h, quantised.detach()))
        """,
    "frozen and unused layers": """
        opt.add_param_group({"params": list((unused := nn.Linear(8, 1)).parameters())})
        body.requires_grad_(False)
        for x, y in batches():
            with torch.no_grad():
                features = body(x)
            print(unused(features).mean().item())
            update(F.cross_entropy(head(features), y))
        """,
    "layers that rest under a second optimiser": """
        for x, y in batches(2):
            update(F.cross_entropy(model(x), y))
        opt = torch.optim.SGD(model.parameters(), lr=0.01)
        for x, y in batches(2):
            update(F.cross_entropy(head(body(x).detach()), y))
        """,
    "layers thawed later": """
        for step, (x, y) in enumerate(batches()):
            update(F.cross_entropy(head(body(x).detach() if step < 4 else body(x)), y))
        """,
    "moving average in the optimiser": """
        teacher = copy.deepcopy(model)
        opt.add_param_group({"params": list(teacher.parameters())})
        for x, y in batches():
            update(F.mse_loss(model(x), teacher(x + 0.1).detach()))
            for ours, theirs in zip(model.parameters(), teacher.parameters()):
                theirs.data.lerp_(ours.data, 0.1)
        """,
    "adversarial examples and accumulation": """
        for step, (x, y) in enumerate(batches()):
            (slope,) = torch.autograd.grad(F.cross_entropy(model(x.requires_grad_()), y), x)
            F.cross_entropy(model(x.detach() + 0.1 * slope.sign()), y).backward()
            if step % 2:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                opt.step()
                opt.zero_grad()
        """,
    "masks, autocast and a scaler that overflows": """
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22)
        for x, y in batches(12):
            with torch.autocast("cpu", torch.float16):
                logits = F.pad(model(x), (0, 1), value=-float("inf"))
                loss = F.cross_entropy(logits, y)
            opt.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(opt)
            scaler.update()
        assert scaler.get_scale() < 2.0**22
        """,
    "checkpoints, compilation and TorchScript": """
        from torch.utils.checkpoint import checkpoint
        compiled, traced = torch.compile(head, fullgraph=True), torch.jit.trace(body, torch.randn(5, 4))
        for x, y in batches():
            h = checkpoint(body, x.requires_grad_(), use_reentrant=True) + checkpoint(body, x, use_reentrant=False)
            update(F.cross_entropy(compiled(h + traced(x)), y))
        """,
    "backward as a function": """
        for x, y in batches():
            torch.autograd.backward([F.cross_entropy(model(x), y), head.weight.square().sum()])
            opt.step()
            opt.zero_grad()
        """,
    "closures": """
        opt = torch.optim.LBFGS(model.parameters(), max_iter=3)
        for x, y in batches(2):
            def closure():
                opt.zero_grad()
                loss = F.cross_entropy(model(x), y)
                loss.backward()
                return loss
            opt.step(closure)
        """,
    "no optimiser, and a skipped batch": """
        for x, y in batches():
            loss = F.cross_entropy(model(x), y)
            if not (loss / 0).isfinite():
                loss.backward()
            with torch.no_grad():
                for p in model.parameters():
                    p -= 0.1 * p.grad
                    p.grad = None
        """,
    "function transforms, sparse and quantised tensors": """
        table = nn.Embedding(9, 4, sparse=True)
        for x, y in batches():
            rows = torch.func.vmap(torch.func.jacrev(model))(x)
            mixed = torch.sparse.mm(torch.eye(5).to_sparse(), table(y))
            torch.nested.nested_tensor([x, x[:2]], layout=torch.jagged).sum(), torch.empty(3, device="meta").sin()
            update(F.cross_entropy(model(mixed), y) + rows.square().mean())
        """,
    "an error that the script handles, and state that it saves": """
        import io, pickle
        for x, y in batches():
            try:
                model(x.T)
            except RuntimeError:
                update(F.cross_entropy(model(x), y))
            torch.save((model.state_dict(), opt.state_dict()), buffer := io.BytesIO())
            model.double().float().load_state_dict(pickle.loads(pickle.dumps(copy.deepcopy(model))).state_dict())
        sys.exit()
        """,
    "a Function that counts its calls": """
        calls, shapes = 0, []

        class Double(torch.autograd.Function):
            backwards = 0

            @staticmethod
            def forward(ctx, x):
                global calls
                calls += 1
                shapes.append(x.shape)
                return 2 * x

            @staticmethod
            def backward(ctx, grad):
                Double.backwards += 1
                return 2 * grad

        for x, y in batches():
            update(F.cross_entropy(Double.apply(model(x)), y))
        assert calls == len(shapes) == Double.backwards == 6
        """,
    "a Function that writes into a buffer that it is given": """
        class Sine(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, out):
                ctx.save_for_backward(x)
                ctx.mark_dirty(out)
                return torch.sin(x, out=out)

            @staticmethod
            def backward(ctx, grad):
                return grad * ctx.saved_tensors[0].cos(), None

        for x, y in batches():
            update(F.cross_entropy(Sine.apply(model(x), torch.empty(5, 3)), y))
        """,
    "hard samples and fake quantisation": """
        for x, y in batches():
            h = torch.fake_quantize_per_tensor_affine(body(x), 0.1, 0, -128, 127)
            update(F.cross_entropy(F.gumbel_softmax(head(h), hard=True), y) + h.square().mean())
        """,
    "workers": """
        data = torch.utils.data.TensorDataset(torch.randn(20, 4), torch.randint(3, (20,)))
        for x, y in torch.utils.data.DataLoader(data, batch_size=5, num_workers=1, shuffle=True):
            update(F.cross_entropy(model(x), y))
        """,
}
