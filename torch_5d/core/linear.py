"""A linear layer whose weight gradient is summed in place and can be deferred."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from torch_5d.core import activation_checkpointing, compat, float8, operators
from torch_5d.core.comm.autograd_collectives import AutogradCollective
from torch_5d.core.gradients import Accumulator, accumulator_of
from torch_5d.core.operators import chain


def accumulate(accumulator: Accumulator, x: Tensor, dy: Tensor, transposed: bool) -> None:
    """Both are [tokens, features]."""
    a, b = (x.t(), dy) if transposed else (dy.t(), x)
    a, b = a.detach(), b.detach()  # A view of a saved tensor would keep the graph alive.
    if accumulator.in_fp8 and a.numel() and b.numel():
        operands = *float8.by_feature(a.t()), *float8.by_feature(b)
        accumulator.later(partial(float8.add_weight_gradient, accumulator, *operands))
    else:
        accumulator.later(partial(accumulator.add_product, a, b))


def parameter(module: nn.Module, name: str) -> Any:
    """`getattr`, which a module answers slowly, and so would the compiler's guards on every call."""
    table = compat.parameters(module)
    return table[name] if name in table else getattr(module, name)


def saved_input(x: Tensor, trains: bool) -> Tensor:
    """A frozen layer's backward pass needs only the shape of its input."""
    return x if trains else x.new_empty(()).expand(x.shape)


def _rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2) if x.ndim > 1 else x[None]


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, layer: "LinearForward") -> Tensor:
    y = F.linear(x, weight.t() if layer.transposed else weight, bias)
    return layer.then.forward(y) if layer.then else y


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, layer: "LinearForward") -> Tensor:
        ctx.save_for_backward(saved_input(x, ctx.needs_input_grad[1]), weight)
        ctx.layer, ctx.accumulator = layer, accumulator_of(weight)
        if (
            bias is None
            and layer.then is None
            and not layer.transposed
            and (layer.cheap or not activation_checkpointing.is_using_saved())
        ):
            return F.linear(x, weight)
        # A view made in here could not be changed in place by the model.
        return activation_checkpointing.save_or_reuse(partial(_product, x, weight, bias, layer)).detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), layer, needs = ctx.saved_tensors, ctx.layer, ctx.needs_input_grad
        dy = _rows(layer.then.backward(dy) if layer.then else dy)
        weight = weight if weight.dtype == dy.dtype else weight.to(dy.dtype)  # under autocast
        dx = dy.mm(weight.t() if layer.transposed else weight).view_as(x) if needs[0] else None
        if needs[1]:
            accumulate(ctx.accumulator, _rows(x), dy, layer.transposed)
        return dx, None, dy.sum(0) if needs[2] else None, None


_linear = operators.applying(_Linear)


def enrol(weight: Tensor) -> None:
    """Lets a graph, which may hold only an alias of `weight`, find its accumulator."""
    table = vars(weight.untyped_storage()).setdefault("accumulators", {})
    table[weight.storage_offset()] = accumulator_of(weight)


def _weight_gradient(dy: Tensor, x: Tensor, weight: Tensor, transposed: bool, token: Tensor | None) -> Tensor:
    accumulator = vars(weight.untyped_storage())["accumulators"][weight.storage_offset()]
    accumulate(accumulator, x, dy, transposed)
    return operators.next_token(token)


_WEIGHT_GRADIENT = operators.define(
    "weight_gradient",
    "(Tensor dy, Tensor x, Tensor weight, bool transposed, Tensor? token) -> Tensor",
    _weight_gradient,
    lambda *_: operators.new_token(),
)


class _Tap(torch.autograd.Function):
    """Passes on `y`, a product with a detached weight. That weight's work poses as the token's gradient."""

    @staticmethod
    def forward(
        ctx: Any, y: Tensor, x: Tensor, weight: Tensor, transposed: bool, token: Tensor, work: Any
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, weight)
        ctx.set_materialize_grads(False)
        ctx.transposed, ctx.work = transposed, work
        return y.detach(), token.detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, token: Tensor | None) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        if dy is not None:
            token = ctx.work(_rows(dy), _rows(x), weight, ctx.transposed, token)
        return dy, None, None, None, token, None


@torch.compiler.allow_in_graph
def _tap(y: Tensor, x: Tensor, weight: Tensor, transposed: bool, token: Tensor) -> tuple[Tensor, Tensor]:
    compat.forbid_buffer_reuse([_WEIGHT_GRADIENT])
    return _Tap.apply(y, x.detach(), weight, transposed, token, _WEIGHT_GRADIENT)


class LinearForward:
    """Takes the place of a linear module's `forward`.

    `first` acts on the input, and `then` on the product, before the bias: that is where a row-parallel
    layer sums its ranks' products. `accumulates` says that the weight will have an `Accumulator`.
    `product(x, matrix)` replaces the matmul. Selective checkpointing does not keep a `cheap` layer's result.
    """

    def __init__(
        self,
        module: nn.Module,
        *,
        transposed: bool = False,
        first: AutogradCollective | None = None,
        then: AutogradCollective | None = None,
        accumulates: bool = False,
        product: Callable[[Tensor, Tensor], Tensor] | None = None,
        cheap: bool = False,
    ) -> None:
        self.product, self.cheap = product, cheap
        self.module: Any = module
        self.transposed, self.first, self.then = transposed, first, then
        self.accumulates = accumulates

    def __call__(self, x: Tensor) -> Tensor:
        weight, bias = parameter(self.module, "weight"), parameter(self.module, "bias")
        x = self.first(x) if self.first else x
        inner = None if self.then else bias
        if self.product or not self.accumulates or not has_accumulator(weight):
            y = self._by_autograd(x, weight, inner)
        else:
            y = self.accumulating(x, weight, inner)
        return y + bias if self.then and bias is not None else y

    def accumulating(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The product and `then`. In a graph the matmuls stay visible, for the compiler to fuse and tune."""
        return _linear(x, weight, bias, self) if chain.token is None else self._by_autograd(x, weight, bias)

    def _by_autograd(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        tapped = (
            self.accumulates and torch.is_grad_enabled() and weight.requires_grad and has_accumulator(weight)
        )
        matrix = weight.detach() if tapped else weight
        if self.product:
            y = self.product(x, matrix if self.transposed else matrix.T)
            y = y if bias is None else y + bias
        elif self.cheap and chain.selective:
            y = checkpoint(F.linear, x, matrix.T if self.transposed else matrix, bias, use_reentrant=False)
        else:
            y = F.linear(x, matrix.T if self.transposed else matrix, bias)
        if tapped and chain.token is not None:
            y, chain.token = _tap(y, x, matrix, self.transposed, chain.token)
        elif tapped:
            token = operators.new_token().requires_grad_()
            y, _ = _Tap.apply(y, x.detach(), matrix, self.transposed, token, _weight_gradient)
        return self.then(y) if self.then else y


def has_accumulator(weight: Tensor) -> bool:
    """Dynamo would guard on the accumulator itself. In a compiled block every parameter has one."""
    return accumulator_of(weight) is not None if chain.token is None else isinstance(weight, nn.Parameter)


def is_plain(module: nn.Module) -> bool:
    """Whether the module computes `x @ weight.T + bias` and nothing else."""
    return type(module).forward is nn.Linear.forward and "forward" not in vars(module)
