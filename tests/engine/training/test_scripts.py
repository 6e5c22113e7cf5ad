"""`diagnose` on small training scripts."""

import gc
import re
import textwrap

import pytest
import torch

from tests.support.gallery import assert_clean, assert_found, summary
from tests.support.training_faults import FAULTS, WRONG_LATER
from tests.support.training_idioms import IDIOMS
from tests.support.training_scripts import assert_first_at, statuses


@pytest.mark.parametrize("name", FAULTS)
def test_fault_and_mended_twin(diagnose, name):
    code, body = FAULTS[name]
    assert_first_at(diagnose(body, "bug"), code, diagnose.marked)
    assert_clean(diagnose(body))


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
    assert_found(interrupted, "wrong-gradient", diagnose.marked)


def test_training_in_another_thread_is_inconclusive(diagnose):
    result = diagnose("""
        import threading
        (thread := threading.Thread(target=lambda: update(model(torch.randn(4)).sum()))).start()
        thread.join()
        """)
    assert (result.verdict, "another thread" in result.reason) == ("inconclusive", True)


def test_a_function_that_fills_a_buffer_in_stages_is_inconclusive(diagnose):
    result = diagnose("""
        from tests.support.gallery import op, write_row

        assign = op(write_row, lambda grad, stages, value, row: (grad, grad[row], None))
        for x, y in batches():
            stages = torch.empty(3, 5, 3)
            stages[0] = model(x)
            for row in (1, 2):
                stages = assign(stages, model(x + row), row)
            update(F.cross_entropy(stages.mean(0), y))
        """)
    assert result.verdict == "inconclusive" and not result.findings, summary(result)
    assert any("write a case" in (check.reason or "") for check in result.checks)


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


def test_every_check_has_a_status(diagnose):
    passing = dict.fromkeys(("runs", "backward", "finite", "graph", "loss", "optimiser"), "pass")
    assert statuses(diagnose(WRONG_LATER, steps=2)) == passing | {"Scale": "pass"}
    halted = diagnose(FAULTS["nan in a late batch"][1], "bug")
    assert statuses(halted) == passing | {"runs": "skipped", "finite": "fail"}
    idle = diagnose(WRONG_LATER.partition("for step")[0] + "Scale.apply(model(torch.randn(4)), 2.0)")
    skipped = dict.fromkeys(("finite", "graph", "loss", "Scale"), "skipped")
    assert statuses(idle) == {"runs": "pass", "backward": "inconclusive", "optimiser": "pass", **skipped}


@pytest.mark.parametrize("by_script", [False, True], ids=["by code", "by script"])
@pytest.mark.parametrize(
    ("name", "check"),
    [
        ("wrong after step 20", "Scale"),
        ("state on the class", "Sine"),
        ("encoder detached", "graph"),
        ("penalty on .data", "graph"),
        ("nan in a late batch", "finite"),
    ],
)
def test_a_check_whose_finding_is_waived_neither_passes_nor_fails(diagnose, name, check, by_script):
    code, body = FAULTS[name]
    result = diagnose(body, "bug", ignore=(f"{code}:train1.py" if by_script else code,))
    assert {finding.severity for finding in result.findings} == {"waived"}, summary(result)
    assert (result.verdict, statuses(result)[check]) == ("pass", "skipped")
    assert "fail" not in statuses(result).values()


def test_a_waiver_for_one_function_does_not_hide_another_at_the_same_line(diagnose):
    body = """
        from tests.support.gallery import op

        def doubled(grad, x):
            return 2 * grad  # <-

        first, second = op(torch.clone, doubled, "First"), op(torch.clone, doubled, "Second")
        update(second(first(model(torch.randn(5, 4)))).square().sum())
        """
    result = diagnose(body, ignore=("wrong-gradient:Second",))
    assert [(f.names[0], f.severity) for f in result.findings] == [("Second", "waived"), ("First", "error")]
    assert result.findings[1].locations[0].line in diagnose.marked


def test_two_functions_of_one_name_are_checked_apart(diagnose):
    body = """
        class Double(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: 2 * x)

            @staticmethod
            def backward(ctx, grad):
                return grad  # <-

        wrong = Double

        class Double(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: 2 * x)
            backward = staticmethod(lambda ctx, grad: 2 * grad)

        for step, (x, y) in enumerate(batches(20)):
            update(F.cross_entropy((wrong if step == 18 else Double).apply(model(x)), y))
        """
    result = diagnose(body)
    assert_first_at(result, "wrong-gradient", diagnose.marked)
    assert [check.status for check in result.checks if check.name == "Double"] == ["pass", "fail"]
