"""The examples in the table of codes and in the docs do what they say."""

import importlib.util
import re
import subprocess
from pathlib import Path

import pytest

from gradcheck_cli._model.codes import CODES
from tests.support.devices import needs_compiler
from tests.support.findings_page import FINDINGS, findings_page

ROOT = Path(__file__).parents[1]


def test_the_findings_page_is_current():
    assert FINDINGS.read_text(encoding="utf-8") == findings_page()


OPTIONS = sorted({code.options for code in CODES.values()})


@pytest.mark.parametrize(
    "options", [pytest.param(words, marks=[pytest.mark.thorough] * bool(words)) for words in OPTIONS], ids=" ".join
)
def test_each_example_draws_its_code_and_its_twin_passes(project, options):
    expected = {}
    for name, code in CODES.items():
        if code.is_script:  # test_silent_faults.py runs those
            continue
        if code.options == options and ("import triton" not in code.example or importlib.util.find_spec("triton")):
            project.write(f"case_{name}_faulty.py", code.faulty)
            project.write(f"case_{name}_mended.py", code.mended)
            expected |= {f"case_{name}_faulty.py": [name], f"case_{name}_mended.py": []}
    finished = project.run("run", ".", "--strict", "--format", "json", *options)
    cases = {Path(case["file"]).name: case for case in finished.report["cases"]}
    assert {file: [finding["code"] for finding in case["findings"]] for file, case in cases.items()} == expected
    assert all(case["verdict"] == ("fail" if expected[file] else "pass") for file, case in cases.items())


def blocks(path, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / path).read_text(encoding="utf-8"), re.DOTALL)


def assert_shows(project, console):
    """Run the command of a `console` block, whose other lines are excerpts of its output."""
    command, *shown = console.splitlines()
    finished = project.run(*command.split()[2:])
    for line in shown:
        assert " ".join(line.split()).replace("...", "") in " ".join(finished.stdout.split())
    return finished.status


def test_the_readme_shows_a_patch(patches, project):
    project.write("norm.py", blocks("README.md", "python")[0])
    assert assert_shows(project, blocks("README.md", "console")[0]) == 1


@needs_compiler
@pytest.mark.thorough
def test_the_readme_shows_a_race(project):
    assert assert_shows(project, blocks("README.md", "console")[1]) == 1


def test_the_readme_shows_the_flow_of_the_manual():
    assert set(blocks("README.md", "text")[0].splitlines()) < set(blocks("docs/flow.md", "text")[0].splitlines())


def test_the_find_in_torchvision(project):
    pytest.importorskip("torchvision")
    project.write("border_cases.py", blocks("docs/finds.md", "python")[0])
    assert assert_shows(project, blocks("docs/finds.md", "console")[0]) == 1


def test_the_manual_stays_short():
    pages = {ROOT / "README.md", *ROOT.glob("docs/*.md")} - {FINDINGS}
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in pages) <= 18_000


@pytest.mark.thorough
def test_the_tutorial(patches, project):
    page = (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")
    statuses = []
    for name, language, body in re.findall(r"(?:`([\w.]+)`:\n\n)?```(\w+)\n(.*?)```", page, re.DOTALL):
        if language == "console":
            statuses.append(assert_shows(project, body))
        elif language == "sh":
            subprocess.run(body.split(), cwd=project.folder, check=True)
        elif language == "diff":
            before, after = (line[1:] + "\n" for line in body.splitlines())
            project.write("pool.py", (project.folder / "pool.py").read_text(encoding="utf-8").replace(before, after))
        else:
            project.write(name, body)
    assert statuses == [1, 1, 0, 1, 0]


def test_the_cases_page(project):
    project.write("example_cases.py", "\n".join(blocks("docs/cases.md", "python")))
    finished = project.run("run", ".", "--strict", "--format", "json")
    assert (finished.status, len(finished.cases)) == (0, 4)


def test_the_transforms_page(project):
    project.write("cube_cases.py", blocks("docs/transforms.md", "python")[0])
    finished = project.run("run", "cube_cases.py")
    assert finished.status == 1
    assert all(line.strip() in finished.stdout for line in blocks("docs/transforms.md", "text")[0].splitlines())


@pytest.mark.thorough
def test_the_ranks_page(project):
    script, cases = blocks("docs/ranks.md", "python")
    project.write("train.py", script)
    shown = " ".join(blocks("docs/ranks.md", "text")[0].split())
    assert shown in " ".join(project.run("diagnose", "--ranks", "2", "train.py").stdout.split())
    assert project.run("run", str(project.write("rank_cases.py", cases))).status == 0


def test_the_ops_page():
    exec(blocks("docs/ops.md", "python")[0], scope := {})
    assert scope["scores"].grad.sum().item() == pytest.approx(scope["pooled"].numel())


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)  # a kernel launch looks like a link
        for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)(\S+?)\)", prose)):
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
