"""A change in torch or Triton has no effect, or ends in a refusal that names the version."""

import os
import sys

import pytest
import torch

import gradcheck_cli
from gradcheck_cli import _engine
from gradcheck_cli._engine.compat import torch_messages
from gradcheck_cli._engine.compat.versions import TORCH, TRITON
from gradcheck_cli._model.settings import Settings
from tests.programs.compat import upstream_changes
from tests.support.devices import needs_triton
from tests.support.gallery import leaf, op
from tests.support.paths import PROGRAMS

FOLDER = PROGRAMS / "compat"
WRONG_BACKWARD = str(FOLDER / "wrong_backward.py")

pytestmark = pytest.mark.usefixtures("unprobed")


def wrong_sine():
    return op(torch.sin, lambda grad, x: 2 * grad * x.cos())


def by_check():
    return gradcheck_cli.check(wrong_sine(), leaf(3))


def by_watch():
    with gradcheck_cli.watch() as watched:
        wrong_sine()(leaf(3)).sum().backward()
    return watched.result


def by_sampler():
    with _engine.calls_in_tests(Settings()) as sampler:
        wrong_sine()(leaf(3))
    return next(record for record in sampler.records() if record.calls)


def reword(monkeypatch, old, new):
    text_of = torch_messages.text_of
    monkeypatch.setattr(torch_messages, "text_of", lambda error: text_of(error).replace(old, new))


def assert_names_the_versions(text, change):
    assert f"torch {torch.__version__}: " in text and change in text and TORCH.tested in text
    assert "Traceback" not in text


WAYS = [by_check, by_watch, by_sampler]
CHANGES = {
    "storage_id_renamed": "torch._C._storage_id no longer exists",
    "forward_cls_renamed": "_forward_cls",
    "forward_hook_bypassed": "our hook on Function.apply has no effect",
    "backward_hook_bypassed": "our hook on a Function's backward has no effect",
    "all_nodes_renamed": "autograd has no node named",
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_refused_by_every_way_in(monkeypatch, change, way):
    getattr(upstream_changes, change)(monkeypatch)
    for _ in range(2):
        with pytest.raises(ValueError) as refusal:
            way()
        assert_names_the_versions(str(refusal.value), CHANGES[change])


def test_a_node_that_only_training_rules_know_refuses_only_training(monkeypatch):
    upstream_changes.softmax_node_renamed(monkeypatch)
    assert by_check().verdict == "fail"
    with pytest.raises(ValueError) as refusal:
        by_watch()
    assert_names_the_versions(str(refusal.value), "no node named SoftmaxBackward")


def test_a_reworded_error_that_excuses_sound_code_is_refused(monkeypatch):
    reword(monkeypatch, "leaf Variable", "leaf tensor")
    with pytest.raises(ValueError) as refusal:
        gradcheck_cli.check(lambda x: x.mul_(2), leaf(3))
    assert_names_the_versions(str(refusal.value), "writing to a leaf has been reworded")


def test_a_reworded_error_of_faulty_code_still_fails_it(monkeypatch):
    reword(monkeypatch, "modified by an inplace operation", "written in place")
    assert gradcheck_cli.check(lambda x: x.exp().add_(1), leaf(3)).verdict == "fail"
    assert gradcheck_cli.check(lambda x: x.exp().add(1), leaf(3)).verdict == "pass"


def test_a_refusal_in_the_middle_of_the_users_code_is_no_finding(monkeypatch):
    monkeypatch.delattr(torch.utils.checkpoint, "checkpoint")

    def forgiving(x):
        try:
            _engine.Patches().replace(torch.utils.checkpoint, "checkpoint", None)
        except Exception as error:
            raise RuntimeError("the user's own words") from error

    with pytest.raises(ValueError) as refusal:
        gradcheck_cli.check(forgiving, leaf(3))
    assert_names_the_versions(str(refusal.value), "torch.utils.checkpoint.checkpoint no longer exists")


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("version", "is_noted"), [("2.14.9+cpu", False), ("2.15.0.dev1", True), ("3.0.0", True)])
def test_a_newer_torch_is_noted_and_changes_no_verdict(monkeypatch, way, version, is_noted):
    monkeypatch.setattr(torch, "__version__", version)
    result = way()
    assert [finding.code for finding in result.findings] == ["wrong-gradient"]
    assert any(version in note and TORCH.tested in note for note in result.notes) == is_noted


@pytest.mark.parametrize(
    ("command", "change", "words"),
    [
        ("run", "imported_name_renamed", "torch.overrides._pop_mode_temporarily no longer exists"),
        ("diagnose", "forward_hook_bypassed", CHANGES["forward_hook_bypassed"]),
    ],
)
def test_the_command_refuses_with_status_2(project, command, change, words):
    project.variables["UPSTREAM_CHANGE"] = change
    project.variables["PYTHONPATH"] = os.pathsep.join([str(FOLDER), project.variables.get("PYTHONPATH", "")])
    finished = project.run(command, WRONG_BACKWARD)
    assert finished.status == 2
    assert_names_the_versions(" ".join((finished.stdout + finished.stderr).split()), words)


@pytest.mark.parametrize("options", [(), pytest.param(("-n", "1"), marks=pytest.mark.thorough)], ids=["alone", "xdist"])
def test_pytest_refuses_with_a_usage_error(project, options):
    project.write("upstream_changes.py", (FOLDER / "upstream_changes.py").read_bytes())
    project.write("test_doubled.py", (FOLDER / "wrong_backward.py").read_bytes())
    project.write("conftest.py", (FOLDER / "changing_conftest.py").read_bytes())
    finished = project.run("--gradcheck-calls", *options, command=(sys.executable, "-m", "pytest"))
    assert finished.status == pytest.ExitCode.USAGE_ERROR
    assert_names_the_versions(finished.stdout + finished.stderr, CHANGES["backward_hook_bypassed"])


@pytest.fixture(scope="module")
def outcomes(shared_project):
    finished = shared_project.run(str(FOLDER / "changed_triton.py"), command=(sys.executable,))
    assert finished.status == 0, finished.stderr
    return finished.report


@needs_triton
class TestTriton:
    def test_start_up_leaves_nothing_behind_and_the_simulated_device_can_follow(self, outcomes):
        assert outcomes["start-up"] == {"imported": [], "drew": False, "started CUDA": False}
        assert outcomes["no kernel"]["verdict"] == "pass"

    @pytest.mark.parametrize(
        "change",
        [
            "_pack_args renamed",
            "_pack_args takes other arguments",
            "the compiler raises for any kernel",
            pytest.param("driver asked", marks=pytest.mark.skipif(torch.cuda.is_available(), reason="there is one")),
        ],
    )
    def test_a_change_leaves_a_sound_kernel_inconclusive(self, outcomes, change):
        outcome = outcomes[change]
        assert (outcome["verdict"], outcome["codes"]) == ("inconclusive", [])
        assert "cannot work with Triton 3." in outcome["reason"] and TRITON.tested in outcome["reason"]

    @pytest.mark.parametrize("fault", ["odd block", "unknown option"])
    def test_what_the_compiler_rejects_is_still_the_kernels_fault(self, outcomes, fault):
        assert outcomes[fault]["codes"] == ["kernel-compile"]

    def test_a_newer_triton_is_noted_only_where_a_kernel_ran(self, outcomes):
        assert outcomes["newer"]["verdict"] == "pass"
        assert any("Triton 3.99.0 is newer" in note for note in outcomes["newer"]["notes"])
        assert not any("Triton" in note for note in outcomes["newer, no kernel"]["notes"])
