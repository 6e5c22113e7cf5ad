"""A model against a reference that is a model: the module in which they part."""

import pytest
import torch
from torch import nn

from gradcheck_cli import Case
from tests.support.gallery import assert_clean, examine, leaf


class Gate(nn.Module):
    def __init__(self, slope=1.0):
        super().__init__()
        self.slope = slope

    def forward(self, x):
        return x * (self.slope * x).sigmoid()


class Leaking(nn.Module):
    """A gate whose gradient has no part through the sigmoid."""

    def forward(self, x):
        return x * x.sigmoid().detach()


def model_with(gate):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Sequential(gate, nn.Linear(4, 4)), nn.Tanh(), nn.Linear(4, 2))


def against(ours, theirs):
    return examine(lambda: Case(model_with(ours), (leaf(5, 3),), reference=model_with(theirs)))


@pytest.mark.parametrize(
    ("ours", "theirs", "cause", "differing"),
    [(Gate(1.7), Gate(), "forward", ["0", "1.1", "3"]), (Gate(), Leaking(), "backward", ["0"])],
)
def test_the_module_and_the_layers_whose_gradients_differ(ours, theirs, cause, differing):
    result = against(ours, theirs)
    (finding,) = result.findings
    assert (finding.cause, finding.evidence["module"]) == (cause, "1.0")
    assert finding.locations[0].line == Gate.forward.__code__.co_firstlineno
    assert [gap.name for gap in result.gaps if gap.differs] == differing


def test_a_rewrite_of_the_module_is_the_same():
    assert_clean(against(Gate(), nn.SiLU()))
