"""Cutting a whole sequence into the ranks' shares, and joining them again.

A whole tensor is the same on every rank, and so is its gradient. So each function is the other's
backward, and nothing is summed.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from torch_5d.context import zigzag
from torch_5d.core.comm import collectives


def shard(x: Tensor, group: ProcessGroup, dim: int) -> Tensor:
    """This rank's share of `x` along `dim`, padded with zeros and in zig-zag order.

    `x` is the same on every rank. Backward gathers, so that every rank gets the whole gradient of `x`.
    """
    if group.size() == 1:
        return x
    return _Move.apply(x, group, dim, _cut, zigzag.local_length(x.shape[dim], group.size()))


def unshard(x: Tensor, group: ProcessGroup, dim: int, length: int | None = None) -> Tensor:
    """The whole sequence in natural order, on every rank, cut to its true `length` if that is given.

    Every rank computes the same loss from the result. Backward keeps this rank's share of the gradient.
    """
    return _Move.apply(x, group, dim, _gather, true_length(x.shape[dim], group.size(), length))


def true_length(local: int, size: int, length: int | None) -> int:
    """`length`, checked against shares of `local` tokens, or all that they hold."""
    if size > 1 and local % 2:
        raise ValueError(
            f"A share in zig-zag order has an even length, and this one has {local}. "
            "Cut the sequence with torch_5d.context.shard."
        )
    if length is not None and not 0 < length <= local * size:
        raise ValueError(
            f"length={length} does not fit {size} shares of {local} tokens. "
            f"Pass the length before sharding, from 1 to {local * size}."
        )
    return local * size if length is None else length


def _cut(x: Tensor, group: ProcessGroup, dim: int, local: int) -> Tensor:
    held = zigzag.spans(local, group.size(), group.rank())
    parts = [x[(slice(None),) * (dim % x.ndim) + (slice(span.start, span.stop),)] for span in held]
    shape = list(x.shape)
    shape[dim] = local - sum(part.shape[dim] for part in parts)
    return torch.cat([*parts, x.new_zeros(shape)], dim)


def _gather(x: Tensor, group: ProcessGroup, dim: int, length: int) -> Tensor:
    shares = collectives.all_gather(x.unsqueeze(0), 0, group).unbind()
    whole = zigzag.join(shares, dim)
    # Autograd forbids changing a view that a Function returns in place.
    return whole if length == whole.shape[dim] else whole.narrow(dim, 0, length).clone()


class _Move(torch.autograd.Function):
    """`_cut` or `_gather`, to `length` tokens. Backward is the other one."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: ProcessGroup, dim: int, move: Any, length: int) -> Tensor:
        ctx.undo = (group, dim, _gather if move is _cut else _cut, x.shape[dim])
        return move(x, group, dim, length)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Move.apply(grad, *ctx.undo), None, None, None, None
