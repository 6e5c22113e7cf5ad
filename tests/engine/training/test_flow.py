"""The terms of the loss and the flow of the gradient: what is found, and what is recorded."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gradcheck_cli._engine.training.flow.log import MAX_READINGS, FlowLog
from tests.programs.training.common import batches, classifier, update
from tests.programs.training.faults import flow, terms
from tests.programs.training.idioms import slow_on_purpose
from tests.support.gallery import assert_clean, assert_found, op
from tests.support.training_scripts import is_marked, programs_in

FAULTS, IDIOMS = programs_in(terms, flow), programs_in(slow_on_purpose)


@pytest.mark.parametrize("name", FAULTS)
def test_fault_and_mended_twin(diagnose, name):
    program = FAULTS[name]
    result = diagnose.faulty(program)
    assert_found(result, program.code, None, **getattr(program, "expected", {}))
    assert is_marked(result.findings[0].locations[0]), result.findings[0].locations
    assert_clean(diagnose.mended(program))


@pytest.mark.parametrize("name", IDIOMS)
def test_what_resembles_them_stays_quiet(diagnose, name):
    assert_clean(diagnose.call(IDIOMS[name]))


def size(tensors):
    return float(torch.cat([tensor.detach().flatten() for tensor in tensors]).norm())


def test_the_figures_are_those_that_the_loop_measures_itself(diagnose):
    def program():
        torch.manual_seed(0)
        model = nn.ModuleDict({"head": nn.Linear(8, 3), "body": nn.Linear(4, 8)})
        nn.init.constant_(model.body.bias[:2], -50)
        opt, (x, y) = torch.optim.SGD(model.parameters(), lr=0.1), next(batches())
        logits = model.head((hidden := model.body(x)).relu())
        fit, penalty = F.cross_entropy(logits, y), logits.square().mean()
        share = size(torch.autograd.grad(-0.25 * penalty, list(model.parameters()), retain_graph=True))
        weights = size(model.body.parameters())
        total = (fit - 0.5 * penalty) / 2
        update(opt, total)
        return hidden, share, weights

    recorded = diagnose.call(program).flow
    seen, (body, head) = diagnose.globals, recorded.layers
    gradient = size(parameter.grad for parameter in seen["model"].body.parameters())
    assert (recorded.steps, body.name, head.name) == ((0,), "body", "head")
    assert [*body.gradient, *body.update] == pytest.approx([gradient, 0.1 * gradient / seen["weights"]], rel=1e-3)
    assert body.inactive == (float((seen["hidden"] <= 0).all(0).float().mean()),)
    assert [term.name for term in recorded.terms] == ["total", "fit", "0.5 * penalty"]
    values = [seen["total"].item(), seen["fit"].item() / 2, -seen["penalty"].item() / 4]
    assert [term.value[0] for term in recorded.terms] == pytest.approx(values, rel=1e-3)
    assert recorded.terms[2].gradient[0] == pytest.approx(seen["share"], rel=1e-3)


def test_measuring_the_terms_runs_no_hook_and_no_backward_of_the_users(diagnose):
    calls = []

    def program():
        (body, head), opt = classifier()
        for x, y in batches(2):
            hidden = body(x)
            hidden.register_hook(lambda gradient: calls.append("hook"))
            logits = op(torch.clone, lambda grad, x: calls.append("backward") or grad)(head(hidden))
            update(opt, F.cross_entropy(logits, y) + hidden.square().mean())

    fit, penalty = diagnose.call(program).flow.terms[1:]
    assert calls == ["backward", "hook"] * 2
    assert fit.gradient == (None, None) and all(penalty.gradient)


def test_several_models_and_loose_parameters_go_by_their_variables(diagnose):
    def program():
        encoder, decoder, shift = nn.Sequential(nn.Linear(4, 2)), nn.Linear(2, 4), nn.Parameter(torch.ones(4))
        opt = torch.optim.SGD([shift, *decoder.parameters(), *encoder.parameters()], lr=0.1)
        update(opt, (decoder(encoder(torch.ones(3, 4))) * shift).sum())

    assert [layer.name for layer in diagnose.call(program).flow.layers] == ["encoder.0", "decoder", "shift"]


def test_a_long_run_keeps_its_ends_and_only_so_many_steps():
    log = FlowLog()
    for step in range(0, 5000, 7):
        log.at(step)
    steps = [reading.step for reading in log.readings]
    assert len(steps) == MAX_READINGS and steps[:2] + steps[-2:] == [0, 7, 4991, 4998]
    assert max(later - earlier for earlier, later in itertools.pairwise(steps)) < 4 * 5000 / MAX_READINGS


def test_a_layer_that_is_wrecked_does_not_hide_another_with_no_rate(diagnose):
    def program():
        torch.manual_seed(0)
        wrecked, resting = nn.Linear(4, 3), nn.Linear(4, 3)
        opt = torch.optim.SGD([{"params": wrecked.parameters()}, {"params": resting.parameters(), "lr": 0}], lr=0.1)
        for x, y in batches():
            update(opt, F.cross_entropy(wrecked(1e5 * x), y) + F.cross_entropy(resting(x), y))

    assert {finding.code for finding in diagnose.call(program).findings} == {"exploding-gradient", "lost-update"}


def test_a_head_that_starts_at_zero_does_not_hide_a_vanishing_gradient(diagnose):
    def program():
        model = flow.stack(lambda: nn.Sequential(nn.Linear(8, 8), nn.Sigmoid()), 12)
        nn.init.zeros_(model[-1].weight)
        flow.fit(model, torch.optim.SGD(model.parameters(), lr=0.05))

    assert_found(diagnose.call(program), "vanishing-gradient", None, severity="warning")
