"""Programs written against a release's functions, flags and exit statuses keep working."""

import importlib
import inspect
import json
import shutil
from pathlib import Path

import pytest
import torch

from gradcheck_cli import Result, assert_gradients, check

RELEASE = Path(__file__).with_name("e98628c")
INTERFACE = json.loads((RELEASE / "interface.json").read_text(encoding="utf-8"))
SIGNATURES = [(module, name) for module, names in INTERFACE["signatures"].items() for name in names]

SHARED = "--device cpu --seed 1 --timeout 200 --max-memory 4 --format json --output r.json --strict --no-strict -v"
# A command line, its exit status, and a file that it writes.
COMMANDS = [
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


@pytest.mark.parametrize(("line", "status", "written"), COMMANDS, ids=[line[:30] for line, _, _ in COMMANDS])
def test_a_released_command_line_keeps_its_exit_status(project, line, status, written):
    for name in ("stored_cases.py", "train.py"):
        shutil.copy(RELEASE / name, project.folder)
    project.write("broken.py", "import no_such_module\n")
    finished = project.run(*line.split())
    assert finished.status == status, finished.stderr
    assert written is None or (project.folder / written).is_file()


@pytest.mark.parametrize("command", INTERFACE["flags"])
def test_those_command_lines_use_every_released_flag(command):
    used = {word for line, _, _ in COMMANDS if line.startswith(command) for word in line.split()}
    assert {command, *INTERFACE["flags"][command]} <= used


@pytest.mark.parametrize(("module", "names"), INTERFACE["names"].items())
def test_the_public_names_are_still_exported(module, names):
    imported = importlib.import_module(module)
    assert set(names) <= set(imported.__all__) & set(dir(imported))


@pytest.mark.parametrize(("module", "name"), SIGNATURES)
def test_a_function_keeps_its_parameters_and_any_new_one_is_optional(module, name):
    parameters = inspect.signature(getattr(importlib.import_module(module), name)).parameters.values()
    today = [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)] for each in parameters
    ]
    released = INTERFACE["signatures"][module][name]
    positional = [each for each in released if each[1] == "POSITIONAL_OR_KEYWORD"]
    assert today[: len(positional)] == positional
    assert [each for each in released if each not in today] == []
    assert [each for each in today if each not in released and each[2] is None] == []


def test_check_takes_every_released_keyword_and_its_result_has_every_attribute():
    keywords = {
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
    }
    assert list(keywords) == [name for name, _, _ in INTERFACE["signatures"]["gradcheck_cli"]["check"]]
    assert_gradients(**keywords)
    result = check(**keywords)
    assert isinstance(result, Result) and result and result.verdict == "pass"
    assert [name for name in INTERFACE["result"] if not hasattr(result, name)] == []
