"""Each entry of the gallery as a case, and a forward that is 0.05% from its reference."""

import torch
from conformance_gallery import ENTRIES, function

from gradcheck_cli import Case


def _case_for(entry):
    return lambda: Case(*entry.build(), assume=entry.assume)


globals().update({f"case_{name}": _case_for(entry) for name, entry in ENTRIES.items()})


def case_beside_its_reference():
    nearly = function("nearly", lambda x: 1.0005 * x.sin(), lambda grad, x: 1.0005 * grad * x.cos())
    return Case(nearly, (torch.randn(4, dtype=torch.float64).requires_grad_(),), reference=torch.sin)
