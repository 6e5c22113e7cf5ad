"""`pytest --gradcheck-calls` on a project's own tests."""

import json
import sys
import types
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import pytest

from gradcheck_cli import _pytest_plugin
from tests.support.reports import SCHEMA

PYTEST = (sys.executable, "-m", "pytest", "-p", "no:cacheprovider")
LAYERS = """
    import torch

    class Halved(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        def backward(ctx, grad):
            return grad.clone()

    class Doubled(Halved):
        @staticmethod
        def backward(ctx, grad):
            return 2 * grad

    class Unreached(Halved):
        @staticmethod
        def backward(ctx, grad):
            return 3 * grad

    halved = Halved.apply
"""
TESTS = """
    import pytest, torch
    from layers import Doubled, Unreached, halved

    @pytest.mark.parametrize("size", range(1, 5))
    def test_shape(size):
        assert Doubled.apply(halved(torch.ones(size, requires_grad=True))).shape == (size,)

    def test_without_gradients():
        assert Unreached.apply(torch.ones(1)) == 2

    @pytest.mark.xfail(raises=TypeError, strict=True)
    def test_its_own_error():
        Doubled.apply(torch.ones(1, requires_grad=True), "one too many")
"""


@pytest.fixture
def tested(project):
    project.write("layers.py", LAYERS)
    project.write("test_layers.py", TESTS)
    return project


def test_each_function_is_reported_once_from_several_processes_and_fails_the_session(tested):
    pytest.importorskip("xdist")
    outputs = ("--gradcheck-output=calls.json", "--gradcheck-output=calls.xml")
    finished = tested.run("--gradcheck-calls", "-n", "2", *outputs, command=PYTEST)
    assert finished.status == 1 and "5 passed, 1 xfailed" in finished.stdout
    assert finished.stdout.count("error[wrong-gradient]") == 1
    jsonschema.validate(report := json.loads((tested.folder / "calls.json").read_text()), SCHEMA)
    cases = {case["name"]: case for case in report["cases"]}
    verdicts = {name: case["verdict"] for name, case in cases.items()}
    assert verdicts == {"Halved": "fail", "Doubled": "pass", "Unreached": "skipped"}
    (finding,) = cases["Halved"]["findings"]
    assert finding["locations"][0]["line"] == 10 and "test_layers.py::test_shape[" in finding["evidence"]["test"]
    assert 'ignore = ["wrong-gradient:Halved"] under' in finding["hint"] and "--ignore" not in finding["hint"]
    assert "gradcheck fails this run" in finished.stdout
    assert "not passed by gradcheck" in finished.stdout.splitlines()[-1]
    assert len(list(ElementTree.parse(tested.folder / "calls.xml").iter("testcase"))) == 3


def test_a_waiver_in_the_configuration_lets_the_session_pass(tested):
    tested.write("pyproject.toml", '[tool.gradcheck-cli]\nignore = ["wrong-gradient:Halved"]\n')
    finished = tested.run("--gradcheck-calls", command=PYTEST)
    assert finished.status == 0 and "5 passed, 1 xfailed" in finished.stdout
    assert (
        "waived[wrong-gradient]" in finished.stdout
        and "no test reached it eagerly with gradients on" in finished.stdout
    )


def test_a_strict_session_fails_if_no_gradient_was_checked(tested):
    tested.write("pyproject.toml", "[tool.gradcheck-cli]\nstrict = true\n")
    finished = tested.run("--gradcheck-calls", "-k", "without_gradients", command=PYTEST)
    assert finished.status == 1 and "1 passed" in finished.stdout and "No gradient was checked" in finished.stdout


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--gradcheck-seconds=3"], "needs --gradcheck-calls"),
        (["--gradcheck-calls", "--gradcheck-seconds=0"], "--gradcheck-seconds"),
        (["--gradcheck-calls", "--gradcheck-output=calls.pdf"], "calls.pdf"),
    ],
)
def test_bad_options_are_refused_before_any_test_runs(project, monkeypatch, capsys, words, cause):
    monkeypatch.chdir(project.folder)
    assert pytest.main(["-p", "no:cacheprovider", *words]) == pytest.ExitCode.USAGE_ERROR
    assert cause in capsys.readouterr().err


def test_an_old_pytest_is_refused_only_with_one_of_our_flags():
    old = types.SimpleNamespace(__version__="6.2.5", UsageError=pytest.UsageError)  # it has no Parser and no Config
    plugin = {"__name__": "plugin"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "pytest", old)
        exec(Path(_pytest_plugin.__file__).read_text(encoding="utf-8"), plugin)
    plugin["pytest_configure"](types.SimpleNamespace(getoption={}.get))
    with pytest.raises(pytest.UsageError, match="pytest 7 or later"):
        plugin["pytest_configure"](types.SimpleNamespace(getoption={"--gradcheck-calls": True}.get))
