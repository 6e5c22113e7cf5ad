"""What users stored with a release opens whole in every later one.

Each folder here is named for a release, and holds what that release read or wrote. Never edit or regenerate one.

- `stored_cases.py` uses every field of `Case`, and `pyproject.toml` every key.
- `saved` is from `diagnose --save saved train.py`, with a neutral folder put in its `sys.path` line.
- `report.json` is from a bare `run`, and `report-sim.json` from `run --device sim -k case_module`.
- `interface.json` lists the release's flags, public names and signatures.
"""

import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import pytest

from tests.support.reports import SCHEMA

RELEASE = Path(__file__).with_name("e98628c")
FLAGS = {"report.json": (), "report-sim.json": ("--device", "sim", "-k", "case_module", "--output", "report-sim.json")}
JSON_TYPES = {dict: "object", list: "array", str: "string", int: "number", float: "number", bool: "boolean"}

each_report = pytest.mark.parametrize("name", FLAGS)


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def today(shared_project):
    """Gives today's report for the command that wrote a stored one."""
    shutil.copytree(RELEASE, shared_project.folder, ignore=shutil.ignore_patterns("report*"), dirs_exist_ok=True)

    def report(name):
        if not (shared_project.folder / name).exists():
            finished = shared_project.run("run", *FLAGS[name])
            if "sim needs torch" in finished.stderr:
                pytest.skip(finished.stderr)
            assert finished.status == (1 if read(RELEASE / name)["summary"]["fail"] else 0), finished.stderr
        return read(shared_project.folder / name)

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
def test_the_cases_and_the_saved_call_keep_their_verdicts_and_codes(today, name):
    stored, report = read(RELEASE / name), today(name)
    assert verdicts(report) == verdicts(stored)
    assert (codes(report), report["summary"]) == (codes(stored), stored["summary"])


def test_the_configuration_still_takes_effect(today, shared_project):
    report = today("report.json")
    assert [report["environment"][key] for key in ("device", "dtype", "seed")] == ["cpu", "float64", 7]
    assert ("second-order", "pass") in [(check["name"], check["status"]) for check in report["cases"][0]["checks"]]
    junit = ElementTree.parse(shared_project.folder / "report.xml")
    assert junit.find("testsuite[@name='gradcheck-cli']/testcase/failure") is not None  # an unused waiver, when strict


@each_report
def test_a_stored_report_is_valid_under_todays_schema(name):
    assert list(jsonschema.Draft202012Validator(SCHEMA).iter_errors(read(RELEASE / name))) == []


@each_report
def test_every_field_of_a_stored_report_is_still_written_with_its_type(today, name):
    written = set(fields(today(name)))
    paths = {path for path, _ in written}
    missing = set(fields(read(RELEASE / name))) - written
    # An array of plain values, such as the notes, may be empty today.
    assert {(path, kind) for path, kind in missing if path in paths or not path.endswith("[]")} == set()
