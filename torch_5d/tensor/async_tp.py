"""Sequence parallelism's gathers and scatters, made while their matmuls run.

A rank multiplies its own tokens while the others' arrive. On the way out it multiplies the others' tokens
first, and its own while those sums travel. In a backward pass the weights' gradients are made then too.
Over more than `MAX_SPLIT` ranks its own tokens are too few to pay for a matmul and its launch, so only the
weights' gradients are.

Gathered tokens are `ranked`: [tp x rows x s/tp, features], one rank's after another. Where it can be, they
are put in order outside the operators, so that the compiler fuses that with their next use.
"""

import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from torch_5d.core import linear
from torch_5d.core.activation_checkpointing import save_or_reuse
from torch_5d.core.comm import collectives
from torch_5d.core.comm.autograd_collectives import AutogradCollective
from torch_5d.core.comm.collectives import Pending
from torch_5d.core.gradients import accumulator_of
from torch_5d.core.operators import Operator, Options, chain, handle
from torch_5d.tensor.region import RegionForward

MAX_SPLIT = 4


class _Thread(threading.local):
    """Not a ContextVar, which Dynamo cannot trace."""

    def __init__(self) -> None:
        self.ready: Any = ()  # in an `AllGatherMatmul`: (tokens, layer, product) for each layer to come


_thread = _Thread()


