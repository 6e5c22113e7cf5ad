"""Loops that scale their loss, step from hooks, shard their gradients, or catch the errors of backward."""

import threading

import pytest
import torch
import torch.nn.functional as F

import gradcheck_cli
from gradcheck_cli._engine.compat import torch_private
from gradcheck_cli._engine.training.gradients import RunningPass
from gradcheck_cli._engine.training.watcher import Watcher
from gradcheck_cli._model.settings import Monitor
from tests.programs.training.common import batches, classifier, network
from tests.programs.training.faults import caught_errors, hooked_steps, loss_scaling, sharded
from tests.programs.training.idioms import caught_on_purpose
from tests.support.gallery import assert_clean, summary
from tests.support.training_scripts import assert_at_mark, is_marked, programs_in

pytestmark = pytest.mark.filterwarnings("ignore")

FAULTS = programs_in(caught_errors, hooked_steps, loss_scaling, sharded)
IDIOMS = programs_in(caught_on_purpose)


@pytest.mark.parametrize("name", FAULTS)
def test_fault_and_mended_twin(diagnose, name):
    program = FAULTS[name]
    assert_at_mark(diagnose.faulty(program), program.code)
    assert_clean(diagnose.mended(program))


@pytest.mark.parametrize("name", IDIOMS)
def test_an_error_that_is_handled_gets_only_a_note(diagnose, name):
    result = diagnose.call(IDIOMS[name])
    assert_clean(result)
    assert any("and the script went on" in note for note in result.notes), result.notes


def test_an_error_in_a_few_of_the_passes_is_a_warning(diagnose):
    result = diagnose.call(lambda: caught_errors.every_backward_raises(True, count=12, period=4))
    assert [(f.code, f.severity) for f in result.findings] == [("inplace-modified", "warning")], summary(result)


def test_a_run_that_never_has_the_memory_for_backward_is_inconclusive(diagnose):
    result = diagnose.call(lambda: caught_on_purpose.train_with_failures(torch.OutOfMemoryError, lambda step: True))
    assert (result.verdict, result.findings) == ("inconclusive", ()), summary(result)


def test_a_run_that_can_never_reach_its_steps_is_stopped(diagnose):
    assert_at_mark(diagnose.call(lambda: caught_errors.every_backward_raises(True, 10**9), steps=3), "inplace-modified")


@pytest.mark.parametrize("in_backward", [True, False])
def test_optimisers_that_share_a_backward_pass_make_one_step(diagnose, in_backward):
    passes = []

    def program():
        model = network()
        if in_backward:
            hooked_steps.step_in_backward(model, hooked_steps.set_to_none)
        optimisers = [] if in_backward else [torch.optim.SGD([p], lr=0.1) for p in model.parameters()]
        for x, y in batches(9):
            passes.append(None)
            F.cross_entropy(model(x), y).backward()
            for opt in optimisers:
                opt.step()
                opt.zero_grad()

    assert_clean(diagnose.call(program, steps=5))
    assert len(passes) == 5


def test_a_step_leaves_none_of_our_hooks_on_the_optimiser(diagnose):
    diagnose.faulty(caught_errors.every_step_raises)
    opt = torch.optim.SGD(network().parameters(), lr=0.1)
    diagnose.call(opt.step)
    assert not opt._optimizer_step_pre_hooks and not opt._optimizer_step_post_hooks


def test_a_pass_leaves_none_of_our_hooks_on_the_parameters(diagnose):
    model = network()

    def program():
        hooked_steps.step_in_backward(model, hooked_steps.set_to_none)
        for x, y in batches():
            F.cross_entropy(model(x), y).backward()

    assert_clean(diagnose.call(program, steps=3))
    assert not any(parameter._backward_hooks for parameter in model.parameters())


def test_the_thread_in_which_autograd_runs_a_watched_pass_is_our_own():
    watcher, seen = Watcher(Monitor(), lambda event: None, lambda: None), []

    def other_thread():
        leaf = torch.ones((), requires_grad=True)
        leaf.register_hook(lambda grad: seen.append((torch_private.in_autograd_engine(), watcher.in_own_thread())))
        seen.append((torch_private.in_autograd_engine(), watcher.in_own_thread()))
        leaf.backward()

    for watcher.current_pass in (None, RunningPass(None, None)):
        thread = threading.Thread(target=other_thread)
        thread.start()
        thread.join()
    assert seen == [(False, False), (True, False), (False, False), (True, True)]


