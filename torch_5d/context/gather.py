"""All-gather: one collective brings every key to every rank, and backward gathers them again."""

import torch
from torch import Tensor

from torch_5d.context import order
from torch_5d.context.blocks import Backward, Forward, Kernel, zeros
from torch_5d.context.fused import Gradients
from torch_5d.context.ring import split
from torch_5d.context.tokens import Tokens
from torch_5d.core import collectives


def forward(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    softmax = Forward(kernel, q, v.shape[-1], sinks)
    softmax.add(kernel.route.tiles, *split(_gather(k, v, kernel.tokens), k))
    return softmax.result()


def backward(
    kernel: Kernel, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
) -> Gradients:
    group, size = kernel.tokens.group, kernel.tokens.size
    assert group is not None
    block = _gather(k, v, kernel.tokens)  # [b, s, h, k + v]
    sums, partial = Backward(kernel, grad, q, out, lse), zeros(block)  # [b, s, h, k + v] +cp
    sums.add(kernel.route.tiles, *split(block, k), *split(partial, k))
    partial = torch.cat([order.share(partial, size, rank, 1) for rank in range(size)])
    return sums.dq, *split(collectives.reduce_scatter(partial, 0, group), k)  # -> [b, s/cp, h, k + v]


def _gather(k: Tensor, v: Tensor, tokens: Tokens) -> Tensor:
    assert tokens.group is not None
    return order.join(collectives.all_gather(torch.cat([k, v], -1), 0, tokens.group).chunk(tokens.size), 1)
