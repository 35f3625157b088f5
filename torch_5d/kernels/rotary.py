"""The rotary embedding of queries and keys together, by constant tables."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from torch_5d.kernels import forms


def _plain(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, backward: bool
) -> tuple[Tensor, Tensor]:
    size = cos.size(-1)
    half, cos, sign = size // 2, cos[:, None], -1 if backward else 1
    first, second = sin[:, None].chunk(2, -1)
    if interleaved:
        cos, second = cos[..., :half], first
    elif backward:
        first, second = second, first
    halves, pairs = (slice(half), slice(half, size)), (slice(0, size, 2), slice(1, size, 2))
    read = pairs if interleaved and not backward else halves
    written = pairs if interleaved and backward else halves

    def turned(x: Tensor) -> Tensor:
        whole = not interleaved and size == x.size(-1)
        y = x * cos if whole else torch.empty_like(x)
        a, b, new_a, new_b = x[..., read[0]], x[..., read[1]], y[..., written[0]], y[..., written[1]]
        if not whole:
            torch.mul(a, cos[..., :half], out=new_a)
            torch.mul(b, cos[..., -half:], out=new_b)
            y[..., size:] = x[..., size:]
        new_a.addcmul_(b, first, value=-sign)
        new_b.addcmul_(a, second, value=sign)
        return y

    return turned(q), turned(k)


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
    @once_differentiable
    def backward(ctx: Any, dq: Tensor, dk: Tensor) -> tuple[Tensor | None, ...]:
        return *_rotate(dq, dk, *ctx.saved_tensors, ctx.interleaved, True), None, None, None


def rotary(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> tuple[Tensor, Tensor]:
    """Turns the first `size` features of each head: each in their first half with its partner in the second.

    q and k are [rows, heads, tokens, features], and the tables [rows or 1, tokens, size]. If `interleaved`,
    as in DeepSeek-V3, partners come in as neighbours and leave in halves, and both use a table's first half.
    """
    return _Rotary.apply(q, k, cos, sin, interleaved)
