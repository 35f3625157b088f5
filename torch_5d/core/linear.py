"""A linear layer whose weight gradient is summed in place and can be deferred."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_5d.core.differentiable import Transfer
from torch_5d.core.gradients import accumulator_of
from torch_5d.core.replay import remember


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, then: Transfer | None
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.transposed, ctx.then, ctx.accumulator = transposed, then, accumulator_of(weight)

        def compute() -> Tensor:
            y = F.linear(x, weight.T if transposed else weight, bias)
            return then.forward(y) if then else y

        return remember(compute).detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        dy = (ctx.then.backward(dy) if ctx.then else dy).reshape(-1, weight.size(int(ctx.transposed)))
        dx = db = None
        if ctx.needs_input_grad[0]:
            dx = (dy @ (weight.T if ctx.transposed else weight)).view(x.shape)
        if ctx.needs_input_grad[1]:
            rows, accumulator = x.detach().reshape(-1, x.size(-1)), ctx.accumulator
            a, b = (rows.T, dy) if ctx.transposed else (dy.T, rows)
            accumulator.later(lambda: accumulator.add_product(a, b))
        if ctx.needs_input_grad[2]:
            db = dy.sum(0)
        return dx, None, db, None, None


class Forward:
    """Takes the place of a linear module's `forward`.

    `first` acts on the input, and `then` on the product, before the bias: that is where a row-parallel
    layer sums its ranks' products.
    """

    def __init__(
        self,
        module: nn.Module,
        *,
        transposed: bool = False,
        first: Transfer | None = None,
        then: Transfer | None = None,
    ) -> None:
        self.module, self.transposed, self.first, self.then = module, transposed, first, then

    def __call__(self, x: Tensor) -> Tensor:
        module: Any = self.module
        weight, bias = module.weight, module.bias
        x = self.first(x) if self.first else x
        inner = None if self.then else bias
        if torch.compiler.is_compiling() or accumulator_of(weight) is None:
            y = F.linear(x, weight.T if self.transposed else weight, inner)
            y = self.then(y) if self.then else y
        else:
            y = _Linear.apply(x, weight, inner, self.transposed, self.then)
        return y + bias if self.then and bias is not None else y


def is_plain(module: nn.Module) -> bool:
    """Whether the module computes `x @ weight.T + bias` and nothing else."""
    return type(module).forward is nn.Linear.forward and "forward" not in vars(module)
