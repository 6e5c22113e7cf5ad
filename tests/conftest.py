"""Fixtures for tests that use the command as a user would."""

import compileall
import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

COMMAND = (sys.executable, "-m", "gradcheck_cli")
AMBIENT = (
    "NO_COLOR",
    "FORCE_COLOR",
    "GITHUB_WORKSPACE",
    "GITHUB_STEP_SUMMARY",
    "PYTEST_ADDOPTS",
    "PYTEST_XDIST_WORKER",
)
LONGEST_RUN = 600  # seconds; only so that a hang fails the test instead of stalling the suite

ROOT = Path(__file__).parents[1]


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="Also run the slow tests that repeat what others cover.")


def pytest_configure(config):
    """Hundreds of processes start during a run, several at a time."""
    config.addinivalue_line("markers", "thorough: runs only with --thorough")
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # idle threads spin, and take the other tests' cores
    os.environ.setdefault("GRADCHECK_CLI_PATCHES", "0")  # seconds for each fault. The fixture `patches` turns it on
    if not hasattr(config, "workerinput"):
        for folder in ("gradcheck_cli", "ops", "cases"):
            compileall.compile_dir(ROOT / folder, quiet=2)  # or under PYTHONDONTWRITEBYTECODE each would compile it


def pytest_runtest_setup(item):
    if item.get_closest_marker("thorough") and not item.config.getoption("--thorough"):
        pytest.skip("it runs with --thorough")


@pytest.fixture
def patches(monkeypatch):
    """Search for patches, as the tool does by default. Name it before `project`, which copies the environment."""
    monkeypatch.delenv("GRADCHECK_CLI_PATCHES")


@dataclass
class Finished:
    status: int
    stdout: str
    stderr: str

    @property
    def report(self):
        return json.loads(self.stdout)

    @property
    def cases(self):
        """The cases of a JSON report on stdout, by name, or by id for a file that could not be imported."""
        return {case["name"] or case["id"]: case for case in self.report["cases"]}


class Project:
    """A user's folder."""

    def __init__(self, folder: Path):
        self.folder = folder
        self.variables = {name: value for name, value in os.environ.items() if name not in AMBIENT}
        (folder / ".git").mkdir()  # the search for pyproject.toml stops here

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).lstrip("\n").encode())
        return path

    def copy(self, program, name=None):
        """Put a file of tests/programs into the folder, under its own name or another."""
        return self.write(name or program.name, program.read_bytes())

    def start(self, *words, command=COMMAND, **options):
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        options = {"cwd": self.folder, "env": self.variables, "encoding": "utf-8", **streams, **options}
        return subprocess.Popen([*command, *words], **options)

    def finish(self, process, typed=None):
        try:
            stdout, stderr = process.communicate(typed, timeout=LONGEST_RUN)
        finally:
            process.kill()
        return Finished(process.returncode, stdout, stderr)

    def run(self, *words, typed=None, **options):
        return self.finish(self.start(*words, **options), typed)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture(scope="module")
def shared_project(tmp_path_factory):
    """One folder for a whole test file, so that one run of the command can serve many tests."""
    return Project(tmp_path_factory.mktemp("project"))
