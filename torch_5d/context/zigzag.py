"""Zig-zag order: which tokens each rank holds.

A sequence is padded and cut into 2 x size chunks, and rank r holds chunks r and 2 x size - 1 - r. An
early chunk sees few keys and a late one many, so a causal mask gives every rank the same work.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def local_length(length: int, size: int, multiple: int = 1) -> int:
    """How many tokens each rank holds, padding included."""
    step = multiple if size == 1 else math.lcm(2, multiple)
    return -(-length // (size * step)) * step


def spans(local: int, size: int, rank: int) -> list[range]:
    """The positions of a rank's `local` tokens, as ascending runs."""
    if size == 1:
        return [range(local)]
    chunk = local // 2
    return [range(i * chunk, (i + 1) * chunk) for i in (rank, 2 * size - 1 - rank)]


def share(x: Tensor, size: int, rank: int, dim: int) -> Tensor:
    """[..., s, ...] in natural order -> a copy of the rank's [..., s/size, ...]"""
    held = spans(x.shape[dim] // size, size, rank)
    return torch.cat([x.narrow(dim, span.start, len(span)) for span in held], dim)


def join(shares: Sequence[Tensor], dim: int) -> Tensor:
    """Every rank's [..., s/size, ...] -> [..., s, ...] in natural order"""
    halves = [x.tensor_split(2, dim) for x in shares]
    return torch.cat([early for early, _ in halves] + [late for _, late in reversed(halves)], dim)
