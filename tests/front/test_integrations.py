"""The GitHub Action and the pre-commit hooks: their commands are run here as their hosts would run them."""

import re
import shlex
import sys
from pathlib import Path

import pytest
import yaml

from gradcheck_cli._model.codes import CODES
from tests.support.paths import DOCS, PROGRAMS, ROOT, marked_line

ACTION = ROOT / ".github" / "actions" / "gradcheck"
CASES = PROGRAMS / "front" / "sound_and_cut.py"


def run_action(project, **given):
    action = yaml.safe_load((ACTION / "action.yml").read_text())
    values = {name: item["default"] for name, item in action["inputs"].items()} | {"python": sys.executable} | given
    install, cache, step = action["runs"]["steps"]
    assert cache["with"]["key"].startswith(cache["with"]["restore-keys"])
    assert (ACTION / install["run"].partition("$GITHUB_ACTION_PATH/")[2].rstrip('"') / "pyproject.toml").is_file()
    assert "${{" not in install["run"] + step["run"]
    project.variables |= {name: values[re.search(r"inputs\.(\S+)", text)[1]] for name, text in step["env"].items()}
    project.variables |= {"GITHUB_ACTION_PATH": str(ACTION), "RUNNER_TEMP": str(project.folder)}
    project.variables["GITHUB_OUTPUT"] = str(outputs := project.write("outputs", ""))
    project.variables["GITHUB_STEP_SUMMARY"] = str(summary := project.write("summary", "earlier\n"))
    script = f"cd {values['working-directory']}\n{step['run']}"
    finished = project.run(command=("bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", script))
    written = dict(line.split("=", 1) for line in outputs.read_text().splitlines())
    assert written.keys() == action["outputs"].keys() and written["status"] == str(finished.status)
    return finished, Path(written["report"]), summary.read_text()


def test_the_action_annotates_and_writes_the_summary_and_the_report(project):
    project.copy(CASES, "my cases.py")
    finished, report, summary = run_action(project, args="run 'my cases.py'\n--seed 1")
    assert finished.status == 1 and f"::error file=my cases.py,line={marked_line(CASES)}," in finished.stdout
    assert summary.startswith("earlier\n") and "x.detach()" in summary and "x.detach()" in report.read_text()


@pytest.mark.parametrize(("args", "cause"), [("run $(touch${IFS}made)", "no target $(touch"), ("run 'a", "quotation")])
def test_the_actions_arguments_are_never_shell_code(project, args, cause):
    finished, *_ = run_action(project, args=args)
    assert finished.status == 2 and cause in finished.stderr and not (project.folder / "made").exists()


@pytest.mark.thorough
def test_the_hooks_pick_their_files_and_run_them(project):
    whole, changed, _ = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    files = ["README.md", "src/op.cu", "pyproject.toml", "showcase_a.py", "tests/case_a.py", "a_cases.py"]
    assert [file for file in files if re.search(whole["files"], file)] == files[1:]
    assert [file for file in files if re.search(changed["files"], file)] == files[4:]
    project.copy(CASES, "a_cases.py")
    project.write("pyproject.toml", '[tool.gradcheck-cli]\ntargets = ["a_cases.py::case_sound"]\n')
    assert project.run(*shlex.split(whole["entry"])[1:]).status == 0
    assert project.run(*shlex.split(changed["entry"])[1:], "a_cases.py").status == 1


@pytest.mark.thorough
def test_the_manuals_gate_against_a_recording_from_main(project):
    blocks = re.findall(r"```yaml\n(.*?)```", (DOCS / "ci.md").read_text(encoding="utf-8"), re.DOTALL)
    _, record, compare = (step["with"] for step in yaml.safe_load(next(one for one in blocks if "main.run" in one)))
    script = CODES["stale-gradient"]
    project.write("base/train.py", script.mended)
    project.write("train.py", script.faulty)
    assert run_action(project, **record)[0].status == 0
    finished, _, summary = run_action(project, **compare)
    assert finished.status == 1 and "run-divergence" in summary
    hook = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())[2]
    assert project.run(*shlex.split(hook["entry"])[1:], "main.run", "base/train.py").status == 0
