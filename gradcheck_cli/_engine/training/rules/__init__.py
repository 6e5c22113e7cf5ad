"""The rules of `diagnose`, one file for each. Others use `RULES` and the `Rule` that each of them is. To add one:

1. Add its code to `_model/codes.toml`, and its wording to `messages/`.
2. Subclass `Rule` in a new file. `on` gets each event of `events.py` and yields faults, and `finish` says how the rule
   stands. `watcher.gradients` knows which passes are in each `.grad`. A new hook goes in `watcher.py`, `step_hooks.py`,
   `gradient_hooks.py` or `scalers.py`, which judge nothing. List in `each_round` only the events that the rule can
   handle cheaply and without lineage.
3. Keep its state bounded and hold tensors weakly. Patch nothing, and draw no random numbers.
4. List it in `RULES`. The runner dates, waives and removes repeats.
5. In `tests/programs/training`, add a faulty and mended loop to `faults/`, and one that resembles it to `idioms/`.
"""

from .backward import BackwardSeen
from .broadcasts import BroadcastLosses
from .caught_errors import CaughtErrors
from .checkpoints import Checkpoints
from .clips import MisplacedClips
from .discarded import DiscardedGradients
from .empty_steps import EmptySteps
from .flow import GradientFlow
from .idle import IdleOptimisers
from .indices import SqueezedIndices
from .kernels import Kernels
from .left_out import LeftOut
from .loss_inputs import LossInputs
from .loss_terms import LossTerms
from .nonfinite import NonFiniteRule
from .old_weights import OldWeights
from .protocol import Rule
from .replicas import Replicas
from .scaled_steps import ScaledSteps
from .stale import StaleGradients
from .starved import StarvedParameters
from .zero_terms import ZeroTerms
from .zeros import ZeroGradients

__all__ = ["BREAKDOWNS", "RULES", "Rule"]

BREAKDOWNS: tuple[type[Rule], ...] = (BackwardSeen, CaughtErrors, NonFiniteRule)  # after which a run means nothing
# Each event goes to them in this order, so a root cause comes before what follows from it.
RULES: tuple[type[Rule], ...] = (
    BackwardSeen,
    CaughtErrors,
    Kernels,
    NonFiniteRule,
    Checkpoints,
    LeftOut,
    StarvedParameters,
    LossTerms,
    ZeroGradients,
    ZeroTerms,
    BroadcastLosses,
    LossInputs,
    IdleOptimisers,
    DiscardedGradients,
    EmptySteps,
    StaleGradients,
    OldWeights,
    MisplacedClips,
    ScaledSteps,
    Replicas,
    SqueezedIndices,
    GradientFlow,
)
