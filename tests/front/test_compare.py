"""`compare` as a user types it: its sides, its recordings and its reports."""

import json
import shlex
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradcheck_cli._front.request import sides
from gradcheck_cli._model.codes import CODES
from gradcheck_cli._model.settings import UsageError
from tests.support.paths import PROGRAMS
from tests.support.reports import SCHEMA

SCRIPT = PROGRAMS / "compare" / "rewrites.py"
STORED = Path(__file__).parents[1] / "released" / "runs"


@pytest.fixture(scope="module")
def recorded(shared_project):
    shared_project.copy(SCRIPT, "train.py")
    assert shared_project.run("compare", "--record", "base.run", "train.py").status == 0
    return shared_project


def test_a_recording_holds_no_pickle_and_no_path_of_this_machine(recorded):
    with zipfile.ZipFile(recorded.folder / "base.run") as archive:
        assert {Path(name).suffix for name in archive.namelist()} == {".json", ".safetensors"}
    assert str(recorded.folder).encode() not in (recorded.folder / "base.run").read_bytes()
    assert not list(recorded.folder.glob(".gradcheck-*"))


@pytest.mark.parametrize("wrapper", ["ddp", pytest.param("fsdp", marks=pytest.mark.thorough)])
def test_one_process_against_two_ranks(recorded, wrapper):
    finished = recorded.run("compare", "base.run", f"torchrun --nproc-per-node 2 train.py {wrapper}")
    assert finished.status == 0, finished.stdout + finished.stderr


@pytest.mark.thorough
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_a_loss_that_is_not_scaled_for_the_ranks(recorded, wrapper):
    side = f"torchrun --nproc-per-node 2 train.py {wrapper} unscaled"
    (finding,) = recorded.run("compare", "--format", "json", "base.run", side).report["cases"][0]["findings"]
    assert (finding["cause"], finding["evidence"]["factor"]) == ("loss", pytest.approx(0.5))


def test_a_stored_run_of_the_first_version(project):
    for name in ("version1.run", "train.py"):
        project.copy(STORED / name)
    finished = project.run("compare", "version1.run", "train.py")
    assert finished.status == 0, finished.stdout + finished.stderr


def test_the_example_of_the_manual_in_each_format(project):
    code = CODES["run-divergence"]
    project.write("train.py", code.faulty)
    finished = project.run("compare", *code.sides, *(f"--output=report.{kind}" for kind in ("json", "html", "xml")))
    assert finished.status == 1 and "gradients are 4 times the base's" in " ".join(finished.stdout.split())
    jsonschema.validate(json.loads((project.folder / "report.json").read_text(encoding="utf-8")), SCHEMA)
    assert "against its noise" in (project.folder / "report.html").read_text(encoding="utf-8")
    assert ElementTree.parse(project.folder / "report.xml").find(".//failure") is not None


def test_a_side_that_raises_gets_its_diagnosis_and_the_old_recording_stays(recorded):
    before = (recorded.folder / "base.run").read_bytes()
    recorded.write("broken.py", "import torch\ntorch.ones(2).sum().backward()\n")
    finished = recorded.run("compare", "--record", "base.run", "broken.py")
    assert finished.status == 1 and "broken.py:2" in finished.stdout
    assert (recorded.folder / "base.run").read_bytes() == before


def test_a_recording_of_another_model(recorded):
    finished = recorded.run("compare", "base.run", "train.py other-model")
    assert finished.status == 2 and "another model" in finished.stderr


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[: len(data) // 2], lambda data: data[:3000] + bytes(64) + data[3064:], lambda data: b""],
    ids=["cut short", "overwritten", "empty"],
)
def test_a_damaged_recording(recorded, damage):
    recorded.write("bad.run", damage((recorded.folder / "base.run").read_bytes()))
    finished = recorded.run("compare", "bad.run", "train.py")
    assert finished.status == 2 and "bad.run is no recorded run" in finished.stderr


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.dictionaries(st.from_regex(r"[A-Z_]{1,4}", fullmatch=True), st.text(max_size=5), max_size=2),
    st.sampled_from(
        [("", None), ("python", None), ("python3 -u", None), ("torchrun --standalone --nproc_per_node=2", 2)]
    ),
    st.lists(st.text(st.characters(exclude_characters="|&;<>"), max_size=6), max_size=3),
)
def test_a_side_is_read_as_a_shell_would(variables, launcher, args):
    assignments = [f"{name}={value}" for name, value in variables.items()]
    command = sides.parse(f"{shlex.join(assignments)} {launcher[0]} {shlex.join([str(SCRIPT), *args])}")
    assert (command.variables, command.ranks, command.script, command.args) == (
        variables,
        launcher[1],
        str(SCRIPT),
        args,
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{} | tee log", "no shell"),
        ("{} 'open", "not a whole command"),
        ("torchrun --nnodes 2 {}", "leave out --nnodes"),
        ("accelerate launch {}", "has to run a Python script"),
        ("FUSED=1", "names no script"),
        ("", "names no script"),
    ],
)
def test_a_side_that_cannot_be_run(text, cause):
    with pytest.raises(UsageError, match=cause):
        sides.parse(text.format(shlex.quote(str(SCRIPT))))
