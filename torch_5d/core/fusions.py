"""A block's element-wise work, in fewer passes over memory and with less kept for the backward pass."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

_aten = torch.ops.aten


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = x.float()
        scale = torch.linalg.vector_norm(wide, dim=-1, keepdim=True)
        scale.square_().div_(x.size(-1)).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale if wide is x else wide.mul_(scale).to(x.dtype)).mul_(weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, scale = ctx.saved_tensors
        dy, dweight = dy.contiguous(), None
        if ctx.needs_input_grad[1]:  # Not from layer norm's kernel, which sums the tokens in their own dtype.
            dweight = (dy * x).mul_(scale.to(x.dtype)).reshape(-1, x.size(-1)).sum(0)
        dx, *_ = _aten.native_layer_norm_backward(
            dy, x, weight.shape, torch.zeros_like(scale), scale, weight.float(), None, [True, False, False]
        )
        # Told that the mean is zero, that kernel still takes the mean out of the gradient.
        return dx.add_(((dy @ weight)[..., None] * scale / x.size(-1)).to(dx.dtype)), dweight, None


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """For one dtype of at most 32 bits. It keeps only `x`, as torch's own does where it is one kernel."""
    return F.rms_norm(x, weight.shape, weight, eps) if x.is_cuda else _RMSNorm.apply(x, weight, eps)


class _SwiGLU(torch.autograd.Function):
    """Keeps two derivatives where autograd keeps three tensors, and turns them into the gradients."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        by_up = F.silu(gate)
        ctx.save_for_backward(_aten.silu_backward(up, gate), by_up)
        return by_up * up

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        by_gate, by_up = ctx.saved_tensors
        return by_gate.mul_(dy), by_up.mul_(dy)


def is_silu(activation: object) -> bool:
    kind = type(activation)
    return kind is torch.nn.SiLU or (kind.__module__, kind.__name__) == (
        "transformers.activations",
        "SiLUActivation",
    )


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`, for a graph that is walked once."""
    return _SwiGLU.apply(gate, up) if torch.is_grad_enabled() else F.silu(gate).mul_(up)


def _turned(x: Tensor, cos: Tensor, first: Tensor, second: Tensor, sign: int) -> Tensor:
    half, y = x.size(-1) // 2, x * cos
    y[..., :half].addcmul_(x[..., half:], first, value=-sign)
    y[..., half:].addcmul_(x[..., :half], second, value=sign)
    return y


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        first, second = sin.chunk(2, -1)
        return _turned(x, cos, first, second, 1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        first, second = sin.chunk(2, -1)
        return _turned(dy, cos, second, first, -1), None, None


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turns each feature in a head's first half with its partner in the second, by constant tables."""
    return _Rotary.apply(x, cos, sin)
