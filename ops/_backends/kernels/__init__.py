"""The Triton kernels. Only this folder imports Triton, and `gpu` imports it at the first launch.

Each takes the type of its offsets as `INDEX`, one of `INDICES`, and any strides for the tensors that users pass in.
"""

import triton.language as tl

from .boxes import bins
from .psroi import psroi_gather, psroi_pool, psroi_scatter
from .roi import roi_gather, roi_pool, roi_scatter
from .windows import maxpool, maxpool_backward

__all__ = [
    "INDICES",
    "bins",
    "maxpool",
    "maxpool_backward",
    "psroi_gather",
    "psroi_pool",
    "psroi_scatter",
    "roi_gather",
    "roi_pool",
    "roi_scatter",
]

INDICES = (tl.int32, tl.int64)
