"""Other devices, through the command: the simulated one must be set up before its process's first backward."""

import contextlib
import os
import sys
from types import SimpleNamespace

import pytest
import torch

from gradcheck_cli._engine import devices
from gradcheck_cli._engine.compat import torch_private
from gradcheck_cli._engine.devices.cuda import without_tf32
from gradcheck_cli._engine.hooks.distributed import CollectiveCall
from gradcheck_cli._engine.ranks import meeting
from gradcheck_cli._engine.ranks.meeting import SharedGpu
from gradcheck_cli._model.settings import UsageError
from tests.support.devices import DEVICES, needs_triton
from tests.support.paths import PROGRAMS, ROOT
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
    words = {"sim": "nothing ran on a GPU", "cuda": "TF32 was switched off"}[device]
    assert any(words in note for note in cases["case_fine_closure"]["notes"])
    assert cases["case_needs_the_runtime"]["verdict"] == {"sim": "inconclusive", "cuda": "pass"}[device]


@pytest.mark.thorough
def test_the_bundled_ops(device, project):
    assert project.run("run", "all", "--device", device).status == 0


@pytest.mark.thorough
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
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2 * available)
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


def test_backward_runs_on_the_thread_of_the_device_and_is_checked_there(device, project):
    script = str(PROGRAMS / "devices" / "on_the_device_thread.py")
    (case,) = project.run("diagnose", "--device", device, "--format", "json", script).cases.values()
    (finding,) = case["findings"]
    assert (finding["code"], statuses(case)["runs"]) == ("wrong-gradient", "pass")
    assert finding["locations"][0]["source"].endswith("# <-")


@pytest.mark.thorough
def test_two_runs_are_compared_across_devices(device, project):
    project.copy(PROGRAMS / "compare" / "rewrites.py", "train.py")
    finished = project.run("compare", "--device", device, "train.py", "train.py cuda checkpoint")
    assert finished.status == 0, finished.stdout


def test_reports_name_the_device_as_the_code_sees_it(cases):
    assert "sim:0" not in str(cases) and "cuda:0" in str(cases["case_gradient_on_the_cpu"]["findings"])


def test_a_script_is_left_to_start_cuda_itself(monkeypatch):
    def refuse():
        raise AssertionError("CUDA was started")

    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    for name in ("_lazy_init", "is_available"):
        monkeypatch.setattr(torch.cuda, name, refuse)
    backend = devices.backend_of(found := devices.resolve("cuda"))
    with backend.scope(found):
        assert (found.index, backend.environment(found)) == (0, {})


@needs_triton
def test_a_kernel_that_has_run_in_tf32_is_compiled_again_for_a_check(project):
    finished = project.run(str(PROGRAMS / "devices" / "triton_tf32.py"), command=(sys.executable,))
    assert finished.stdout.split() == ["True", "False", "True"], finished.stderr


@pytest.mark.thorough
def test_a_cpu_tensor_is_refused_by_nccl(project):
    project.write(
        "train.py",
        """
        import torch, torch.distributed as dist
        dist.init_process_group("nccl")
        dist.all_reduce(torch.ones(1, device="cuda"))
        dist.all_reduce(torch.ones(1), group=dist.new_group(backend="gloo"))
        dist.all_gather_object([None, None], "an object")
        dist.all_reduce(torch.ones(1))
        """,
    )
    (case,) = project.run("diagnose", "--device", "sim", "--ranks", "2", "--format", "json", "train.py").cases.values()
    assert [(one["code"], one["locations"][0]["line"]) for one in case["findings"]] == [("device-mismatch", 6)]


@pytest.mark.thorough
def test_a_worker_that_is_a_new_program_as_on_macos(project):
    project.write("site/sitecustomize.py", "from gradcheck_cli._worker import host\nhost.FORKS_SAFELY = False\n")
    project.variables["PYTHONPATH"] = os.pathsep.join([str(project.folder / "site"), str(ROOT)])
    project.write(
        "losses.py", "import os\ndef f(x):\n    assert 'GRADCHECK_CLI_WORKER' not in os.environ\n    return x.sin()\n"
    )
    assert project.run("run", "losses.py::f", "--input", "3").status == 0


def test_a_clip_is_not_read_while_a_graph_is_captured(diagnose, monkeypatch):
    class Unreadable(torch.Tensor):
        def __float__(self):
            raise AssertionError("the norm was read")

    def program():
        weight = torch.nn.Parameter(torch.ones(3))
        optimiser = torch.optim.SGD([weight], lr=0.1)
        weight.square().sum().backward()
        with monkeypatch.context() as patch:
            patch.setattr(torch_private, "is_capturing", lambda: True)
            torch.nn.utils.clip_grads_with_norm_([weight], 1.0, weight.grad.norm().as_subclass(Unreadable))
        optimiser.step()

    assert diagnose.call(program).verdict == "pass"


@pytest.mark.parametrize(("name", "is_refused"), [("send", True), ("all_reduce", False)])
def test_ranks_that_share_a_gpu_cannot_send_from_it(name, is_refused):
    call = CollectiveCall(name, (0, 1), [SimpleNamespace(is_cuda=True)], [], None)
    with pytest.raises(SharedGpu) if is_refused else contextlib.nullcontext():
        assert meeting._refuse_to_send_from_a_gpu(call) is None
