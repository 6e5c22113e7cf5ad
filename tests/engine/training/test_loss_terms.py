"""A loss term that is cut from the graph is found behind any model, however it was cut and added."""

import pytest

from tests.support.gallery import assert_clean
from tests.support.training_scripts import assert_first_at

LOOP = """
layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)
normed = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(12))
opt.add_param_group(dict(params=[*layer.parameters(), *normed.parameters(), *layers.parameters()]))

def quantised(h):
    for linear in layers:
        h = linear(h)
        h = h + (h.round() - h).detach()
    return h

def forward(x):
    h = body(x)
    return head({model})

for x, y in batches(4):
    logits = forward(x)
    fit, penalty = F.cross_entropy(logits, y), logits.square().mean()
    {lines}
"""
MODELS = {
    "transformer": "layer(h)",
    "straight-through": "h + (h.round() - h).detach()",
    "spectral norm": "normed(h)",
    "more cuts than are remembered": "quantised(layer(h))",
}
CUT_TERMS = {
    "rebound": ["penalty = penalty.detach() if BUG else penalty  # <-", "update(fit + 0.1 * penalty)"],
    "rebound as a number": ["penalty = penalty.item() if BUG else penalty  # <-", "update(fit + penalty)"],
    "a scaled number, then logging": [
        "penalty = penalty.item() if BUG else penalty  # <-",
        "logged = fit.item()",
        "update(fit + 0.1 * penalty)",
    ],
    "in place": ["penalty = penalty.detach_() if BUG else penalty  # <-", "update(penalty + fit)"],
    "with a detached target of its own": [
        "penalty = F.mse_loss(logits, forward(-x).detach())",
        "penalty = penalty.detach() if BUG else penalty  # <-",
        "update(fit + penalty)",
    ],
    "with a weight that both sides share": [
        "penalty = penalty.detach() if BUG else penalty  # <-",
        "weight = 1 / fit.detach()",
        "update(weight * fit + weight * penalty)",
    ],
    "before later cuts, and reshaped": [
        "penalty = penalty.detach() if BUG else penalty  # <-",
        "fit = fit + F.cross_entropy(forward(-x), y)",
        "update((fit + penalty).clone().reshape(1).mean())",
    ],
}
SOUND = {
    "a shift that is older than the other cuts": [
        "peak = logits.max().detach()",
        "update(peak + (logits - peak + forward(-x)).exp().sum().log())",
    ],
    "a teacher's entropy": [
        "with torch.no_grad(): teacher = forward(-x).softmax(1)",
        "update((teacher * teacher.log()).sum() - (teacher * forward(x).log_softmax(1)).sum())",
    ],
    "a value that is also added whole": [
        "penalty = F.mse_loss(logits, forward(-x).detach())",
        "update(fit - penalty.detach() + penalty)",
    ],
    "a running baseline": ["update(fit - globals().get('baseline', 0.0))", "baseline = fit.detach()"],
}


def loop(model, lines):
    return LOOP.format(model=MODELS[model], lines="\n    ".join(lines))


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("term", CUT_TERMS)
def test_a_cut_term_and_its_mended_twin(diagnose, model, term):
    body = loop(model, CUT_TERMS[term])
    assert_first_at(diagnose(body, "bug"), "graph-cut", diagnose.marked)
    assert_clean(diagnose(body))


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("idiom", SOUND)
def test_a_cut_value_that_is_no_term_stays_quiet(diagnose, model, idiom):
    assert_clean(diagnose(loop(model, SOUND[idiom])))


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_cut_term_after_a_checkpoint(diagnose, reentrant):
    body = f"""
        from torch.utils.checkpoint import checkpoint
        for x, y in batches(4):
            h = checkpoint(body, x.requires_grad_(), use_reentrant={reentrant})
            penalty = h.abs().mean().detach() if BUG else h.abs().mean()  # <-
            update(F.cross_entropy(head(h), y) + penalty)
        """
    assert_first_at(diagnose(body, "bug"), "graph-cut", diagnose.marked)
    assert_clean(diagnose(body))


def test_every_cut_of_a_term_is_named(diagnose):
    body = """
        for x, y in batches(4):
            fit, other = F.cross_entropy(model(x), y), F.cross_entropy(model(-x), y)
            (a,) = torch.autograd.grad(fit, head.weight, retain_graph=True, create_graph=not BUG)  # <-
            (b,) = torch.autograd.grad(other, head.weight, retain_graph=True, create_graph=not BUG)  # <-
            update(fit + other + (a - b).square().sum())
        """
    (found,) = diagnose(body, "bug").findings
    assert sorted(place.line for place in found.locations if "cuts" in place.role) == diagnose.marked
    assert "cut in 2 places" in found.hint
    assert_clean(diagnose(body))


def test_a_target_inside_a_cut_term_is_not_named(diagnose):
    (found,) = diagnose(loop("transformer", CUT_TERMS["with a detached target of its own"]), "bug").findings
    assert [place.line for place in found.locations if "cuts" in place.role] == diagnose.marked
