"""The three laws of a verdict, held by sending one gallery through every way in.

1. A guess never gives a pass. 2. What was not looked at has not passed. 3. The same call gets the same verdict.
"""

import json
import os
import re
import sys
from typing import NamedTuple

import pytest
import torch

import gradcheck_cli
from gradcheck_cli._model.exceptions import EXCEPTIONS
from tests.programs.conformance.conformance_gallery import ENTRIES, function, leaf, train
from tests.support.paths import PROGRAMS

FOLDER = PROGRAMS / "conformance"
each_entry = pytest.mark.parametrize("name", ENTRIES)


class Judged(NamedTuple):
    verdict: str
    codes: set[str]
    reason: str

    @classmethod
    def of_result(cls, result):
        errors = {finding.code for finding in result.findings if finding.severity == "error"}
        return cls(result.verdict, errors, result.reason or "")

    @classmethod
    def of_json(cls, case):
        errors = {finding["code"] for finding in case["findings"] if finding["severity"] == "error"}
        return cls(case["verdict"], errors, case["reason"] or "")


def departure(name, way, judged):
    """Return how the verdict differs from the one that the entry should get by this way in, if it does."""
    entry = ENTRIES[name]
    if way in entry.departs:
        verdict, row = entry.departs[way]
        return None if judged.verdict == verdict and row in EXCEPTIONS else judged
    if entry.verdict == "inconclusive" and not re.search(rf"symmetric:({name}\.)?a\b", judged.reason):
        return judged
    return None if (judged.verdict, judged.codes) == (entry.verdict, {entry.code} - {None}) else judged


def assert_all_conform(way, cases, names=ENTRIES):
    departures = {name: departure(name, way, Judged.of_json(cases[name])) for name in names}
    assert {name: judged for name, judged in departures.items() if judged} == {}


@pytest.fixture
def importing(project):
    """A project that can import the gallery."""
    project.variables["PYTHONPATH"] = os.pathsep.join([str(FOLDER), *filter(None, [os.environ.get("PYTHONPATH")])])
    return project


@pytest.mark.parametrize(
    ("ranks", "names"),
    [(None, ENTRIES), pytest.param(2, ENTRIES, marks=pytest.mark.thorough)],
    ids=["run", "two ranks"],
)
def test_the_command(importing, ranks, names):
    if ranks and not torch.distributed.is_available():
        pytest.skip("this torch has no process groups")
    importing.write("all_cases.py", "from conformance_cases import *\n" + (f"RANKS = {ranks}\n" if ranks else ""))
    targets = [f"all_cases.py::case_{name}" for name in (*names, "beside_its_reference")]
    finished = importing.run("run", *targets, "--format", "json")
    cases = {name.removeprefix("case_"): case for name, case in finished.cases.items()}
    assert_all_conform("ranks" if ranks else "run", cases, names)
    assert Judged.of_json(cases["beside_its_reference"]).codes == {"wrong-output"}


def test_the_calls_of_a_test_session(importing):
    declared = [text for entry in ENTRIES.values() for text in entry.assume]
    importing.write("pyproject.toml", f"[tool.gradcheck-cli]\nassume = {json.dumps(declared)}\n")
    importing.copy(FOLDER / "conformance_tests.py", "test_gallery.py")
    pytest_command = (sys.executable, "-m", "pytest")
    finished = importing.run("--gradcheck-calls", "--gradcheck-output=calls.json", command=pytest_command)
    report = json.loads((importing.folder / "calls.json").read_text(encoding="utf-8"))
    assert finished.status == 1 and f"{len(ENTRIES)} passed" in finished.stdout
    assert_all_conform("pytest", {case["name"]: case for case in report["cases"]})


@each_entry
@pytest.mark.parametrize("way", ["check", "search"])
def test_check(name, way, seed):
    torch.manual_seed(seed)
    entry = ENTRIES[name]
    result = gradcheck_cli.check(
        *entry.build(), assume=entry.assume, seed=seed, search=way == "search", search_budget=6
    )
    assert departure(name, way, Judged.of_result(result)) is None


@each_entry
def test_diagnose(name, diagnose, seed):
    result = diagnose.call(lambda: train(name), assume=ENTRIES[name].assume, seed=seed)
    assert departure(name, "diagnose", Judged.of_result(result)) is None


@each_entry
def test_watch(name, seed):
    with gradcheck_cli.watch(assume=ENTRIES[name].assume, seed=seed) as watched:
        train(name)
    assert departure(name, "watch", Judged.of_result(watched.result)) is None


ABOVE_EIGHT = {
    "mutates-upstream": lambda grad, x: grad.mul_(x.cos()),
    "layout-dependent": lambda grad, x: grad * x.as_strided(x.shape, (x.shape[1], 1)).cos(),
    "wrong-gradient": lambda grad, x: (1 + 2e-5) * grad * x.cos(),
}


@pytest.mark.parametrize("code", ABOVE_EIGHT)
def test_the_search_finds_what_a_check_of_the_same_size_would(code, seed):
    def backward(grad, x):
        return ABOVE_EIGHT[code](grad, x) if x.numel() > 8 else grad * x.cos()

    torch.manual_seed(seed)
    sine = function("Sine", torch.sin, backward)
    small, large = (leaf(*shape).detach().double().requires_grad_() for shape in ((2, 2), (3, 4)))
    assert gradcheck_cli.check(sine, small, seed=seed).verdict == "pass"
    assert Judged.of_result(gradcheck_cli.check(sine, large, seed=seed)).codes == {code}
    assert Judged.of_result(gradcheck_cli.check(sine, small, seed=seed, search=True)).codes == {code}


def test_a_function_that_could_not_be_looked_at_has_not_passed():
    def once_only(x):
        return x.sin() * next(permits)

    permits = iter([1.0])
    with gradcheck_cli.watch() as watched:
        function("Once", once_only, lambda grad, x: grad * x.cos())(leaf(3)).sum().backward()
    assert watched.result.verdict == "inconclusive" and "Once" in watched.result.reason
