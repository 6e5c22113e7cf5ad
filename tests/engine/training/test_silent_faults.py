"""The faults that raise nothing: each is found at its line, and what only resembles one is left alone."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F

from gradcheck_cli._model.codes import CODES
from tests.programs.training.common import batches, classifier, network, update
from tests.programs.training.faults import (
    broadcast_losses,
    delayed_writes,
    discarded_gradients,
    loss_inputs,
    misplaced_clips,
    not_optimised,
    stale_gradients,
    zero_gradients,
)
from tests.programs.training.idioms import (
    cleared_on_purpose,
    kept_on_purpose,
    left_out_on_purpose,
    odd_clips,
    odd_hooks,
    odd_losses,
    zero_on_purpose,
)
from tests.support.gallery import assert_clean, summary
from tests.support.paths import DOCS
from tests.support.training_scripts import is_marked, marks_in, programs_in, statuses

pytestmark = pytest.mark.filterwarnings("ignore")

FAULTS = programs_in(
    not_optimised,
    stale_gradients,
    discarded_gradients,
    misplaced_clips,
    zero_gradients,
    broadcast_losses,
    loss_inputs,
    delayed_writes,
)
IDIOMS = programs_in(
    left_out_on_purpose, kept_on_purpose, cleared_on_purpose, odd_clips, odd_hooks, zero_on_purpose, odd_losses
)


SLOW = [name for name in FAULTS if name.startswith("delayed_writes.")][1:]


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.thorough] * (name in SLOW)) for name in FAULTS])
def test_fault_and_mended_twin(diagnose, name):
    program = FAULTS[name]
    result = diagnose.faulty(program)
    assert [finding.code for finding in result.findings] == [program.code], summary(result)
    assert is_marked(result.findings[0].locations[0]), result.findings[0].locations
    assert result.verdict == ("pass" if program.code in ("broadcast-loss", "loss-input") else "fail")
    assert_clean(diagnose.mended(program))


@pytest.mark.parametrize("name", IDIOMS)
def test_look_alikes_stay_quiet(diagnose, name):
    assert_clean(diagnose.call(IDIOMS[name]))


@pytest.mark.parametrize("name", [name for name, code in CODES.items() if code.is_script and not code.sides])
def test_the_examples_of_the_manual(diagnose, name):
    assert [finding.code for finding in diagnose(CODES[name].faulty).findings] == [name]
    assert_clean(diagnose(CODES[name].mended))


@pytest.mark.parametrize("page", ["diagnose.md", "training.md", "flow.md"])
def test_the_first_example_of_a_page(project, page):
    text = (DOCS / page).read_text(encoding="utf-8")
    script, shown = (re.search(rf"```{kind}\n(.*?)```", text, re.DOTALL)[1] for kind in ("python", "text"))
    project.write("train.py", script)
    finished = project.run("diagnose", "--steps", "10", "train.py")
    assert " ".join(shown.split("\n", 1)[1].split()) in " ".join(finished.stdout.split())


def test_an_optimiser_of_the_target_network_is_blamed_before_no_grad(diagnose):
    def program(bug):
        model = network()
        target = copy.deepcopy(model)
        opt = torch.optim.Adam((target if bug else model).parameters())  # <-
        for x, _ in batches():
            with torch.no_grad():
                goal = target(-x)
            update(opt, F.mse_loss(model(x), goal))

    first = diagnose.faulty(program).findings[0]
    assert first.code == "not-optimised" and is_marked(first.locations[0])
    assert_clean(diagnose.mended(program))


def test_a_backbone_that_is_left_out_gets_a_note(diagnose):
    def program():
        model = network()
        opt = torch.optim.SGD(model[1].parameters(), lr=0.1)
        for x, y in batches():
            update(opt, F.cross_entropy(model(x), y))

    result = diagnose.call(program)
    assert_clean(result)
    assert any("0.0.weight" in note and "in no optimiser" in note for note in result.notes), result.notes


def test_a_backbone_under_no_grad_gets_a_note_unless_nothing_learns(diagnose):
    def program(bug):
        model, opt = classifier()
        body, head = model
        for x, y in batches():
            with torch.no_grad():  # <-
                features = (model if bug else body)(x)
            update(opt, F.cross_entropy(features.requires_grad_() if bug else head(features), y))

    result = diagnose.mended(program)
    assert_clean(result)
    assert any(f"only under no_grad (line {marks_in(program)[0]})" in note for note in result.notes), result.notes
    assert [finding.code for finding in diagnose.faulty(program).findings] == ["graph-cut"]


def test_a_written_gradient_that_cannot_be_compared_is_inconclusive(diagnose):
    class InNumpy(delayed_writes.Layer):
        def product(self, x, weight):
            return torch.from_numpy(x.detach().numpy() @ weight.detach().numpy().T)

    def program():
        model, opt = classifier()
        layer = InNumpy(model[1].weight)
        delayed_writes.train(model, opt, layer)

    assert statuses(diagnose.call(program))["Delayed"] == "inconclusive"


def test_a_waiver_of_the_missing_gradient_does_not_hide_a_wrong_one(diagnose):
    result = diagnose.faulty(delayed_writes.assigned_after_backward, ignore=("backward-missing",))
    assert (result.verdict, statuses(result)["Delayed"]) == ("fail", "fail")
