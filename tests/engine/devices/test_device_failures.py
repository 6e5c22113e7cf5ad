"""What goes wrong on a real device, injected into the simulated one."""

import os

import pytest
import torch

from gradcheck_cli import check
from gradcheck_cli._engine.call.layouts import INPUT_LAYOUTS
from gradcheck_cli._engine.call.pointers import without_pointers
from gradcheck_cli._engine.call.repeatable import Meter, Raised, RepeatableCall
from gradcheck_cli._engine.compat import torch_messages
from gradcheck_cli._engine.devices.cuda import without_tf32
from gradcheck_cli._engine.util import source
from tests.support.gallery import leaf
from tests.support.paths import PROGRAMS
from tests.support.reports import statuses

CASES = PROGRAMS / "devices" / "failing_kernels.py"

WITHOUT_FLOAT64 = PROGRAMS / "devices" / "without_float64.py"


@pytest.fixture(scope="module")
def cases(shared_project):
    return shared_project.run("run", str(CASES), "--device", "sim", "--format", "json").cases


@pytest.mark.parametrize(
    ("name", "code", "line"),
    [
        ("kernel_fails_in_forward", "forward-error", "Square.apply"),
        ("kernel_fails_in_backward", "backward-error", "Square.apply"),
        ("probability_above_one", "forward-error", "binary_cross_entropy"),
        ("tensor_hook_raises", "backward-error", "raise ValueError"),
        ("module_hook_raises", "backward-error", "raise ValueError"),
        ("checkpoint_differs", "backward-error", "torch.cat"),
        ("differs_under_autocast", "device-divergence", ""),
    ],
)
def test_a_failure_is_a_finding_at_its_line(cases, name, code, line):
    (finding,) = cases[f"case_{name}"]["findings"]
    assert finding["code"] == code and line in finding["locations"][0]["source"], finding


def test_a_failure_that_a_probe_caused_is_not_charged(cases):
    case = cases["case_kernel_fails_on_a_probe"]
    assert (case["verdict"], case["findings"], statuses(case)["gradient"]) == ("pass", [], "pass")
    assert any("went on without that probe" in note for note in case["notes"])


@pytest.mark.parametrize("phase", ["backward", "forward"])
def test_a_script_finds_its_nan_without_waiting_for_each_op(project, phase):
    script = str(PROGRAMS / "devices" / "nan_after_many_ops.py")
    (case,) = project.run("diagnose", "--device", "sim", "--format", "json", script, phase).cases.values()
    (finding,) = case["findings"]
    assert finding["code"] == "non-finite" and finding["locations"][0]["source"].endswith("# <-")


def test_sound_cuda_code_passes_after_the_device_has_failed(cases):
    fine = {name: (case["verdict"], case["findings"]) for name, case in cases.items() if "_fine_" in name}
    assert len(fine) == 4 and fine == dict.fromkeys(fine, ("pass", []))


def test_a_device_without_float64(project):
    finished = project.run("run", str(WITHOUT_FLOAT64), "--device", "sim", "--format", "json")
    verdicts = {name.removeprefix("case_"): case["verdict"] for name, case in finished.cases.items()}
    assert verdicts == {"right": "pass", "wrong": "fail", "half": "pass", "double": "inconclusive"}, finished.stderr
    assert finished.status == 1


@pytest.mark.thorough
def test_a_saved_call_says_which_device_it_failed_on(project):
    project.copy(PROGRAMS / "devices" / "wrong_on_the_device.py", "train.py")
    assert project.run("diagnose", "--device", "sim", "--save", "saved", "train.py").status == 1
    assert "--device sim" in (project.folder / "saved/case_double.py").read_text()
    assert project.run("run", "saved/case_double.py", "--device", "sim").status == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("layout", ["strided", "sliced"])
def test_the_layouts_that_are_tried_stay_aligned(layout, dtype):
    tensor = torch.arange(15, dtype=dtype).view(3, 5)
    relaid = INPUT_LAYOUTS[layout](tensor)
    assert relaid.equal(tensor) and relaid.data_ptr() % 16 == 0


@pytest.mark.parametrize(
    ("given", "code"),
    [("torch.cuda.FloatTensor", "device-mismatch"), ("torch.DoubleTensor", "dtype-mismatch")],
)
def test_convolution_says_the_same_of_devices_and_dtypes(given, code):
    error = RuntimeError(f"Input type ({given}) and weight type (torch.FloatTensor) should be the same")
    assert torch_messages.code_of(error) == code


def test_tf32_is_switched_off_in_triton_too(monkeypatch):
    monkeypatch.setenv("TRITON_F32_DEFAULT", "tf32")
    with without_tf32():
        assert os.environ["TRITON_F32_DEFAULT"] == "ieee"
    assert os.environ["TRITON_F32_DEFAULT"] == "tf32"


def test_the_cpu_twin_keeps_its_addresses_from_the_devices_kernel():
    def launch(x):
        return source.here(), x.data_ptr(), x * 2

    subject = RepeatableCall.of(launch, (leaf(3),), {}, Meter())
    assert without_pointers(subject, ()).evaluate().outputs
    with pytest.raises(Raised):
        without_pointers(subject, {launch(leaf(3))[0]}).evaluate()


def test_check_leaves_the_seed_that_cuda_will_start_with():
    torch.manual_seed(1234)
    pending = torch.cuda._lazy_seed_tracker.get_calls()
    assert check(torch.sin, (leaf(3),)).verdict == "pass"
    assert torch.cuda._lazy_seed_tracker.get_calls() == pending


def test_a_case_runs_after_torchs_test_helpers_have_frozen_the_flags(monkeypatch):
    monkeypatch.setitem(torch.backends.disable_global_flags.__globals__, "__allow_nonbracketed_mutation_flag", False)
    assert torch.backends.flags_frozen()
    assert check(torch.sin, (leaf(3),)).verdict == "pass"
    assert torch.backends.flags_frozen()
