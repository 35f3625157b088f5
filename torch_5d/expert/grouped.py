"""One matmul for all of a rank's experts, on rows that are sorted by expert."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_5d.core.differentiable import Transfer
from torch_5d.core.gradients import accumulator_of
from torch_5d.core.replay import remember


def _fused(x: Tensor, weight: Tensor) -> bool:
    """Whether torch's grouped kernel takes these: it wants rows of whole 16-byte words, and no fp64."""
    sizes = (*weight.shape[1:], weight.stride(1))
    return x.dtype != torch.float64 and x.size(0) > 0 and all(n * x.itemsize % 16 == 0 for n in sizes)


def _groups(x: Tensor, ends: Tensor) -> tuple[Tensor, ...]:
    return x.tensor_split(ends.tolist()[:-1])


def _product(x: Tensor, matrices: Tensor, ends: Tensor, fused: bool) -> Tensor:
    """[n, a] x [experts, a, b] -> [n, b]"""
    if fused:
        return F.grouped_mm(x, matrices, offs=ends)
    if x.size(0) == 0:
        return x.new_empty(0, matrices.size(2))
    return torch.cat([rows @ matrix for rows, matrix in zip(_groups(x, ends), matrices, strict=True)])


def _weight_gradient(x: Tensor, dy: Tensor, ends: Tensor, fused: bool) -> Tensor:
    if x.size(0) == 0:
        return x.new_zeros(len(ends), dy.size(1), x.size(1))
    if not fused:
        return torch.stack([a.T @ b for a, b in zip(_groups(dy, ends), _groups(x, ends), strict=True)])
    grad = F.grouped_mm(dy.T, x, offs=ends)
    if grad.is_cpu:
        return grad
    # Some GPU kernels leave the gradient of an expert with no rows unwritten.
    return grad.masked_fill_((ends.diff(prepend=ends.new_zeros(1)) == 0)[:, None, None], 0)


class _Grouped(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, ends: Tensor, then: Transfer | None, transposed: bool
    ) -> Tensor:
        ctx.save_for_backward(x, weight, ends)
        ctx.transposed = transposed
        ctx.accumulator, ctx.fused, ctx.then = accumulator_of(weight), _fused(x, weight), then

        def compute() -> Tensor:
            y = _product(x, weight if transposed else weight.mT, ends, ctx.fused)
            return then.forward(y) if then else y

        return remember(compute).detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, ends = ctx.saved_tensors
        x, accumulator, fused = x.detach(), ctx.accumulator, ctx.fused
        dy = (ctx.then.backward(dy) if ctx.then else dy).contiguous()
        dx = (
            _product(dy, weight.mT if ctx.transposed else weight, ends, fused)
            if ctx.needs_input_grad[0]
            else None
        )
        x, dy = (dy, x) if ctx.transposed else (x, dy)
        dweight = None
        if ctx.needs_input_grad[1] and accumulator is None:
            dweight = _weight_gradient(x, dy, ends, fused)
        elif ctx.needs_input_grad[1]:
            accumulator.later(lambda: accumulator.add(_weight_gradient(x, dy, ends, fused)))
        return dx, dweight, None, None, None


def grouped_linear(
    x: Tensor, weight: Tensor, ends: Tensor, then: Transfer | None = None, transposed: bool = False
) -> Tensor:
    """[n, inputs] x [experts, outputs, inputs] -> [n, outputs]. Expert e's rows end at `ends[e]`."""
    return _Grouped.apply(x.contiguous(), weight, ends, then, transposed)
