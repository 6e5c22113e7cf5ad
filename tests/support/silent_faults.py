"""Loops that run to the end and train badly, if `BUG` is on. Each follows `training_faults.SETUP`."""

GAN = """
gen, critic = nn.Linear(3, 4), nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
opt_g = torch.optim.Adam(gen.parameters())
"""
SCALED = """
scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
for x, y in batches():
    opt.zero_grad()
    scaler.scale(F.cross_entropy(model(x), y)).backward()
    if not BUG:
        scaler.unscale_(opt)
    {}  # <-
    scaler.step(opt)
    scaler.update()
"""
HOLDER = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = model
        {}  # <-

    def forward(self, x):
        return {}

net = Net()
opt = torch.optim.Adam(net.parameters())
for x, y in batches():
    net.zero_grad()
    F.cross_entropy(net(x), y).backward()
    print(nn.utils.clip_grad_norm_(net.parameters(), 1.0))
    opt.step()
"""
SIDE = """
side = nn.Linear(4, 3)
opt.add_param_group(dict(params=list(side.parameters())))
for x, y in batches():
    scores = side(x)
    gate = {} if BUG else scores.sigmoid()  # <-
    update(F.cross_entropy(model(x) * gate, y))
"""
REGRESSION = """
for x, _ in batches():
    column, target = model(x)[:, :1], x.sum(1)
    value = column if BUG else column[:, 0]
    loss = {}  # <-
    update(loss)
"""
CLASSES = """
for x, y in batches():
    logits = model(x)
    update({} if BUG else F.cross_entropy(logits, y))  # <-
"""
BY_HAND = """
weight, speed = torch.randn(4, 3, requires_grad=True), torch.zeros(4, 3)
for x, y in batches():
    F.cross_entropy(x @ weight, y).backward()  # <-
    with torch.no_grad():
        {}
    BUG or weight.grad.zero_()
"""
DELAYED = """
class Delayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, layer, weight):
        ctx.save_for_backward(x, weight)
        ctx.layer = layer
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        ctx.layer.hand_over(grad.T @ x)
        return grad @ weight, None, None{}

