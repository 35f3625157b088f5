"""This rank's queries against one block of keys after another, with running sums in fp32.

Tensors are [batch, tokens, heads, size], and `lse` is [batch, tokens, heads].
"""

import math
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from torch_5d.context import fused, unfused
from torch_5d.context.checks import autocasts
from torch_5d.context.masks import Band
from torch_5d.context.tiles import Grain, Mask, Tile
from torch_5d.context.tokens import Tokens
from torch_5d.context.unfused import Scoring, wide
from torch_5d.core import compat

# The lse of a query that has seen no key. Unlike -inf, it can be subtracted from a hidden score.
UNSEEN = -1e30
BY_IDS = Mask.KEYS | Mask.DOCUMENTS

# The CPU kernel skips hidden keys only 512 at a time, so strips of 128 save a third of a short triangle.
CPU = Grain(strip=128, width=8192, core=512, triangle=128)
CPU_NARROW = Grain(strip=256, width=8192, core=512, triangle=256)
CPU_UNFUSED = Grain(strip=128, width=512, core=512, triangle=0, bounded=True)
GPU = Grain(strip=1024, width=8192, core=1024, triangle=sys.maxsize)
GPU_UNFUSED = Grain(strip=1024, width=2048, core=1024, triangle=0, bounded=True)


def grain_for(q: Tensor, fuses: bool) -> Grain:
    if not q.is_cpu or compat.is_fake(q):  # Fake tensors stand for a GPU's.
        return GPU if fuses else GPU_UNFUSED
    if not fuses:
        return CPU_UNFUSED
    # With only a head or two, a call costs more than a thinner strip saves.
    return CPU if q.numel() > 128 * q.shape[1] else CPU_NARROW


class Kernel:
    """Computes the tiles of one call of attention."""

    def __init__(self, q: Tensor, tokens: Tokens, band: Band, scoring: Scoring) -> None:
        self.tokens, self.band, self.scoring = tokens, band, scoring
        self.fuses = not scoring.softcap and not scoring.dropout and fused.supports(q)
        self.route = tokens.route(band, grain_for(q, self.fuses))

    def forward(self, tile: Tile, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        bias = self.bias(tile, q)
        q, k, v = _cut(q, tile.rows, tile.q), _cut(k, tile.rows, tile.k), _cut(v, tile.rows, tile.k)
        if self.fuses:
            out, lse = fused.forward(q, k, v, bias, tile.mask is Mask.CAUSAL, self.scoring.scale)
            if bias is not None and tile.mask & BY_IDS:
                # The kernels report 0, not -inf, for a query that sees no key. The band alone leaves none.
                lse = lse + bias.amax(-1)
        else:
            with _no_autocast(q):
                out, lse = unfused.forward(q, k, v, bias, self._seeded(tile))
        return out.transpose(1, 2), lse.transpose(1, 2)

    def backward(self, tile: Tile, by_query: Sequence[Tensor], k: Tensor, v: Tensor) -> fused.Gradients:
        """`by_query` is the output's gradient, q, the output and lse."""
        bias = self.bias(tile, k)
        grad, q, out, lse = (_cut(x, tile.rows, tile.q) for x in by_query)
        tensors = (grad, q, _cut(k, tile.rows, tile.k), _cut(v, tile.rows, tile.k), out, lse)
        if self.fuses:
            dq, dk, dv = fused.backward(*tensors, bias, tile.mask is Mask.CAUSAL, self.scoring.scale)
        else:
            with _no_autocast(q):
                dq, dk, dv = unfused.backward(*tensors, bias, self._seeded(tile))
        return dq.transpose(1, 2), dk.transpose(1, 2), dv.transpose(1, 2)

    def is_one_tile(self, q: Tensor, k: Tensor) -> bool:
        """Whether one tile covers all of `q` and `k`, which leaves nothing to merge."""
        if self.route.steps or len(self.route.tiles) != 1:
            return False
        (tile,) = self.route.tiles
        return (tile.rows, len(tile.queries), len(tile.keys)) == (slice(None), q.shape[1], k.shape[1])

    def bias(self, tile: Tile, q: Tensor) -> Tensor | None:
        """The tile's mask as 0 and -inf, if it needs one. It broadcasts to [rows, heads, queries, keys]."""
        bias = self.band.bias(tile.queries, tile.keys, q)[None, None] if Mask.BAND in tile.mask else None
        if tile.mask & BY_IDS:
            queries = tile.queries if Mask.DOCUMENTS in tile.mask else tile.queries[:1]
            hidden = self.tokens.documents.hidden(tile.rows, queries, tile.keys, q.device).unsqueeze(1)
            bias = torch.where(hidden, -math.inf, q.new_zeros(()) if bias is None else bias)
        return bias

    def _seeded(self, tile: Tile) -> Scoring:
        seed = hash((self.scoring.seed, tile.rows.start or 0, tile.queries.start, tile.keys.start))
        return self.scoring._replace(seed=seed % 2**63)


def _no_autocast(x: Tensor) -> AbstractContextManager[object]:
    return torch.autocast(x.device.type, enabled=False) if autocasts(x) else nullcontext()


def _cut(x: Tensor, rows: slice, tokens: slice) -> Tensor:
    return x[rows, tokens].transpose(1, 2)


class Forward:
    """The softmax over the keys so far. A sink is a first key, whose value is zero."""

    def __init__(self, kernel: Kernel, q: Tensor, v_size: int, sinks: Tensor | None) -> None:
        self.kernel, self.q = kernel, q
        self.out = q.new_zeros(*q.shape[:3], v_size, dtype=wide(q))
        self.lse = q.new_full(q.shape[:3], UNSEEN, dtype=wide(q))
        if sinks is not None:
            self.lse.copy_(sinks).clamp_(min=UNSEEN)

    def add(self, tiles: Sequence[Tile], k: Tensor, v: Tensor) -> None:
        for tile in tiles:
            out, lse = self.kernel.forward(tile, self.q, k, v)
            so_far = self.lse[tile.rows, tile.q]
            weight = (lse - so_far).sigmoid_().unsqueeze(-1)
            self.out[tile.rows, tile.q].lerp_(out.to(weight.dtype), weight)
            so_far.copy_(torch.logaddexp(so_far, lse))

    def result(self) -> tuple[Tensor, Tensor]:
        return self.out.to(self.q.dtype), self.lse


class Backward:
    """The queries' gradient from the keys so far."""

    def __init__(self, kernel: Kernel, grad: Tensor, q: Tensor, out: Tensor, lse: Tensor) -> None:
        self.kernel, self.by_query = kernel, (grad, q, out, lse)
        self.dq = zeros(q)

    def add(self, tiles: Sequence[Tile], k: Tensor, v: Tensor, dk: Tensor, dv: Tensor) -> None:
        for tile in tiles:
            parts = self.kernel.backward(tile, self.by_query, k, v)
            for total, tokens, part in zip((self.dq, dk, dv), (tile.q, tile.k, tile.k), parts, strict=True):
                total[tile.rows, tokens].add_(part)


def zeros(x: Tensor) -> Tensor:
    """The start of a sum of gradients for `x`."""
    return x.new_zeros(x.shape, dtype=wide(x))
