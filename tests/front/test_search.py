"""`run --search` and `--save` through the command: crashes, hangs, saved cases and Triton kernels."""

import sys

import pytest

from tests.support.paths import PROGRAMS

OPS = PROGRAMS / "front" / "scales.py"

KERNEL = PROGRAMS / "front" / "doubling_kernel.py"


@pytest.fixture(scope="module")
def run(shared_project):
    shared_project.copy(OPS, "src/scales.py")
    words = ("--search", "--save", "found", "--jobs", "2", "--format", "json")
    return shared_project.run("run", "src/scales.py", *words)


def needs(case):
    return [(f["code"], f["evidence"].get("needs")) for f in case["findings"] if f["severity"] == "error"]


def test_a_find_says_what_it_needs(run):
    assert run.status == 1
    assert needs(run.cases["case_module"]) == [
        ("wrong-gradient", "fails when way is Way.TWICE and axis 0 of batch['x'] is above 32")
    ]
    assert run.cases["case_module"]["findings"][0]["evidence"]["variant"] == [
        "way is Way.TWICE",
        "axis 0 of batch['x'] is 33",
    ]


def test_a_crash_is_reported_as_its_variant_and_the_rest_go_on(run):
    assert sorted(needs(run.cases["case_crash_then_fault"])) == [
        ("crash", "fails when axis 0 of x is 1"),
        ("wrong-gradient", "fails when axis 0 of x is above 32"),
    ]


def test_what_is_saved_fails_by_itself_in_another_checkout(run, shared_project, tmp_path):
    texts = [path.read_text() for path in (shared_project.folder / "found").glob("*.py")]
    assert len(texts) == 4 and not any(str(shared_project.folder) in text for text in texts)
    again = shared_project.run("run", "../found", "--seed", "5", "--format", "json", cwd=shared_project.folder / "src")
    codes = sorted(case["findings"][0]["code"] for case in again.report["cases"])
    assert codes == ["crash", "wrong-gradient", "wrong-gradient", "wrong-gradient"]


@pytest.mark.thorough
def test_a_hang_of_a_bare_callable_is_reported_as_its_variant(project):
    project.copy(OPS, "scales.py")
    words = ("--input", "4", "--search", "--search-budget", "8", "--timeout", "4", "--save", ".", "--format", "json")
    (case,) = project.run("run", "scales.py::hanging", *words).report["cases"]
    assert needs(case) == [("timeout", "fails when waits is True")]
    assert any("valid variants" in note for note in case["notes"])
    assert "kwargs = {'waits': True}" in (project.folder / "case_hanging_variant.py").read_text()


@pytest.mark.thorough
def test_the_configuration_turns_it_on_under_pytest(project):
    project.write("pyproject.toml", "[tool.gradcheck-cli]\nsearch = true\nsearch-budget = 190\n")
    project.copy(OPS, "scale_cases.py")
    done = project.run("--gradcheck", "-q", "-k", "case_module", command=(sys.executable, "-m", "pytest"))
    assert done.status == 1 and "above 32" in " ".join(done.stdout.split())


@pytest.mark.thorough
def test_a_kernels_last_block_and_a_tensor_left_behind_are_reached_on_the_simulated_device(project):
    pytest.importorskip("triton")
    project.copy(KERNEL, "kernel.py")
    cases = project.run("run", "kernel.py", "--device", "sim", "--search", "--format", "json").cases
    assert needs(cases["case_faulty"]) == [("out-of-bounds", "fails when axis 0 of x is not a multiple of 16")]
    assert (cases["case_mended"]["verdict"], cases["case_mended"]["findings"]) == ("pass", [])
    assert needs(cases["case_option"]) == [("device-mismatch", "fails when shifted is True")]


def test_a_crash_fails_on_an_empty_batch_and_only_warns_on_another_empty_axis(project):
    project.copy(PROGRAMS / "front" / "crashes_when_empty.py", "empty_cases.py")
    found = project.run("run", "empty_cases.py", "--search", "--format", "json").cases
    severities = {name: [(f["code"], f["severity"]) for f in case["findings"]] for name, case in found.items()}
    assert severities == {"case_rows": [("crash", "error")], "case_columns": [("crash", "warning")]}
