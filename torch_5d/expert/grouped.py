"""One matmul for all of a rank's experts, on rows that are sorted by expert."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_5d.core.activation_checkpointing import save_or_reuse
from torch_5d.core.gradients import Accumulator
from torch_5d.core.operators import Operator, Options
from torch_5d.expert.token_copies import RowMap, copy_rows, sum_rows


class WeightOwner(Protocol):
    def accumulator(self) -> Accumulator | None: ...


def _fused(x: Tensor, weight: Tensor) -> bool:
    """Whether torch's grouped kernel takes these: rows in 16-byte words, under 1,024 groups, no fp64."""
    aligned = all(n * x.itemsize % 16 == 0 for n in (*weight.shape[1:], weight.stride(1)))
    return aligned and x.dtype != torch.float64 and x.size(0) > 0 and weight.size(0) < 1024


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
    """[n, a], [n, b] -> [experts, b, a]"""
    if x.size(0) == 0:
        return x.new_zeros(len(ends), dy.size(1), x.size(1))
    if fused:  # Only with `dy` column-major and `x` row-major does CUDA's kernel take groups of any size.
        return F.grouped_mm(dy.T, x, offs=ends)
    return torch.stack([a.T @ b for a, b in zip(_groups(dy, ends), _groups(x, ends), strict=True)])


def _accumulate(accumulator: Accumulator, x: Tensor, dy: Tensor, ends: Tensor, fused: bool) -> None:
    """The grouped kernel can neither add to its result nor widen it, so it costs one more pass."""
    if accumulator.total is not None and x.size(0) == 0:
        return
    if accumulator.total is not None and ends.is_cpu and accumulator.dtype == x.dtype:
        for total, a, b in zip(accumulator.view(), _groups(dy, ends), _groups(x, ends), strict=True):
            total.addmm_(a.T, b)
    else:
        accumulator.add(_weight_gradient(x, dy, ends, fused))


class _GroupedLinear(Operator):
    label = "grouped_linear"

    @staticmethod
    def fake(options: Options, *tensors: Any) -> Sequence[Tensor]:
        x, weight, *_ = tensors
        rows = tensors[-1].size(0) if len(tensors) > 3 else x.size(0)
        return (x.new_empty(rows, weight.size(2 if options[0] else 1)),)

    @staticmethod
    def saved(options: Options, *tensors: Any) -> Sequence[int]:
        return range(min(len(tensors), 4))

    @staticmethod
    def accumulated(options: Options, *tensors: Any) -> Sequence[int]:
        return (1,) if options[1] else ()

    @staticmethod
    def forward(
        ctx: Any, owner: Any, options: Options, x: Tensor, weight: Tensor, ends: Tensor, *summed: Tensor
    ) -> tuple[Tensor]:
        ctx.transposed, ctx.fused = options[0], _fused(x, weight)
        ctx.accumulator = None if owner is None else owner.accumulator()
        ctx.save_for_backward(x, weight, ends, *summed[:1])

        def compute() -> Tensor:
            y = _product(x.contiguous(), weight if ctx.transposed else weight.mT, ends, ctx.fused)
            return sum_rows(y, *summed[1:]) if summed else y

        return (save_or_reuse(compute).detach(),)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, ends, *source = ctx.saved_tensors
        x, accumulator, fused = x.detach().contiguous(), ctx.accumulator, ctx.fused
        dy = copy_rows(dy, *source) if source else dy.contiguous()
        dx = dweight = None
        if ctx.needs_input_grad[2]:
            dx = _product(dy, weight.mT if ctx.transposed else weight, ends, fused)
        x, dy = (dy, x) if ctx.transposed else (x, dy)
        if ctx.needs_input_grad[3] and accumulator is None:
            dweight = _weight_gradient(x, dy, ends, fused)
        elif ctx.needs_input_grad[3]:
            accumulator.later(lambda: _accumulate(accumulator, x, dy, ends, fused))
        return None, None, dx, dweight, *[None] * (len(ctx.needs_input_grad) - 4)


def grouped_linear(
    x: Tensor,
    weight: Tensor,
    ends: Tensor,
    summed: RowMap | None = None,
    *,
    transposed: bool = False,
    owner: WeightOwner | None = None,
) -> Tensor:
    """[n, inputs] x [experts, outputs, inputs] -> [n, outputs]. Expert e's rows end at `ends[e]`.

    With `summed` the result is each source's sum of those rows, which is less to keep for recomputation.
    The weight's gradient goes to the `Accumulator` of its `owner`, or else to autograd.
    """
    rows = () if summed is None else summed
    return _GroupedLinear.run(owner, (transposed, owner is not None), x, weight, ends, *rows)[0]
