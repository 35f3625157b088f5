"""All-gather: one collective brings every key to every rank, and backward gathers them again."""

import torch
from torch import Tensor

from torch_5d.context.online_softmax import Kernel, OnlineSoftmax, OnlineSoftmaxBackward, PartialSum
from torch_5d.context.ring import split
from torch_5d.context.tokens import Tokens
from torch_5d.core.comm import collectives
from torch_5d.kernels.attention.call import wide


def forward(
    kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, up: Tensor | None, sinks: Tensor | None
) -> tuple[Tensor, Tensor]:
    softmax = OnlineSoftmax(kernel, q, up)
    softmax.add(kernel.route.calls, *split(_gather(k, v, kernel.tokens), k))
    return softmax.result(sinks)


def backward(
    kernel: Kernel, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, up: Tensor | None, out: Tensor, lse: Tensor
) -> tuple[Tensor, ...]:
    group, size = kernel.tokens.group, kernel.tokens.size
    assert group is not None
    block = _gather(k, v, kernel.tokens)  # [b, s, h, k + v]
    sums = OnlineSoftmaxBackward(kernel, grad, q, up, out, lse)
    partial = torch.zeros_like(block, dtype=wide(k))  # +cp
    dk, dv = map(PartialSum.into, split(partial, k))
    sums.add(kernel.route.calls, *split(block, k), dk, dv)
    del dk, dv
    partial = torch.cat([kernel.tokens.layout.share(partial, rank, 1) for rank in range(size)])
    return sums.results(*split(collectives.reduce_scatter(partial, 0, group), k))  # -> [b, s/cp, h, k + v]


def _gather(k: Tensor, v: Tensor, tokens: Tokens) -> Tensor:
    assert tokens.group is not None
    blocks = collectives.all_gather(torch.cat([k, v], -1), 0, tokens.group)
    return tokens.layout.join(blocks.chunk(tokens.size), 1)
