"""Patches in the reports, and as one diff that git applies."""

import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradcheck_cli._model.diffs import lines_of, unified
from gradcheck_cli._report import patches

TWO_FAULTS = """\
import torch
class Sine(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: ctx.save_for_backward(x) or x.sin())
    backward = staticmethod(lambda ctx, é: é * ctx.saved_tensors[0].sin())  # <b>
class Triple(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 3 * x)
    backward = staticmethod(lambda ctx, grad: 2 * grad)
case_sine = lambda: (Sine.apply, (torch.randn(4, requires_grad=True),))
case_triple = lambda: (Triple.apply, (torch.randn(4, requires_grad=True),))"""


@pytest.mark.parametrize(
    ("mark", "newline"),
    [("\ufeff", "\r\n"), pytest.param("", "\n", marks=pytest.mark.thorough)],
    ids=["windows", "unix"],
)
@pytest.mark.usefixtures("patches")
def test_two_neighbouring_patches_apply_together(project, mark, newline):
    file = project.folder / "my cases.py"
    file.write_bytes(written := (mark + TWO_FAULTS.replace("\n", newline)).encode())
    finished = project.run("run", file.name, "--output", "fix.patch", "--output", "report.html", "--output", "-")
    assert finished.status == 1 and file.read_bytes() == written
    assert "7 + backward = staticmethod(lambda ctx, grad: 3 * grad)" in finished.stdout
    assert ".cos())  # &lt;b&gt;</ins>" in (project.folder / "report.html").read_text()
    subprocess.run(["git", "apply", "--whitespace=nowarn", "fix.patch"], cwd=project.folder, check=True)
    assert file.read_bytes() == written.replace(b"[0].sin()", b"[0].cos()").replace(b"2 * grad", b"3 * grad")


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(1, 30), st.booleans(), st.dictionaries(st.integers(0, 29), st.integers(1, 2), min_size=1))
def test_merged_patches_are_the_diff_of_all_their_edits(length, ends_a_line, counts):
    before = lines_of("\n".join(f"line {n}" for n in range(length)) + "\n" * ends_a_line)
    edits = {at % length: ["new\n"] * (count - 1) + ["-" + before[at % length]] for at, count in counts.items()}

    def after(places):
        return [new for at, line in enumerate(before) for new in (edits[at] if at in places else [line])]

    singles = [unified(before, after({at}), "f.py") for at in edits]
    assert patches._merged("f.py", singles * 2) == unified(before, after(edits), "f.py")
