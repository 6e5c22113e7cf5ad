"""Runs every op once. Prints each warning, the kernels that it took, and any slow module that it imported."""

import sys
import warnings

import torch

from gradcheck_cli import ops

warnings.simplefilter("always")
warnings.showwarning = lambda message, *_: print("warned" if "no C++ compiler" in str(message) else message)
maps = torch.randn(1, 4, 4, 4, requires_grad=True)
rois, weight = torch.tensor([[0, 0, 0, 3, 3]]), torch.ones(1, 1, 4, 4)
outputs = [
    ops.last_index_max_pool2d(maps, 2),
    ops.roi_pool(maps, rois, 2),
    ops.psroi_pool(maps, rois, 2),
    *ops.select_mask_pairs(maps, weight, maps, weight, 3),
    ops.sampled_cross_entropy3d(maps[:, :, None], weight.long()),
]
sum(output.sum() for output in outputs).backward()
print(ops.kernel_path("cpu", torch.float32), *sorted({"sympy", "torch._dynamo"} & set(sys.modules)))
