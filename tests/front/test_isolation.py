"""Code that dies, hangs or disturbs its process costs its own case and no other."""

import json
import os
import signal
import sys
import time

import psutil
import pytest

PRELUDE = """\
import ctypes, os, pathlib, resource, signal, subprocess, sys, threading, time
import torch

def point():
    return (torch.randn(3, requires_grad=True),)
"""
# The statement that a case's function runs, and the code that it must draw at that line.
HAZARDS = {
    "segfault": ("ctypes.string_at(0)", "crash"),
    "abort": ("print('last words'); os.abort()", "crash"),
    "exit": ("os._exit(0)", "crash"),
    "terminate": ("os.kill(os.getpid(), signal.SIGTERM); time.sleep(60)", "crash"),
    "keyboard": ("raise KeyboardInterrupt", "crash"),
    "hang": ("time.sleep(600)", "timeout"),
    "memory": ("kept = [torch.ones(10_000_000) for _ in range(100)]; time.sleep(2)", "out-of-memory"),
    "prompt": ("input('continue? ')", "forward-error"),
}
# Deaths that leave Python no time to tell the line.
SUDDEN = {"killed": "os.kill(os.getpid(), signal.SIGKILL)", "host": "os.kill(os.getppid(), 9); time.sleep(60)"}
# What a case leaves behind, and what the next one asserts.
LEFTOVERS = {
    "dtype": ("torch.set_default_dtype(torch.float64)", "torch.get_default_dtype() == torch.float32"),
    "folder": ("os.chdir(os.sep)", "os.path.exists('hazards.py')"),
    "variable": ("os.environ['LEFT'] = '1'", "'LEFT' not in os.environ"),
    "anomaly": ("torch.set_anomaly_enabled(True)", "not torch.is_anomaly_enabled()"),
    "precision": ("torch.set_float32_matmul_precision('high')", "torch.get_float32_matmul_precision() == 'highest'"),
    "patch": ("torch.cosh = torch.sinh", "torch.cosh is not torch.sinh"),
    "borrowed": ("torch.sinh = os.path.basename", "torch.sinh is not os.path.basename"),
    "hook": ("torch.nn.modules.module.register_module_forward_hook(lambda *_: 7)", "torch.nn.Identity()(1) == 1"),
    "mode": ("torch.set_default_device('meta')", "torch.ones(1).device.type == 'cpu'"),
    "thread": (
        "threading.Timer(600, print).start()",
        "not any(type(t) is threading.Timer for t in threading.enumerate())",
    ),
    "saved": (
        "torch.autograd.graph.saved_tensors_hooks(torch.zeros_like, torch.clone).__enter__()",
        "torch.ones(1, requires_grad=True).sin().grad_fn._saved_self == 1",
    ),
    "limit": ("resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))", "pathlib.Path('hazards.py').read_text()"),
    "stdout": ("sys.stdout.close()", "print('still open') is None"),
}


def in_forward(name, statement):
    return (
        f"\ndef case_{name}():\n    def fn(x):\n        {statement}\n        return x.sin()\n    return fn, point()\n"
    )


def in_setup(name, statement):
    return f"\ndef case_{name}():\n    {statement}\n    return torch.sin, point()\n"


@pytest.fixture(scope="module")
def hazards(shared_project):
    parts = [in_forward(name, statement) for name, (statement, _) in HAZARDS.items()]
    parts += [in_forward(name, statement) for name, statement in SUDDEN.items()]
    parts.append(in_forward("noisy", """print('{"kind": "ended"}' * 5000); os.write(1, b'\\xff')"""))
    parts.append(in_setup("daemon", "os.system('setsid sleep 600 & echo $! > daemon')"))
    for name, (change, expectation) in LEFTOVERS.items():
        parts += [in_setup(f"leaves_{name}", change), in_setup(f"after_{name}", f"assert {expectation}")]
    shared_project.write("hazards.py", PRELUDE + "".join(parts))
    shared_project.write("dies.py", "import os\nos.abort()\n")
    limits = ("--timeout", "6", "--max-memory", "1")
    return shared_project.run("run", "dies.py", "hazards.py", "--format", "json", *limits)


@pytest.mark.parametrize("name", HAZARDS)
def test_a_hazard_fails_its_case_at_its_line(hazards, name):
    statement, code = HAZARDS[name]
    case = hazards.cases[f"case_{name}"]
    (finding,) = case["findings"]
    assert (case["verdict"], finding["code"], finding["locations"][0]["source"].strip()) == ("fail", code, statement)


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


WAIT = "subprocess.Popen(['sleep', '600']); pathlib.Path('waiting').touch(); time.sleep(600)"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_leaves_no_process_and_reports_what_it_can(project, number):
    project.write("slow.py", PRELUDE + in_setup("first", "pass") + in_forward("slow", WAIT) + in_setup("last", "pass"))
    finished = stop_midway(project, number, "run", "slow.py", "--output", "r.json")
    if number == signal.SIGKILL:
        assert not (project.folder / "r.json").exists()
        return
    report = json.loads((project.folder / "r.json").read_text())
    assert (finished.status, report["incomplete"], finished.stderr) == (128 + number, True, "")
    assert [case["verdict"] for case in report["cases"]] == ["pass", "inconclusive"]
    assert "incomplete" in finished.stdout


def test_an_interrupted_script_unwinds_and_is_reported(project):
    project.write("train.py", f"{PRELUDE}\ntry:\n    {WAIT}\nfinally:\n    print('checkpoint saved')\n")
    finished = stop_midway(project, signal.SIGINT, "diagnose", "--format", "json", "train.py")
    assert (finished.status, finished.report["incomplete"]) == (130, True)
    assert finished.cases["train.py"]["verdict"] == "inconclusive" and "checkpoint saved" in finished.stderr


def test_a_script_that_runs_ops_for_ever_times_out(project):
    project.write("train.py", f"{PRELUDE}\nwhile True: point()[0].sin(); time.sleep(0.01)\n")
    finished = project.run("diagnose", "--format", "json", "--timeout", "1", "train.py")
    assert [finding["code"] for finding in finished.cases["train.py"]["findings"]] == ["timeout"]