def _ranked(x: Tensor, ranks: int) -> Tensor:
    """From [rows, s, features]. With one row it is a view."""
    *rows, length, features = x.shape
    if math.prod(rows) > 1:
        x = x.reshape(-1, ranks, length // ranks, features).transpose(0, 1)
    return x.reshape(-1, features)


def _natural(x: Tensor, ranks: int, rows: Sequence[int]) -> Tensor:
    """Undoes `_ranked`."""
    features = x.size(-1)
    if math.prod(rows) > 1:
        x = x.view(ranks, math.prod(rows), -1, features).transpose(0, 1)
    return x.reshape(*rows, -1, features)


def _shares(tokens: int, group: ProcessGroup) -> tuple[slice, list[slice]]:
    """This rank's ranked tokens, and the others'."""
    start, stop = (tokens * rank // group.size() for rank in (group.rank(), group.rank() + 1))
    return slice(start, stop), [s for s in (slice(0, start), slice(stop, tokens)) if s.start < s.stop]


def _start_gather(x: Tensor, group: ProcessGroup) -> tuple[Tensor, Pending]:
    """Nothing changes these tokens in place, so only a rank's own need be offloaded."""
    whole, arriving = collectives.start_gather(x, group)
    vars(whole.untyped_storage())[collectives.GATHERED_OVER] = group
    return whole, arriving


def _products(
    own: Tensor, whole: Tensor, arriving: Pending, matrices: Sequence[Tensor], group: ProcessGroup
) -> list[Tensor]:
    """`whole @ matrix` for each."""
    if group.size() > MAX_SPLIT:
        arriving.wait()
        return [whole.mm(matrix) for matrix in matrices]
    results = [own.new_empty(whole.size(0), matrix.size(1)) for matrix in matrices]
    mine, others = _shares(whole.size(0), group)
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
    if group.size() > MAX_SPLIT:
        parts = first.mm(matrix)
        for x, other in rest:
            parts.addmm_(x, other)
        wait = collectives.start_scatter(parts, group)
        meanwhile()
        return wait()
    parts, (mine, others) = first.new_empty(first.size(0), matrix.size(1)), _shares(first.size(0), group)

    def add_up(rows: slice, out: Tensor | None) -> Tensor:
        total = torch.mm(first[rows], matrix, out=out)
        for x, other in rest:
            total.addmm_(x[rows], other)
        return total

    for rows in others:
        add_up(rows, parts[rows])
    finish = collectives.start_scatter_to_others(parts.view(group.size(), -1, parts.size(1)), group)
    total = add_up(mine, None)
    meanwhile()
    return finish(total)


class _Row(Operator):
    """[rows, s, features/tp] -> [rows x s/tp, h]. The options are (transposed, tp)."""

    label = "matmul_reduce_scatter"

    @staticmethod
    def forward(ctx: Any, layer: "RowForward", options: Options, x: Tensor, weight: Tensor) -> tuple[Tensor]:
        ctx.save_for_backward(linear.saved_input(x, ctx.needs_input_grad[3]), weight)
        ctx.layer, ctx.accumulator = layer, accumulator_of(linear.parameter(layer.module, "weight"))
        matrix = weight if layer.transposed else weight.t()
        return (save_or_reuse(lambda: _scattered([(_ranked(x, layer.ranks), matrix)], layer.group)),)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), layer = ctx.saved_tensors, ctx.layer
        whole, arriving = _start_gather(dy, layer.group)
        matrices = [weight.t() if layer.transposed else weight] * ctx.needs_input_grad[2]
        found = _products(dy, whole, arriving, matrices, layer.group)
        if ctx.needs_input_grad[3]:
            linear.accumulate(ctx.accumulator, _ranked(x, layer.ranks), whole, layer.transposed)
        return None, None, _natural(found[0], layer.ranks, x.shape[:-2]) if found else None, None

    @staticmethod
    def fake(options: Any, *tensors: Any) -> list[Tensor]:
        (transposed, ranks), (x, weight) = options, tensors
        return [x.new_empty(math.prod(x.shape[:-1]) // ranks, weight.size(1 if transposed else 0))]

    @staticmethod
    def saved(options: Options, *tensors: Any) -> Sequence[int]:
        return 0, 1

    @staticmethod
    def accumulated(options: Options, *tensors: Any) -> Sequence[int]:
        return (1,)


class _Columns(Operator):
    """[rows x s/tp, h] -> all tokens, ranked, and their product with each weight.

    The options are (transposed, tp, regather). With the last, only the rank's own tokens are kept.
    """

    label = "all_gather_matmul"

    @staticmethod
    def forward(
        ctx: Any, matmul: "AllGatherMatmul", options: Options, x: Tensor, *weights: Tensor
    ) -> tuple[Tensor, ...]:
        group, ctx.regather = matmul.group, options[2]
        whole, arriving = _start_gather(x, group)
        matrices = [weight if matmul.transposed else weight.t() for weight in weights]
        results = save_or_reuse(lambda: tuple(_products(x, whole, arriving, matrices, group)))
        arriving.wait()
        trains = any(ctx.needs_input_grad[3:])
        ctx.save_for_backward(linear.saved_input(x if ctx.regather else whole, trains), *weights)
        ctx.set_materialize_grads(False)
        ctx.matmul = matmul
        ctx.accumulators = [accumulator_of(linear.parameter(column, "weight")) for column in matmul.columns]
        return whole, *results

    @staticmethod
    def backward(ctx: Any, dwhole: Tensor | None, *dys: Tensor | None) -> tuple[Tensor | None, ...]:
        (whole, *weights), group, transposed = ctx.saved_tensors, ctx.matmul.group, ctx.matmul.transposed
        grads = {i: dy for i, dy in enumerate(dys) if dy is not None}
        trained, arriving = [i for i in grads if ctx.needs_input_grad[3 + i]], Pending()
        if ctx.regather and trained:
            whole, arriving = _start_gather(whole, group)

        def weigh() -> None:
            arriving.wait()
            for i in trained:
                linear.accumulate(ctx.accumulators[i], whole, grads[i], transposed)

        dx = None
        if grads and ctx.needs_input_grad[2]:
            pairs = [(dy, weights[i].t() if transposed else weights[i]) for i, dy in grads.items()]
            dx = _scattered(pairs, group, weigh)
        else:
            weigh()
        if dwhole is not None and ctx.needs_input_grad[2]:  # Something else has read the tokens too.
            more = collectives.reduce_scatter(dwhole, 0, group)
            dx = more if dx is None else dx.add_(more)
        return None, None, dx, *[None] * len(weights)

    @staticmethod
    def fake(options: Any, *tensors: Any) -> list[Tensor]:
        (transposed, ranks, _), (x, *weights) = options, tensors
        widths = [x.size(-1), *(weight.size(1 if transposed else 0) for weight in weights)]
        return [x.new_empty(x.size(0) * ranks, width) for width in widths]

    @staticmethod
    def saved(options: Options, *tensors: Any) -> Sequence[int]:
        return range(len(tensors)) if options[2] else range(1, len(tensors) + 1)

    @staticmethod
    def accumulated(options: Options, *tensors: Any) -> Sequence[int]:
        return range(1, len(tensors))


class RowForward(linear.LinearForward):
    def __init__(self, module: torch.nn.Module, group: ProcessGroup, **options: Any) -> None:
        super().__init__(module, **options)
        self.group, self.ranks, self.handle = group, group.size(), handle(self)

    def accumulating(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        (y,) = _Row.run(self, (self.transposed, self.ranks), x, weight)
        return y.view(*x.shape[:-2], -1, y.size(-1))


class ColumnForward(linear.LinearForward):
    """Takes its product from the `AllGatherMatmul`, if it is called on what that let in."""

    def accumulating(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ready = _thread.ready
        for index, (tokens, module, y) in enumerate(ready):
            if tokens is x and module is self.module:
                del ready[index]
                return y if bias is None else y + bias
        return super().accumulating(x, weight, bias)


class AllGatherMatmul(RegionForward):
    """The way into a region whose `columns` all take its input. `by_token` says that their order is free."""

    def __init__(
        self,
        inner: Callable[..., Any],
        enter: AutogradCollective,
        group: ProcessGroup,
        columns: Sequence[Any],
        transposed: bool,
        by_token: bool,
    ) -> None:
        super().__init__(inner, enter)
        self.group, self.columns, self.transposed, self.by_token = group, columns, transposed, by_token
        self.ranks, self.handle = group.size(), handle(self)

    def through(self, x: Tensor, inner: Callable[[Tensor], Any]) -> Any:
        weights = [linear.parameter(column, "weight") for column in self.columns]
        if not all(linear.has_accumulator(weight) for weight in weights):
            return super().through(x, inner)
        options = self.transposed, self.ranks, chain.selective
        rows = (1,) if self.by_token else x.shape[:-2]  # One row needs no reordering.
        ranked = _Columns.run(self, options, x.reshape(-1, x.size(-1)), *weights)
        whole, *products = [_natural(y, self.ranks, rows) for y in ranked]
        _thread.ready = [(whole, *pair) for pair in zip(self.columns, products, strict=True)]
        del ranked, products
        try:
            result = inner(whole)
        finally:
            _thread.ready = ()
        return result.view(x.shape) if self.by_token else result
