"""What users stored with a release opens whole in every later one.

Each folder here is named for a release, and holds what that release read or wrote. Never edit or regenerate one.
In each, `pyproject.toml` uses every key, `interface.json` lists the flags, public names and signatures, and the
reports come from the commands in `COMMANDS`.

e98628c:
- `stored_cases.py` uses every field of `Case`.
- `saved` is from `diagnose --save saved train.py`, with a neutral folder put in its `sys.path` line.

3d8c5c1:
- `stored_cases.py` uses `keep`, and `rank_cases.py` uses `RANKS` and `replicated`. Without them, those cases fail.
- `saved` is from `diagnose --save saved train.py`, and from
  `run stored_cases.py -k more_rows --search --search-budget 40 --save saved`, both without the configuration.
- `calls.py` holds a user's tests.

`runs` holds a recorded run in each version of that format, from `compare --record` of its `train.py`.
"""

import json
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import pytest

from tests.support.reports import SCHEMA

HERE = Path(__file__).parent
# What followed `python -m` in the command that wrote each stored report.
COMMANDS = {
    "e98628c/report.json": "gradcheck_cli run",
    "e98628c/report-sim.json": "gradcheck_cli run --device sim -k case_module --output report-sim.json",
    "3d8c5c1/report.json": "gradcheck_cli run",
    "3d8c5c1/report-calls.json": (
        "pytest --gradcheck-calls --gradcheck-seconds=60 --gradcheck-output=report-calls.json calls.py"
    ),
}
JSON_TYPES = {dict: "object", list: "array", str: "string", int: "number", float: "number", bool: "boolean"}

each_report = pytest.mark.parametrize("name", COMMANDS)


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def today(shared_project):
    """Gives today's report for the command that wrote a stored one."""
    shutil.copytree(HERE, shared_project.folder, ignore=shutil.ignore_patterns("report*"), dirs_exist_ok=True)

    def report(name):
        path = shared_project.folder / name
        if not path.exists():
            finished = shared_project.run(*COMMANDS[name].split(), command=(sys.executable, "-m"), cwd=path.parent)
            assert finished.status == (1 if read(HERE / name)["summary"]["fail"] else 0), finished.stderr
        return read(path)

    return report


def codes(owner):
    return [(finding["code"], finding["severity"]) for finding in owner["findings"]]


def verdicts(report):
    return {case["id"]: (case["verdict"], codes(case)) for case in report["cases"]}


def fields(value, path=""):
    """Every path with its JSON type, and every key alone. An array stands for all of its items."""
    if value is not None:
        yield path, JSON_TYPES[type(value)]
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}", "key"
            yield from fields(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from fields(item, f"{path}[]")


@each_report
def test_the_stored_cases_and_calls_keep_their_verdicts_and_codes(today, name):
    stored, report = read(HERE / name), today(name)
    assert verdicts(report) == verdicts(stored)
    assert (codes(report), report["summary"]) == (codes(stored), stored["summary"])


@pytest.mark.parametrize(
    ("release", "checks"),
    [("e98628c", {"second-order"}), ("3d8c5c1", {"compile", "search"})],
    ids=["e98628c", "3d8c5c1"],
)
def test_the_configuration_still_takes_effect(today, shared_project, release, checks):
    report = today(f"{release}/report.json")
    assert [report["environment"][key] for key in ("device", "dtype", "seed")] == ["cpu", "float64", 7]
    assert checks <= {check["name"] for check in report["cases"][0]["checks"] if check["status"] == "pass"}
    junit = ElementTree.parse(shared_project.folder / release / "report.xml")
    assert junit.find("testsuite[@name='gradcheck-cli']/testcase/failure") is not None  # an unused waiver, when strict


@each_report
def test_a_stored_report_is_valid_under_todays_schema(name):
    assert list(jsonschema.Draft202012Validator(SCHEMA).iter_errors(read(HERE / name))) == []


@each_report
def test_every_field_of_a_stored_report_is_still_written_with_its_type(today, name):
    written = set(fields(today(name)))
    paths = {path for path, _ in written}
    missing = set(fields(read(HERE / name))) - written
    # An array of plain values, such as the notes, may be empty today.
    assert {(path, kind) for path, kind in missing if path in paths or not path.endswith("[]")} == set()
