"""The tolerances that more than one measurement shares, each with its derivation.

The tables by dtype are in `util.precision`. A constant that serves one algorithm alone stands beside it.
"""

import torch

from ..util.precision import epsilon

# A gap counts at this many error bounds. A bound covers three standard deviations, so chance does not reach it.
MARGIN = 3.0
# A stated sensitivity is this much above the measured one: a mismatch must also show at a nearby point, whose bound
# is a little different.
SENSITIVITY_MARGIN = 1.5
# A gap has closed once this share of it is left, which allows for the error of the measurement that closes it.
CLOSED = 1 / 100
# A gap is mostly accounted for once this share of it is left.
MOSTLY_CLOSED = 1 / 4

# Two runs differ at this many times their measured noise, taken over a whole tensor...
FAR = 4.0
# ...or at its worst element, which varies about twice as much from one draw of the noise to the next.
FAR_IN_ONE_ELEMENT = 2 * FAR
# Another order of summing can round twice as badly as the run that was held against float64.
OTHER_ORDER = 2.0
# A wider run whose outputs are this far off took another branch or drew other numbers, and says nothing of rounding.
OTHER_FUNCTION = 0.1
# A backward may be this much less accurate than autograd's own in the same dtype: one decimal digit, nearly.
OWN_ERROR = 8.0
# An error is beyond doubt at this many times the gap at which it could just be seen.
VISIBLE = 4.0

# The roundings that a backward may add if it keeps to 16 bits whatever it is given: one for each op of a short formula.
HARMLESS_ROUNDINGS = 8
# An iteration that stops at a tolerance of 1e-4, a usual default, has a slope that is off by up to 20 times that.
HARMLESS_FOR_SOLVERS = 2e-3


def tie_distance(dtype: torch.dtype) -> float:
    """Return the relative move that parts tied values.

    At 16 roundings, two of them seldom meet again. The floor keeps a wide dtype clear of a guard such as `x < 1e-6`.
    """
    return max(16 * epsilon(dtype), 2.0**-12)
