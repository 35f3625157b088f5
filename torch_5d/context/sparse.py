"""Attention to the keys that an indexer selected for each query, over a sharded sequence.

A query may select any earlier key of its document, so keys are all-gathered, and again in the backward pass.
Queries run a tile at a time, under a mask that is never whole.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from torch_5d.context.sequences import Run, Sequences
from torch_5d.context.tokens import Tokens
from torch_5d.core import activation_checkpointing
from torch_5d.core.comm import collectives
from torch_5d.kernels.attention.call import wide

_MASK, _LEAST = 2**26, 64  # the most entries of a tile's mask, and the fewest of its queries


def attend_selected(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tokens: Tokens,
    selected: Tensor,
    *,
    scale: float | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    seed: int = 0,
) -> Tensor:
    """q, k and v are [b, heads, s/cp, size]. `selected` is [b, s/cp, keys]: places in the row, or -1.

    A query that has no key gives zeros.
    """
    seed += int(torch.randint(2**62, (), device="cpu")) if dropout else 0
    tiles = _Tiles(Sequences.of(tokens, q.device), selected, scale, dropout, seed)
    return _Selected.apply(tiles, *(x.transpose(1, 2) for x in (q, k, v)), sinks).transpose(1, 2)


def gathered(x: Tensor, sequences: Sequences) -> Tensor:
    """[b, s/cp, ...] -> [b, s, ...] in natural order, with no gradient"""
    if sequences.size == 1:
        return x
    return sequences.layout.join(collectives.all_gather(x, 1, sequences.group).chunk(sequences.size, 1), 1)


def _scattered(x: Tensor, sequences: Sequences) -> Tensor:
    """[b, s, ...] +cp -> [b, s/cp, ...]"""
    if sequences.size == 1:
        return x
    shares = [sequences.layout.share(x, rank, 1) for rank in range(sequences.size)]
    return collectives.reduce_scatter(torch.cat(shares, 1), 1, sequences.group)


class _Tiles:
    def __init__(
        self, sequences: Sequences, selected: Tensor, scale: float | None, dropout: float, seed: int
    ) -> None:
        self.sequences, self.selected = sequences, selected
        self.scale, self.dropout, self.seed = scale, dropout, seed

    def of(self, q: Tensor, k: Tensor, sinks: Tensor | None) -> Iterator[tuple[Run, Any, Any]]:
        """Each tile, with the index of its queries and that of the keys that they may select."""
        copies = q.size(2) // (k.size(2) if sinks is None else 1)
        for run in self.sequences.runs(len(q)):
            for tile in run.parts(max(_MASK // (copies * len(run.document)), _LEAST)):
                yield tile, (tile.row, tile.own), (tile.row, slice(tile.document.start, tile.places.stop))

    def attend(self, tile: Run, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        """On [tokens, heads, size]. A last key of zeros is the sink, or takes a query with no other."""
        (queries, heads, _), (keys, kv_heads, _) = q.shape, k.shape
        selected = self.selected[tile.row, tile.own].long() - tile.document.start
        valid = (selected >= 0) & (selected < keys)
        bias = q.new_full((queries, keys + 1), -torch.inf).scatter_(1, selected.where(valid, keys), 0.0)
        if sinks is None:
            bias[:, keys].fill_(0.0).masked_fill_(valid.any(1), -torch.inf)
            bias = bias.repeat(heads // kv_heads, 1)[None]
        else:
            last = sinks.to(q.dtype)[:, None, None].expand(-1, queries, 1)
            bias = torch.cat([bias[:, :keys].expand(heads, -1, -1), last], 2).view(kv_heads, -1, keys + 1)
        # The heads of a group run as more queries, since the fused kernels take no mask with GQA.
        q = q.transpose(0, 1).reshape(1, kv_heads, -1, q.size(2))
        k, v = (F.pad(x, (0, 0, 0, 0, 0, 1)).transpose(0, 1)[None] for x in (k, v))
        with self._dropping(tile, q.device):
            out = F.scaled_dot_product_attention(q, k, v, bias[None], self.dropout, scale=self.scale)
        return out.reshape(heads, queries, -1).transpose(0, 1)

    @contextlib.contextmanager
    def _dropping(self, tile: Run, device: torch.device) -> Iterator[None]:
        """So that the backward pass drops what the forward pass did."""
        with torch.random.fork_rng([device] if device.type == "cuda" else [], enabled=bool(self.dropout)):
            if self.dropout:
                generators = torch.cuda.default_generators[device.index :] if device.type == "cuda" else ()
                generator = next(iter(generators), torch.default_generator)
                generator.manual_seed(hash((self.seed, tile.row, tile.places.start)) % 2**63)
            yield


class _Selected(torch.autograd.Function):
    """On [b, s/cp, heads, size]."""

    @staticmethod
    def forward(ctx: Any, tiles: _Tiles, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        def compute() -> Tensor:
            out, keys, values = (
                q.new_zeros(*q.shape[:3], v.size(3)),
                *(gathered(x, tiles.sequences) for x in (k, v)),
            )
            for tile, own, seen in tiles.of(q, k, sinks):
                out[own] = tiles.attend(tile, q[own], keys[seen], values[seen], sinks)
            return out

        ctx.tiles = tiles
        ctx.save_for_backward(q, k, v, sinks)
        return activation_checkpointing.save_or_reuse(compute).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v, sinks), tiles = ctx.saved_tensors, ctx.tiles
        keys, values = (gathered(x, tiles.sequences) for x in (k, v))
        sums = [torch.zeros_like(q), *(torch.zeros_like(x, dtype=wide(x)) for x in (keys, values))]
        sinks = None if sinks is None else sinks.detach().requires_grad_()
        for tile, own, seen in tiles.of(q, k, sinks):
            leaves = [x.detach().requires_grad_() for x in (q[own], keys[seen], values[seen])]
            with torch.enable_grad():
                tiles.attend(tile, leaves[0], leaves[1], leaves[2], sinks).backward(grad[own])
            for total, place, leaf in zip(sums, (own, seen, seen), leaves, strict=True):
                assert leaf.grad is not None
                total[place] += leaf.grad
        d_keys, d_values = (_scattered(x, tiles.sequences).to(k.dtype) for x in sums[1:])
        return None, sums[0], d_keys, d_values, None if sinks is None else sinks.grad
