"""The operators' CUDA forms, in Triton. Only `forms.py` imports this, when a GPU first needs one.

A kernel takes each tensor's strides, so no input is copied, and computes in fp32. Widths are compiled in, and
counts of tokens are not: other documents or other loads of experts compile nothing.
"""

import triton

from torch_5d.kernels.cuda.activation import gated_activation, gated_activation_backward
from torch_5d.kernels.cuda.loss import cross_entropy_gradient, softmax_moments, softmax_statistics
from torch_5d.kernels.cuda.merge import merge_attention
from torch_5d.kernels.cuda.norm import rms_norm, rms_norm_backward
from torch_5d.kernels.cuda.rotary import rotary

__all__ = [
    "cross_entropy_gradient",
    "gated_activation",
    "gated_activation_backward",
    "merge_attention",
    "rms_norm",
    "rms_norm_backward",
    "rotary",
    "softmax_moments",
    "softmax_statistics",
    "start",
]


def start() -> None:
    """Builds Triton's driver, and raises if that fails."""
    triton.runtime.driver.active.get_current_target()
