"""Five ops that people write by hand and often get wrong, ready for use in a model.

Others may import the names in `__all__`. Nothing here imports the checker.
"""

from ._backends import kernel_path
from ._ce3d import sampled_cross_entropy3d
from ._mask_pair import select_mask_pairs
from ._maxpool import last_index_max_pool2d
from ._psroi import psroi_pool
from ._roi import roi_pool

__all__ = [
    "kernel_path",
    "last_index_max_pool2d",
    "psroi_pool",
    "roi_pool",
    "sampled_cross_entropy3d",
    "select_mask_pairs",
]
