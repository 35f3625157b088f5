"""One matmul for all of a rank's experts, on rows that are sorted by expert."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_5d.core import float8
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


def _product(x: Tensor, matrices: Tensor, ends: Tensor, fused: bool, in_fp8: bool) -> Tensor:
    """[n, a] x [experts, a, b] -> [n, b]"""
    if fused and in_fp8:
        return float8.grouped_product(x, matrices, ends)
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


def _spread(rows: Tensor, source: Tensor | None) -> Tensor:
    return rows if source is None else copy_rows(rows, source)


def _accumulate_copies(
    accumulator: Accumulator, ends: Tensor, fused: bool, x: tuple[Any, ...], dy: tuple[Any, ...]
) -> None:
    _accumulate(accumulator, _spread(*x), _spread(*dy), ends, fused)


def _hand_on(ctx: Any, ends: Tensor, x: tuple[Any, ...], dy: tuple[Any, ...]) -> None:
    """Each operand is its rows and None, or else tokens and the token of each row."""
    accumulator = ctx.accumulator
    x, dy = (dy, x) if ctx.transposed else (x, dy)
    if ctx.fused and accumulator.in_fp8:
        narrow = [(*float8.quantised(rows, 0), source) for rows, source in (dy, x)]
        accumulator.later(partial(float8.add_grouped_weight_gradient, accumulator, ends, *narrow))
    else:
        accumulator.later(partial(_accumulate_copies, accumulator, ends, ctx.fused, x, dy))


class _GroupedLinear(Operator):
    """On x, the weight, `ends` and any `RowMap`. The options are (transposed, accumulates, sums)."""

    label = "grouped_linear"

    @staticmethod
    def fake(options: Options, *tensors: Any) -> Sequence[Tensor]:
        x, weight, *_ = tensors
        rows = tensors[-1].size(0) if options[2] else x.size(0)
        return (x.new_empty(rows, weight.size(2 if options[0] else 1)),)

    @staticmethod
    def saved(options: Options, *tensors: Any) -> Sequence[int]:
        return range(4 if options[2] else len(tensors))

    @staticmethod
    def accumulated(options: Options, *tensors: Any) -> Sequence[int]:
        return (1,) if options[1] else ()

    @staticmethod
    def forward(
        ctx: Any, owner: Any, options: Options, x: Tensor, weight: Tensor, ends: Tensor, *rows: Tensor
    ) -> tuple[Tensor]:
        ctx.transposed, ctx.sums, ctx.fused = options[0], options[2], _fused(x, weight)
        ctx.accumulator = None if owner is None else owner.accumulator()
        ctx.in_fp8 = ctx.accumulator is not None and ctx.accumulator.in_fp8
        ctx.save_for_backward(x, weight, ends, *(rows[:1] if ctx.sums else rows))

        def compute() -> Tensor:
            y = _product(x.contiguous(), weight if ctx.transposed else weight.mT, ends, ctx.fused, ctx.in_fp8)
            return sum_rows(y, *rows[1:]) if ctx.sums else y

        return (save_or_reuse(compute).detach(),)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, ends, *rows = ctx.saved_tensors
        x, accumulator, fused = x.detach().contiguous(), ctx.accumulator, ctx.fused
        dy = copy_rows(grad, rows[0]) if ctx.sums else grad.contiguous()
        dx = dweight = None
        if ctx.needs_input_grad[2]:
            dx = _product(dy, weight.mT if ctx.transposed else weight, ends, fused, ctx.in_fp8)
        if ctx.needs_input_grad[3] and accumulator is None:
            first, second = (dy, x) if ctx.transposed else (x, dy)
            dweight = _weight_gradient(first, second, ends, fused)
        elif ctx.needs_input_grad[3]:
            operands: list[tuple[Tensor, Tensor | None]] = [(x, None), (dy, None)]
            # A token waits for the W once, and not once for each of its experts.
            if accumulator.queue is not None and ctx.sums and len(grad) < len(x):
                operands[1] = grad.detach(), rows[0]
            elif accumulator.queue is not None and not ctx.sums and rows and len(rows[2]) < len(x):
                source, order, starts = rows
                operands[0] = copy_rows(x, order[starts.clamp(max=len(x) - 1)]), source
            _hand_on(ctx, ends, *operands)
        return None, None, dx, dweight, *[None] * (len(ctx.needs_input_grad) - 4)


def grouped_linear(
    x: Tensor,
    weight: Tensor,
    ends: Tensor,
    summed: RowMap | None = None,
    *,
    copied: RowMap | None = None,
    transposed: bool = False,
    owner: WeightOwner | None = None,
) -> Tensor:
    """[n, inputs] x [experts, outputs, inputs] -> [n, outputs]. Expert e's rows end at `ends[e]`.

    With `summed` the result is each source's sum of those rows, which is less to keep for recomputation.
    Otherwise `copied` may say that the rows of `x` are copies, which is less to keep for a W.
    The weight's gradient goes to the `Accumulator` of its `owner`, or else to autograd.
    """
    rows = summed if summed is not None else copied if copied is not None else ()
    options = transposed, owner is not None, summed is not None
    return _GroupedLinear.run(owner, options, x, weight, ends, *rows)[0]
