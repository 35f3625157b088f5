"""What a device can do."""

import functools

import torch


@functools.cache
def is_ampere_or_later(device: torch.device) -> bool:
    """Triton needs such a GPU, and so do matmuls from 16 bits into fp32. The meta device stands for one."""
    if device.type != "cuda" or torch.version.hip:
        return device.type == "meta"
    return torch.cuda.get_device_capability(device) >= (8, 0)
