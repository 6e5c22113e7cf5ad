"""Other devices, through the command: the simulated one must be set up before its process's first backward."""

import pytest
import torch

from gradcheck_cli._engine import devices
from gradcheck_cli._engine.devices.cuda import without_tf32
from gradcheck_cli._model.settings import UsageError
from tests.support.devices import DEVICES
from tests.support.paths import PROGRAMS
from tests.support.reports import statuses

CASES = PROGRAMS / "devices" / "device_cases.py"
LINES = CASES.read_text().splitlines()
FAULTS = {
    "made_without_a_device": "device-mismatch",
    "global_constant": "device-mismatch",
    "attribute_that_is_no_buffer": "device-mismatch",
    "layers_in_a_plain_list": "device-mismatch",
    "gradient_on_the_cpu": "device-mismatch",
    "numpy_without_cpu": "device-mismatch",
    "bad_index": "index-range",
    "other_branch": "device-divergence",
    "op_for_the_cpu_alone": "forward-error",
}


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="module")
def cases(device, shared_project):
    return shared_project.run("run", str(CASES), "--device", device, "--format", "json").cases


def test_each_fault_is_named_at_its_line(cases):
    for name, code in FAULTS.items():
        (finding,) = cases[f"case_{name}"]["findings"]
        assert (name, finding["code"]) == (name, code)
        assert LINES[finding["locations"][0]["line"] - 1].endswith(f"# <- {name}"), finding


def test_legitimate_differences_pass(cases):
    fine = {name: (case["verdict"], case["findings"]) for name, case in cases.items() if "_fine_" in name}
    assert len(fine) == 11 and fine == dict.fromkeys(fine, ("pass", []))


def test_the_comparison_is_tabulated_or_skipped(cases):
    assert [(row["role"], row["name"]) for row in cases["case_fine_closure"]["comparisons"]] == [
        ("output", "output"),
        ("gradient", "x"),
        ("gradient", "model.weight"),
        ("gradient", "model.bias"),
    ]
    assert statuses(cases["case_fine_random_stream"])["device"] == "skipped"
    assert statuses(cases["case_fine_device_only"])["device"] == "skipped"
    assert statuses(cases["case_fine_device_only"])["gradient"] == "pass"


def test_the_report_says_what_the_device_was(cases, device):
    words = {"sim": "no CUDA kernel ran", "cuda": "TF32 was switched off"}[device]
    assert any(words in note for note in cases["case_fine_closure"]["notes"])
    assert cases["case_needs_the_runtime"]["verdict"] == {"sim": "inconclusive", "cuda": "pass"}[device]


@pytest.mark.thorough
def test_the_bundled_ops(device, project):
    assert project.run("run", "all", "--device", device).status == 0


def test_a_bundled_op_and_its_placement_fault(device, project):
    assert project.run("run", "mask-pair", "--device", device).status == 0
    finished = project.run("run", "mask-pair-faults", "-k", "accumulator", "--device", device, "--format", "json")
    assert [finding["code"] for case in finished.cases.values() for finding in case["findings"]] == ["device-mismatch"]


def test_a_script_finds_its_stray_tensor(device, project):
    project.copy(PROGRAMS / "devices" / "stray_tensor.py", "train.py")
    (case,) = project.run("diagnose", "--device", device, "--format", "json", "train.py").cases.values()
    (finding,) = case["findings"]
    assert (finding["code"], finding["evidence"]["step"]) == ("device-mismatch", 3)
    assert finding["locations"][0]["source"].endswith("# <-")


@pytest.mark.parametrize(
    ("built", "available", "words"),
    [(False, False, "CPU-only"), (True, False, "no NVIDIA driver"), (True, True, "0 to 1")],
)
def test_a_missing_device_gives_the_reason_and_points_at_sim(monkeypatch, built, available, words):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: built)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: available)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(UsageError, match=f"{words}.*--device sim"):
        devices.resolve("cuda:2")


def test_tf32_is_switched_off_and_restored():
    def flags():
        return torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32

    before = flags()
    with without_tf32():
        torch.set_float32_matmul_precision("high")
        torch.backends.cudnn.allow_tf32 = True
        with without_tf32():
            assert flags() == ("highest", False)
        assert flags() == ("high", True)
    assert flags() == before
