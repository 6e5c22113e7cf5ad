"""Under `diagnose` each Function is checked alone, and fails unless the script's own graph cancels its error."""

import pytest
import torch

from tests.support.gallery import assert_clean, summary
from tests.support.paths import ROOT
from tests.support.training_scripts import SETUP, assert_first_at, statuses

PRELUDE = """
from tests.support.gallery import op, opaque
from torch.utils.checkpoint import checkpoint
"""
SQUARE = """
def backward(grad, x):
    return grad * x * (1 if BUG else 2)  # <-

square = op(torch.square, backward)
for x, y in batches(2):
    h = model(x)
    update({})
"""
WRONG_ALONE = {
    "in a reentrant checkpoint": SQUARE.format("checkpoint(square, h, use_reentrant=True).mean()"),
    "in a checkpoint that is not reentrant": SQUARE.format(
        "checkpoint(lambda h: square(h.sin()), h, use_reentrant=False).mean()"
    ),
    "a tiny share of the gradient": SQUARE.format("F.cross_entropy(h + 1e-7 * square(h), y)"),
    "a tiny share of its input": SQUARE.format("F.cross_entropy(h + square(1e-7 * h), y)"),
    "behind a gate of zeros": SQUARE.format("F.cross_entropy(h + square(0 * h + x[:, :3]), y)"),
    "before a gate of zeros": SQUARE.format("F.cross_entropy(h + 0 * square(h), y)"),
    "behind a layer norm": SQUARE.format("F.cross_entropy(square(F.layer_norm(h, (3,))), y)"),
    "zeros from a 16-bit loss": """
def backward(grad, x):
    return torch.zeros_like(x) if BUG else grad * 2 * x / x.numel()  # <-

loss = op(lambda x: x.square().mean(), backward)
model.bfloat16()
for x, y in batches(2):
    update(loss(model(torch.randn(64, 4).bfloat16())))
""",
    "a flipped sign near 1e-4": """
def backward(grad, x):
    return grad * x.exp() * (-1 if BUG else 1)  # <-

exp = op(torch.exp, backward)
for x, y in batches(2):
    update(F.cross_entropy(exp(1e-4 * model(x)), y))
""",
    "a flipped sign near 1e-4 in 16 bits": """
def backward(grad, x):
    return grad * x.exp() * (-1 if BUG else 1)  # <-

exp = op(torch.exp, backward)
for x, y in batches(2):
    update(F.cross_entropy(exp((1e-4 * model(x)).bfloat16()).float(), y))
""",
    "right only for a uniform upstream gradient": """
def backward(grad, x):
    return (grad.mean() if BUG else grad) * x.cos()  # <-

sine = op(torch.sin, backward)
for x, y in batches(2):
    update(sine(model(x)).sum())
""",
}

CIRCLE = """
def height_backward(grad, point):
    return torch.stack([grad * point[..., 0] * (0.3 if BUG else 0.33333), torch.zeros_like(grad)], -1)  # <-

to_circle = op(lambda angle: torch.stack([angle.cos(), angle.sin()], -1), lambda grad, angle: grad[..., 0], "Circle")
height = op(lambda point: point[..., 1] / 3, height_backward, "Height")
pair = lambda angle: height(to_circle(angle))
"""
FUSED = """
def loss_backward(grad, p, y):
    return grad * (p - F.one_hot(y, 3)) / (1 if BUG else len(y)), None  # <-

softmax = op(lambda z: z.softmax(1), lambda grad, z: grad, "Softmax")
loss = op(lambda p, y: F.nll_loss(p.log(), y), loss_backward, "Loss")
"""
RADIAL = """
def backward(grad, unit, target):
    return grad[:, None] * -2 * target, grad[:, None] * -2 * unit if BUG else None  # <-

distance = op(lambda unit, target: (unit - target).square().sum(1), backward, "Distance")
target = nn.Parameter(torch.randn(5, 3), requires_grad=BUG)
"""
PAIRS = {
    "tangent space": CIRCLE + "for x, y in batches(): update(F.cross_entropy(pair(model(x)), y))",
    "in one step": CIRCLE + "update(pair(model(torch.randn(5, 4))).sum())",
    "in a reentrant checkpoint": CIRCLE
    + "for x, y in batches(2): update(F.cross_entropy(checkpoint(pair, model(x), use_reentrant=True), y))",
    "one of them called more often": CIRCLE
    + """
for x, y in batches(8):
    point = to_circle(model(x))
    update(sum(F.cross_entropy(height(point) * k, y) for k in range(1, 12)) / 50)
""",
    "softmax and cross entropy": FUSED + "for x, y in batches(): update(loss(softmax(model(x)), y))",
    "softmax and cross entropy in 16 bits": FUSED
    + "for x, y in batches(3): update(loss(softmax(model(x).bfloat16()), y))",
    "softmax and cross entropy until they converge": FUSED
    + """
opt, (x, y) = torch.optim.Adam(model.parameters(), lr=0.3), next(batches())
for step in range(40):
    update(loss(softmax(model(x)), y))
""",
    "softmax and cross entropy under autocast": FUSED
    + """
for x, y in batches(3):
    with torch.autocast("cpu", torch.bfloat16):
        total = loss(softmax(model(x)), y)
    update(total)
""",
    "unit vectors": RADIAL + "for x, y in batches(): update(distance(F.normalize(model(x)), target).mean())",
}


