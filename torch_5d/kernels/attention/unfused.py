"""One tile with its scores in memory, for what the fused kernels cannot express: soft caps and dropout.

Shapes are as in `fused`. The query heads of one KV head are folded into its rows, so keys are not repeated.
"""

import torch
from torch import Tensor

from torch_5d.kernels.attention.call import Gradients, Scoring, wide


def forward(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scoring: Scoring) -> tuple[Tensor, Tensor]:
    q, k, v = (x.to(wide(x)) for x in (q, k, v))
    scores = _hide(_scores(q, k, scoring), bias)
    top = scores.amax(-1, keepdim=True).nan_to_num_(neginf=0.0)
    weights = scores.sub_(top).exp_()
    total = weights.sum(-1, keepdim=True)  # At least 1, or 0 for a query that sees no key.
    if scoring.dropout:
        weights *= _kept(weights, scoring)
    return _by_head(weights, v).div_(total.clamp(min=1.0)), (top + total.log()).squeeze(-1)


def backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    bias: Tensor | None,
    scoring: Scoring,
) -> Gradients:
    grad, q, k, v = (x.to(wide(x)) for x in (grad, q, k, v))
    scores = _scores(q, k, scoring)
    slope = 1 - (scores / scoring.softcap).square_() if scoring.softcap else None
    weights = _hide(scores, bias).sub_(lse.unsqueeze(-1)).exp_()
    d_weights = _by_head(grad, v.mT)
    kept = _kept(weights, scoring) if scoring.dropout else None
    if kept is not None:
        d_weights *= kept
    dv = _fold(weights if kept is None else kept.mul_(weights), v).mT @ _fold(grad, v)
    d_scores = d_weights.sub_((grad * out).sum(-1, keepdim=True)).mul_(weights)
    if slope is not None:
        d_scores *= slope
    dk = _fold(d_scores, k).mT @ _fold(q, k)
    return _by_head(d_scores, k).mul_(scoring.scale), dk.mul_(scoring.scale), dv


def _fold(x: Tensor, kv: Tensor) -> Tensor:
    """[b, heads, queries, n] -> [b, KV heads, group x queries, n]"""
    return x.reshape(*kv.shape[:2], -1, x.shape[-1])


def _by_head(x: Tensor, kv: Tensor) -> Tensor:
    """[b, heads, queries, n] @ [b, KV heads, n, m] -> [b, heads, queries, m]"""
    return (_fold(x, kv) @ kv).view(*x.shape[:3], -1)


def _scores(q: Tensor, k: Tensor, scoring: Scoring) -> Tensor:
    if scoring.softcap:
        return _by_head(q * (scoring.scale / scoring.softcap), k.mT).tanh_().mul_(scoring.softcap)
    return _by_head(q * scoring.scale, k.mT)


def _hide(scores: Tensor, bias: Tensor | None) -> Tensor:
    return scores if bias is None else scores.add_(bias)


def _kept(weights: Tensor, scoring: Scoring) -> Tensor:
    """0 for a dropped weight, and 1 / (1 - p) for the others."""
    generator = torch.Generator(weights.device if not weights.is_meta else "cpu").manual_seed(scoring.seed)
    kept = torch.rand(weights.shape, generator=generator, dtype=weights.dtype, device=weights.device)
    return kept.ge_(scoring.dropout).mul_(1 / (1 - scoring.dropout) if scoring.dropout < 1 else 0.0)
