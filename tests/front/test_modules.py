"""`diagnose -m`, and the calls that it saves."""

import shutil

import pytest

from gradcheck_cli._front.request import modules
from gradcheck_cli._model.frames import Owner, owner_of
from gradcheck_cli._model.settings import UsageError
from tests.support.paths import PROGRAMS


@pytest.fixture
def package(project):
    for name in ("__init__.py", "layers.py", "train.py"):
        project.copy(PROGRAMS / "front" / "net" / name, f"first/net/{name}")
    return project


def test_a_module_runs_as_under_python_and_its_saved_call_moves_with_the_project(package):
    first, second = package.folder / "first", package.folder / "second"
    finished = package.run("diagnose", "--format", "json", "--save", "saved", "-m", "net.train", "--lr", "1", cwd=first)
    assert finished.stderr == "__main__ net ['--lr', '1']\n"
    assert [finding["code"] for finding in finished.cases["train.py"]["findings"]] == ["wrong-gradient"]
    assert str(package.folder) not in (first / "saved" / "case_halved.py").read_text()
    shutil.move(first, second)
    (case,) = package.run("run", "second/saved", "--format", "json").cases.values()
    assert [finding["code"] for finding in case["findings"]] == ["wrong-gradient"]


def test_a_script_with_relative_imports_is_told_the_command(package):
    (finding,) = package.run("diagnose", "--format", "json", "first/net/train.py").cases["train.py"]["findings"]
    assert "`gradcheck-cli diagnose -m net.train`, in the folder first" in finding["hint"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [("net.trian", "net.train"), ("net", "no __main__.py"), ("net/train.py", "is a path"), (".train", "full name")],
)
def test_a_module_that_cannot_be_run_is_refused(package, monkeypatch, name, cause):
    monkeypatch.chdir(package.folder / "first")
    with pytest.raises(UsageError, match=cause):
        modules.find(name)


def test_a_package_installed_into_any_folder_is_a_library_and_its_neighbours_are_not(tmp_path):
    (tmp_path / "jit-1.0.dist-info").mkdir()
    (tmp_path / "jit-1.0.dist-info" / "RECORD").write_text("jit/core/typing.py,sha256=x,10\n")
    assert owner_of(str(tmp_path / "jit" / "core" / "typing.py")) is Owner.LIBRARY
    assert owner_of(str(tmp_path / "layers.py")) is Owner.USER
