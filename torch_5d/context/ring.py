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
from torch_5d.context.tokens import Step
from torch_5d.core.collectives import Pending, exchange


def forward(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    if sinks is None and kernel.is_one_tile(q, k):
        out, lse = kernel.forward(kernel.route.tiles[0], q, k, v)
        return out.to(q.dtype).contiguous(), lse.clamp_(min=UNSEEN)
    blocks = _Blocks(kernel, k, v)
    softmax = Forward(kernel, q, v.shape[-1], sinks)
    softmax.add(kernel.route.tiles, k, v)
    for step, block in blocks:
        softmax.add(step.tiles, *split(block, k))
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
    for step, block in blocks:
        d_block = zeros(block)
        sums.add(step.tiles, *split(block, k), *split(d_block, k))
        returns.start(step, d_block.to(k.dtype))
    sums.add(own[1::2], k, v, dk, dv)
    returns.finish()
    return sums.dq, dk, dv


def split(block: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    return block[..., : k.shape[-1]], block[..., k.shape[-1] :]


def _empty_block(tokens: int, k: Tensor, v: Tensor, dtype: torch.dtype) -> Tensor:
    return k.new_empty(k.shape[0], tokens, k.shape[2], k.shape[3] + v.shape[3], dtype=dtype)


def _lent_parts(step: Step, block: Tensor, k: Tensor, v: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Pairs each part of a lent block with its place in this rank's own tensors."""
    parts = block.split([place.stop - place.start for place in step.lent], 1) if step.lent else ()
    for place, part in zip(step.lent, parts, strict=True):
        yield from zip(split(part, k), (k[:, place], v[:, place]), strict=True)


class _Blocks:
    """The borrowed blocks in turn. The first is on its way from the start, and the next while one is used."""

    def __init__(self, kernel: Kernel, k: Tensor, v: Tensor) -> None:
        self.steps, self.group, self.k, self.v = kernel.route.steps, kernel.tokens.group, k, v
        self._start(0)

    def __iter__(self) -> Iterator[tuple[Step, Tensor]]:
        for turn, step in enumerate(self.steps):
            self.pending.wait()
            block = self.arriving
            self._start(turn + 1)
            yield step, block

    def _start(self, turn: int) -> None:
        if turn == len(self.steps):
            return
        assert self.group is not None
        step, k, v = self.steps[turn], self.k, self.v
        lent = _empty_block(step.lent_count, k, v, k.dtype)
        for part, own in _lent_parts(step, lent, k, v):
            part.copy_(own)
        self.arriving = _empty_block(step.borrowed, k, v, k.dtype)
        self.pending = exchange([(step.borrower, lent)], [(step.owner, self.arriving)], self.group)


class _Returns:
    """Sends each borrowed block's gradient to its owner, and adds up those that come back."""

    def __init__(self, kernel: Kernel, dk: Tensor, dv: Tensor) -> None:
        self.group, self.dk, self.dv = kernel.tokens.group, dk, dv
        self.flying: tuple[Step, Tensor, Pending] | None = None

    def start(self, step: Step, d_block: Tensor) -> None:
        assert self.group is not None
        self.finish()
        arriving = _empty_block(step.lent_count, self.dk, self.dv, d_block.dtype)
        pending = exchange([(step.owner, d_block)], [(step.borrower, arriving)], self.group)
        self.flying = step, arriving, pending

    def finish(self) -> None:
        if self.flying is not None:
            (step, arrived, pending), self.flying = self.flying, None
            pending.wait()
            for part, own in _lent_parts(step, arrived, self.dk, self.dv):
                own.add_(part)
