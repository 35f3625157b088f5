"""Copying tokens' rows to their destinations, and summing what comes back."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_5d.core import memory
from torch_5d.core.differentiable import Transfer


def count(index: Tensor, size: int, weights: Tensor | None = None) -> Tensor:
    """`bincount`, without its wait for the device."""
    ones = torch.ones_like(index) if weights is None else weights.to(index.dtype).expand_as(index)
    return index.new_zeros(size).scatter_add_(0, index.flatten(), ones.flatten())


def spread(index: Tensor, tokens: int) -> Transfer:
    """[tokens, h] -> [len(index), h]: row i is token `index[i]`. Its adjoint sums each token's rows.

    `index_add_` would sum in the rows' own precision, and on a GPU in no repeatable order.
    """
    order, copies = index.argsort(stable=True), count(index, tokens)
    starts = copies.cumsum(0) - copies

    def add(rows: Tensor) -> Tensor:
        if len(index) == 0:
            return rows.new_zeros(tokens, rows.size(1))
        return F.embedding_bag(order, rows.detach().contiguous(), starts, mode="sum")

    def copy(x: Tensor) -> Tensor:
        return torch.index_select(
            x.detach(), 0, index, out=memory.empty((len(index), x.size(1)), x.dtype, x.device)
        )

    return Transfer(copy, add)