class Layer(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight, self.pending = weight, []

    def forward(self, x):
        return Delayed.apply(x, self, self.weight)

    def write(self, share):
        {}

    def hand_over(self, share):
        {}

layer = Layer(head.weight)
for step, (x, y) in enumerate(batches(12)):
    h = body(x)
    (F.cross_entropy(layer(h) + layer(h.square()), y) + head.weight.square().sum()).backward()
    while layer.pending:
        layer.write(layer.pending.pop())
    if step % 2:
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        opt.step()
        opt.zero_grad()
"""
ADD = "self.weight.grad = {} + (0 if self.weight.grad is None else self.weight.grad)"

NOT_OPTIMISED = {
    "layers in a dict": HOLDER.format(
        "self.extra = (dict if BUG else nn.ModuleDict)(dict(a=nn.Linear(3, 3)))", "self.extra['a'](self.model(x))"
    ),
    "parameters in a list": HOLDER.format(
        "self.gains = (list if BUG else nn.ParameterList)([nn.Parameter(torch.ones(3))])", "self.gains[0] * model(x)"
    ),
    "a tensor that is no Parameter": HOLDER.format(
        "self.gain = torch.ones(3, requires_grad=True) if BUG else nn.Parameter(torch.ones(3))", "self.gain * model(x)"
    ),
    "the centres of a loss": """
class Centres(nn.Module):
    def __init__(self):
        super().__init__()
        self.centres = torch.eye(3, requires_grad=True) if BUG else nn.Parameter(torch.eye(3))  # <-

criterion = Centres()
opt = torch.optim.Adam([*model.parameters(), *criterion.parameters()])
for x, y in batches():
    update(F.cross_entropy(model(x) @ criterion.centres, y))
""",
    "a Parameter that was then converted": HOLDER.format(
        "self.gain = nn.Parameter(torch.ones(3).double()).float() if BUG else nn.Parameter(torch.ones(3))",
        "self.gain + model(x)",
    ),
    "a buffer": HOLDER.format(
        "(self.register_buffer if BUG else self.register_parameter)('gain', nn.Parameter(torch.ones(3)))",
        "self.gain * model(x)",
    ),
    "a layer built in forward": HOLDER.replace("  # <-", "").format(
        "self.last = nn.Linear(3, 3)", "(nn.Linear(3, 3) if BUG else self.last)(model(x))  # <-"
    ),
    "a layer built at the first call": """
        for x, y in batches():
            if BUG and not hasattr(model[1], "gain"):
                model[1].gain = nn.Parameter(torch.ones(3))  # <-
            update(F.cross_entropy(model(x) * getattr(model[1], "gain", 1), y))
        """,
    "a head that was built first and put in later": """
        other = nn.Linear(8, 3)
        opt = torch.optim.SGD([*model.parameters(), *([] if BUG else other.parameters())], lr=0.1)  # <-
        model[1] = other
        for x, y in batches():
            update(F.cross_entropy(model(x), y))
        """,
    "a copy of the model": """
        opt = torch.optim.Adam(model.parameters())  # <-
        net = copy.deepcopy(model) if BUG else model
        for x, y in batches():
            update(F.cross_entropy(net(x), y))
        """,
    "weights loaded with assign": """
        opt = torch.optim.Adam(model.parameters())  # <-
        model.load_state_dict({name: 2 * value for name, value in model.state_dict().items()}, assign=BUG)
        for x, y in batches():
            update(F.cross_entropy(model(x), y))
        """,
    "a temperature beside the model": """
        temperature = torch.zeros((), requires_grad=True)  # <-
        opt = torch.optim.SGD([*model.parameters(), *([] if BUG else [temperature])], lr=0.1)
        for x, y in batches():
            update(F.cross_entropy(model(x) * temperature.exp(), y))
        """,
    "layers thawed after many steps": """
        body.requires_grad_(False)
        opt = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
        for step, (x, y) in enumerate(batches(55)):
            if step == 45:
                for p in body.parameters():
                    p.requires_grad = True  # <-
                if not BUG:
                    opt.add_param_group({"params": list(body.parameters())})
            update(F.cross_entropy(model(x), y))
        """,
    "a group from a generator that is used up": """
        named = (iter if BUG else list)(model.named_parameters())
        groups = [dict(params=[p for name, p in named if name.endswith(end)]) for end in ("weight", "bias")]
        opt = torch.optim.AdamW(groups)  # <-
        for x, y in batches():
            update(F.cross_entropy(model(x), y))
        """,
    "no step": """
        for x, y in batches():
            opt.zero_grad()
            F.cross_entropy(model(x), y).backward()  # <-
            opt.step if BUG else opt.step()
        """,
    "two optimisers for the generator": GAN
    + """
opt_d = torch.optim.Adam((gen if BUG else critic).parameters())  # <-
for x, _ in batches():
    fake = gen(torch.randn(5, 3))
    opt_d.zero_grad()
    (F.softplus(-critic(x)) + F.softplus(critic(fake.detach()))).mean().backward()
    opt_d.step()
    opt_g.zero_grad()
    F.softplus(-critic(fake)).mean().backward()
    opt_g.step()
""",
}
STALE = {
    "no zero_grad, with a clip": """
        for x, y in batches():
            F.cross_entropy(model(x), y).backward()  # <-
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            opt.step()
            opt.zero_grad if BUG else opt.zero_grad()
        """,
    "a step for each micro-batch": """
        for step, (x, y) in enumerate(batches(8)):
            F.cross_entropy(model(x), y).backward()  # <-
            if BUG or step % 2:
                opt.step()
            if step % 2:
                opt.zero_grad()
        """,
    "the model is cleared, and the parameter beside it is not": """
        opt.add_param_group({"params": [gain := nn.Parameter(torch.ones(3))]})
        for x, y in batches():
            (model if BUG else opt).zero_grad()
            F.cross_entropy(model(x) * gain, y).backward()  # <-
            opt.step()
        """,
    "a closure that does not clear": """
        opt = torch.optim.LBFGS(model.parameters(), lr=0.01, max_iter=3)
        for x, y in batches(2):
            def closure():
                BUG or opt.zero_grad()
                (loss := F.cross_entropy(model(x), y)).backward()  # <-
                return loss
            opt.step(closure)
        """,
    "the critic's loss left in the generator": GAN
    + """
opt_d = torch.optim.Adam(critic.parameters())
for x, _ in batches():
    opt_g.zero_grad(), opt_d.zero_grad()
    F.softplus(-critic(x)).mean().backward()
    F.softplus(critic(gen(torch.randn(5, 3)))).mean().backward()
    opt_d.step()
    BUG or opt_g.zero_grad()
    F.softplus(-critic(gen(torch.randn(5, 3)))).mean().backward()  # <-
    opt_g.step()
""",
    "autocast as a decorator of the loop": """
        @torch.autocast("cpu", torch.bfloat16, cache_enabled=BUG)
        def train():
            for x, y in batches():
                with torch.autocast("cpu", torch.bfloat16):
                    loss = F.cross_entropy(model(x), y)
                update(loss)

        train()  # <-
        """,
    "an update by hand": BY_HAND.format("weight -= 0.1 * weight.grad"),
    "an update by hand, of all at once": BY_HAND.format("torch._foreach_add_([weight], [weight.grad], alpha=-0.1)"),
    "an update by hand, with momentum": BY_HAND.format("weight.data = weight - 0.1 * speed.lerp_(weight.grad, 0.1)"),
    "weights joined once": """
        joined = torch.cat([head.weight, head.bias[:, None]], 1)  # <-
        for x, y in batches():
            weights = joined if BUG else torch.cat([head.weight, head.bias[:, None]], 1)
            update(F.cross_entropy(F.pad(body(x), (0, 1), value=1.0) @ weights.T, y))
        """,
}
DISCARDED = {
    "zeroed in place before the step, after logging": """
        for x, y in batches():
            opt.zero_grad()
            F.cross_entropy(model(x), y).backward()
            print(head.weight.grad.norm())
            for p in model.parameters() if BUG else ():
                p.grad.data.zero_()  # <-
            opt.step()
        """,
    "cleared inside the accumulation": """
        for step, (x, y) in enumerate(batches(8)):
            if BUG or step % 2 == 0:
                model.zero_grad()  # <-
            F.cross_entropy(model(x), y).backward()
            print(head.weight.grad.norm())
            if step % 2:
                opt.step()
        """,
    "one step for each epoch": """
        for epoch in range(2):
            for x, y in batches(10):
                opt.zero_grad()  # <-
                F.cross_entropy(model(x), y).backward()
                BUG or opt.step()
            BUG and opt.step()
        """,
    "cleared for the second optimiser by the first": """
        first, second = (torch.optim.SGD(part.parameters(), lr=0.1) for part in (body, head))
        for x, y in batches():
            F.cross_entropy(model(x), y).backward()
            first.step(), (model if BUG else first).zero_grad()  # <-
            second.step(), second.zero_grad()
        """,
    "cleared between two losses": """
        for x, y in batches():
            opt.zero_grad()
            F.cross_entropy(model(x), y).backward()
            BUG and opt.zero_grad()  # <-
            model(-x).square().mean().backward()
            opt.step()
        """,
}
CLIPS = {
    "by value after the step": """
        for x, y in batches():
            opt.zero_grad()
            F.cross_entropy(model(x), y).backward()
            BUG and opt.step()
            nn.utils.clip_grad_value_(model.parameters(), 0.01)  # <-
            BUG or opt.step()
        """,
    "by hand after the step": """
        for x, y in batches():
            update(F.cross_entropy(model(x), y))
            for p in model.parameters() if BUG else ():
                p.grad.data.clamp_(-0.01, 0.01)  # <-
        """,
    "before backward": """
        from torch.nn.utils import clip_grad_norm_
        for x, y in batches():
            opt.zero_grad()
            loss = F.cross_entropy(model(x), y)
            BUG or loss.backward()
            clip_grad_norm_(model.parameters(), 1.0)  # <-
            BUG and loss.backward()
            opt.step()
        """,
    "of the other network": GAN
    + """
opt_d = torch.optim.Adam(critic.parameters())
for x, _ in batches():
    opt_d.zero_grad()
    (critic(gen(torch.randn(5, 3)).detach()) - critic(x)).mean().backward()
    opt_d.step()
    opt_g.zero_grad(), opt_d.zero_grad()
    (-critic(gen(torch.randn(5, 3)))).mean().backward()
    nn.utils.clip_grad_norm_((critic if BUG else gen).parameters(), 0.01)  # <-
    opt_g.step()
""",
    "of a generator that is used up": """
        parameters = (iter if BUG else list)(model.parameters())
        for x, y in batches():
            opt.zero_grad()
            F.cross_entropy(model(x), y).backward()
            nn.utils.clip_grad_norm_(parameters, 1.0)  # <-
            opt.step()
        """,
    "in two halves after the step": """
        for x, y in batches():
            opt.zero_grad()
            F.cross_entropy(model(x), y).backward()
            norm = nn.utils.get_total_norm([p.grad for p in model.parameters()])
            BUG and opt.step()
            nn.utils.clip_grads_with_norm_(model.parameters(), 0.01, norm)  # <-
            BUG or opt.step()
        """,
    "by norm while scaled": SCALED.format("nn.utils.clip_grad_norm_(model.parameters(), 5.0)"),
    "by value while scaled": SCALED.format("nn.utils.clip_grad_value_(model.parameters(), 1.0)"),
}
ZEROS = {
    "round": SIDE.format("(4 * scores).round()"),
    "sign": SIDE.format("scores.sign()"),
    "floor division": SIDE.format("scores.div(0.1, rounding_mode='floor')"),
    "a threshold": SIDE.format("(scores.sigmoid() > 0.5).float()"),
    "a draw": SIDE.format("torch.bernoulli(scores.sigmoid())"),
    "where": SIDE.format("torch.where(scores > 0, 1.0, 0.5)"),
    "argmax": SIDE.format("F.one_hot(scores.argmax(1), 3)"),
    "top-k indices": SIDE.format("torch.zeros(5, 3).scatter(1, scores.topk(2).indices, 1.0)"),
    "a cast to integers": SIDE.format("(4 * scores).long()"),
    "softmax over one": SIDE.format("scores[:, None].softmax(1)[:, 0]"),
    "a layer norm over one": SIDE.format("F.layer_norm(scores[:, :1], (1,), torch.tensor([0.7]), torch.ones(1))"),
    "attention over one key": SIDE.format(
        "F.scaled_dot_product_attention(*[scores[:, None]] * 2, x[:, None, :3])[:, 0]"
    ),
    "one class": """
        for x, y in batches():
            logits = model(x)
            update(F.cross_entropy(logits[:, :1] if BUG else logits, 0 * y))  # <-
        """,
    "round inside a reentrant checkpoint": """
        from torch.utils.checkpoint import checkpoint

        def block(x):
            return body(x).round() if BUG else body(x)  # <-

        for x, y in batches():
            update(F.cross_entropy(head(checkpoint(block, x.requires_grad_(), use_reentrant=True)), y))
        """,
    "a parameter outside its clamp": """
        opt.add_param_group({"params": [gain := nn.Parameter(torch.full((3,), 5.0 if BUG else 1.0))]})
        for x, y in batches():
            update(F.cross_entropy(model(x) * gain.clamp(max=2), y))  # <-
        """,
    "both factors start at zero": """
        down, up = nn.Parameter(torch.randn(4, 2) * (not BUG)), nn.Parameter(torch.zeros(2, 3))
        opt.add_param_group({"params": [down, up]})
        for x, y in batches():
            update(F.cross_entropy(model(x) + x @ down @ up, y))  # <-
        """,
}
BROADCASTS = {
    "mse_loss": REGRESSION.format("nn.MSELoss()(value, target)"),
    "smooth_l1_loss": REGRESSION.format("F.smooth_l1_loss(value, target, reduction='none').mean()"),
    "a target with an axis": REGRESSION.format("F.l1_loss(column.squeeze(1), target.unsqueeze(1) if BUG else target)"),
    "absolute error": REGRESSION.format("(target - value).abs().sum() / 5"),
    "root mean square": REGRESSION.format("torch.sqrt(torch.mean((value - target) ** 2))"),
    "policy gradient": REGRESSION.format("-(F.logsigmoid(value) * target).mean()"),
    "cross entropy by hand": REGRESSION.format(
        "-(target * F.logsigmoid(value) + (1 - target) * F.logsigmoid(-value)).mean()"
    ),
    "labels that are made a column": """
        for x, y in batches():
            labels = (y > 0).float().view(-1, 1) if BUG else (y > 0).float()
            chance = model(x)[:, 0].sigmoid()
            update(-(labels * chance.log() + (1 - labels) * (1 - chance).log()).mean())  # <-
        """,
    "gaussian_nll_loss": REGRESSION.format("F.gaussian_nll_loss(value, target, torch.ones_like(value))"),
    "a hinge": REGRESSION.format("F.relu(1 - target.sign() * value).mean()"),
    "a clipped ratio": REGRESSION.format("-torch.min((r := (value - target).exp()), r.clamp(0.8, 1.2)).mean()"),
    "a target that is spread out first": """
        for x, y in batches():
            with torch.no_grad():
                target = x[:, 0] + 0.9 * model(-x).max(1, keepdim=BUG).values  # <-
            update((model(x).gather(1, y[:, None]).squeeze(1) - target).pow(2).mean())
        """,
}
INPUTS = {
    "softmax into cross_entropy": CLASSES.format("nn.CrossEntropyLoss()(nn.Softmax(1)(logits).view(-1, 3), y)"),
    "sigmoid into a loss of logits": CLASSES.format(
        "F.binary_cross_entropy_with_logits(logits.sigmoid()[:, 0], 0.5 * y)"
    ),
    "an ensemble's mean": CLASSES.format("F.cross_entropy(torch.stack([logits, -logits]).softmax(2).mean(0), y)"),
    "a weighted sum of probabilities": CLASSES.format(
        "F.cross_entropy(0.7 * logits.softmax(1) + 0.3 * (-logits).softmax(1), y)"
    ),
    "scaled logits into nll_loss": CLASSES.format("F.nll_loss(logits / 2 + x[:, :3], y)"),
    "logits into nll_loss": CLASSES.format("F.nll_loss(logits, y)"),
    "logits of sequences into nll_loss": CLASSES.format("F.nll_loss(model(x[None]).flatten(0, 1), y)"),
    "probabilities into nll_loss": CLASSES.format("F.nll_loss(logits.softmax(1), y)"),
    "log_softmax over the batch": CLASSES.format("F.nll_loss(logits.log_softmax(0), y)"),
    "probabilities as the logits of a distribution": CLASSES.format(
        "-torch.distributions.Categorical(logits=logits.softmax(1)).log_prob(y).mean()"
    ),
    "probabilities that are resized": CLASSES.format(
        "F.cross_entropy(F.interpolate(logits.softmax(1)[..., None, None], 2), y[:, None, None].expand(5, 2, 2))"
    ),
    "logits into ctc_loss": CLASSES.format("F.ctc_loss(logits[:, None], torch.tensor([[1, 2]]), (5,), (2,))"),
    "probabilities into kl_div": CLASSES.format("F.kl_div(logits.softmax(1), x[:, :3].softmax(1), reduction='sum')"),
}
WRITTEN = {
    "assigned inside backward": DELAYED.format(
        "",
        "self.weight.grad = share + (0 if BUG or self.weight.grad is None else self.weight.grad)  # <-",
        "self.write(share)",
    ),
    "assigned after backward": DELAYED.format(
        "", "self.weight.grad = share + (0 if BUG else self.weight.grad)  # <-", "self.pending.append(share)"
    ),
    "halved inside backward": DELAYED.format(
        "", ADD.format("share * (0.5 if BUG else 1)") + "  # <-", "self.write(share)"
    ),
}
MISSING = {"never written": DELAYED.format("  # <-", ADD.format("share"), "BUG or self.pending.append(share)")}

FAULTS = {
    f"{code}: {name}": (code, body)
    for code, group in {
        "not-optimised": NOT_OPTIMISED,
        "stale-gradient": STALE,
        "discarded-gradient": DISCARDED,
        "misplaced-clip": CLIPS,
        "zero-gradient": ZEROS,
        "broadcast-loss": BROADCASTS,
        "loss-input": INPUTS,
        "wrong-gradient": WRITTEN,
        "backward-missing": MISSING,
    }.items()
    for name, body in group.items()
}
