"""Programs written against a release's functions, flags and exit statuses keep working."""

import importlib
import inspect
import json
import re
import sys
from pathlib import Path

import pytest
import torch

from gradcheck_cli import Result, assert_gradients, check, watch

HERE = Path(__file__).parent
INTERFACES = {
    release: json.loads((HERE / release / "interface.json").read_text(encoding="utf-8"))
    for release in ("e98628c", "3d8c5c1")
}
SIGNATURES = [
    (release, module, name)
    for release, interface in INTERFACES.items()
    for module, names in interface["signatures"].items()
    for name in names
]

each_release = pytest.mark.parametrize("release", INTERFACES)

SHARED = "--device cpu --seed 1 --timeout 200 --max-memory 4 --format json --output r.json --strict --no-strict -v"
# Command lines, each with its exit status and a file that it writes. A later release has only those for its new flags.
FIRST_COMMANDS = [
    (
        f"run torch:sin --input 3x4 --dtype float64 --order 2 -k sin --jobs 1 --shard 1/1 --ignore graph-cut {SHARED}"
        " --verbose",
        0,
        "r.json",
    ),
    (f"diagnose --steps 2 --save new --ignore graph-cut {SHARED} --verbose train.py", 1, "new/case_square.pt"),
    ("run stored_cases.py::case_skip", 2, None),
    ("run gone.module:f --input 3", 2, None),
    ("run broken.py --ignore load-error", 3, None),
    ("list stored_cases.py -k pair", 0, None),
    ("explain wrong-gradient", 0, None),
    ("--version", 0, None),
    ("--help", 0, None),
    ("run -h", 0, None),
]
SECOND_COMMANDS = [
    (
        "run stored_cases.py -k more_rows --compile eager --no-search --search --search-budget 40 --save new",
        1,
        "new/case_wrong_for_more_rows_variant.pt",
    ),
    ("diagnose --ranks 2 -m train", 1, None),
]
COMMANDS = [("e98628c", *row) for row in FIRST_COMMANDS] + [("3d8c5c1", *row) for row in SECOND_COMMANDS]


@pytest.mark.parametrize(("release", "line", "status", "written"), COMMANDS, ids=[row[1][:30] for row in COMMANDS])
def test_a_released_command_line_keeps_its_exit_status(project, release, line, status, written):
    for name in ("stored_cases.py", "train.py"):
        project.copy(HERE / release / name)
    project.write("broken.py", "import no_such_module\n")
    finished = project.run(*line.split())
    assert finished.status == status, finished.stderr
    assert written is None or (project.folder / written).is_file()


@each_release
def test_those_command_lines_use_every_released_flag(release):
    for command, flags in INTERFACES[release]["flags"].items():
        used = {word for _, line, _, _ in COMMANDS if line.startswith(command) for word in line.split()}
        assert {command, *flags} <= used


def test_pytest_still_has_every_released_flag(project):
    finished = project.run("--help", command=(sys.executable, "-m", "pytest"))
    assert set(INTERFACES["3d8c5c1"]["pytest_flags"]) <= set(re.findall(r"--[a-z-]+", finished.stdout))


@each_release
def test_the_public_names_are_still_exported(release):
    for module, names in INTERFACES[release]["names"].items():
        imported = importlib.import_module(module)
        assert set(names) <= set(imported.__all__) & set(dir(imported))


@pytest.mark.parametrize(("release", "module", "name"), SIGNATURES)
def test_a_function_keeps_its_parameters_and_any_new_one_is_optional(release, module, name):
    parameters = inspect.signature(getattr(importlib.import_module(module), name)).parameters.values()
    today = [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)] for each in parameters
    ]
    released = INTERFACES[release]["signatures"][module][name]
    positional = [each for each in released if each[1] == "POSITIONAL_OR_KEYWORD"]
    assert today[: len(positional)] == positional
    assert [each for each in released if each not in today] == []
    assert [each for each in today if each not in released and each[2] is None] == []


@each_release
def test_check_takes_every_released_keyword_and_its_result_has_every_attribute(release):
    values = {
        "fn": torch.add,
        "args": (torch.linspace(-1, 1, 6).requires_grad_(),),
        "kwargs": {"other": 2.0},
        "reference": lambda x, other: x + other,
        "order": 2,
        "ignore": (),
        "device": "cpu",
        "dtype": torch.float64,
        "seed": 1,
        "strict": True,
        "compile": None,
        "search": True,
        "search_budget": 5,
    }
    keywords = {name: values[name] for name, _, _ in INTERFACES[release]["signatures"]["gradcheck_cli"]["check"]}
    assert_gradients(**keywords)
    result = check(**keywords)
    assert isinstance(result, Result) and result and result.verdict == "pass"
    assert [name for name in INTERFACES[release]["result"] if not hasattr(result, name)] == []


def test_watch_takes_every_released_keyword_and_gives_its_result():
    values = {"steps": 1, "ignore": (), "strict": True, "seed": 1}
    keywords = {name: values[name] for name, _, _ in INTERFACES["3d8c5c1"]["signatures"]["gradcheck_cli"]["watch"]}
    with watch(**keywords) as watched:
        torch.ones(3, requires_grad=True).sin().sum().backward()
    assert watched and watched.result.verdict == "pass"
