"""A linear layer whose weight gradient is summed in place and can be deferred."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_5d.core.differentiable import Transfer
from torch_5d.core.gradients import Accumulator, accumulator_of
from torch_5d.core.replay import remember


def _rows(x: Tensor) -> Tensor:
    return x.reshape(x.shape[:-1].numel(), x.size(-1))


def accumulate(accumulator: Accumulator, x: Tensor, dy: Tensor, transposed: bool) -> None:
    x, dy = _rows(x.detach()), _rows(dy.detach())
    a, b = (x.T, dy) if transposed else (dy.T, x)
    accumulator.later(lambda: accumulator.add_product(a, b))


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
        dy = _rows(ctx.then.backward(dy) if ctx.then else dy)
        dx = db = None
        if ctx.needs_input_grad[0]:
            dx = (dy @ (weight.T if ctx.transposed else weight)).view(x.shape)
        if ctx.needs_input_grad[1]:
            accumulate(ctx.accumulator, x, dy, ctx.transposed)
        if ctx.needs_input_grad[2]:
            db = dy.sum(0)
        return dx, None, db, None, None


# A compiled graph cannot hold a Python object, so it finds its layer by a number.
_LAYERS: "weakref.WeakValueDictionary[int, Forward]" = weakref.WeakValueDictionary()


@torch.library.custom_op("torch_5d::weight_gradient", mutates_args=())
def _weight_gradient(x: Tensor, dy: Tensor, number: Tensor) -> Tensor:
    layer = _LAYERS[int(number)]
    accumulator = accumulator_of(layer.module.weight)
    assert accumulator is not None
    if accumulator.queue is not None:  # The graph goes on to reuse its buffers.
        x, dy = x.clone(), dy.clone()
    accumulate(accumulator, x, dy, layer.transposed)
    return torch.zeros_like(number)


_weight_gradient.register_fake(lambda x, dy, number: torch.empty_like(number))


class _Tap(torch.autograd.Function):
    """Passes `y` on. The weight's work poses as the gradient of `number`, so no compiler drops it."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, number: Tensor) -> Tensor:
        ctx.save_for_backward(x, number)
        return y.clone()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, Tensor]:
        x, number = ctx.saved_tensors
        return dy, None, _weight_gradient(x, dy, number)


class Forward:
    """Takes the place of a linear module's `forward`.

    `first` acts on the input, and `then` on the product, before the bias: that is where a row-parallel
    layer sums its ranks' products. `accumulates` says that the weight will have an `Accumulator`.
    `product(x, matrix)` replaces the matmul.
    """

    def __init__(
        self,
        module: nn.Module,
        *,
        transposed: bool = False,
        first: Transfer | None = None,
        then: Transfer | None = None,
        accumulates: bool = False,
        product: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> None:
        self.product = product
        self.module: Any = module
        self.transposed, self.first, self.then = transposed, first, then
        self.number = None
        if accumulates:
            _LAYERS[id(self)] = self
            self.number = torch.tensor(id(self), dtype=torch.float64, device="cpu", requires_grad=True)

    def __call__(self, x: Tensor) -> Tensor:
        weight, bias = self.module.weight, self.module.bias
        x = self.first(x) if self.first else x
        inner = None if self.then else bias
        ours = self.number is not None and (torch.compiler.is_compiling() or accumulator_of(weight))
        if ours and not (torch.compiler.is_compiling() or self.product):
            y = self.accumulating(x, weight, inner)
        else:
            tapped = ours and weight.requires_grad
            matrix = weight.detach() if tapped else weight
            if self.product:
                y = self.product(x, matrix if self.transposed else matrix.T)
                y = y if inner is None else y + inner
            else:
                y = F.linear(x, matrix.T if self.transposed else matrix, inner)
            y = _Tap.apply(y, x.detach(), self.number) if tapped else y
            y = self.then(y) if self.then else y
        return y + bias if self.then and bias is not None else y

    def accumulating(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The product and `then`, outside compiled code."""
        return _Linear.apply(x, weight, bias, self.transposed, self.then)


def is_plain(module: nn.Module) -> bool:
    """Whether the module computes `x @ weight.T + bias` and nothing else."""
    return type(module).forward is nn.Linear.forward and "forward" not in vars(module)
