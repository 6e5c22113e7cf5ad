"""`diagnose` on small training scripts."""

import gc
import re
import threading

import pytest
import torch
import torch.nn.functional as F

from tests.programs.training.common import batches, classifier, update
from tests.programs.training.faults import cuts, errors, functions, nans
from tests.programs.training.faults.functions import wrong_after_step_20
from tests.programs.training.idioms import cut_on_purpose, side_effects, torch_features
from tests.support.gallery import assert_clean, op, summary, write_row
from tests.support.training_scripts import SCRIPTS, assert_at_mark, is_marked, programs_in, statuses

FAULTS = programs_in(functions, cuts, errors, nans)
IDIOMS = programs_in(cut_on_purpose, side_effects, torch_features)


@pytest.mark.parametrize("name", FAULTS)
def test_fault_and_mended_twin(diagnose, name):
    program = FAULTS[name]
    assert_at_mark(diagnose.faulty(program), program.code)
    assert_clean(diagnose.mended(program))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", IDIOMS)
def test_ordinary_idioms_stay_quiet(diagnose, name):
    assert_clean(diagnose.call(IDIOMS[name]))


def test_a_function_with_side_effects_stays_quiet(diagnose):
    assert_clean(diagnose.script(SCRIPTS / "counts_its_calls.py"))


def test_a_cut_outside_any_function_is_waived_by_its_code_alone(diagnose):
    result = diagnose.script(SCRIPTS / "cut_at_the_top.py")
    assert_at_mark(result, "graph-cut")
    assert result.findings[0].hint.endswith("--ignore graph-cut.")


def test_the_run_is_unchanged(diagnose):
    assert_clean(diagnose.mended(wrong_after_step_20))
    watched, after = diagnose.globals["model"], torch.rand(3)
    plain = wrong_after_step_20(bug=False)
    assert watched[1].weight.equal(plain[1].weight) and after.equal(torch.rand(3))


def test_a_finding_gives_its_step_and_the_flag_that_waives_it(diagnose):
    (finding,) = diagnose.faulty(wrong_after_step_20).findings
    assert 20 <= finding.evidence["step"] <= 26
    (waiver,) = re.findall(r"--ignore (\S+)\.", finding.hint)
    waived = diagnose.faulty(wrong_after_step_20, ignore=(waiver,))
    assert (waived.verdict, [finding.severity for finding in waived.findings]) == ("pass", ["waived"])


def test_it_stops_after_the_steps_asked_for_or_at_a_nan(diagnose):
    assert_clean(diagnose.faulty(wrong_after_step_20, steps=7))
    assert diagnose.globals["step"] == 6
    diagnose.faulty(nans.nan_in_a_late_batch)
    assert diagnose.globals["step"] == 4 and diagnose.globals["model"][1].weight.isfinite().all()


def test_no_backward_and_an_interruption_are_inconclusive(diagnose):
    def interrupted_program():
        wrong_after_step_20(bug=True)
        raise KeyboardInterrupt

    idle = diagnose("model(torch.randn(4))")
    assert (idle.verdict, "never called backward" in idle.reason) == ("inconclusive", True)
    interrupted = diagnose.call(interrupted_program)
    assert [check.name for check in interrupted.checks if check.status == "inconclusive"] == ["interrupted"]
    assert_at_mark(interrupted, "wrong-gradient")


def test_training_in_another_thread_is_inconclusive(diagnose):
    def program():
        model, opt = classifier()
        thread = threading.Thread(target=lambda: update(opt, model(torch.randn(4)).sum()))
        thread.start()
        thread.join()

    result = diagnose.call(program)
    assert (result.verdict, "another thread" in result.reason) == ("inconclusive", True)


def test_a_function_that_fills_a_buffer_in_stages_is_inconclusive(diagnose):
    def program():
        model, opt = classifier()
        assign = op(write_row, lambda grad, stages, value, row: (grad, grad[row], None))
        for x, y in batches():
            stages = torch.empty(3, 5, 3)
            stages[0] = model(x)
            for row in (1, 2):
                stages = assign(stages, model(x + row), row)
            update(opt, F.cross_entropy(stages.mean(0), y))

    result = diagnose.call(program)
    assert result.verdict == "inconclusive" and not result.findings, summary(result)
    assert any("write a case" in (check.reason or "") for check in result.checks)


def test_compiled_code_is_said_to_run_eagerly(diagnose):
    result = diagnose("update(torch.compile(model)(torch.randn(4)).sum())")
    assert any("torch.compile ran eagerly" in note for note in result.notes), summary(result)


