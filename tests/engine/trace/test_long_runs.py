"""Most steps of a long run are only skimmed, and what goes wrong in one of them still gets its line."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from gradcheck_cli._engine.trace import live, pace, tape
from gradcheck_cli._engine.trace.pace import TraceSchedule
from tests.programs.training import late_faults
from tests.programs.training.common import batches, classifier, update
from tests.programs.training.faults.functions import wrong_after_step_20
from tests.programs.training.idioms import cut_on_purpose, side_effects, torch_features
from tests.support.gallery import assert_clean, summary
from tests.support.training_scripts import SCRIPTS, assert_at_mark, is_marked, programs_in

pytestmark = pytest.mark.filterwarnings("ignore")

IDIOMS = programs_in(cut_on_purpose, side_effects, torch_features)
# Each program, and some words of its finding.
LATE_NANS = {
    late_faults.nan_in_forward: "log makes NaN",
    late_faults.nan_in_the_data: "div makes",
    late_faults.nan_from_a_write: "assignment",
    late_faults.nan_from_the_first_of_two_writes: "div_",
    late_faults.nan_copied_into_a_buffer: "sqrt makes NaN",
    late_faults.nan_made_in_a_buffer: "div_",
    late_faults.nan_in_a_subclass: "div makes",
    late_faults.nan_in_an_inner_call_of_grad: "backward of sqrt",
    late_faults.nan_in_backward: "backward of sqrt",
    late_faults.nan_inside_a_composite_op: "backward of pow",
    late_faults.nan_masked_out_of_the_loss: "sqrt makes NaN",
    late_faults.nan_in_a_checkpoint: "backward of sqrt",
    late_faults.overflow: "overflows",
}
LATE_ERRORS = {
    late_faults.label_out_of_range: "index-range",
    late_faults.write_on_a_new_line: "inplace-modified",
    late_faults.write_on_a_known_line: "inplace-modified",
    late_faults.batch_of_one_squeezed: "shape-mismatch",
    late_faults.output_of_the_last_step: "graph-reused",
}


@pytest.fixture
def skimmed(monkeypatch):
    """For each round, whether it was skimmed to its end."""
    rounds, original = [], TraceSchedule.next_round
    monkeypatch.setattr(
        TraceSchedule, "next_round", lambda self, steps: (rounds.append(self.skims), original(self, steps))
    )
    return rounds


@pytest.mark.parametrize("entries", [tape.MAX_ENTRIES, 1], ids=["on the tape", "released"])
@pytest.mark.parametrize("program", LATE_NANS)
def test_a_nan_in_a_skimmed_step(diagnose, skimmed, monkeypatch, program, entries):
    monkeypatch.setattr(tape, "MAX_ENTRIES", entries)
    result = diagnose.call(program)
    assert_at_mark(result, "non-finite")
    assert LATE_NANS[program] in result.findings[0].message, summary(result)
    assert result.findings[0].evidence["step"] == late_faults.LATE_STEP
    assert all(skimmed[40:])


@pytest.mark.thorough
def test_a_nan_at_step_5000(diagnose, skimmed):
    def program():
        weight = torch.ones(2, requires_grad=True)
        opt = torch.optim.SGD([weight], lr=1e-5)
        for step in range(5010):
            update(opt, (weight * (step != 5000)).sqrt().sum())  # <-

    result = diagnose.call(program)
    assert_at_mark(result, "non-finite")
    assert result.findings[0].evidence["step"] == 5000
    assert skimmed[-1] and sum(skimmed) > 0.97 * len(skimmed)


@pytest.mark.parametrize("program", LATE_ERRORS)
def test_an_error_in_a_skimmed_step(diagnose, program):
    result = diagnose.call(program)
    assert [finding.code for finding in result.findings] == [LATE_ERRORS[program]], summary(result)
    assert any(map(is_marked, result.findings[0].locations))


def test_a_line_that_first_runs_late_wakes_the_trace(diagnose):
    def program(bug):
        model, opt = classifier()
        for step, (x, y) in enumerate(batches(52)):
            loss = F.cross_entropy(logits := model(x), y)
            if step >= 45:
                loss = loss + (logits.var().detach() if bug else logits.var())  # <-
            update(opt, loss)

    assert_at_mark(diagnose.faulty(program), "graph-cut")
    assert_clean(diagnose.mended(program))


@pytest.mark.parametrize("accumulates", [False, True], ids=["a solver", "a checkpoint"])
def test_a_long_backward_is_traced_once_and_its_nan_still_gets_its_line(diagnose, monkeypatch, accumulates):
    skims, skimming = [], TraceSchedule.skimming
    monkeypatch.setattr(live, "MAX_INNER_OPS", 8)
    monkeypatch.setattr(TraceSchedule, "skimming", lambda self: skims.append(self) or skimming(self))

    class Halved(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, unit):
            ctx.unit = unit
            return x / 2**5

        @staticmethod
        def backward(ctx, grad):
            for _ in range(5):
                grad = grad * torch.full_like(grad, ctx.unit / 4).sqrt()  # <-
            if accumulates:
                with torch.enable_grad():
                    torch.ones(1, requires_grad=True).sum().backward()
            return grad, None

    def program(bug):
        model, opt = classifier()
        for step, (x, y) in enumerate(batches(4)):
            update(opt, F.cross_entropy(Halved.apply(model(x), -1.0 if bug and step == 2 else 1.0), y))

    assert_at_mark(diagnose.faulty(program), "non-finite")
    assert_clean(diagnose.mended(program))
    assert bool(skims) != accumulates


@pytest.fixture
def hasty(monkeypatch):
    """Every other pair of rounds is skimmed, whatever happens in them."""

    def next_round(self, steps):
        self._rounds += 1
        self.skims = self._rounds % 4 in (1, 2)
        self.is_whole = not self.skims

    monkeypatch.setattr(TraceSchedule, "next_round", next_round)
    monkeypatch.setattr(TraceSchedule, "wake", lambda self: None)


@pytest.mark.parametrize("name", sorted(IDIOMS.keys() - {"torch_features.data_loader_workers"}))
def test_idioms_stay_quiet_across_skimmed_rounds(diagnose, hasty, name):
    assert_clean(diagnose.call(IDIOMS[name]))


def test_a_function_with_side_effects_stays_quiet_across_skimmed_rounds(diagnose, hasty):
    assert_clean(diagnose.script(SCRIPTS / "counts_its_calls.py"))


def test_a_function_is_still_checked_in_skimmed_rounds(diagnose, monkeypatch):
    monkeypatch.setattr(pace, "FIRST_STEPS", 1)
    monkeypatch.setattr(pace, "GROWTH", 0.01)
    assert_at_mark(diagnose.faulty(wrong_after_step_20), "wrong-gradient")


@settings(max_examples=20, deadline=None, derandomize=True)
@given(rounds_per_step=st.integers(1, 40), sizes=st.integers(1, 5000))
def test_the_traced_share_falls_however_the_loop_runs(rounds_per_step, sizes):
    clock, traced = TraceSchedule(), []
    for number in range(20_000):
        if ("linear", None, size := number * 7919 % sizes) not in clock.known:
            clock.meet("linear", None, size)
        traced.append(not clock.skims)
        clock.next_round(number // rounds_per_step)
    assert all(traced[: pace.FIRST_STEPS]) and 0 < sum(traced[10_000:]) < 0.07 * 10_000
