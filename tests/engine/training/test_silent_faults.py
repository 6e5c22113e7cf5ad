"""The faults that raise nothing: each is found at its line, and what only resembles one is left alone."""

import re

import pytest

from gradcheck_cli._model.codes import CODES
from tests.support.gallery import assert_clean, summary
from tests.support.paths import DOCS
from tests.support.silent_faults import ADD, DELAYED, FAULTS
from tests.support.silent_idioms import IDIOMS
from tests.support.training_scripts import statuses

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("name", FAULTS)
def test_fault_and_mended_twin(diagnose, name):
    code, body = FAULTS[name]
    result = diagnose(body, "bug")
    assert [finding.code for finding in result.findings] == [code], summary(result)
    assert result.findings[0].locations[0].line in diagnose.marked, result.findings[0].locations
    assert result.verdict == ("pass" if code in ("broadcast-loss", "loss-input") else "fail")
    assert_clean(diagnose(body))


@pytest.mark.parametrize("name", IDIOMS)
def test_look_alikes_stay_quiet(diagnose, name):
    assert_clean(diagnose(IDIOMS[name]))


@pytest.mark.parametrize("name", [name for name, code in CODES.items() if code.is_script])
def test_the_examples_of_the_manual(diagnose, name):
    assert [finding.code for finding in diagnose(CODES[name].faulty).findings] == [name]
    assert_clean(diagnose(CODES[name].mended))


@pytest.mark.parametrize("page", ["diagnose.md", "training.md"])
def test_the_first_example_of_a_page(project, page):
    text = (DOCS / page).read_text(encoding="utf-8")
    script, shown = (re.search(rf"```{kind}\n(.*?)```", text, re.DOTALL)[1] for kind in ("python", "text"))
    project.write("train.py", script)
    finished = project.run("diagnose", "--steps", "10", "train.py")
    assert " ".join(shown.split("\n", 1)[1].split()) in " ".join(finished.stdout.split())


def test_an_optimiser_of_the_target_network_is_blamed_before_no_grad(diagnose):
    body = """
        target = copy.deepcopy(model)
        opt = torch.optim.Adam((target if BUG else model).parameters())  # <-
        for x, _ in batches():
            with torch.no_grad():
                goal = target(-x)
            update(F.mse_loss(model(x), goal))
        """
    first = diagnose(body, "bug").findings[0]
    assert (first.code, [first.locations[0].line]) == ("not-optimised", diagnose.marked)
    assert_clean(diagnose(body))


def test_a_backbone_that_is_left_out_gets_a_note(diagnose):
    result = diagnose("""
        opt = torch.optim.SGD(head.parameters(), lr=0.1)
        for x, y in batches():
            update(F.cross_entropy(model(x), y))
        """)
    assert_clean(result)
    assert any("0.0.weight" in note and "in no optimiser" in note for note in result.notes), result.notes


def test_a_backbone_under_no_grad_gets_a_note_unless_nothing_learns(diagnose):
    body = """
        for x, y in batches():
            with torch.no_grad():  # <-
                features = (model if BUG else body)(x)
            update(F.cross_entropy(features.requires_grad_() if BUG else head(features), y))
        """
    result = diagnose(body)
    assert_clean(result)
    assert any(f"only under no_grad (line {diagnose.marked[0]})" in note for note in result.notes), result.notes
    assert [finding.code for finding in diagnose(body, "bug").findings] == ["graph-cut"]


def test_a_written_gradient_that_cannot_be_compared_is_inconclusive(diagnose):
    body = DELAYED.format("", ADD.format("share"), "self.pending.append(share)")
    in_numpy = "return torch.from_numpy(x.detach().numpy() @ weight.detach().numpy().T)"
    assert statuses(diagnose(body.replace("return x @ weight.T", in_numpy)))["Delayed"] == "inconclusive"


def test_a_waiver_of_the_missing_gradient_does_not_hide_a_wrong_one(diagnose):
    result = diagnose(FAULTS["wrong-gradient: assigned after backward"][1], "bug", ignore=("backward-missing",))
    assert (result.verdict, statuses(result)["Delayed"]) == ("fail", "fail")
