"""The rotary embedding of queries and keys together, by constant tables."""

from typing import Any

import torch
from torch import Tensor

from torch_5d.core.operators import applying
from torch_5d.kernels import forms


def _plain(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, backward: bool
) -> tuple[Tensor, Tensor]:
    size, sign = cos.size(-1), -1 if backward else 1
    cos, (first, second) = cos.unsqueeze(1), sin.unsqueeze(1).chunk(2, -1)
    if interleaved:
        cos, second = cos[..., : size // 2], first
    elif backward:
        first, second = second, first

    def turned(x: Tensor) -> Tensor:
        if size == x.size(-1) and not interleaved:
            y = x * cos
            (a, b), (new_a, new_b) = x.chunk(2, -1), y.chunk(2, -1)
        else:
            y = torch.empty_like(x)
            a, b = _partners(x[..., :size], interleaved and not backward)
            new_a, new_b = _partners(y[..., :size], interleaved and backward)
            torch.mul(a, cos[..., : size // 2], out=new_a)
            torch.mul(b, cos[..., -size // 2 :], out=new_b)
            y[..., size:] = x[..., size:]
        new_a.addcmul_(b, first, value=-sign)
        new_b.addcmul_(a, second, value=sign)
        return y

    return turned(q), turned(k)


def _partners(x: Tensor, neighbours: bool) -> tuple[Tensor, ...]:
    return (x[..., 0::2], x[..., 1::2]) if neighbours else x.chunk(2, -1)


_rotate = forms.define(
    "rotary",
    "(Tensor q, Tensor k, Tensor cos, Tensor sin, bool interleaved, bool backward) -> (Tensor, Tensor)",
    _plain,
    lambda q, k, *_: (torch.empty_like(q), torch.empty_like(k)),
)


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        ctx.interleaved = interleaved
        return _rotate(q, k, cos, sin, interleaved, False)

    @staticmethod
    def backward(ctx: Any, dq: Tensor, dk: Tensor) -> tuple[Tensor | None, ...]:
        return *_rotate(dq, dk, *ctx.saved_tensors, ctx.interleaved, True), None, None, None


_apply = applying(_Rotary)


def rotary(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> tuple[Tensor, Tensor]:
    """Turns the first `size` features of each head: each in their first half with its partner in the second.

    q and k are [rows, heads, tokens, features], and the tables [rows or 1, tokens, size]. If `interleaved`,
    as in DeepSeek-V3, partners come in as neighbours and leave in halves, and both use a table's first half.
    """
    return _apply(q, k, cos, sin, interleaved)