def test_nothing_piles_up_from_step_to_step(diagnose):
    counts = []

    def program():
        (body, head), opt = classifier()
        state, total = torch.zeros(8), 0
        for step, (x, y) in enumerate(batches(300)):
            h = body(x) + state
            loss = F.cross_entropy(head(h), y)
            update(opt, loss)
            state, total = h.mean(0).detach() / 2, total + loss.detach()
            if step in (99, 299):
                gc.collect()
                counts.append(len(gc.get_objects()))

    gc.collect()
    assert_clean(diagnose.call(program))
    early, late = counts
    assert late - early < 200  # less than one object a step


@pytest.mark.thorough
@pytest.mark.parametrize("script", ["wrong_guarded.py", "wrong_flat.py", "wrong_custom_op.py"])
def test_a_saved_call_fails_in_the_same_way(diagnose, project, script):
    (finding,) = diagnose.script(project.copy(SCRIPTS / script), save=str(project.folder / "saved")).findings
    (case,) = project.run("run", "saved", "--format", "json").cases.values()
    assert [(found["code"], found["cause"]) for found in case["findings"]] == [(finding.code, finding.cause)]


def test_a_call_that_cannot_be_saved_says_why(diagnose, tmp_path):
    result = diagnose.faulty(wrong_after_step_20, save=str(tmp_path / "saved"))
    assert any("cannot be saved: it is defined inside a function" in note for note in result.notes)


def test_every_check_has_a_status(diagnose):
    def idle_program():
        model, _unused = classifier()
        op(torch.clone, lambda grad, x: grad, "Scale")(model(torch.randn(4)))

    passing = dict.fromkeys(("runs", "backward", "finite", "graph", "loss", "optimiser", "flow"), "pass")
    assert statuses(diagnose.mended(wrong_after_step_20, steps=3)) == passing | {"Scale": "pass"}
    halted = diagnose.faulty(nans.nan_in_a_late_batch)
    assert statuses(halted) == passing | {"runs": "skipped", "finite": "fail"}
    idle = diagnose.call(idle_program)
    skipped = dict.fromkeys(("finite", "graph", "loss", "flow", "Scale"), "skipped")
    assert statuses(idle) == {"runs": "pass", "backward": "inconclusive", "optimiser": "pass", **skipped}


@pytest.mark.parametrize("by_script", [False, True], ids=["by code", "by script"])
@pytest.mark.parametrize(
    ("program", "check"),
    [
        (wrong_after_step_20, "Scale"),
        (functions.state_on_the_class, "Sine"),
        (cuts.encoder_detached, "graph"),
        (cuts.penalty_on_data, "graph"),
        (nans.nan_in_a_late_batch, "finite"),
    ],
)
def test_a_check_whose_finding_is_waived_neither_passes_nor_fails(diagnose, program, check, by_script):
    result = diagnose.faulty(program, ignore=(f"{program.code}:launcher.py" if by_script else program.code,))
    assert {finding.severity for finding in result.findings} == {"waived"}, summary(result)
    assert (result.verdict, statuses(result)[check]) == ("pass", "skipped")
    assert "fail" not in statuses(result).values()


def test_a_waiver_for_one_function_does_not_hide_another_at_the_same_line(diagnose):
    def doubled(grad, x):
        return 2 * grad  # <-

    def program():
        model, opt = classifier()
        first, second = op(torch.clone, doubled, "First"), op(torch.clone, doubled, "Second")
        update(opt, second(first(model(torch.randn(5, 4)))).square().sum())

    result = diagnose.call(program, ignore=("wrong-gradient:Second",))
    assert [(f.names[0], f.severity) for f in result.findings] == [("Second", "waived"), ("First", "error")]
    assert is_marked(result.findings[1].locations[0])


def test_two_functions_of_one_name_are_checked_apart(diagnose):
    def program():
        class Double(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: 2 * x)

            @staticmethod
            def backward(ctx, grad):
                return grad  # <-

        wrong = Double

        class Double(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: 2 * x)
            backward = staticmethod(lambda ctx, grad: 2 * grad)

        model, opt = classifier()
        for step, (x, y) in enumerate(batches(20)):
            update(opt, F.cross_entropy((wrong if step == 18 else Double).apply(model(x)), y))

    result = diagnose.call(program)
    assert_at_mark(result, "wrong-gradient")
    assert [check.status for check in result.checks if check.name == "Double"] == ["pass", "fail"]
