"""Code that dies, hangs or disturbs its process costs its own case and no other."""

import json
import os
import signal
import sys
import time

import psutil
import pytest

from tests.support.paths import PROGRAMS

# The code that each case of hazards.py must draw at a marked line.
HAZARDS = {
    "segfault": "crash",
    "abort": "crash",
    "exit": "crash",
    "terminate": "crash",
    "keyboard": "crash",
    "hang": "timeout",
    "memory": "out-of-memory",
    "prompt": "forward-error",
}
SUDDEN = ("killed", "host")  # deaths that leave Python no time to tell the line
# `case_leaves_NAME` changes its process, and `case_after_NAME` asserts that the change is gone.
LEFTOVERS = (
    "dtype",
    "folder",
    "variable",
    "anomaly",
    "precision",
    "patch",
    "borrowed",
    "hook",
    "mode",
    "thread",
    "saved",
    "limit",
    "stdout",
)


@pytest.fixture(scope="module")
def hazards(shared_project):
    shared_project.copy(PROGRAMS / "front" / "hazards.py")
    shared_project.write("dies.py", "import os\nos.abort()\n")
    limits = ("--timeout", "6", "--max-memory", "1")
    return shared_project.run("run", "dies.py", "hazards.py", "--format", "json", *limits)


@pytest.mark.parametrize("name", HAZARDS)
def test_a_hazard_fails_its_case_at_its_line(hazards, name):
    case = hazards.cases[f"case_{name}"]
    (finding,) = case["findings"]
    assert (case["verdict"], finding["code"]) == ("fail", HAZARDS[name])
    assert finding["locations"][0]["source"].endswith("# <-"), finding


@pytest.mark.parametrize("name", SUDDEN)
def test_a_killed_worker_points_at_the_case(hazards, name):
    (finding,) = hazards.cases[f"case_{name}"]["findings"]
    assert (finding["code"], finding["locations"][0]["source"]) == ("crash", f"def case_{name}():")


def test_no_result_is_lost(hazards):
    assert (hazards.status, hazards.stderr) == (1, "")
    assert len(hazards.cases) == 1 + len(HAZARDS) + len(SUDDEN) + 2 + 2 * len(LEFTOVERS)


def test_a_crash_during_import_fails_the_file(hazards):
    case = hazards.cases["dies.py"]
    assert (case["name"], case["findings"][0]["code"], case["findings"][0]["locations"][0]["line"]) == (
        None,
        "crash",
        2,
    )


def test_prints_are_shown_with_a_failure_only(hazards):
    assert hazards.cases["case_abort"]["output"] == "last words\n"
    assert (hazards.cases["case_noisy"]["verdict"], hazards.cases["case_noisy"]["output"]) == ("pass", "")


@pytest.mark.parametrize("name", LEFTOVERS)
def test_the_next_case_sees_a_clean_process(hazards, name):
    assert (hazards.cases[f"case_after_{name}"]["verdict"], hazards.cases[f"case_after_{name}"]["findings"]) == (
        "pass",
        [],
    )


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process adopt daemons")
def test_what_a_case_started_ends_with_its_worker(hazards, shared_project):
    assert eventually(lambda: is_gone(int((shared_project.folder / "daemon").read_text())))


def stop_midway(project, number, *words):
    """Signal the command once the user's code has written the file `waiting`."""
    process = project.start(*words)
    assert eventually(lambda: (project.folder / "waiting").exists() or process.poll() is not None)
    assert process.poll() is None, project.finish(process)
    family = psutil.Process(process.pid).children(recursive=True)
    os.kill(process.pid, number)
    finished = project.finish(process)
    assert len(family) >= 3 and eventually(lambda: all(is_gone(member.pid) for member in family))
    return finished


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_leaves_no_process_and_reports_what_it_can(project, number):
    project.copy(PROGRAMS / "front" / "waits.py", "slow.py")
    finished = stop_midway(project, number, "run", "slow.py", "--output", "r.json")
    if number == signal.SIGKILL:
        assert not (project.folder / "r.json").exists()
        return
    report = json.loads((project.folder / "r.json").read_text())
    assert (finished.status, report["incomplete"], finished.stderr) == (128 + number, True, "")
    assert [case["verdict"] for case in report["cases"]] == ["pass", "inconclusive"]
    assert "incomplete" in finished.stdout


def test_an_interrupted_script_unwinds_and_is_reported(project):
    project.copy(PROGRAMS / "front" / "waits.py", "train.py")
    finished = stop_midway(project, signal.SIGINT, "diagnose", "--format", "json", "train.py")
    assert (finished.status, finished.report["incomplete"]) == (130, True)
    assert finished.cases["train.py"]["verdict"] == "inconclusive" and "checkpoint saved" in finished.stderr


@pytest.mark.thorough
def test_a_script_that_runs_ops_for_ever_times_out(project):
    project.copy(PROGRAMS / "front" / "never_steps.py", "train.py")
    finished = project.run("diagnose", "--format", "json", "--timeout", "1", "train.py")
    assert [finding["code"] for finding in finished.cases["train.py"]["findings"]] == ["timeout"]
