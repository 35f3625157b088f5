"""Sequence parallelism's gathers and scatters, made while their matmuls run.

A rank multiplies its own tokens while the others' arrive. On the way out it multiplies the others' tokens
first, and its own while those sums travel. In a backward pass the weights' gradients are made then too.

Inside, tokens are `ranked`: [tp x rows x s/tp, features], one rank's after another.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from torch_5d.core import collectives, linear
from torch_5d.core.collectives import Pending
from torch_5d.core.differentiable import Transfer
from torch_5d.core.gradients import accumulator_of
from torch_5d.core.replay import remember
from torch_5d.tensor.region import RegionForward

_READY = "products"


def _ranked(x: Tensor, ranks: int) -> Tensor:
    """From [rows, s, features]. With one row it is a view."""
    return x.unflatten(-2, (ranks, -1)).movedim(-3, 0).reshape(-1, x.size(-1))


def _natural(x: Tensor, ranks: int, own: Sequence[int]) -> Tensor:
    """Undoes `_ranked`. `own` is [rows, s/tp]."""
    return x.view(ranks, *own, x.size(-1)).movedim(0, -3).flatten(-3, -2)


def _shares(tokens: int, group: ProcessGroup) -> tuple[slice, list[slice]]:
    """This rank's ranked tokens, and the others'."""
    start, stop = (tokens * rank // group.size() for rank in (group.rank(), group.rank() + 1))
    return slice(start, stop), [s for s in (slice(0, start), slice(stop, tokens)) if s.start < s.stop]


def _products(
    own: Tensor, whole: Tensor, arriving: Pending, matrices: Sequence[Tensor], group: ProcessGroup
) -> list[Tensor]:
    """`whole @ matrix` for each."""
    results, (mine, others) = (
        [own.new_empty(len(whole), m.size(1)) for m in matrices],
        _shares(len(whole), group),
    )
    for y, matrix in zip(results, matrices, strict=True):
        torch.mm(own, matrix, out=y[mine])
    arriving.wait()
    for y, matrix in zip(results, matrices, strict=True):
        for rows in others:
            torch.mm(whole[rows], matrix, out=y[rows])
    return results


def _scattered(
    pairs: Sequence[tuple[Tensor, Tensor]], group: ProcessGroup, meanwhile: Callable[[], object] = tuple
) -> Tensor:
    """The sum of `x @ matrix` over the pairs and the ranks, for this rank's tokens."""
    (first, matrix), *rest = pairs
    parts, (mine, others) = first.new_empty(len(first), matrix.size(1)), _shares(len(first), group)

    def add_up(rows: slice, out: Tensor | None) -> Tensor:
        total = torch.mm(first[rows], matrix, out=out)
        for x, other in rest:
            total.addmm_(x[rows], other)
        return total

    for rows in others:
        add_up(rows, parts[rows])
    finish = collectives.start_scatter_to_others(parts.unflatten(0, (group.size(), -1)), group)
    total = add_up(mine, None)
    meanwhile()
    return finish(total)


def _gather(x: Tensor, group: ProcessGroup) -> tuple[Tensor, Tensor, Pending]:
    own = x.reshape(-1, x.size(-1))
    parts, arriving = collectives.start_gather(own, group)
    return own, parts.flatten(0, 1), arriving


class _Row(torch.autograd.Function):
    """[rows, s, features/tp] -> [rows, s/tp, h]"""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, transposed: bool, group: ProcessGroup) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.transposed, ctx.group, ctx.accumulator = transposed, group, accumulator_of(weight)
        matrix = weight if transposed else weight.T
        y = remember(lambda: _scattered([(_ranked(x, group.size()), matrix)], group))
        return y.view(*x.shape[:-2], -1, y.size(-1)).detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), group = ctx.saved_tensors, ctx.group
        own, whole, arriving = _gather(dy, group)
        matrices = [weight.T if ctx.transposed else weight] * ctx.needs_input_grad[0]
        found = _products(own, whole, arriving, matrices, group)
        if ctx.needs_input_grad[1]:
            linear.accumulate(ctx.accumulator, _ranked(x, group.size()), whole, ctx.transposed)
        return _natural(found[0], group.size(), dy.shape[:-1]) if found else None, None, None, None


