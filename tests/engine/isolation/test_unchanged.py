"""A program that is watched computes the same bits, keeps its files, and outlives a check that crashes."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch

import gradcheck_cli
from gradcheck_cli._engine.isolation import link
from tests.support.gallery import assert_clean, assert_found, leaf, op
from tests.support.paths import PROGRAMS

FOLDER = PROGRAMS / "isolation"
PYTHON = (sys.executable,)


def bits(finished):
    return [line for line in (finished.stdout + finished.stderr).splitlines() if line.startswith("bits")]


@pytest.fixture(scope="module")
def plain_bits(shared_project):
    return bits(shared_project.run(str(FOLDER / "hidden_state.py"), "cpu", command=PYTHON))


@pytest.mark.parametrize(("device", "asked"), [("cpu", "cpu"), ("sim", "cuda")])
def test_twelve_kinds_of_state_and_a_thread(project, plain_bits, device, asked):
    finished = project.run("diagnose", "--device", device, "--format", "json", str(FOLDER / "hidden_state.py"), asked)
    (case,) = finished.cases.values()
    assert len(plain_bits) == 2 and bits(finished) == plain_bits
    assert (case["verdict"], case["findings"]) == ("pass", []), case["reason"]


def test_a_segfault_on_a_probe_ends_neither_a_script_nor_a_test_session(project):
    project.copy(FOLDER / "fragile.py", "test_fragile.py")
    script = project.run("diagnose", "test_fragile.py")
    session = project.run("-m", "pytest", "-s", "--gradcheck-calls", command=PYTHON)
    assert (script.status, session.status) == (3, 1) and "1 passed" in session.stdout
    assert all("reached the end" in one.stdout and "crashed" in one.stdout for one in (script, session))


def test_a_hang_on_a_probe_is_given_up_on(monkeypatch):
    monkeypatch.setattr(link, "HANG_SECONDS", 1.0)
    monkeypatch.setattr(link, "HANG_FACTOR", 0)
    x = leaf(4)
    given = x.detach().clone()
    patient = op(lambda x: 2 * x if x.float().equal(given) else time.sleep(600), lambda grad, x: 2 * grad)
    with gradcheck_cli.watch() as watched:
        patient(x).sum().backward()
    assert watched.result.verdict == "inconclusive" and "did not return" in watched.result.reason


@pytest.mark.parametrize("bug", [True, False], ids=["faulty", "mended"])
def test_a_function_with_a_counter_is_still_judged(bug):
    class Scale(torch.autograd.Function):
        _calls = 0

        @staticmethod
        def forward(ctx, x):
            Scale._calls += 1
            ctx.factor = Scale._calls
            return x * ctx.factor

        @staticmethod
        def backward(ctx, grad):
            return grad * (ctx.factor + bug)

    with gradcheck_cli.watch() as watched:
        Scale.apply(leaf(4)).sum().backward()
    assert Scale._calls == 1
    assert [finding.code for finding in watched.result.findings] == (["wrong-gradient"] if bug else [])


def test_state_that_cannot_be_put_back_is_a_doubt_and_a_fresh_generator_a_fault():
    factors = (1.0 + n for n in range(1000))
    results = []
    for draw in (lambda: next(factors), lambda: float(np.random.default_rng().uniform(1, 2))):
        with gradcheck_cli.watch() as watched:
            op(lambda x, draw=draw: x * draw(), lambda grad, x: grad)(leaf(4)).sum().backward()
        results.append(watched.result)
    assert next(factors) == 2.0 and results[0].verdict == "inconclusive"
    assert_found(results[1], "nondeterministic", None)


def test_checks_in_two_threads_are_seen_by_no_third():
    sine, inputs, results, seen = op(torch.sin, lambda grad, x: grad * x.cos()), leaf(4), [], set()
    state = torch.get_rng_state()
    threads = [threading.Thread(target=lambda: results.append(gradcheck_cli.check(sine, inputs))) for _ in range(2)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        seen.add((torch.get_default_dtype(), inputs.dtype, torch.get_rng_state().equal(state)))
        time.sleep(0.001)
    assert seen == {(torch.float32, torch.float32, True)} and len(results) == 2
    for result in results:
        assert_clean(result)


def test_an_earlier_alias_of_apply_is_seen_beside_a_thread():
    faint, results = op(lambda x: 2 * x, lambda grad, x: 3 * grad, "Faint"), []
    thread = threading.Thread(
        target=lambda: results.append(gradcheck_cli.check(lambda x: x + 1e-7 * faint(x), leaf(4)))
    )
    thread.start()
    thread.join()
    assert [finding.names[0] for finding in results[0].findings] == ["Faint"]


@pytest.mark.parametrize("way", ["faulty", "sound"])
@pytest.mark.thorough
def test_the_helper_judges_ordinary_code_and_imports_none_of_it(project, way):
    project.copy(FOLDER / "ordinary_code.py", "train.py")
    project.write(
        "settings.py", "import threading\nopen('imports', 'a').write('.')\nfactor, local = 1, threading.local()\n"
    )
    (case,) = project.run("diagnose", "--device", "sim", "--format", "json", "train.py", way).cases.values()
    judged = [check["status"] for check in case["checks"] if check["name"] in ("Once", "Importing", "Environment")]
    assert judged == ["pass" if way == "sound" else "fail"] * 3 and (project.folder / "imports").read_text() == "."
    assert all(finding["locations"][0]["file"] == "train.py" for finding in case["findings"])


def test_open_files_and_a_thread_pool_are_left_as_they_were(tmp_path):
    (tmp_path / "data").write_bytes(bytes(10_000))
    with (
        open(tmp_path / "data", "rb", buffering=0) as data,
        open(tmp_path / "log", "wb", buffering=0) as log,
        ThreadPoolExecutor(1) as pool,
    ):
        busy = op(lambda x: log.write(data.read(1)) * pool.submit(float, 2).result() * x, lambda grad, x: 2 * grad)
        with gradcheck_cli.watch() as watched:
            busy(leaf(4)).sum().backward()
        assert (data.tell(), log.tell(), watched.result.verdict) == (1, 1, "pass")


SAVING = {
    "list": (["list", "train.py"], 2, "gradcheck-cli diagnose train.py"),
    "run": (["run", "train.py"], 2, "gradcheck-cli diagnose train.py"),
    "its Function": (["run", "train.py::Sine", "--input", "3"], 0, "PASS"),
    "a later name": (["run", "train.py::late", "--input", "3"], 2, "before it had defined late"),
    "imported by a case": (["run", "sine_cases.py"], 2, "sine_cases.py imports it"),
    "steps": (["diagnose", "--steps", "3", "train.py"], 0, "3 steps watched"),
    "a NaN": (["diagnose", "train.py", "nan"], 1, "non-finite"),
}


@pytest.mark.parametrize("way", SAVING)
def test_a_script_that_is_stopped_saves_nothing_and_leaves_no_process(project, way):
    words, status, text = SAVING[way]
    project.copy(FOLDER / "saving.py", "train.py")
    project.write("sine_cases.py", "from train import Sine\n")
    best = project.write("best.pt", b"the real one")
    finished = project.run(*words)
    assert finished.status == status and text in " ".join((finished.stdout + finished.stderr).split()), finished
    assert best.read_bytes() == b"the real one"
    assert [process for process in psutil.process_iter(["cwd"]) if process.info["cwd"] == str(project.folder)] == []
    if way == "steps":
        assert (project.folder / "log.txt").read_text().split() == ["0", "1", "2"]
