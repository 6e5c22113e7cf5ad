"""`--input`, from what is typed to the arguments that the callable gets."""

import functools
import io
import math
import os
import sys

import numpy
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from gradcheck_cli import check
from gradcheck_cli._front.request import inputs
from gradcheck_cli._model.options import GIB
from gradcheck_cli._model.records import Outcome
from gradcheck_cli._model.settings import UsageError
from gradcheck_cli._worker.arguments import BareCase, bare_case

quick = settings(derandomize=True, max_examples=150, deadline=None, database=None)
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"ab" * 32 + b"\nsize 1234\n"


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def case(fn, *specs):
    torch.manual_seed(0)
    return BareCase(fn, "fn", inputs.parse_all(specs, math.inf))()


def value(spec):
    return case(print, spec).args[0]


def refusal(*specs, fn=print):
    with pytest.raises(UsageError) as error:
        case(fn, *specs)
    return str(error.value)


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("2x3x8x8", {"shape": (2, 3, 8, 8), "dtype": None, "const": False}),
        (" 4 × 10:torch.double:const", {"shape": (4, 10), "dtype": "float64", "const": True}),
        ("0x3:const:bf16", {"shape": (0, 3), "dtype": "bfloat16", "const": True}),
        ("8:0..4:long", {"shape": (8,), "dtype": "int64", "span": (0, 4)}),
        ("4x10:-1e-3 .. 0.5", {"dtype": None, "span": (-0.001, 0.5)}),
        ("='a:const'", {"literal": "'a:const'", "const": False, "name": None}),
        ("=(2, -1.5)", {"literal": "(2, -1.5)"}),
        ("run 1:b.npy:const", {"const": True, "shape": None}),
        ("weight=10:const", {"name": "weight", "shape": (10,), "const": True}),
        ("dim==1", {"name": "dim", "literal": "1"}),
        ("dim = -1", {"name": "dim", "literal": "-1"}),
        ("mode='a.pt'", {"name": "mode", "literal": "'a.pt'"}),
        ("x=run 1:b.npy", {"name": "x", "literal": None}),
        ("lr=3.pt:const", {"name": None, "const": True}),
    ],
)
def test_forms(here, spec, expected):
    for name in ("run 1:b.npy", "lr=3.pt", "3.pt"):
        (here / name).touch()
    assert {key: getattr(inputs.parse(spec), key) for key in expected} == expected


@pytest.mark.parametrize(
    ("spec", "advice"),
    [
        ("2,3", "write a shape as 2x3"),
        ("0.5", "as =0.5"),
        ("2x", "expected a shape"),
        ("2x3:flaot64", "did you mean float64"),
        ("2x3:int64", "2x3:int64:0..4"),
        ("2:float32:float64", "more than one dtype"),
        ("2:0..1:0..2", "more than one range"),
        ("2:0-4", "LOW..HIGH"),
        ("2:0...5", "LOW..HIGH"),
        ("2:4..0", "0..4"),
        ("2:int64:0..0.5", "whole numbers"),
        ("2:uint8:0..256", "only 0..255"),
        ("2:float16:0..1e6", "float16 holds only"),
        ("2:bool:0..1", "takes no range"),
        ("a.pt:0..1", "goes with a shape"),
        ("=mean", "\"='mean'\""),
        ("reduction=sum", "\"reduction='sum'\""),
        ("causal=true", "causal=True"),
        ("=__import__('os')", "Python literal"),
        ("x=gone.pt", "no file gone.pt"),
        ("1000000x1000000x1000000", "larger than"),
    ],
)
def test_a_malformed_input_says_what_to_write(spec, advice):
    assert advice in refusal(spec)


PIECES = ("2", "x", ":", "=", "..", "-", "e999", "const", "int8", "float64", ".npy", "(", "'", "\0", "9" * 30)


@quick
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=8).map("".join))
def test_any_input_is_parsed_or_refused(spec):
    try:
        item = inputs.parse(spec)
    except UsageError as error:
        assert repr(spec) in str(error)
    else:
        assert [item.shape, item.path, item.literal].count(None) == 2


@quick
@given(st.lists(st.integers(0, 4), min_size=1, max_size=5), st.sampled_from(inputs.DIFFERENTIABLE), st.booleans())
def test_a_shape_is_drawn_as_written(shape, dtype, const):
    tensor = value(f"{'x'.join(map(str, shape))}:{dtype}{':const' * const}")
    assert (list(tensor.shape), tensor.dtype, tensor.requires_grad) == (shape, getattr(torch, dtype), not const)


@quick
@given(st.sampled_from(inputs.INTEGERS), st.booleans(), st.integers(0, 3))
def test_integers_reach_both_ends_even_those_of_their_dtype(dtype, at_top, width):
    limits = torch.iinfo(getattr(torch, dtype))
    low = limits.max - width if at_top else limits.min
    assert set(value(f"200:{dtype}:{low}..{low + width}").tolist()) == set(range(low, low + width + 1))


@quick
@given(st.sampled_from(inputs.FLOATING), st.integers(-99, 99), st.integers(2, 50))
def test_floats_fill_their_range_and_stay_inside_it(dtype, start, width):
    low, high = start / 10, (start + width) / 10
    tensor = value(f"500:{dtype}:{low}..{high}").double()
    assert low <= tensor.min() < (low + high) / 2 < tensor.max() <= high


def test_losses_with_labels_masks_and_probabilities_pass():
    for made in (
        case(F.cross_entropy, "8x5", "8:int64:0..4", "weight=5:0..1:const", "reduction='sum'", "ignore_index==1"),
        case(F.binary_cross_entropy, "4x10:0.1..0.9", "4x10:0..1:const"),
        case(torch.masked_select, "4x4", "mask=4x4:bool"),
    ):
        assert check(made).verdict == "pass"
    assert set(value("40:bool").tolist()) == {False, True}


