"""RMS norm, which keeps only its input and one number a token."""

from typing import Any

import torch
from torch import Tensor

from torch_5d.core.operators import applying
from torch_5d.kernels import forms


def _plain(x: Tensor, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor]:
    x = x.contiguous()
    wide = x.float()
    scale = torch.linalg.vector_norm(wide, dim=-1, keepdim=True)
    scale.square_().div_(x.size(-1)).add_(eps).rsqrt_()
    normed = x * scale if wide is x else wide.mul_(scale)
    if offset:  # In 16 bits, the sum would round a small weight away.
        return normed.mul_(weight.float() + offset).to(x.dtype), scale
    return normed.to(x.dtype).mul_(weight), scale


def _plain_backward(
    dy: Tensor, x: Tensor, weight: Tensor, scale: Tensor, offset: float, trains: bool
) -> list[Tensor]:
    dy, wide = dy.contiguous(), weight.float() + offset if offset else weight.float()
    # Not from layer norm's kernel, which sums the tokens in their own dtype.
    dweight = [(dy * x).mul_(scale.to(x.dtype)).reshape(-1, x.size(-1)).sum(0)] if trains else []
    dx, *_ = torch.ops.aten.native_layer_norm_backward.default(
        dy, x, weight.shape, torch.zeros_like(scale), scale, wide, None, [True, False, False]
    )
    # Told that the mean is zero, that kernel still takes the mean out of the gradient.
    total = (dy @ (wide.to(dy.dtype) if offset else weight)).unsqueeze(-1) * scale
    return [dx.add_(total.to(dx.dtype), alpha=1 / x.size(-1)), *dweight]


_forward = forms.define(
    "rms_norm",
    "(Tensor x, Tensor weight, float eps, float offset) -> (Tensor, Tensor)",
    _plain,
    lambda x, *_: (x.new_empty(x.shape), x.new_empty(*x.shape[:-1], 1, dtype=torch.float32)),
)
_backward = forms.define(
    "rms_norm_backward",
    "(Tensor dy, Tensor x, Tensor weight, Tensor scale, float offset, bool trains) -> Tensor[]",
    _plain_backward,
    lambda dy, x, weight, scale, offset, trains: [y.new_empty(y.shape) for y in (x, weight)[: 1 + trains]],
)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
        y, scale = _forward(x, weight, eps, offset)
        ctx.save_for_backward(x, weight, scale)
        ctx.offset = offset
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        dx, *dweight = _backward(dy, *ctx.saved_tensors, ctx.offset, ctx.needs_input_grad[1])
        return dx, dweight[0] if dweight else None, None, None


_apply = applying(_RMSNorm)


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> Tensor:
    """`x / rms(x) * (weight + offset)`, for one dtype of at most 32 bits."""
    return _apply(x, weight, eps, offset)
