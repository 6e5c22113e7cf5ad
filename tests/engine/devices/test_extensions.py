"""C++ and CUDA extensions, through the command. Their builds stay in the user's cache, as in ordinary use."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.devices import needs_compiler
from tests.support.paths import PROGRAMS

pytestmark = needs_compiler

NATIVE = PROGRAMS / "native"
BUILD = ("--build", str(NATIVE / "setup.py"), "--device", "sim", "--format", "json")
ERRORS = {
    "out-of-bounds": "no_guard wild_index dynamic_shared block_scan long_copy freed short_array own_thread",
    "data-race": "no_atomic tree barrier_in_a_condition zeroed_in_the_kernel absent_lanes compare_and_swap lock "
    "block_reduce openmp mutex shared_scratch last_block",
    "uninitialised-read": "unwritten_shared last_row_left_out not_cleared",
    "wrong-gradient": "shuffles groups warp_classes carried_over",
    "backward-error": "pairs asserting dividing",
    "device-mismatch": "host_pointer read_on_the_host",
    "dtype-mismatch": "wrong_type",
    "kernel-compile": "over_its_bounds much_shared_memory empty_grid",
}
WARNINGS = {"uninitialised-read": "undefined_lanes", "data-race": "lockstep"}


def marks(finding):
    """The name after `<-` on each line of a finding."""
    return [place["source"].splitlines()[0].partition("<- ")[2] for place in finding["locations"]]


def test_each_fault_is_named_at_its_line_and_its_twin_passes(project):
    before = set(NATIVE.iterdir())
    cases = project.run("run", str(NATIVE / "sum_cases.py"), *BUILD).cases
    assert set(NATIVE.iterdir()) == before
    for severity, table in (("error", ERRORS), ("warning", WARNINGS)):
        for code, name in ((code, name) for code, names in table.items() for name in names.split()):
            first = cases.pop(f"case_{name}")["findings"][0]
            assert (first["severity"], first["code"], marks(first)[0]) == (severity, code, name)
    assert "checked" in marks(cases.pop("case_checked")["findings"][0])
    (race,) = cases.pop("case_operator")["findings"]
    assert marks(race)[0] == "no_atomic" and "thread 0 of block 0 of no_atomic stores out[0]" in race["message"]
    assembly = cases.pop("case_assembly")
    assert assembly["verdict"] == "inconclusive" and "uses inline PTX" in assembly["checks"][0]["reason"]
    assert len(cases) == 45
    assert {name: (case["verdict"], case["findings"]) for name, case in cases.items()} == dict.fromkeys(
        cases, ("pass", [])
    )


@pytest.mark.parametrize(
    ("words", "codes"),
    [
        (("shuffles", "bug"), ["wrong-gradient"]),
        pytest.param(("tree", "bug"), ["data-race"], marks=pytest.mark.thorough),
        pytest.param(("tree",), [], marks=pytest.mark.thorough),
    ],
)
def test_diagnose_checks_the_launches_and_the_function(project, words, codes):
    (case,) = project.run("diagnose", *BUILD, str(NATIVE / "train.py"), *words).cases.values()
    assert [(one["code"], marks(one)[0]) for one in case["findings"]] == [(code, words[0]) for code in codes]
    assert case["verdict"] == ("fail" if codes else "pass")


@pytest.mark.thorough
@pytest.mark.parametrize(("changed", "status"), [("shuffles", 0), ("shuffles bug", 1)])
def test_two_kernels_are_compared(project, changed, status):
    project.copy(NATIVE / "train.py")
    assert project.run("compare", *BUILD, "train.py tree", f"train.py {changed}").status == status


@pytest.mark.thorough
def test_the_search_tries_sizes_past_the_block(project):
    target = f"{NATIVE / 'sum_cases.py'}::case_sound_in_one_block"
    (case,) = project.run("run", target, "--search", *BUILD).cases.values()
    assert [one["code"] for one in case["findings"] if one["severity"] == "error"] == ["wrong-gradient"]


@pytest.mark.parametrize(
    ("example", "device", "faults"),
    [
        (
            "psroi-cuda",
            "sim",
            {
                "without_atomics": "data-race",
                "unclipped": "out-of-bounds",
                "not_zeroed": "uninitialised-read",
                "undivided": "wrong-gradient",
            },
        ),
        (
            "maxpool-cpp",
            "cpu",
            {
                "by_outputs": "data-race",
                "sized_like_the_indices": "out-of-bounds",
                "with_float_indices": "out-of-bounds",
            },
        ),
    ],
)
@pytest.mark.thorough
def test_the_bundled_examples(project, example, device, faults):
    cases = project.run("run", example, f"{example}-faults", "--device", device, "--format", "json").cases
    for name, code in faults.items():
        finding = cases.pop(f"case_{name}")["findings"][0]
        assert finding["code"] == code and name in marks(finding)
    assert [(case["verdict"], case["findings"]) for case in cases.values()] == [("pass", [])] * 2


@pytest.mark.thorough
def test_an_edit_that_only_chooses_another_kernel_is_no_patch(project, patches):
    cases = project.run("run", "psroi-cuda-faults", "-k", "undivided", "--device", "sim", "--format", "json").cases
    (finding,) = cases["case_undivided"]["findings"]
    assert marks(finding)[0] == "undivided" and "patch" not in finding["evidence"]


@pytest.mark.thorough
def test_inline_sources_are_charged_to_the_python_file(project):
    cases = project.run("run", str(NATIVE / "inline_cases.py"), "--device", "sim", "--format", "json").cases
    (finding,) = cases.pop("case_wrong")["findings"]
    assert (finding["code"], marks(finding)[0]) == ("wrong-gradient", "factor")
    assert [case["verdict"] for case in cases.values()] == ["pass", "pass"]


def loading(project, source, name="kernel.cu"):
    project.write(name, source)
    project.write("load_cases.py", f"from torch.utils.cpp_extension import load\nload('it', [{name!r}])")
    return "run", "load_cases.py", "--format", "json"


@pytest.mark.thorough
def test_a_compile_error_has_the_compilers_message_and_line(project):
    source = b"\xef\xbb\xbf// caf\xe9\r\n__global__ void k(float* x) {\r\n  x[idx] = 0;\r\n}\r\n"
    (case,) = project.run(*loading(project, source, "my kérnel.cu"), "--device", "sim").cases.values()
    (finding,) = case["findings"]
    assert finding["code"] == "load-error" and "'idx' was not declared" in finding["message"]
    assert (finding["locations"][0]["file"], finding["locations"][0]["line"]) == ("my kérnel.cu", 3)


def test_what_cannot_be_built_is_inconclusive(project):
    (case,) = project.run(*loading(project, "#include <mma.h>\n"), "--device", "sim").cases.values()
    assert case["verdict"] == "inconclusive" and "kernel.cu:1" in case["checks"][0]["reason"]
    assert "mma.h" in case["checks"][0]["reason"]


@pytest.mark.thorough
@pytest.mark.parametrize(("device", "words"), [("sim", "install it"), ("cpu", "--device sim")])
def test_with_no_compiler_or_no_device_it_says_what_to_do(project, device, words):
    project.variables |= {"PATH": os.path.dirname(sys.executable), "CXX": "", "CUDA_VISIBLE_DEVICES": ""}
    (case,) = project.run(*loading(project, ""), "--device", device).cases.values()
    assert case["verdict"] == "inconclusive" and words in case["checks"][0]["reason"]


@pytest.mark.parametrize(
    ("words", "error"),
    [(("missing.py",), "missing.py does not exist"), ((".", "--device", "cuda"), "install the package")],
)
def test_a_build_that_cannot_be_is_refused(project, words, error):
    project.write("setup.py", "")
    finished = project.run("run", "psroi", "--build", *words)
    assert finished.status == 2 and error in finished.stderr


@pytest.mark.thorough
def test_a_setup_that_raises_is_named_with_its_line(project):
    project.write("pyproject.toml", '[tool.gradcheck-cli]\nbuild = "setup.py"')
    project.write("setup.py", "import os\nos.environ['NO_SUCH_VARIABLE']")
    finished = project.run("run", "psroi")
    assert finished.status == 2 and "KeyError: 'NO_SUCH_VARIABLE' (line 2)" in finished.stderr


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")
def test_the_kernels_are_valid_cuda(tmp_path):
    command = ["nvcc", "-std=c++17", "-arch=sm_90", "-ptx", NATIVE / "kernels.cu", "-o", tmp_path / "kernels.ptx"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
