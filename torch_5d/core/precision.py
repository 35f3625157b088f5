"""The three dtypes of a weight.

    model      as the user loaded it, and as it is exported
    master     what a rank stores, and the optimizer updates
    compute    what the blocks see

A weight that its model family keeps in fp32, such as a router's, is never narrowed to 16 bits.
"""

import torch


def compute_dtype(own: torch.dtype, param_dtype: torch.dtype | None, kept_in_fp32: bool) -> torch.dtype:
    if param_dtype is None:
        return own
    return torch.float32 if kept_in_fp32 and param_dtype.itemsize < 4 <= own.itemsize else param_dtype


def master_dtype(own: torch.dtype, asked: torch.dtype | None, kept_in_fp32: bool) -> torch.dtype:
    """Of a trainable weight. In 16 bits most of an optimizer's updates would round to nothing."""
    if asked is None:
        return torch.promote_types(own, torch.float32)
    return compute_dtype(own, asked, kept_in_fp32)
