"""A tile as a call: the CPU's way, and a GPU's for what its variable-length kernels cannot do."""

import math
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from torch_5d.kernels.attention import fused, unfused
from torch_5d.kernels.attention.call import Gradients, KernelCall, Scoring, autocasts
from torch_5d.kernels.attention.masks import Documents
from torch_5d.kernels.attention.tiles import Tile, TileMask

BY_IDS = TileMask.KEYS | TileMask.DOCUMENTS


class TileCall(KernelCall):
    """With `keeps`, its mask is built once for all layers."""

    def __init__(self, tile: Tile, documents: Documents, fuses: bool, keeps: bool) -> None:
        super().__init__(tile.rows, tile.q, tile.k)
        self.tile, self.documents, self.fuses, self.keeps = tile, documents, fuses, keeps
        self.causal, self.by_ids = tile.mask is TileMask.CAUSAL, bool(tile.mask & BY_IDS)
        self.masked = self.by_ids or TileMask.BAND in tile.mask
        self.kept: Tensor | None = None

    def bias(self, like: Tensor) -> Tensor | None:
        """The tile's mask as 0 and -inf, if it needs one. It broadcasts to [rows, heads, queries, keys]."""
        if not self.masked or self.kept is not None:
            return self.kept
        tile = self.tile
        bias = (
            tile.band.bias(tile.queries, tile.keys, like)[None, None] if TileMask.BAND in tile.mask else None
        )
        if self.by_ids:
            queries = tile.queries if TileMask.DOCUMENTS in tile.mask else tile.queries[:1]
            hidden = self.documents.hidden(tile.rows, queries, tile.keys, like.device).unsqueeze(1)
            bias = torch.where(hidden, -math.inf, like.new_zeros(()) if bias is None else bias)
        if self.keeps and not torch.is_inference_mode_enabled():
            self.kept = bias
        return bias

    def alone(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
        if not self.fuses:
            return super().alone(q, k, v, scoring)
        tensors = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        out, lse = fused.forward(*tensors, self.bias(q), self.causal, scoring.scale)
        return out.transpose(1, 2), lse.transpose(1, 2)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
        bias, tensors = self.bias(q), (q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        if self.fuses:
            out, lse = fused.forward(*tensors, bias, self.causal, scoring.scale)
            if bias is not None and self.by_ids:
                # The kernels report 0, not -inf, for a query that sees no key. The band alone leaves none.
                lse = lse + bias.amax(-1)
        else:
            with _no_autocast(q):
                out, lse = unfused.forward(*tensors, bias, self._seeded(scoring))
        return out.transpose(1, 2), lse.transpose(1, 2)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scoring: Scoring
    ) -> Gradients:
        bias = self.bias(q)
        grad, q, k, v, out, lse = (x.transpose(1, 2) for x in (grad, q, k, v, out, lse))
        if self.fuses:
            dq, dk, dv = fused.backward(grad, q, k, v, out, lse, bias, self.causal, scoring.scale)
        else:
            with _no_autocast(q):
                dq, dk, dv = unfused.backward(grad, q, k, v, out, lse, bias, self._seeded(scoring))
        return dq.transpose(1, 2), dk.transpose(1, 2), dv.transpose(1, 2)

    def _seeded(self, scoring: Scoring) -> Scoring:
        tile = self.tile
        seed = hash((scoring.seed, tile.rows.start or 0, tile.queries.start, tile.keys.start))
        return scoring._replace(seed=seed % 2**63)


def _no_autocast(x: Tensor) -> AbstractContextManager[object]:
    return torch.autocast(x.device.type, enabled=False) if autocasts(x) else nullcontext()