class _Columns(torch.autograd.Function):
    """[rows, s/tp, h] -> all tokens [rows, s, h], and their product with each weight"""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, transposed: bool, group: ProcessGroup, *weights: Tensor
    ) -> tuple[Tensor, ...]:
        own, whole, arriving = _gather(x, group)
        matrices = [weight if transposed else weight.T for weight in weights]

        def natural(y: Tensor) -> Tensor:
            return _natural(y, group.size(), x.shape[:-1])

        results = remember(lambda: tuple(map(natural, _products(own, whole, arriving, matrices, group))))
        arriving.wait()
        ctx.save_for_backward(whole, *weights)
        ctx.set_materialize_grads(False)
        ctx.transposed, ctx.group, ctx.shape = transposed, group, x.shape
        ctx.accumulators = [accumulator_of(weight) for weight in weights]
        return tuple(y.detach() for y in (natural(whole), *results))

    @staticmethod
    def backward(ctx: Any, dwhole: Tensor | None, *dys: Tensor | None) -> tuple[Tensor | None, ...]:
        (whole, *weights), group = ctx.saved_tensors, ctx.group
        grads = {i: _ranked(dy, group.size()) for i, dy in enumerate(dys) if dy is not None}

        def weigh() -> None:
            for i, dy in grads.items():
                if ctx.needs_input_grad[3 + i]:
                    linear.accumulate(ctx.accumulators[i], whole, dy, ctx.transposed)

        dx = None
        if grads and ctx.needs_input_grad[0]:
            pairs = [(dy, weights[i].T if ctx.transposed else weights[i]) for i, dy in grads.items()]
            dx = _scattered(pairs, group, weigh).view(ctx.shape)
        else:
            weigh()
        if dwhole is not None and ctx.needs_input_grad[0]:  # Something else has read the tokens too.
            more = collectives.reduce_scatter(dwhole, -2, group)
            dx = more if dx is None else dx.add_(more)
        return dx, None, None, *[None] * len(weights)


class RowForward(linear.Forward):
    def __init__(self, module: torch.nn.Module, group: ProcessGroup, **options: Any) -> None:
        super().__init__(module, **options)
        self.group = group

    def accumulating(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return _Row.apply(x, weight, self.transposed, self.group)


class ColumnForward(linear.Forward):
    """Takes its product from the `Door`, if it is called on what that let in."""

    def accumulating(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if (y := vars(x).get(_READY, {}).pop(self.module, None)) is None:
            return super().accumulating(x, weight, bias)
        return y if bias is None else y + bias


class Door(RegionForward):
    """The way into a region whose `columns` all take its input. `by_token` says that their order is free."""

    def __init__(
        self,
        inner: Callable[..., Any],
        enter: Transfer,
        group: ProcessGroup,
        columns: Sequence[Any],
        transposed: bool,
        by_token: bool,
    ) -> None:
        super().__init__(inner, enter)
        self.group, self.columns, self.transposed, self.by_token = group, columns, transposed, by_token

    def through(self, x: Tensor, inner: Callable[[Tensor], Any]) -> Any:
        weights = [column.weight for column in self.columns]
        if torch.compiler.is_compiling() or not all(map(accumulator_of, weights)):
            return super().through(x, inner)
        tokens = x.reshape(1, -1, x.size(-1)) if self.by_token else x  # One row needs no reordering.
        whole, *products = _Columns.apply(tokens, self.transposed, self.group, *weights)
        vars(whole)[_READY] = dict(zip(self.columns, products, strict=True))
        del products
        try:
            result = inner(whole)
        finally:
            del vars(whole)[_READY]
        return result.view(x.shape) if self.by_token else result
