"""Triton kernels on the simulated device, which must be set up before its process's first backward."""

import json
import sys

import pytest

from tests.support.devices import needs_triton
from tests.support.paths import PROGRAMS

pytestmark = needs_triton

CASES = PROGRAMS / "devices" / "triton_faults.py"
LINES = CASES.read_text().splitlines()
# The code of each, and some of its words.
FAULTS = {
    "load_before_the_start": ("out-of-bounds", "program 0 of square_kernel loads x_ptr - 1"),
    "store_past_the_end": ("out-of-bounds", "program 1 of square_kernel stores dx_ptr + 12"),
    "store_far_away": ("out-of-bounds", "far from all of its arguments"),
    "lanes_collide": ("data-race", "two lanes of program 0"),
    "lost_update": ("data-race", "program 0 of gain_kernel stores dw_ptr[0], and program 1 loads it"),
    "race_after_a_counter": ("data-race", "dw_ptr[0]"),
    "first_program_zeroes": ("data-race", "program 1 atomically updates it"),
    "tail_never_stored": ("uninitialised-read", "leaves 4 elements unwritten, from dx_ptr[8] on"),
    "adds_to_empty": ("uninitialised-read", "dw_ptr[0], which nothing has written"),
    "masked_lanes_summed": ("uninitialised-read", "loads x_ptr with a mask and no other="),
    "overflow": ("non-finite", "stores dx_ptr[8], which becomes"),
    "narrowed": ("precision-loss", "rounds values to float16"),
    "wrong_factor": ("wrong-gradient", "1.01 times"),
    "wrong_partial_sum": ("wrong-gradient", "this stores the gradient at x["),
    "tail_left_zero": ("wrong-gradient", "nothing stored the gradient at x["),
    "first_of_two_gradients": ("layout-dependent", "this stores the gradient at x["),
    "first_of_two_outputs": ("layout-dependent", "this stores output[0]["),
    "no_reset": ("nondeterministic", "reset_to_zero"),
    "one_config_wrong": ("wrong-gradient", "if autotune picks BLOCK=8"),
    "one_config_strays": ("out-of-bounds", "if autotune picks BLOCK=8"),
    "odd_block": ("kernel-compile", "power of 2"),
    "loop_changes_type": ("kernel-compile", "Loop-carried variable dx"),
    "plain_global": ("kernel-compile", "PLAIN_GLOBAL"),
    "grid_too_tall": ("kernel-compile", "(1, 70000)"),
    "too_much_shared_memory": ("kernel-compile", "bytes of shared memory"),
    "pointer_to_the_cpu": ("device-mismatch", "cpu tensor"),
}
WARNINGS = {"masked_lanes_summed", "narrowed"}


def is_marked(location, name):
    return name in LINES[location["line"] - 1].partition("# <- ")[2].split()


def python(project, *words):
    finished = project.run(*words, command=(sys.executable,))
    assert "Exception ignored" not in finished.stderr
    return finished


@pytest.fixture(scope="module")
def cases(shared_project):
    return shared_project.run("run", str(CASES), "--device", "sim", "--format", "json").cases


def test_each_fault_is_named_at_its_line(cases):
    for name, (code, words) in FAULTS.items():
        case = cases[f"case_{name}"]
        assert (name, [finding["code"] for finding in case["findings"]]) == (name, [code])
        (finding,) = case["findings"]
        assert is_marked(finding["locations"][0], name), finding
        assert words in json.dumps(finding)
        assert case["verdict"] == ("pass" if name in WARNINGS else "fail")


def test_the_mended_twins_pass(cases):
    fine = {name: (case["verdict"], case["findings"]) for name, case in cases.items() if "_fine_" in name}
    assert len(fine) >= 10 and fine == dict.fromkeys(fine, ("pass", []))


def test_a_race_gives_the_argument_the_element_and_the_programs(cases):
    assert cases["case_lost_update"]["findings"][0]["evidence"] == {
        "kernel": "gain_kernel",
        "argument": "dw_ptr",
        "element": "dw_ptr[0]",
        "program": [1],
        "other program": [0],
    }


def test_what_cannot_be_simulated_is_inconclusive(cases):
    for name, words in {"assembly": "inline assembly", "waits_for_ever": "while loop does not end"}.items():
        assert cases[f"case_{name}"]["verdict"] == "inconclusive" and words in cases[f"case_{name}"]["reason"]


def test_the_checks_are_listed_only_where_they_apply(cases):
    plain, tuned = ({check["name"] for check in cases[f"case_fine_{name}"]["checks"]} for name in ("square", "configs"))
    assert "kernels" in plain and tuned - plain == {"autotune"}


def test_the_language_agrees_with_torch(project):
    finished = python(project, str(CASES.with_name("triton_language.py")))
    assert finished.status == 0, finished.stderr
    assert len(finished.report) >= 20 and {k: v for k, v in finished.report.items() if v != "ok"} == {}


def test_check_takes_over_a_triton_that_is_already_imported_and_gives_it_back(project):
    finished = python(project, str(CASES.with_name("triton_imported_first.py")))
    assert finished.report == [["pass"], ["fail", "out-of-bounds"], ["pass", "out-of-bounds"], True]


def test_triton_is_imported_only_by_the_users_code(project):
    assert python(project, str(CASES.with_name("triton_never_imported.py"))).stdout.split() == [
        "pass",
        "False",
        "False",
    ]


@pytest.mark.parametrize("faulty", [True, pytest.param(False, marks=pytest.mark.thorough)], ids=["faulty", "mended"])
def test_diagnose_checks_every_launch_and_the_sampled_calls(project, faulty):
    script = (str(CASES.with_name("triton_training.py")), "faulty" if faulty else "mended")
    finished = python(project, "-m", "gradcheck_cli", "diagnose", "--device", "sim", "--format", "json", *script)
    (case,) = finished.report["cases"]
    expected = {"wrong_factor": "wrong-gradient", "store_past_the_end": "out-of-bounds"} if faulty else {}
    assert [finding["code"] for finding in case["findings"]] == list(expected.values())
    assert all(is_marked(f["locations"][0], name) for f, name in zip(case["findings"], expected, strict=True))
    assert {check["name"]: check["status"] for check in case["checks"]}["kernels"] == ("fail" if faulty else "pass")
    assert finished.status == faulty


@pytest.mark.usefixtures("patches")
@pytest.mark.thorough
def test_a_kernel_gets_its_patch(project):
    project.copy(PROGRAMS / "devices" / "triton_patches.py")
    cases = project.run("run", "triton_patches.py", "--device", "sim", "--format", "json").cases
    assert "+    slope = 3 * tl.load" in cases["case_constant"]["findings"][0]["evidence"]["patch"]
    assert "+    tl.atomic_add(dx_ptr + at, " in cases["case_store"]["findings"][0]["evidence"]["patch"]
    assert "(len(dy) + 8 - 1) // 8" in cases["case_grid"]["findings"][0]["evidence"]["patch"]
