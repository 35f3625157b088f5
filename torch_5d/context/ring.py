"""The ring: at turn t each rank computes on the keys of the rank t places before it.

A block comes straight from its owner, cut to the keys that the mask shows, and its gradient goes straight
back. Every rank starts its messages in the same order, a turn ahead of their use. A block is keys and
values side by side: [batch, tokens, KV heads, key size + value size].
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from torch_5d.context.blocks import UNSEEN, Backward, Forward, Kernel, zeros
from torch_5d.context.fused import Gradients
from torch_5d.context.tokens import Route, Step
from torch_5d.context.unfused import wide
from torch_5d.core.collectives import Pending, exchange


def forward(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    if sinks is None and kernel.is_one_tile(q, k):
        out, lse = kernel.forward(kernel.route.tiles[0], q, k, v)
        return out.to(q.dtype).contiguous(), lse.clamp_(min=UNSEEN)
    blocks = _Blocks(kernel, k, v)
    softmax = Forward(kernel, q, v.shape[-1], sinks)
    softmax.add(kernel.route.tiles, k, v)
    for step in kernel.route.steps:
        softmax.add(step.tiles, *split(blocks.next(), k))
    return softmax.result()


def backward(
    kernel: Kernel, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
) -> Gradients:
    own = kernel.route.tiles
    if kernel.is_one_tile(q, k):
        return kernel.backward(own[0], (grad, q, out, lse), k, v)
    blocks = _Blocks(kernel, k, v)
    sums, dk, dv = Backward(kernel, grad, q, out, lse), zeros(k), zeros(v)
    returns = _Returns(kernel, dk, dv)
    # This rank's own tiles hide both the first block's way here and the last gradient's way back.
    sums.add(own[::2], k, v, dk, dv)
    for step in kernel.route.steps:
        returns.start(step, _block_gradient(sums, step, blocks.next(), k, v))
    sums.add(own[1::2], k, v, dk, dv)
    returns.finish()
    return sums.dq, dk, dv


def split(block: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    return block[..., : k.shape[-1]], block[..., k.shape[-1] :]


def _block_gradient(sums: Backward, step: Step, block: Tensor, k: Tensor, v: Tensor) -> Tensor:
    route = sums.kernel.route
    total = _empty_block(route, step.borrowed, k, v, wide(k)).zero_()
    sums.add(step.tiles, *split(block, k), *split(total, k))
    return total if total.dtype == k.dtype else _empty_block(route, step.borrowed, k, v, k.dtype).copy_(total)


def _empty_block(route: Route, tokens: int, k: Tensor, v: Tensor, dtype: torch.dtype) -> Tensor:
    """Blocks take buffers of one size, so the allocator reuses them and every turn has the same peak."""
    batch, heads, size = k.shape[0], k.shape[2], k.shape[3] + v.shape[3]
    buffer = k.new_empty(batch * route.widest * heads * size, dtype=dtype)
    return buffer[: batch * tokens * heads * size].view(batch, tokens, heads, size)


def _lent_parts(step: Step, block: Tensor, k: Tensor, v: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Pairs each part of a lent block with its place in this rank's own tensors."""
    parts = block.split([place.stop - place.start for place in step.lent], 1) if step.lent else ()
    for place, part in zip(step.lent, parts, strict=True):
        yield from zip(split(part, k), (k[:, place], v[:, place]), strict=True)


class _Blocks:
    """The borrowed blocks in turn. The first is on its way from the start, and the next while one is used."""

    def __init__(self, kernel: Kernel, k: Tensor, v: Tensor) -> None:
        self.route, self.group, self.k, self.v = kernel.route, kernel.tokens.group, k, v
        self.steps = iter(self.route.steps)
        self.flying = self._start()

    def next(self) -> Tensor:
        assert self.flying is not None
        block, pending = self.flying
        pending.wait()
        self.flying = self._start()
        return block

    def _start(self) -> tuple[Tensor, Pending] | None:
        step, k, v = next(self.steps, None), self.k, self.v
        if step is None or self.group is None:
            return None
        lent = _empty_block(self.route, step.lent_count, k, v, k.dtype)
        for part, own in _lent_parts(step, lent, k, v):
            part.copy_(own)
        arriving = _empty_block(self.route, step.borrowed, k, v, k.dtype)
        return arriving, exchange([(step.borrower, lent)], [(step.owner, arriving)], self.group)


class _Returns:
    """Sends each borrowed block's gradient to its owner, and adds up those that come back."""

    def __init__(self, kernel: Kernel, dk: Tensor, dv: Tensor) -> None:
        self.route, self.group, self.dk, self.dv = kernel.route, kernel.tokens.group, dk, dv
        self.flying: tuple[Step, Tensor, Pending] | None = None

    def start(self, step: Step, d_block: Tensor) -> None:
        assert self.group is not None
        self.finish()
        arriving = _empty_block(self.route, step.lent_count, self.dk, self.dv, d_block.dtype)
        pending = exchange([(step.owner, d_block)], [(step.borrower, arriving)], self.group)
        self.flying = step, arriving, pending

    def finish(self) -> None:
        if self.flying is not None:
            (step, arrived, pending), self.flying = self.flying, None
            pending.wait()
            for part, own in _lent_parts(step, arrived, self.dk, self.dv):
                own.add_(part)
