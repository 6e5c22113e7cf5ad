"""Which path an op takes."""

import torch


def kernel_path(device: torch.device | str, dtype: torch.dtype) -> str:
    """Which code the ops run for tensors of this device and dtype."""
    return "portable"
