"""`run --search` and `--save` through the command: crashes, hangs, saved cases and Triton kernels."""

import sys

import pytest

OPS = """
    import ctypes
    import enum
    import time

    import torch

    class Way(enum.Enum):
        PLAIN = 1
        TWICE = 2

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, gain):
            ctx.save_for_backward(x, gain)
            return x * gain

        @staticmethod
        def backward(ctx, g):
            x, gain = ctx.saved_tensors
            return g * gain, (g * x)[:32].sum_to_size(gain.shape)  # the fault

    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = torch.nn.Parameter(torch.randn(3))

        def forward(self, batch, way=Way.PLAIN):
            x = batch["x"]
            return Scale.apply(x, self.gain) if way is Way.TWICE else x * self.gain

    def scale(x, gain):
        return Scale.apply(x, gain)

    def case_module():
        return Layer(), ({"x": torch.randn(4, 3, requires_grad=True)},)

    def case_already_wrong():
        x, gain = torch.randn(40, 3, requires_grad=True), torch.randn(3, requires_grad=True)
        return (lambda x, gain: scale(x, gain).tanh()), (x, gain)

    def case_crash_then_fault():
        def fn(x, gain):
            if len(x) == 1:
                ctypes.string_at(0)
            return scale(x, gain)

        return fn, (torch.randn(4, 3, requires_grad=True), torch.randn(3, requires_grad=True))

    def hanging(x, waits=False):
        while waits:
            time.sleep(0.1)
        return 2 * x
"""

KERNEL = """
    import torch
    import triton
    import triton.language as tl

    @triton.jit
    def double(source, target, n, MASKED: tl.constexpr, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        inside = at < n if MASKED else at >= 0
        tl.store(target + at, 2 * tl.load(source + at, mask=at < n, other=0.0), mask=inside)

    def doubled(x, masked):
        out = torch.empty_like(x := x.contiguous())
        double[(triton.cdiv(x.numel(), 16),)](x, out, x.numel(), masked, 16)
        return out

    def make(masked):
        class Double(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: doubled(x, True))
            backward = staticmethod(lambda ctx, g: doubled(g, masked))

        return Double.apply, (torch.randn(32, requires_grad=True),)

    def case_faulty():
        return make(False)

    def case_mended():
        return make(True)

    def case_option():
        def fn(x, shifted=False):
            return x + torch.arange(4.0) if shifted else 2 * x

        return fn, (torch.randn(4, requires_grad=True),)
"""


@pytest.fixture(scope="module")
def run(shared_project):
    shared_project.write("src/scales.py", OPS)
    words = ("--search", "--save", "found", "--jobs", "2", "--format", "json")
    return shared_project.run("run", "src/scales.py", *words)


def needs(case):
    return [(f["code"], f["evidence"].get("needs")) for f in case["findings"] if f["severity"] == "error"]


def test_a_find_says_what_it_needs(run):
    assert run.status == 1
    assert needs(run.cases["case_module"]) == [
        ("wrong-gradient", "fails when way is Way.TWICE and axis 0 of batch['x'] is above 32")
    ]
    assert run.cases["case_module"]["findings"][0]["evidence"]["variant"] == [
        "way is Way.TWICE",
        "axis 0 of batch['x'] is 33",
    ]


def test_a_crash_is_reported_as_its_variant_and_the_rest_go_on(run):
    assert sorted(needs(run.cases["case_crash_then_fault"])) == [
        ("crash", "fails when axis 0 of x is 1"),
        ("wrong-gradient", "fails when axis 0 of x is above 32"),
    ]


def test_what_is_saved_fails_by_itself_in_another_checkout(run, shared_project, tmp_path):
    texts = [path.read_text() for path in (shared_project.folder / "found").glob("*.py")]
    assert len(texts) == 4 and not any(str(shared_project.folder) in text for text in texts)
    again = shared_project.run("run", "../found", "--seed", "5", "--format", "json", cwd=shared_project.folder / "src")
    codes = sorted(case["findings"][0]["code"] for case in again.report["cases"])
    assert codes == ["crash", "wrong-gradient", "wrong-gradient", "wrong-gradient"]


def test_a_hang_of_a_bare_callable_is_reported_as_its_variant(project):
    project.write("scales.py", OPS)
    words = ("--input", "4", "--search", "--search-budget", "8", "--timeout", "4", "--save", ".", "--format", "json")
    (case,) = project.run("run", "scales.py::hanging", *words).report["cases"]
    assert needs(case) == [("timeout", "fails when waits is True")]
    assert any("valid variants" in note for note in case["notes"])
    assert "kwargs = {'waits': True}" in (project.folder / "case_hanging_variant.py").read_text()


def test_the_configuration_turns_it_on_under_pytest(project):
    project.write("pyproject.toml", "[tool.gradcheck-cli]\nsearch = true\nsearch-budget = 190\n")
    project.write("scale_cases.py", OPS)
    done = project.run("--gradcheck", "-q", "-k", "case_module", command=(sys.executable, "-m", "pytest"))
    assert done.status == 1 and "above 32" in " ".join(done.stdout.split())


def test_a_kernels_last_block_and_a_tensor_left_behind_are_reached_on_the_simulated_device(project):
    pytest.importorskip("triton")
    project.write("kernel.py", KERNEL)
    cases = project.run("run", "kernel.py", "--device", "sim", "--search", "--format", "json").cases
    assert needs(cases["case_faulty"]) == [("out-of-bounds", "fails when axis 0 of x is not a multiple of 16")]
    assert (cases["case_mended"]["verdict"], cases["case_mended"]["findings"]) == ("pass", [])
    assert needs(cases["case_option"]) == [("device-mismatch", "fails when shifted is True")]


def test_a_crash_fails_on_an_empty_batch_and_only_warns_on_another_empty_axis(project):
    cases = """
        import ctypes
        import torch

        def unchecked(axis):
            return (lambda x: 2 * x if x.shape[axis] else ctypes.string_at(0)), (torch.ones(4, 3, requires_grad=True),)

        def case_rows():
            return unchecked(0)

        def case_columns():
            return unchecked(1)
    """
    project.write("empty_cases.py", cases)
    found = project.run("run", "empty_cases.py", "--search", "--format", "json").cases
    severities = {name: [(f["code"], f["severity"]) for f in case["findings"]] for name, case in found.items()}
    assert severities == {"case_rows": [("crash", "error")], "case_columns": [("crash", "warning")]}
