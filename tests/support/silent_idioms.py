"""Correct loops that resemble the silent faults. Each follows `training_faults.SETUP`."""

IDIOMS = {
    "a loss network, built late, and one hidden in a list": """
        features = nn.Sequential(nn.Linear(3, 6), nn.ReLU())
        model.judges = [nn.Linear(3, 1).eval()]
        for x, y in batches():
            out = model(x)
            update(F.mse_loss(features(out), features(x[:, :3])) + model.judges[0](out).mean())
        """,
    "a teacher and a target network that are not detached": """
        both = nn.ModuleDict(dict(student=model, teacher=copy.deepcopy(model)))
        target = copy.deepcopy(model)
        for step, (x, y) in enumerate(batches(8)):
            update(F.mse_loss(model(x), both.teacher(-x)) + F.mse_loss(model(x), target(x + 1)))
            for ours, theirs in zip(model.parameters(), both.teacher.parameters()):
                print(theirs.grad.square().sum())
                theirs.data.mul_(0.9).add_(0.1 * ours.data)
        """,
    "a multiplier that is stepped by hand": """
        multiplier = nn.Parameter(torch.ones(()))
        for step, (x, y) in enumerate(batches(12)):
            update(F.cross_entropy(model(x), y) + multiplier * head.weight.norm())
            if step % 6 == 5:
                multiplier.data += 0.01 * multiplier.grad
                multiplier.grad = None
        """,
    "collocation points": """
        model.register_buffer("points", torch.rand(5, 4, requires_grad=True))
        time = torch.zeros(1, requires_grad=True)
        for _ in range(6):
            slopes = torch.autograd.grad(model(model.points + time).sum(), (model.points, time), create_graph=True)
            update(sum(slope.square().mean() for slope in slopes))
        """,
    "one batch that requires grad": """
        x, y = next(batches())
        x.requires_grad_()
        for _ in range(6):
            update(F.cross_entropy(model(x), y))
        """,
    "an image that is optimised through a network": """
        opt = torch.optim.Adam([image := torch.randn(5, 4, requires_grad=True)])
        for _ in range(6):
            update(model(image).square().mean())
        """,
    "master weights": """
        masters = [p.detach().clone().requires_grad_() for p in model.parameters()]
        opt = torch.optim.SGD(masters, lr=0.1)
        for x, y in batches():
            model.zero_grad()
            F.cross_entropy(model(x), y).backward()
            for master, p in zip(masters, model.parameters()):
                master.grad = p.grad.clone()
            nn.utils.clip_grad_norm_(masters, 0.1)
            opt.step()
            for master, p in zip(masters, model.parameters()):
                p.data.copy_(master.data)
        """,
    "first-order meta-learning on copies": """
        for x, y in batches():
            learner = copy.deepcopy(model)
            inner = torch.optim.SGD(learner.parameters(), lr=0.1)
            F.cross_entropy(learner(x), y).backward()
            inner.step(), inner.zero_grad()
            F.cross_entropy(learner(-x), y).backward()
            scout = copy.deepcopy(model)
            F.cross_entropy(scout(x), y).backward()
            for ours, first, second in zip(model.parameters(), learner.parameters(), scout.parameters()):
                ours.grad = first.grad + second.grad
            opt.step()
        """,
    "a backbone frozen for an attack and put back": """
        opt = torch.optim.SGD(head.parameters(), lr=0.1)
        for x, y in batches():
            model.requires_grad_(False)
            F.cross_entropy(model(x.requires_grad_()), y).backward()
            model.requires_grad_(True)
            update(F.cross_entropy(model(x.detach() + 0.1 * x.grad.sign()), y))
        """,
    "an attack by backward, then a clean step": """
        for x, y in batches():
            F.cross_entropy(model(x.requires_grad_()), y).backward()
            attacked = x.detach() + 0.1 * x.grad.data.sign()
            update(F.cross_entropy(model(attacked), y))
        """,
    "sharpness-aware steps": """
        for x, y in batches():
            F.cross_entropy(model(x), y).backward()
            with torch.no_grad():
                moves = [0.05 * p.grad for p in model.parameters()]
                torch._foreach_add_(list(model.parameters()), moves)
            opt.zero_grad()
            F.cross_entropy(model(x), y).backward()
            with torch.no_grad():
                torch._foreach_sub_(list(model.parameters()), moves)
            opt.step()
            opt.zero_grad()
        """,
    "gradients that are kept and combined": """
        for x, y in batches():
            kept = []
            for sign in (1, -1):
                opt.zero_grad()
                F.cross_entropy(model(sign * x), y).backward()
                kept.append([p.grad for p in model.parameters()])
            for p, first, second in zip(model.parameters(), *kept):
                p.grad = first + second
            opt.step()
        """,
    "clipping for each sample": """
        for x, y in batches(3):
            total = [torch.zeros_like(p) for p in model.parameters()]
            for row in range(3):
                opt.zero_grad()
                F.cross_entropy(model(x[row]), y[row]).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                torch._foreach_add_(total, [p.grad for p in model.parameters()])
            for p, gradient in zip(model.parameters(), total):
                p.grad.copy_(gradient)
            opt.step()
        """,
    "a pass for the hooks alone": """
        seen = []
        head.register_full_backward_hook(lambda module, inputs, outputs: seen.append(outputs[0].square().mean()))
        for x, y in batches():
            model(x).logsumexp(1).mean().backward()
            update(F.cross_entropy(model(x), y))
        """,
    "passes for their norms alone, through the function that trains": """
        def norm_of(x, y, task, penalty):
            opt.zero_grad()
            (task * F.cross_entropy(model(x), y) + penalty * model(x).square().mean()).backward()
            return head.weight.grad.norm()

        for x, y in batches():
            balance = norm_of(x, y, 1, 0) / norm_of(x, y, 0, 1)
            norm_of(x, y, 1, balance)
            opt.step()
        """,
    "a head alone, with no bias for its second group": """
        head.bias = None
        opt = torch.optim.AdamW([{"params": [head.weight]}, {"params": [], "weight_decay": 0}])
        for x, y in batches():
            update(F.cross_entropy(model(x), y))
        """,
    "an optimiser that is held back at first by clearing": """
        first, second = (torch.optim.SGD(part.parameters(), lr=0.1) for part in (body, head))
        for step, (x, y) in enumerate(batches(8)):
            F.cross_entropy(model(x), y).backward()
            step < 5 and second.zero_grad()
            first.step(), second.step(), model.zero_grad()
        """,
    "saliency after training": """
        for x, y in batches():
            update(F.cross_entropy(model(x), y))
        for x, y in batches(20):
            model.zero_grad()
            model(x).sum().backward()
        """,
    "a network that rests while another warms up, and a clip of frozen layers": """
        critic, frozen = nn.Linear(3, 1), nn.Linear(1, 1).requires_grad_(False)
        opt_d = torch.optim.Adam(critic.parameters())
        for step, (x, y) in enumerate(batches(12)):
            opt.zero_grad()
            critic(model(x)).mean().backward()
            nn.utils.clip_grad_norm_(frozen.parameters(), 1.0)
            step < 8 or opt.step()
            opt_d.zero_grad()
            critic(model(x).detach()).square().mean().backward()
            opt_d.step()
        """,
    "a perturbation by hand, with every pass kept for the step": """
        for x, y in batches(4):
            delta = torch.zeros_like(x, requires_grad=True)
            for _ in range(3):
                F.cross_entropy(model(x + delta), y).backward()
                delta.data += 0.1 * delta.grad.sign()
                delta.grad.zero_()
            opt.step(), opt.zero_grad()
        """,
    "gradients that decay on purpose": """
        for x, y in batches():
            F.cross_entropy(model(x), y).backward()
            opt.step()
            for p in model.parameters():
                p.grad.data.mul_(0.9)
        """,
    "one loss for two optimisers, of which one accumulates": """
        fast, slow = torch.optim.SGD(head.parameters(), lr=0.1), torch.optim.SGD(body.parameters(), lr=0.1)
        for step, (x, y) in enumerate(batches(12)):
            F.cross_entropy(model(x), y).backward()
            if step % 3 == 2:
                slow.step(), slow.zero_grad()
            fast.step(), fast.zero_grad()
        """,
    "two tasks with a shared trunk": """
        heads = [head, nn.Linear(8, 3)]
        trunk, *own = (torch.optim.SGD(part.parameters(), lr=0.1) for part in (body, *heads))
        for x, y in batches():
            for task, its in zip(heads, own):
                F.cross_entropy(task(body(x)), y).backward()
                its.step(), its.zero_grad()
            trunk.step(), trunk.zero_grad()
        """,
    "an optimiser in each gradient's hook": """
        steppers = {p: torch.optim.Adam([p]) for p in model.parameters()}

        def step(p):
            steppers[p].step(), steppers[p].zero_grad()

        for p in model.parameters():
            p.register_post_accumulate_grad_hook(step)
        for x, y in batches():
            F.cross_entropy(model(x), y).backward()
        """,
    "a wrapped optimiser, and a step that raises": """
        class Wrapper(torch.optim.Optimizer):
            def __init__(self, inner):
                super().__init__(inner.param_groups, {})
                self.inner = inner

            def step(self, closure=None):
                if refuse:
                    raise MemoryError
                return self.inner.step(closure)

        opt = Wrapper(opt)
        for step, (x, y) in enumerate(batches(8)):
            refuse = step == 2
            try:
                update(F.cross_entropy(model(x), y))
            except MemoryError:
                pass
        """,
    "spikes are clipped and skipped, and the norm is logged": """
        for step, (x, y) in enumerate(batches(12)):
            opt.zero_grad()
            (F.cross_entropy(model(x), y) * (1e4 if step % 4 == 0 else 1)).backward()
            if nn.utils.clip_grad_norm_(model.parameters(), 100.0) < 100:
                opt.step()
            nn.utils.clip_grad_norm_(model.parameters(), 1e9)
        """,
    "a limit that is scaled too, and unscaling by hand": """
        scaler = torch.amp.GradScaler("cpu")
        for step, (x, y) in enumerate(batches()):
            opt.zero_grad()
            scaler.scale(F.cross_entropy(model(x), y)).backward()
            if step % 2:
                nn.utils.clip_grad_norm_(model.parameters(), 0.1 * scaler.get_scale())
                scaler.step(opt), scaler.update()
            else:
                torch._foreach_div_([p.grad for p in model.parameters()], scaler.get_scale())
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                opt.step()
        """,
    "zeros that pass or are meant": """
        late, unused, gate = nn.Linear(4, 3), nn.Linear(4, 3), nn.Parameter(torch.zeros(()))
        nn.init.zeros_(unused.weight), nn.init.zeros_(unused.bias)
        opt.add_param_group({"params": [*late.parameters(), *unused.parameters(), gate]})
        for step, (x, y) in enumerate(batches(50)):
            extra = late(x)
            extra = extra * (step > 40) + extra.round()
            update(F.cross_entropy(model(x) + extra + 0 * gate * unused(x)[:, :1].exp() + 0 * unused(x), y))
        """,
    "pseudo-labels and a router with weights": """
        opt.add_param_group({"params": list((router := nn.Linear(4, 3)).parameters())})
        for x, _ in batches():
            weights, chosen = router(x).softmax(1).topk(2)
            logits = model(x)
            update(F.cross_entropy(logits, logits.argmax(1)) + (logits.gather(1, chosen) * weights).square().mean())
        """,
    "pairs on purpose": """
        for x, y in batches():
            column, target = model(x)[:, :1], x.sum(1)
            row, lifted = column[:, 0], target[:, None]
            nearest = (column - target).square().min(1).values.mean()
            kernel = (-((column - target) ** 2)).exp().mean()
            masked = ((column - target).square() * (y[:, None] == y)).mean()
            explicit = (row.unsqueeze(1) - target).square().mean() + (row - lifted).square().mean()
            hinge = (1 - (column - target)).clamp(min=0).mean() + F.softplus(column - target).mean()
            print((column - target).square().mean())
            update(nearest + kernel + masked + explicit + hinge)
        """,
    "losses that are given what they take": """
        for x, y in batches():
            logits = model(x)
            logs = logits.log_softmax(1)
            focal = F.nll_loss((1 - logs.exp()) ** 2 * logs, y) + F.cross_entropy(logs, y)
            written_out = F.nll_loss(logits, y) + logits.logsumexp(1).mean()
            picked = F.nll_loss(logits.softmax(1), y, reduction="none").neg().log().mean()
            mixture = F.nll_loss((logits.softmax(1) + model(-x).softmax(1)).log(), y)
            soft = F.cross_entropy(logits, model(-x).softmax(1)) + F.cross_entropy(logits.sigmoid() * 30, y)
            soft = soft - torch.distributions.Categorical(logits=logs).entropy().mean()
            print(F.cross_entropy(logits.softmax(1), y))
            update(focal + written_out - picked + mixture + soft)
        """,
}
