"""Copying tokens' rows to their destinations, and summing what comes back."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_5d.core import memory, operators


def count(index: Tensor, size: int, weights: Tensor | None = None) -> Tensor:
    """`bincount`, without its wait for the device."""
    ones = torch.ones_like(index) if weights is None else weights.to(index.dtype).expand_as(index)
    return index.new_zeros(size).scatter_add_(0, index.flatten(), ones.flatten())


def copy_rows(x: Tensor, index: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        return x.index_select(0, index)
    out = memory.empty((index.size(0), x.size(1)), x.dtype, x.device)
    return torch.index_select(x.detach(), 0, index, out=out)


def sum_rows(rows: Tensor, order: Tensor, starts: Tensor) -> Tensor:
    """`index_add_` would sum in the rows' own precision, and on a GPU in no repeatable order."""
    if torch.compiler.is_compiling():
        return _SUM_ROWS(rows, order, starts)
    return _sum_rows(rows, order, starts)


def _sum_rows(rows: Tensor, order: Tensor, starts: Tensor) -> Tensor:
    if rows.size(0) == 0:
        return rows.new_zeros(starts.size(0), rows.size(1))
    return F.embedding_bag(order, rows.detach().contiguous(), starts, mode="sum")


_SUM_ROWS = operators.define(
    "sum_rows",
    "(Tensor rows, Tensor order, Tensor starts) -> Tensor",
    _sum_rows,
    lambda rows, order, starts: rows.new_empty(starts.size(0), rows.size(1)),
)


class RowMap(NamedTuple):
    """Row i is a copy of `source[i]`. Source j's rows are listed in `order`, from `starts[j]` on."""

    source: Tensor  # [rows]
    order: Tensor  # [rows]
    starts: Tensor  # [sources]

    @classmethod
    def of(cls, source: Tensor, sources: int) -> "RowMap":
        copies = count(source, sources)
        return cls(source, source.argsort(stable=True), copies.cumsum(0) - copies)

    def copy(self, x: Tensor) -> Tensor:
        """[sources, h] -> [rows, h]. It is differentiable, and `sum` is its adjoint."""
        return _CopyRows.apply(x, self.source, self.order, self.starts)

    def sum(self, rows: Tensor) -> Tensor:
        return _SumRows.apply(rows, self.source, self.order, self.starts)


class _CopyRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, source: Tensor, order: Tensor, starts: Tensor) -> Tensor:
        ctx.save_for_backward(order, starts)
        return copy_rows(x, source)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return sum_rows(grad, *ctx.saved_tensors), None, None, None


class _SumRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, source: Tensor, order: Tensor, starts: Tensor) -> Tensor:
        ctx.save_for_backward(source)
        return sum_rows(rows, order, starts)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return copy_rows(grad, *ctx.saved_tensors), None, None, None


class _ScaleRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weights)
        return torch.mul(rows, weights, out=torch.empty_like(rows))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        rows, weights = ctx.saved_tensors
        by_weight = (grad * rows).sum(1, True, dtype=weights.dtype) if ctx.needs_input_grad[1] else None
        return torch.mul(grad, weights, out=torch.empty_like(rows)), by_weight


def scale_rows(rows: Tensor, weights: Tensor) -> Tensor:
    """[n, h] x [n, 1], in the rows' dtype. With fp32 weights it makes no fp32 copy of 16-bit rows."""
    if torch.compiler.is_compiling() or rows.dtype == weights.dtype:
        return (rows * weights).to(rows.dtype)
    return _ScaleRows.apply(rows, weights)
