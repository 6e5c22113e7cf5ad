"""A loss term that is cut from the graph is found behind any model, however it was cut and added."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.programs.training import loss_terms
from tests.programs.training.common import batches, classifier, update
from tests.support.gallery import assert_clean
from tests.support.training_scripts import assert_at_mark, marks_in, programs_in

PROGRAMS = programs_in(loss_terms)


@pytest.mark.parametrize("block", loss_terms.BLOCKS)
@pytest.mark.parametrize("name", [name for name, program in PROGRAMS.items() if program.code])
def test_a_cut_term_and_its_mended_twin(diagnose, block, name):
    program = partial(PROGRAMS[name], block)
    assert_at_mark(diagnose.faulty(program), "graph-cut")
    assert_clean(diagnose.mended(program))


@pytest.mark.parametrize("block", loss_terms.BLOCKS)
@pytest.mark.parametrize("name", [name for name, program in PROGRAMS.items() if not program.code])
def test_a_cut_value_that_is_no_term_stays_quiet(diagnose, block, name):
    assert_clean(diagnose.call(partial(PROGRAMS[name], block)))


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_cut_term_after_a_checkpoint(diagnose, reentrant):
    def program(bug):
        (body, head), opt = classifier()
        for x, y in batches(4):
            h = checkpoint(body, x.requires_grad_(), use_reentrant=reentrant)
            penalty = h.abs().mean().detach() if bug else h.abs().mean()  # <-
            update(opt, F.cross_entropy(head(h), y) + penalty)

    assert_at_mark(diagnose.faulty(program), "graph-cut")
    assert_clean(diagnose.mended(program))


def test_every_cut_of_a_term_is_named(diagnose):
    def program(bug):
        model, opt = classifier()
        for x, y in batches(4):
            fit, other = F.cross_entropy(model(x), y), F.cross_entropy(model(-x), y)
            (a,) = torch.autograd.grad(fit, model[1].weight, retain_graph=True, create_graph=not bug)  # <-
            (b,) = torch.autograd.grad(other, model[1].weight, retain_graph=True, create_graph=not bug)  # <-
            update(opt, fit + other + (a - b).square().sum())

    (found,) = diagnose.faulty(program).findings
    assert sorted(place.line for place in found.locations if "cuts" in place.role) == marks_in(program)
    assert "cut in 2 places" in found.hint
    assert_clean(diagnose.mended(program))


def test_a_target_inside_a_cut_term_is_not_named(diagnose):
    program = loss_terms.with_a_detached_target_of_its_own
    (found,) = diagnose.faulty(partial(program, "transformer")).findings
    assert [place.line for place in found.locations if "cuts" in place.role] == marks_in(program)
