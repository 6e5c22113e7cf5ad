"""The rules of `diagnose`, one file for each. Others use `RULES` and the `Rule` that each of them is."""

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
