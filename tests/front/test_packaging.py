"""The package in each form that it is used in: an sdist, a wheel, an editable install and a bare checkout."""

import json
import os
import shutil
import site
import subprocess
import sys
import zipfile

import pytest

from tests.support.paths import ROOT

IN_THE_WHEEL = {"gradcheck_cli": "gradcheck_cli", "ops": "gradcheck_cli/ops", "cases": "gradcheck_cli/cases"}
OTHER_FOLDERS = ("tests", "benchmarks", "docs")
LITTER = shutil.ignore_patterns("__pycache__", ".*")

REACHABLE = f"""
from importlib.util import find_spec
from gradcheck_cli._model.frames import owner_of

specs = {{name: find_spec("gradcheck_cli." + name) for name in {(*IN_THE_WHEEL, *OTHER_FOLDERS)}}}
reachable = {{name: [spec.origin, owner_of(str(spec.origin)).name] for name, spec in specs.items() if spec}}
"""


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A copy, since a build leaves files in its source tree and reuses those of an earlier one."""
    folder = tmp_path_factory.mktemp("checkout")
    for name in (*IN_THE_WHEEL, *OTHER_FOLDERS, ".ci", ".github"):
        shutil.copytree(ROOT / name, folder / name, ignore=LITTER)
    for name in ("pyproject.toml", "README.md", ".pre-commit-hooks.yaml"):
        shutil.copy(ROOT / name, folder)
    return folder


def build(source, hook, folder):
    """Call the build backend as pip does, but offline and with no isolation."""
    program = f"import sys; sys.path.insert(0, '.ci'); import build_backend; build_backend.{hook}(sys.argv[1])"
    built = subprocess.run([sys.executable, "-c", program, folder], cwd=source, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr


def install(source, hook, folder):
    build(source, hook, folder)
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site-packages")
    return folder / "site-packages"


@pytest.fixture(scope="module")
def sdist(checkout, tmp_path_factory):
    build(checkout, "build_sdist", folder := tmp_path_factory.mktemp("sdist"))
    (archive,) = folder.glob("*.tar.gz")
    subprocess.run(["tar", "-xf", archive], cwd=folder, check=True)
    return folder / archive.name.removesuffix(".tar.gz")


@pytest.fixture(scope="module")
def wheel(sdist, tmp_path_factory):
    """Built from the sdist, as a release is."""
    return install(sdist, "build_wheel", tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="module")
def editable(checkout, tmp_path_factory):
    return install(checkout, "build_editable", tmp_path_factory.mktemp("editable"))


def files_below(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder).as_posix() for path in files}


def test_the_sdist_holds_the_whole_checkout(checkout, sdist):
    assert {"docs/report.schema.json", "tests/conftest.py"} < files_below(sdist)
    assert {file for file in files_below(checkout) - files_below(sdist) if ".egg-info/" not in file} == set()


def test_the_wheel_holds_every_source_and_data_file_and_nothing_else(checkout, wheel):
    expected = {f"{place}/{file}" for name, place in IN_THE_WHEEL.items() for file in files_below(checkout / name)}
    assert {file for file in files_below(wheel) if ".dist-info/" not in file} == expected


def test_a_bundled_op_passes_from_the_wheel(wheel, project):
    project.variables["PYTHONPATH"] = str(wheel)
    finished = project.run("run", "psroi", "--format", "json")
    assert finished.status == 0, finished.stdout + finished.stderr
    assert {case["file"] for case in finished.cases.values()} == {str(wheel / "gradcheck_cli/cases/psroi_cases.py")}


def only_ops_and_cases(folder):
    return {
        "ops": [str(folder / "ops" / "__init__.py"), "LIBRARY"],
        "cases": [str(folder / "cases" / "__init__.py"), "USER"],
    }


@pytest.mark.parametrize("form", ["checkout", "editable", "wheel"])
def test_only_ops_and_cases_are_reachable_and_finding_them_imports_no_torch(form, checkout, project, request):
    folder = request.getfixturevalue(form)
    # -S leaves out the install that these tests run from, which could otherwise answer for the one under test.
    project.variables["PYTHONPATH"] = os.pathsep.join([str(folder), *site.getsitepackages()])
    program = f"import json, site, sys; site.addsitedir({str(folder)!r})\n{REACHABLE}"
    program += "print(json.dumps([reachable, 'torch' in sys.modules]))"
    finished = project.run(command=(sys.executable, "-S", "-c", program))
    assert finished.status == 0, finished.stderr
    assert finished.report == [only_ops_and_cases(folder / "gradcheck_cli" if form == "wheel" else checkout), False]


def test_only_ops_and_cases_are_reachable_in_a_worker(checkout, project):
    record = "import json, pathlib\npathlib.Path('seen.json').write_text(json.dumps(reachable))\n"
    project.write("probe.py", f"{REACHABLE}\n{record}\ndef case_any(): ...\n")
    project.variables["PYTHONPATH"] = str(checkout)
    assert project.run("list", "probe.py").status == 0
    assert json.loads((project.folder / "seen.json").read_text()) == only_ops_and_cases(checkout)