def test_a_run_that_ends_while_the_scale_is_falling_is_inconclusive(diagnose):
    def program():
        (model, opt), scaler = classifier(), torch.amp.GradScaler("cpu", init_scale=8.0)
        for step, (x, y) in enumerate(batches()):
            opt.zero_grad()
            scaler.scale(loss_scaling.loss_in_half(model, x, y, bug=step > 1)).backward()
            scaler.step(opt)
            scaler.update()

    result = diagnose.call(program)
    assert (result.verdict, "the backward of sqrt" in result.reason) == ("inconclusive", True), summary(result)


@pytest.mark.parametrize(
    "program", [loss_scaling.adam_on_scaled_gradients, loss_scaling.a_hook_that_steps_on_scaled_gradients]
)
def test_a_scaled_step_that_may_be_harmless_is_a_warning(diagnose, program):
    result = diagnose.faulty(program)
    assert [(f.code, f.severity) for f in result.findings] == [("wrong-gradient", "warning")], summary(result)
    assert is_marked(result.findings[0].locations[0])
    assert_clean(diagnose.mended(program))


def test_a_scaled_step_fails_unless_it_is_waived(diagnose):
    program = loss_scaling.a_step_on_scaled_gradients
    assert diagnose.faulty(program).verdict == "fail"
    assert diagnose.faulty(program, ignore=("wrong-gradient:GradScaler",)).verdict == "pass"


def test_overflows_in_skimmed_steps_are_left_alone(diagnose, monkeypatch):
    def scaler_that_grows(*args, **kwargs):
        return torch.amp.GradScaler(*args, **kwargs, growth_interval=2)

    def penalised(scaler, model, loss):
        (scaled,) = torch.autograd.grad(scaler.scale(loss), model[1].weight, create_graph=True)
        scaler.scale(loss + (scaled / scaler.get_scale()).square().sum()).backward()

    def program():
        loss_scaling.train(False, penalised, scaler_that_grows)

    monkeypatch.setattr(loss_scaling, "STEPS", 100)
    assert_clean(diagnose.call(program))


@pytest.mark.thorough
def test_a_scale_that_the_script_keeps_may_overflow_in_skimmed_steps(diagnose):
    def program():
        (model, opt), scale = classifier(), loss_scaling.START
        for x, y in batches(150):
            opt.zero_grad()
            (loss_scaling.loss_in_half(model, x, y, bug=False) * scale).backward()
            if all(p.grad.isfinite().all() for p in model.parameters()):
                torch._foreach_div_([p.grad for p in model.parameters()], scale)
                opt.step()
                scale *= 1.2
            else:
                scale /= 2

    assert_clean(diagnose.call(program))


def test_a_reused_graph_names_the_state_and_not_the_output_beside_it():
    rnn, state = torch.nn.GRU(4, 8, batch_first=True), None
    optimiser = torch.optim.SGD(rnn.parameters(), lr=0.1)
    with pytest.raises(RuntimeError), gradcheck_cli.watch() as watched:
        for _ in range(2):
            output, state = rnn(torch.randn(3, 5, 4), state)
            output.sum().backward()
            optimiser.step()
            output = output.detach()
    (finding,) = watched.result.findings
    assert "result 2 of the 2 of gru" in finding.message and finding.evidence["tensor"] == "(1, 3, 8)"
    assert "between steps" in finding.hint and not any("went on" in note for note in watched.result.notes)


def test_a_discarded_detach_of_an_lstms_two_states_is_named():
    lstm, state = torch.nn.LSTM(4, 8), None
    with pytest.raises(RuntimeError), gradcheck_cli.watch() as watched:
        for _ in range(2):
            output, state = lstm(torch.randn(5, 3, 4), state)
            output.sum().backward()
            for part in state:
                part.detach()
    assert "part.detach()" in watched.result.findings[0].locations[0].source


@pytest.mark.parametrize(("rate", "codes"), [(1e38, ["exploding-gradient"]), (1e-4, [])])
def test_a_last_step_that_makes_the_weights_infinite_is_reported(rate, codes):
    model = torch.nn.Linear(4, 2)
    optimiser = torch.optim.SGD(model.parameters(), lr=rate)
    with gradcheck_cli.watch() as watched:
        model(torch.full((8, 4), 10.0)).sum().backward()
        optimiser.step()
    assert [finding.code for finding in watched.result.findings] == codes
