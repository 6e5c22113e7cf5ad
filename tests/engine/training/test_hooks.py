"""The watcher and the sampler by themselves, and what becomes of an error in one of our hooks."""

import copy

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler, StepLR

from gradcheck_cli._engine.sources.program.calls import CallsInProgram
from gradcheck_cli._engine.sources.program.cancelling import Cancellations
from gradcheck_cli._engine.trace.live import LiveTracer
from gradcheck_cli._engine.training.gradient_hooks import GradientHooks
from gradcheck_cli._engine.training.rules import RULES
from gradcheck_cli._engine.training.rules.zeros import ZeroGradients
from gradcheck_cli._engine.training.runner import FINISHED, RuleRunner
from gradcheck_cli._engine.training.step_hooks import StepHooks
from gradcheck_cli._engine.training.watcher import Watcher
from gradcheck_cli._model.settings import Monitor, Settings
from tests.programs.training.faults import nans
from tests.support.gallery import leaf, op
from tests.support.training_scripts import SCRIPTS, statuses


def patched():
    owners = (torch.optim.Optimizer, nn.Module, torch.amp.GradScaler, LRScheduler, torch.autograd.Function)
    return [
        vars(owner).get(name) for owner in owners for name in ("add_param_group", "zero_grad", "scale", "step", "apply")
    ]


def test_the_watcher_emits_dated_events_and_leaves_no_hook():
    model, seen = nn.Linear(2, 1), []
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    before, watcher = patched(), Watcher(Monitor(), seen.append, lambda: None)

    def train():
        optimiser.zero_grad()
        model(torch.ones(2)).sum().backward()
        optimiser.step()

    with watcher.active():
        assert any(event.optimiser is optimiser for event in seen)
        seen.clear()
        scheduler = StepLR(optimiser, 1)
        train()
        scheduler.step()
    train()
    first = train.__code__.co_firstlineno
    assert [(type(event).__name__, event.step, event.site.line - first) for event in seen] == [
        ("SchedulerBuilt", 0, 8),
        ("ZeroGrad", 0, 1),
        ("BeforeBackward", 0, 2),
        ("AfterBackward", 0, 2),
        ("BeforeStep", 0, 3),
        ("GradientsTaken", 0, 3),
        ("AfterStep", 0, 3),
        ("SchedulerStep", 1, 10),
    ]
    assert patched() == before


@pytest.mark.parametrize("copied", [False, True], ids=["built earlier", "copied"])
def test_the_rules_see_an_optimiser_that_they_did_not_see_built(copied):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    runner = RuleRunner(Settings(), Monitor(), None, lambda status: None)

    def features():
        return model[0](torch.ones(2)).detach()

    with runner.watching():
        model, optimiser = copy.deepcopy((model, optimiser)) if copied else (model, optimiser)
        for _ in range(1 + copied):
            model[1](features()).sum().backward()
            optimiser.step()
    (finding,) = runner.conclude(FINISHED).findings
    assert (finding.code, finding.names[:2]) == ("graph-cut", ("0.weight", "0.bias"))
    assert finding.locations[0].line == features.__code__.co_firstlineno + 1


def test_the_sampler_needs_no_script_and_can_be_entered_again():
    findings, before = [], patched()
    sampler = CallsInProgram(Settings(), LiveTracer(Monitor()), report=findings.append, waive=lambda finding: finding)

    def differentiate(name, factor):
        op(torch.sin, lambda grad, x: factor * grad * x.cos(), name)(leaf(3)).sum().backward()

    with sampler:
        with sampler:
            differentiate("Inner", 1)
        differentiate("Outer", 1)
    differentiate("Outside", 2)
    with sampler:
        differentiate("Later", 2)
    assert [(c.name, c.status) for c in sampler.checks()] == [("Inner", "pass"), ("Outer", "pass"), ("Later", "fail")]
    assert [(finding.code, finding.names[0]) for finding in findings] == [("wrong-gradient", "Later")]
    assert patched() == before


FORGIVING = SCRIPTS / "forgiving.py"
STEP_HOOKS = ("_find_optimisers", "_group_added", "_scheduler_stepped", "_step_called", "_before_step", "_after_step")
RULE_HOOKS = [
    *((Watcher, name) for name in ("_begin_pass", "_end_pass", "_op_ran")),
    *((StepHooks, name) for name in STEP_HOOKS),
    *((GradientHooks, name) for name in ("_zeroed", "before_op")),
    (RuleRunner, "_on_event"),
    *((rule, name) for rule in RULES for name in ("on", "finish")),
]
OTHER_HOOKS = [
    (Watcher, "bit_for"),
    *((CallsInProgram, name) for name in ("take", "during", "reached")),
    *((Cancellations, name) for name in ("_through_call", "_settle")),
]


def label(value):
    return getattr(value, "__name__", value)


def plant_error(monkeypatch, owner, name):
    """Make a method raise, where it can only once the script is inside its `suppress`. Return the error."""
    planted, original = RuntimeError("planted"), getattr(owner, name)

    def hook(*args, **kwargs):
        if name in ("_find_optimisers", "finish") or "is_forgiving" in vars(__import__("__main__")):
            raise planted
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, hook)
    if owner in RULES:  # also one that this script gives nothing to look at
        monkeypatch.setattr(owner, "applies", True)
    return planted


@pytest.mark.parametrize(("owner", "name"), RULE_HOOKS, ids=label)
def test_an_error_in_a_rule_or_its_hooks_is_reported_and_the_script_goes_on(diagnose, monkeypatch, owner, name):
    plant_error(monkeypatch, owner, name)
    result = diagnose.script(FORGIVING)
    assert diagnose.globals["has_trained"]
    assert (result.verdict, statuses(result)["rules"], statuses(result)["Double"]) == ("inconclusive",) * 2 + ("pass",)
    assert statuses(result)[owner.name if owner in RULES else "optimiser"] == "skipped"
    assert sum("RuntimeError: planted (in test_hooks.py" in note for note in result.notes) == 1, result.notes


def test_the_other_rules_go_on_when_one_is_switched_off(diagnose, monkeypatch):
    monkeypatch.setattr(ZeroGradients, "on", lambda rule, event: 1 / 0)
    result = diagnose.faulty(nans.nan_in_a_late_batch)
    assert (result.verdict, [finding.code for finding in result.findings]) == ("fail", ["non-finite"])
    assert any("ZeroDivisionError" in note for note in result.notes)


def test_steps_are_counted_although_a_hook_raises(diagnose, monkeypatch):
    monkeypatch.setattr(RuleRunner, "_on_event", lambda runner, event: 1 / 0)
    assert diagnose.mended(nans.nan_in_a_late_batch, steps=2).verdict == "inconclusive"
    assert diagnose.globals["step"] == 1


@pytest.mark.parametrize(("owner", "name"), OTHER_HOOKS, ids=label)
def test_any_other_error_of_ours_comes_out_although_the_script_catches_it(diagnose, monkeypatch, owner, name):
    planted = plant_error(monkeypatch, owner, name)
    with pytest.raises(RuntimeError) as raised:
        diagnose.script(FORGIVING)
    assert raised.value is planted


def test_an_error_in_the_trace_ends_the_command_with_status_4_and_the_report_so_far(project):
    finished = project.run("diagnose", "--format", "json", str(FORGIVING), "--break-the-trace")
    assert (finished.status, "ZeroDivisionError" in finished.stderr) == (4, True), finished
    case = finished.cases["forgiving.py"]
    assert (case["verdict"], [finding["code"] for finding in case["findings"]]) == ("inconclusive", ["loss-input"])
