"""An embedding that holds a range of the vocabulary."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_5d.core.gradients import accumulator_of


class _Lookup(torch.autograd.Function):
    """Adds each token's gradient to its row, where autograd would build a dense gradient a microbatch."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, padding: int | None) -> Tensor:
        ctx.ids, ctx.padding, ctx.accumulator = ids.flatten(), padding, accumulator_of(weight)
        return torch.embedding(weight, ids)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:
        total = ctx.accumulator.view()
        rows = grad.reshape(-1, grad.size(-1)).to(total.dtype)
        if ctx.padding is not None:
            rows = rows.masked_fill((ctx.ids == ctx.padding)[:, None], 0)
        # Each device's repeatable way.
        if total.is_cpu:
            total.index_add_(0, ctx.ids, rows)
        else:
            total.index_put_((ctx.ids,), rows, accumulate=True)
        return None, None, None


def lookup(ids: Tensor, weight: Tensor, padding: int | None, rows: range | None = None) -> Tensor:
    """`F.embedding`. If `weight` is only these `rows` of the table, other tokens get zeros."""
    if rows is not None:
        elsewhere = (ids < rows.start) | (ids >= rows.stop)
        padding = padding - rows.start if padding is not None and padding in rows else None
        found = lookup((ids - rows.start).masked_fill(elsewhere, 0), weight, padding)
        return found.masked_fill(elsewhere[..., None], 0)
    if accumulator_of(weight) is None:
        return torch.embedding(weight, ids, -1 if padding is None else padding)
    return _Lookup.apply(weight, ids, padding)


class Lookups(TorchFunctionMode):
    """Hands `F.embedding` to `handler(ids, weight, padding)`, whatever the module does around that call."""

    def __init__(self, handler: Callable[[Tensor, Tensor, int | None], Tensor]) -> None:
        super().__init__()
        self.handler = handler

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.embedding:
            return self.handler(args[0], args[1], (kwargs or {}).get("padding_idx"))
        return func(*args, **(kwargs or {}))
