"""The checks: one file for each, and the runner that applies them to every target of a case.

Others use `CHECKS`, `run_checks`, and the types of `protocol`. To add a check:

1. Add its code to `_model/codes.toml`, with a faulty and a mended example, and its wording to `messages/`.
2. In a new file here, write a function of a `Target` and a `Context`. A target is the whole case, or one hand-written
   call on the inputs that it received. Return `Passed`, `Skipped`, `Inconclusive` or `Found`.
3. Put into each `Fault` only what detection shows. Costly work, and remedies to try with `context.trial`, go in its
   `explain`, which runs only if the fault is reported.
4. List it in `CHECKS`, after the checks whose faults could cause its own. The runner visits the targets, waives,
   removes repeats, and runs the check again with a waived fault's `hold`.
5. Write the fault and its mended twin as one test with `gallery.fault`, and mark the line to edit. Add it to
   `tests/programs/conformance` too, which goes through every way in.
"""

from .autotune import autotune, is_tuned
from .compiled import compiled
from .determinism import determinism
from .device import device
from .finite import finite
from .gradient import gradient
from .jvp import has_jvp, jvp
from .kernels import has_launched, kernels
from .layout import layout
from .mutation import mutation
from .operators import fake, has_operators, schema
from .precision import precision
from .protocol import CheckSpec, Context
from .reference import reference_gradient, reference_output
from .runs import runs
from .second_order import second_order
from .shared_state import shared_state
from .vmap import has_vmap, vmap

_SOUND_BACKWARD = ("mutation", "layout", "shared-state", "gradient")


def _is_untried(context: Context) -> bool:
    """Tell whether nobody else has run this backward. A running program has, and answers for its errors and NaNs."""
    return context.source != "program"


# A root cause comes before what follows from it.
CHECKS = (
    CheckSpec("runs", runs, "whole", foundation=True, applies=_is_untried),
    CheckSpec("kernels", kernels, "both", foundation=True, survives_waiver=True, applies=has_launched),
    CheckSpec("finite", finite, "whole", foundation=True, applies=_is_untried),
    CheckSpec("mutation", mutation, "both"),
    CheckSpec("determinism", determinism, "both", foundation=True),
    CheckSpec("layout", layout, "both"),
    CheckSpec("shared-state", shared_state, "both"),
    CheckSpec("reference", reference_output, "whole"),
    CheckSpec("device", device, "whole", applies=lambda context: context.on_cpu is not None),
    CheckSpec("gradient", gradient, "both"),
    CheckSpec(
        "reference-gradient",
        reference_gradient,
        "whole",
        needs=("mutation", "layout", "reference", "device", "gradient"),
        applies=lambda context: context.reference is not None,
    ),
    CheckSpec(
        "autotune",
        autotune,
        "whole",
        needs=("reference", "gradient", "reference-gradient"),
        applies=is_tuned,
    ),
    CheckSpec("precision", precision, "both"),
    CheckSpec("second-order", second_order, "whole", needs=_SOUND_BACKWARD),
    CheckSpec("schema", schema, "whole", applies=has_operators),
    CheckSpec("fake", fake, "whole", applies=has_operators),
    CheckSpec("jvp", jvp, "whole", needs=_SOUND_BACKWARD, applies=has_jvp),
    CheckSpec("vmap", vmap, "whole", needs=_SOUND_BACKWARD, applies=has_vmap),
    CheckSpec(
        "compile",
        compiled,
        "whole",
        needs=(*_SOUND_BACKWARD, "schema", "fake"),
        applies=lambda context: context.compile is not None,
    ),
)