class Affine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, shift=0.0, gain=1.0):
        ctx.gain = gain
        return x * gain + shift

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.gain, None, None


@pytest.mark.parametrize("fn", [Affine, Affine.apply])
def test_a_function_gets_keywords_by_position(fn):
    made = case(fn, "3", "gain=2.5")
    assert (made.args[1:], made.kwargs, check(made).verdict) == ((0.0, 2.5), {}, "pass")


@pytest.mark.parametrize(
    ("specs", "advice"),
    [
        (["3x4", "dmi==1"], "no argument dmi"),
        (["3x4", "dim=1"], "dim==1 for the number"),
        (["3x4", "input=3"], "multiple values"),
        (["3x4", "dim==0", "dim==1"], "dim twice"),
    ],
)
def test_a_slip_in_a_keyword_is_not_blamed_on_the_callable(specs, advice):
    assert advice in refusal(*specs, fn=F.softmax)


def test_inputs_that_cannot_fit_are_refused_by_their_size_alone():
    inputs.parse_all(["4000x4000:const"], GIB / 4)
    for specs in (["4000x4000"], ["4000x4000:const"] * 3):
        with pytest.raises(UsageError, match=r"at least .* GiB, and --max-memory allows 0.25 GiB"):
            inputs.parse_all(specs, GIB / 4)


BATCH = {"x": torch.tensor([0.5, 1.5]), "labels": torch.tensor([2, 0]), "mask": torch.tensor([True, False])}
WRITERS = {
    "batch.pt": torch.save,
    "batch.safetensors": safetensors.torch.save_file,
    "batch.npz": lambda batch, path: numpy.savez_compressed(path, **{key: t.numpy() for key, t in batch.items()}),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_dtype_casts_only_the_floating_tensors_of_a_batch(here, name):
    WRITERS[name](BATCH, name)
    batch = value(f"{name}:double")
    torch.testing.assert_close(batch, BATCH | {"x": BATCH["x"].double()})
    assert [key for key, tensor in batch.items() if tensor.requires_grad] == ["x"]


def test_a_dtype_casts_a_lone_tensor_whatever_it_is(here):
    numpy.save("counts.npy", numpy.arange(3))
    assert value("counts.npy:float32").requires_grad


@pytest.mark.parametrize("name", [*WRITERS, "batch.npy"])
def test_a_file_that_cannot_be_read_names_the_cause(here, name):
    WRITERS.get(name, lambda batch, path: numpy.save(path, numpy.zeros(99)))(BATCH, name)
    whole = (here / name).read_bytes()
    for content, cause in ((LFS_POINTER, "git lfs pull"), (b"", "is empty"), (whole[:-9], "is damaged")):
        (here / name).write_bytes(content)
        assert cause in refusal(name)


class Planted:
    def __reduce__(self):
        return os.mkdir, ("planted",)


def test_a_file_cannot_run_code_and_its_refusal_gives_the_reason(here):
    torch.save(Planted(), "x.pt")
    torch.save({"x": BATCH["x"], "log": io.BytesIO}, "y.pt")
    numpy.savez("z.npz", x=numpy.array([Planted()]))
    assert "posix.mkdir" in refusal("x.pt") and "_io.BytesIO" in refusal("y.pt") and "Object arrays" in refusal("z.npz")
    assert not (here / "planted").exists()


def test_a_module_class_is_instantiated_unless_it_needs_arguments():
    items = inputs.parse_all(["4x3", "target=4:int64:0..2"], math.inf)
    assert check(bare_case(torch.nn.CrossEntropyLoss, "CrossEntropyLoss", items)())
    with pytest.raises(UsageError, match=r"return Linear\(\.\.\.\)"):
        bare_case(torch.nn.Linear, "Linear", items)
    with pytest.raises(UsageError, match=r"each argument \(input, target\)"):
        bare_case(torch.nn.MSELoss, "MSELoss", [])


def test_a_slip_in_the_command_is_not_blamed_on_the_code():
    def reviewed(fn, *specs):
        bare = BareCase(fn, "fn", inputs.parse_all(specs, math.inf))
        return bare.reviewed(Outcome(findings=check(bare()).findings)).findings

    def loss(logits, labels):
        return logits.gather(1, labels[:, None])

    with pytest.raises(UsageError, match=r"fn\(logits, labels\): missing a required argument: 'labels'"):
        reviewed(loss, "4x3")
    assert not reviewed(functools.wraps(loss)(lambda logits: loss(logits, torch.tensor([0]))), "4x3")
    assert "8:int64:0..4" in reviewed(loss, "4x3", "4")[0].hint
    assert "includes its end" in reviewed(loss, "40x3", "40:int64:0..3")[0].hint


def test_an_error_that_an_option_would_mend_names_the_option(monkeypatch):
    def for_gpus(x):
        assert x.is_cuda

    for name in ("RANK", "LOCAL_RANK"):
        monkeypatch.delenv(name, raising=False)
    mended_by = {
        for_gpus: "--device sim",
        lambda x: os.environ["LOCAL_RANK"]: "--ranks 2",
        lambda x: torch.distributed.init_process_group("gloo"): "--ranks 2",
    }
    for fn, words in mended_by.items():
        assert words in check(case(fn, "3")).findings[0].hint
    assert check(case(lambda x: {}["RANK"], "3")).findings[0].hint == ""


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated lazily from Python 3.14 on")
def test_an_annotation_that_only_a_type_checker_imports(project):
    project.write("losses.py", "def loss(x: Missing) -> Missing:\n    return x.sin()\n")
    assert project.run("run", "losses.py::loss", "--input", "3").status == 0
