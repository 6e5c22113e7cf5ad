"""The examples in the table of codes and in the docs do what they say.

`python tests/test_manual.py` rewrites docs/findings.md from the table.
"""

import importlib.util
import re
import subprocess
import textwrap
from pathlib import Path

import pytest

from gradcheck_cli._model.codes import CODES

ROOT = Path(__file__).parents[1]
FINDINGS = ROOT / "docs" / "findings.md"
INTRODUCTION = """# Findings

A finding has a code, a one-line message, up to three lines of your code with the one to edit first, the evidence and a
next step. A warning fails a case only under `--strict`, and any code can be [waived](cli.md#waivers).

`gradcheck-cli explain CODE` prints the same entries. In each example the `-` lines are the fault and the `+` lines mend
it. This page is generated from `gradcheck_cli/_model/codes.toml`.
"""


def findings_page():
    index = "\n".join(f"| [`{name}`](#{name}) | {code.title} |" for name, code in CODES.items())
    entries = [
        f"## `{name}`\n\n{textwrap.fill(code.explanation, 120, break_on_hyphens=False)}"
        + (f"\n\nRun the example with `{' '.join(code.options)}`." if code.options else "")
        + f"\n\nRun the example with `{code.command}`." * code.is_script
        + f"\n\n```diff\n{code.example}```\n"
        for name, code in CODES.items()
    ]
    return "\n".join([INTRODUCTION, f"| Code | Meaning |\n|---|---|\n{index}\n", *entries])


def test_the_findings_page_is_current():
    assert FINDINGS.read_text(encoding="utf-8") == findings_page()


@pytest.mark.parametrize("options", sorted({code.options for code in CODES.values()}), ids=" ".join)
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


def test_the_readme_example(project):
    pytest.importorskip("torchvision")
    project.write("psroi_cases.py", blocks("README.md", "python")[0])
    finished = project.run("run", "psroi_cases.py")
    shown = [line.strip() for line in blocks("README.md", "text")[0].splitlines()]
    assert finished.status == 1 and "PASS psroi_cases.py::case_inner_box" in finished.stdout
    for line in shown:
        if line.startswith(("PASS", "error[", "0.", "help", "gradient of", "X ", ". ")):
            assert line in finished.stdout


def test_the_tutorial(patches, project):
    page = (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")
    statuses = []
    for name, language, body in re.findall(r"(?:`([\w.]+)`:\n\n)?```(\w+)\n(.*?)```", page, re.DOTALL):
        if language == "console":
            command, *shown = body.splitlines()
            finished = project.run(*command.split()[2:])
            statuses.append(finished.status)
            for line in shown:
                assert " ".join(line.split()) in " ".join(finished.stdout.split())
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


if __name__ == "__main__":
    FINDINGS.write_text(findings_page(), encoding="utf-8")
