"""What goes wrong on a real device, injected into the simulated one."""

import os

import pytest
import torch

from gradcheck_cli import check
from gradcheck_cli._engine.call.layouts import INPUT_LAYOUTS
from gradcheck_cli._engine.call.pointers import without_pointers
from gradcheck_cli._engine.call.repeatable import Meter, Raised, RepeatableCall
from gradcheck_cli._engine.compat import torch_messages
from gradcheck_cli._engine.devices.cuda import without_tf32
from gradcheck_cli._engine.util import source
from tests.support.devices import needs_sim
from tests.support.gallery import leaf
from tests.support.reports import statuses

CASES = """
    import torch
    import torch.nn.functional as F
    from torch import nn
    from torch.utils.checkpoint import checkpoint
    from gradcheck_cli._engine.devices.sim import stream

    def leaf(*shape):
        return torch.randn(shape, requires_grad=True)

    def square(fails):
        class Square(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                y = x * x
                if x.is_cuda and fails("forward", x):
                    stream.fail("an illegal memory access was encountered")
                return y

            @staticmethod
            def backward(ctx, g):
                dx = 2 * g * ctx.saved_tensors[0]
                if g.is_cuda and fails("backward", g):
                    stream.fail("an illegal memory access was encountered")
                return dx

        return lambda x: Square.apply(x.sin()).cos()

    def case_kernel_fails_in_forward():
        return square(lambda phase, x: phase == "forward"), (leaf(4),)

    def case_kernel_fails_in_backward():
        return square(lambda phase, x: phase == "backward"), (leaf(4),)

    def case_kernel_fails_on_a_probe():
        return square(lambda phase, x: x.dtype == torch.float64 or not x.is_contiguous()), (leaf(4),)

    def case_probability_above_one():
        return lambda p: F.binary_cross_entropy(p.exp() + 1, torch.ones_like(p)), (leaf(4),)

    def refuse(*args):
        raise ValueError("no")

    def case_tensor_hook_raises():
        def hooked(x):
            y = x * 2
            y.register_hook(refuse)
            return y.sin()

        return hooked, (leaf(3),)

    def case_module_hook_raises():
        layer = nn.Linear(3, 3)
        layer.register_full_backward_hook(refuse)
        return layer, (leaf(2, 3),)

    def case_checkpoint_differs():
        def attend(x):
            cache = []

            def block(x):
                cache.append(x)
                return (x @ torch.cat(cache).T).softmax(-1) @ torch.cat(cache)

            return checkpoint(block, x, use_reentrant=False)

        return attend, (leaf(2, 3),)

    def mixed(bias):
        def run(net, x):
            with torch.autocast("cuda", dtype=torch.bfloat16):
                return net(x) * (1 + bias * x.is_cuda)

        return run, (nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10)), leaf(64, 32))

    def case_differs_under_autocast():
        return mixed(0.01)

    def case_fine_autocast():
        return mixed(0)

    def case_fine_saturated_probabilities():
        p = (8 * torch.randn(64)).sigmoid().clamp(1e-7, 1 - 1e-7)
        return F.binary_cross_entropy, (p.requires_grad_(), (p > 0.5).float())

    def case_fine_lengths():
        def pack(x, order, lengths):
            return nn.utils.rnn.pack_padded_sequence(x.index_select(0, order), lengths).data

        return pack, (leaf(3, 2, 2), torch.tensor([2, 1, 0]), torch.tensor([3, 2]))

    def case_fine_reads_as_cuda():
        def asks(x):
            assert x.device.type == "cuda" and torch.cuda.get_device_capability(x.device) == (9, 0)
            with torch.cuda.device(x.device), torch.autocast(x.device.type):
                product = torch.ones(2, 2, device=x.device).float() @ torch.ones(2, 2, device="cuda").float()
                assert (product.dtype, product.softmax(0).dtype) == (torch.float16, torch.float32)
            return x.sin()

        return asks, (leaf(3),)
"""

WITHOUT_FLOAT64 = """
    from dataclasses import replace
    import torch
    from gradcheck_cli._engine import devices
    from gradcheck_cli._engine.devices.sim.tensor import SimTensor

    def refusing(cls, host, make=SimTensor.__new__):
        if host.dtype == torch.float64:
            raise TypeError("the device has no float64")
        return make(cls, host)

    SimTensor.__new__ = staticmethod(refusing)
    devices.BACKENDS["sim"] = replace(devices.BACKENDS["sim"], has_float64=False)

    def cube(factor, x):
        class Cube(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return x**3

            @staticmethod
            def backward(ctx, g):
                return factor * g * ctx.saved_tensors[0] ** 2

        return lambda x: Cube.apply(x).sin(), (x.requires_grad_(),)

    def case_right():
        return cube(3, torch.randn(3, 4).T)

    def case_wrong():
        return cube(2, torch.randn(3, 4))

    def case_half():
        return cube(3, torch.rand(3, 4).half())

    def case_double():
        return cube(3, torch.randn(3, dtype=torch.float64))
"""


@pytest.fixture(scope="module")
def cases(shared_project):
    shared_project.write("failing.py", CASES)
    return shared_project.run("run", "failing.py", "--device", "sim", "--format", "json").cases


