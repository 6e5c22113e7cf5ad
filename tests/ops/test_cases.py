"""The bundled cases hold what they claim, judged without the checker."""

import importlib

import pytest
import torch

from tests.support.ops_strategies import assert_same, differentiate

NAMES = ("roi", "psroi", "maxpool", "mask_pair", "ce3d")
# These give the right numbers on the CPU. Their faults lie in how they come by them.
LATENT = {"case_squeezed_index", "case_accumulator_on_the_cpu"}


def bundled(kind):
    modules = {name: importlib.import_module(f"gradcheck_cli.cases.{name}_{kind}") for name in NAMES}
    return [
        pytest.param(make, id=f"{name}-{key}")
        for name, module in modules.items()
        for key, make in vars(module).items()
        if key.startswith("case_")
    ]


def assert_equals_reference(make):
    torch.manual_seed(0)
    case = make()
    wrt = [i for i, each in enumerate(case.args) if isinstance(each, torch.Tensor) and each.requires_grad]
    expected = differentiate(case.reference, case.args, wrt, **case.kwargs)
    assert_same(differentiate(case.fn, case.args, wrt, **case.kwargs), expected, exact=False)
    # A function that changed its arguments has changed what the reference makes of them.
    assert_same(differentiate(case.reference, case.args, wrt, **case.kwargs), expected)


@pytest.mark.parametrize("make", bundled("cases"))
def test_a_case_equals_its_reference(path, make):
    assert_equals_reference(make)


@pytest.mark.filterwarnings("ignore:.*should not be instantiated")
@pytest.mark.parametrize("make", bundled("faults"))
def test_a_fault_is_real(make):
    if make.__name__ in LATENT:
        assert_equals_reference(make)
    else:
        with pytest.raises((AssertionError, IndexError, RuntimeError)):
            assert_equals_reference(make)
