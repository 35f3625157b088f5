"""Quick matmuls for the trial runs of `parallelize`, which a dry run makes on the host at full width.

A trial's weights are overlapping rows of one short vector. A CPU would copy each out for every product.
"""

from typing import Any

import torch
from torch import Tensor

_LARGE = 2**18  # numbers in a weight


def product(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """`mm`, `addmm` or `bmm` of real tensors."""
    *bias, x, weight = args
    if weight.ndim == 3 and weight.numel() >= _LARGE * len(weight) > 0:
        return torch.stack([product(torch.mm, pair, {}) for pair in zip(x, weight, strict=True)])
    if kwargs or weight.ndim == 3 or weight.numel() < _LARGE or not weight.is_floating_point():
        return op(*args, **kwargs)
    (inputs, outputs), (down, across) = weight.shape, weight.stride()
    span = 1 + (inputs - 1) * down + (outputs - 1) * across
    if min(down, across) == 0 or 2 * len(x) * span > weight.numel():
        wide = torch.promote_types(x.dtype, torch.float32)  # Most CPUs emulate 16 bits.
        return op(*(y.to(wide) for y in args)).to(x.dtype)
    # y[n] = sum over k of x[k] v[k down + n across], which is a correlation.
    spread = x.new_zeros(len(x), 1 << span.bit_length(), dtype=torch.float64)
    spread[:, : inputs * down : down] = x
    vector = torch.fft.rfft(weight.as_strided((span,), (1,)).double(), spread.size(1))
    y = torch.fft.irfft(vector * torch.fft.rfft(spread).conj_physical())[:, : outputs * across : across]
    return sum(bias, y).to(x.dtype).contiguous()