@pytest.mark.parametrize("name", WRONG_ALONE)
def test_a_wrong_function_and_its_mended_twin(diagnose, name, seed):
    assert_first_at(diagnose(PRELUDE + WRONG_ALONE[name], "bug", seed=seed), "wrong-gradient", diagnose.marked)
    mended = diagnose(PRELUDE + WRONG_ALONE[name], seed=seed)
    assert_clean(mended)
    assert statuses(mended)["Op"] == "pass"


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.thorough] * ("more often" in name)) for name in PAIRS]
)
def test_errors_that_cancel_pass_with_a_note(diagnose, name, seed):
    result = diagnose(PRELUDE + PAIRS[name], seed=seed)
    assert_clean(result)
    assert {status for name, status in statuses(result).items() if name != "flow"} == {"pass"}
    assert any("its error cancels" in note for note in result.notes)


@pytest.mark.parametrize("name", PAIRS)
def test_errors_that_cancel_only_in_part_fail(diagnose, name, seed):
    result = diagnose(PRELUDE + PAIRS[name], "bug", seed=seed)
    assert result.verdict == "fail", summary(result)
    first = result.findings[0]
    assert (first.code, first.evidence["step"], [first.locations[0].line]) == ("wrong-gradient", 0, diagnose.marked)


@pytest.mark.thorough
def test_errors_cancel_on_the_simulated_device_too(project):
    loop = "model.cuda()\nfor x, y in batches(2): update(F.cross_entropy(pair(model(x.cuda())), y.cuda()))"
    project.write("train.py", SETUP + f"sys.path.append({str(ROOT)!r})" + PRELUDE + CIRCLE + loop)
    finished = project.run("diagnose", "--device", "sim", "--format", "json", "train.py")
    (case,) = finished.cases.values()
    assert case["verdict"] == "pass" and any("its error cancels" in note for note in case["notes"]), finished


def test_the_error_of_a_custom_op_cancels(diagnose):
    body = """
@torch.library.custom_op("cancelling::energy", mutates_args=())
def energy(unit: torch.Tensor) -> torch.Tensor:
    return unit.square().sum(1) + unit[:, 0]

energy.register_autograd(lambda ctx, grad: F.pad(grad[:, None], (0, 2)))
for x, y in batches(2):
    update(energy(F.normalize(model(x))).mean())
"""
    result = diagnose(body)
    assert_clean(result)
    assert any("its error cancels" in note for note in result.notes)


def test_an_error_that_stops_cancelling_fails_then(diagnose):
    loop = """
for step, (x, y) in enumerate(batches()):
    update(distance(F.normalize(model(x)) if step < 3 else model(x), target).mean())
"""
    result = diagnose(PRELUDE + RADIAL + loop)
    assert_first_at(result, "wrong-gradient", diagnose.marked)
    assert result.findings[0].evidence["step"] == 3


def test_an_error_that_autograd_cannot_measure_is_not_excused(diagnose):
    kernel = RADIAL.replace("op(lambda", "op(opaque(lambda").replace(".sum(1),", ".sum(1)),")
    result = diagnose(PRELUDE + kernel + "update(distance(F.normalize(model(torch.randn(5, 4))), target).mean())")
    assert_first_at(result, "wrong-gradient", diagnose.marked)


def test_following_an_error_leaves_the_script_as_it_is(diagnose):
    loop = """
hooked, kept = [], []
for x, y in batches():
    h = F.dropout(model(x))
    h.register_hook(hooked.append)
    h.retain_grad()
    update(distance(F.normalize(h + 1), target).mean())
    kept.append(h.grad)
result = torch.cat([t.flatten() for t in (*hooked, *kept, *model.parameters(), torch.rand(3))])
"""
    assert_clean(diagnose(PRELUDE + RADIAL + loop))
    exec(diagnose.path.read_text(), plain := {})
    assert torch.equal(diagnose.globals["result"], plain["result"])