@needs_sim
@pytest.mark.parametrize(
    ("name", "code", "line"),
    [
        ("kernel_fails_in_forward", "forward-error", "Square.apply"),
        ("kernel_fails_in_backward", "backward-error", "Square.apply"),
        ("probability_above_one", "forward-error", "binary_cross_entropy"),
        ("tensor_hook_raises", "backward-error", "raise ValueError"),
        ("module_hook_raises", "backward-error", "raise ValueError"),
        ("checkpoint_differs", "backward-error", "torch.cat"),
        ("differs_under_autocast", "device-divergence", ""),
    ],
)
def test_a_failure_is_a_finding_at_its_line(cases, name, code, line):
    (finding,) = cases[f"case_{name}"]["findings"]
    assert finding["code"] == code and line in finding["locations"][0]["source"], finding


@needs_sim
def test_a_failure_that_a_probe_caused_is_not_charged(cases):
    case = cases["case_kernel_fails_on_a_probe"]
    assert (case["verdict"], case["findings"], statuses(case)["gradient"]) == ("pass", [], "pass")
    assert any("went on without that probe" in note for note in case["notes"])


@needs_sim
@pytest.mark.parametrize("value", ["(x * 0).sqrt()", "(x * 0 - 1).log()"])
def test_a_script_finds_its_nan_without_waiting_for_each_op(project, value):
    project.write(
        "train.py",
        f"""
        import torch
        from gradcheck_cli._engine.devices.sim.tensor import SimTensor

        reads = []
        for name in ("item", "tolist"):
            read = getattr(SimTensor, name)
            setattr(SimTensor, name, lambda self, read=read: reads.append(None) or read(self))
        w = torch.ones(3, device="cuda", requires_grad=True)
        for step in range(2):
            x = w
            for _ in range(200):
                x = x.sin()
            loss = ({value} if step else x).sum()
            loss.backward()
            assert 0 < len(reads) < 20, len(reads)
        """,
    )
    (case,) = project.run("diagnose", "--device", "sim", "--format", "json", "train.py").cases.values()
    assert [(f["code"], f["locations"][0]["line"]) for f in case["findings"]] == [("non-finite", 13)]


@needs_sim
def test_sound_cuda_code_passes_after_the_device_has_failed(cases):
    fine = {name: (case["verdict"], case["findings"]) for name, case in cases.items() if "_fine_" in name}
    assert len(fine) == 4 and fine == dict.fromkeys(fine, ("pass", []))


@needs_sim
def test_a_device_without_float64(project):
    project.write("narrow.py", WITHOUT_FLOAT64)
    finished = project.run("run", "narrow.py", "--device", "sim", "--format", "json")
    verdicts = {name.removeprefix("case_"): case["verdict"] for name, case in finished.cases.items()}
    assert verdicts == {"right": "pass", "wrong": "fail", "half": "pass", "double": "inconclusive"}, finished.stderr
    assert finished.status == 1


@needs_sim
def test_a_saved_call_says_which_device_it_failed_on(project):
    project.write(
        "train.py",
        """
        import torch

        class Double(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: 2 * x)
            backward = staticmethod(lambda ctx, g: g * (1 if g.is_cuda else 2))

        Double.apply(torch.randn(3, device="cuda", requires_grad=True)).sum().backward()
        """,
    )
    assert project.run("diagnose", "--device", "sim", "--save", "saved", "train.py").status == 1
    assert "--device sim" in (project.folder / "saved/case_double.py").read_text()
    assert project.run("run", "saved/case_double.py", "--device", "sim").status == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("layout", ["strided", "sliced"])
def test_the_layouts_that_are_tried_stay_aligned(layout, dtype):
    tensor = torch.arange(15, dtype=dtype).view(3, 5)
    relaid = INPUT_LAYOUTS[layout](tensor)
    assert relaid.equal(tensor) and relaid.data_ptr() % 16 == 0


@pytest.mark.parametrize(
    ("given", "code"),
    [("torch.cuda.FloatTensor", "device-mismatch"), ("torch.DoubleTensor", "dtype-mismatch")],
)
def test_convolution_says_the_same_of_devices_and_dtypes(given, code):
    error = RuntimeError(f"Input type ({given}) and weight type (torch.FloatTensor) should be the same")
    assert torch_messages.code_of(error) == code


def test_tf32_is_switched_off_in_triton_too(monkeypatch):
    monkeypatch.setenv("TRITON_F32_DEFAULT", "tf32")
    with without_tf32():
        assert os.environ["TRITON_F32_DEFAULT"] == "ieee"
    assert os.environ["TRITON_F32_DEFAULT"] == "tf32"


def test_the_cpu_twin_keeps_its_addresses_from_the_devices_kernel():
    def launch(x):
        return source.here(), x.data_ptr(), x * 2

    subject = RepeatableCall.of(launch, (leaf(3),), {}, Meter())
    assert without_pointers(subject, ()).evaluate().outputs
    with pytest.raises(Raised):
        without_pointers(subject, {launch(leaf(3))[0]}).evaluate()


def test_check_leaves_the_seed_that_cuda_will_start_with():
    torch.manual_seed(1234)
    pending = torch.cuda._lazy_seed_tracker.get_calls()
    assert check(torch.sin, (leaf(3),)).verdict == "pass"
    assert torch.cuda._lazy_seed_tracker.get_calls() == pending


def test_a_case_runs_after_torchs_test_helpers_have_frozen_the_flags(monkeypatch):
    monkeypatch.setitem(torch.backends.disable_global_flags.__globals__, "__allow_nonbracketed_mutation_flag", False)
    assert torch.backends.flags_frozen()
    assert check(torch.sin, (leaf(3),)).verdict == "pass"
    assert torch.backends.flags_frozen()
