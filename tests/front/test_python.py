"""`check`, `assert_gradients` and `pytest --gradcheck`."""

import re
import sys
from xml.etree import ElementTree

import pytest
import torch

import gradcheck_cli
from gradcheck_cli import Case, Result, assert_gradients, check
from tests.support.paths import DOCS, PROGRAMS

PYTEST = (sys.executable, "-m", "pytest", "-p", "no:cacheprovider")
CASES = PROGRAMS / "front" / "for_pytest.py"


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, upstream):
        return upstream.clone()


def point():
    return (torch.linspace(-1, 1, 6).requires_grad_(),)


def test_the_public_names():
    assert sorted(gradcheck_cli.__all__) == ["Case", "Result", "assert_gradients", "check", "watch"]


def test_a_result_reads_as_its_report_and_is_true_only_for_a_pass():
    passed, failed = check(torch.tanh, point()), check(Halved.apply, point())
    assert isinstance(passed, Result) and passed and not failed
    assert repr(passed).startswith("PASS tanh") and str(failed).startswith("FAIL Halved")
    assert "--&gt;" in failed._repr_html_() and failed.findings[0].cause == "scaled"


def test_the_example_in_the_manual_runs(capsys):
    manual = (DOCS / "cli.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    exec(example, {})
    assert "second-order" in capsys.readouterr().out


def test_options_reach_the_checks():
    assert check(torch.sin, point(), reference=torch.cos).findings[0].code == "wrong-output"
    assert check(torch.sin, point(), dtype=torch.float64).tensors[0].dtype == "float64"
    assert check(Case(Halved.apply, point()), ignore="wrong-gradient").findings[0].severity == "waived"
    assert not check(torch.sin, point(), ignore=["graph-cut"], strict=True)


def test_the_callers_tensors_and_generator_are_left_alone():
    (x,), state = point(), torch.get_rng_state()
    assert check(torch.nn.Dropout(), (x,))
    assert x.grad is None and torch.equal(torch.get_rng_state(), state)


def test_assert_gradients_raises_the_report_unless_it_passes():
    assert_gradients(torch.add, point(), kwargs={"other": 2.0})
    with pytest.raises(AssertionError, match=r"error\[wrong-gradient\]"):
        assert_gradients(Halved.apply, point())
    with pytest.raises(AssertionError, match="not yet"):
        assert_gradients(Case(torch.sin, point(), skip="not yet"))


@pytest.mark.parametrize("options", [{"order": 3}, {"ignore": ["graph-cot"]}, {"device": "cuda:99"}])
def test_a_bad_option_is_a_value_error(options):
    with pytest.raises(ValueError, match=r"order|graph-cut|CUDA|cuda"):
        check(torch.sin, point(), **options)


def test_pytest_runs_each_case_as_a_test_on_several_processes(project):
    pytest.importorskip("xdist")
    project.copy(CASES, "mixed_cases.py")
    project.write("broken_cases.py", "import no_such_module\n")
    project.write("test_plain.py", "def test_plain():\n    assert True\n")
    finished = project.run("--gradcheck", "-n", "2", "--junitxml", "r.xml", command=PYTEST)
    tests = ElementTree.parse(project.folder / "r.xml").iter("testcase")
    assert {test.get("name"): [child.tag for child in test] for test in tests} == {
        "import": ["failure"],
        "case_dies": ["failure"],
        "case_right": [],
        "case_cut": ["failure"],
        "case_later": ["skipped"],
        "test_plain": [],
    }
    assert finished.status == 1 and "error[graph-cut]" in finished.stdout


def test_pytest_selects_one_case_of_any_file_and_reads_the_configuration(project):
    project.copy(CASES, "losses.py")
    project.write("pyproject.toml", '[tool.gradcheck-cli]\nignore = ["graph-cut"]\n')
    finished = project.run("--gradcheck", "losses.py::case_cut", command=PYTEST)
    assert finished.status == 0 and "1 passed" in finished.stdout


def test_without_the_flag_pytest_collects_no_case_and_imports_no_torch(project):
    project.copy(CASES, "mixed_cases.py")
    body = "assert 'gradcheck_cli' in sys.modules and not {'torch', 'gradcheck_cli._front'} & set(sys.modules)"
    project.write("test_plain.py", f"import sys\n\ndef test_plain():\n    {body}\n")
    finished = project.run(command=PYTEST)
    assert finished.status == 0 and "collected 1 item" in finished.stdout
