"""`diagnose` on small training scripts. A line that ends in `# <-` is where the finding must point."""

import gc
import re
import sys
import textwrap

import pytest
import torch
from gallery import MARK, assert_clean, assert_found, summary

from gradcheck_cli import _engine
from gradcheck_cli._records import conclude
from gradcheck_cli._settings import Monitor, Settings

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


@pytest.fixture
def diagnose(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])

    def run(body, *args, **settings):
        text = SETUP + textwrap.dedent(body)
        run.count += 1
        run.path = tmp_path / f"train{run.count}.py"
        run.path.write_text(text)
        run.marked = [number for number, line in enumerate(text.splitlines(), 1) if MARK in line]
        outcome = _engine.watch(str(run.path), list(args), Settings(**settings), Monitor())
        run.globals = vars(sys.modules["__main__"])
        return conclude(outcome, id="train.py", file="", name="train.py", seconds=0.0, strict=False)

    run.count = 0
    return run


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
            update(F.cross_entropy(logits, y))
        """,
    ),
    "fused step between two backwards": (
        "inplace-modified",
        """
        opt = torch.optim.Adam(model.parameters(), foreach=True)
        for x, y in batches():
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
    "encoder under no_grad": (
        "graph-cut",
        """
        for x, y in batches():
            with torch.set_grad_enabled(not BUG):  # <-
                features = body(x)
            update(F.cross_entropy(head(features), y))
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
        """,
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_fault_and_mended_twin(diagnose, name):
    code, body = FAULTS[name]
    assert_found(diagnose(body, "bug"), code, diagnose.marked)
    assert_clean(diagnose(body))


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


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", IDIOMS)
def test_ordinary_idioms_stay_quiet(diagnose, name):
    assert_clean(diagnose(IDIOMS[name]))


def test_the_run_is_unchanged(diagnose):
    assert_clean(diagnose(WRONG_LATER))
    watched, after = diagnose.globals["head"].weight, torch.rand(3)
    exec(diagnose.path.read_text(), plain := {})
    assert watched.equal(plain["head"].weight) and after.equal(torch.rand(3))


def test_a_finding_gives_its_step_and_the_flag_that_waives_it(diagnose):
    (finding,) = diagnose(WRONG_LATER, "bug").findings
    assert 20 <= finding.evidence["step"] <= 26
    (waiver,) = re.findall(r"--ignore (\S+)\.", finding.hint)
    waived = diagnose(WRONG_LATER, "bug", ignore=(waiver,))
    assert (waived.verdict, [finding.severity for finding in waived.findings]) == ("pass", ["waived"])


def test_it_stops_after_the_steps_asked_for_or_at_a_nan(diagnose):
    assert_clean(diagnose(WRONG_LATER, "bug", steps=7))
    assert diagnose.globals["step"] == 6
    diagnose(FAULTS["nan in a late batch"][1], "bug")
    assert diagnose.globals["step"] == 4 and diagnose.globals["head"].weight.isfinite().all()


def test_no_backward_and_an_interruption_are_inconclusive(diagnose):
    idle = diagnose("model(torch.randn(4))")
    assert (idle.verdict, "never called backward" in idle.reason) == ("inconclusive", True)
    interrupted = diagnose(WRONG_LATER + "raise KeyboardInterrupt", "bug")
    assert [check.name for check in interrupted.checks if check.status == "inconclusive"] == ["interrupted"]
    assert_found(interrupted, "wrong-gradient")


def test_training_in_another_thread_is_inconclusive(diagnose):
    result = diagnose("""
        import threading
        (thread := threading.Thread(target=lambda: update(model(torch.randn(4)).sum()))).start()
        thread.join()
        """)
    assert (result.verdict, "another thread" in result.reason) == ("inconclusive", True)


def test_compiled_code_is_said_to_run_eagerly(diagnose):
    result = diagnose("update(torch.compile(model)(torch.randn(4)).sum())")
    assert any("torch.compile ran eagerly" in note for note in result.notes), summary(result)


def test_nothing_piles_up_from_step_to_step(diagnose):
    body = """
        import gc
        counts, state, total = [], torch.zeros(8), 0
        for step, (x, y) in enumerate(batches(300)):
            h = body(x) + state
            loss = F.cross_entropy(head(h), y)
            update(loss)
            state, total = h.mean(0).detach() / 2, total + loss.detach()
            if step in (99, 299):
                gc.collect()
                counts.append(len(gc.get_objects()))
        """
    gc.collect()
    assert_clean(diagnose(body))
    early, late = diagnose.globals["counts"]
    assert late - early < 100


GUARDED = WRONG_LATER.replace("for step", 'if __name__ == "__main__":\n  for step').replace("BUG", "True")
CUSTOM_OP = """
@torch.library.custom_op("saving::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x

twice.register_autograd(lambda ctx, grad: grad)
for x, y in batches():
    update(twice(model(x)).sum())
"""


@pytest.mark.parametrize("body", [GUARDED, WRONG_LATER.replace("BUG", "True"), CUSTOM_OP], ids=["guard", "flat", "op"])
def test_a_saved_call_fails_in_the_same_way(diagnose, project, body):
    (finding,) = diagnose(body, save=str(project.folder / "saved")).findings
    (case,) = project.run("run", "saved", "--format", "json").cases.values()
    assert [(found["code"], found["cause"]) for found in case["findings"]] == [(finding.code, finding.cause)]


def test_a_call_that_cannot_be_saved_says_why(diagnose, tmp_path):
    nested = "def main():\n" + textwrap.indent(WRONG_LATER, "    ") + "main()\n"
    result = diagnose(nested, "bug", save=str(tmp_path / "saved"))
    assert any("cannot be saved: it is defined inside a function" in note for note in result.notes)
