"""The split of a backward pass for a module that we did not build: its linear layers' weights wait for W."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_5d.core.linear import is_plain
from torch_5d.core.patch import Change, patched

Work = Callable[[], None]


class Defers:
    """An attribute of a module that makes its own weight gradients, and hands that work to `later`."""

    def later(self, work: Work) -> None:
        work()


class Deferral:
    """While `installed`, the module's linear layers put their weight gradients on `queue`, if it is set."""

    def __init__(self, module: nn.Module) -> None:
        self.queue: list[Work] | None = None
        # Made once, so that a compiled module meets the same functions on every step.
        self.forwards = {
            layer: partial(self._forward, layer) for layer in module.modules() if is_plain(layer)
        }
        self.others = [x for m in module.modules() for x in vars(m).values() if isinstance(x, Defers)]

    def installed(self) -> AbstractContextManager[None]:
        changes: list[Change] = [(vars(layer), "forward", f) for layer, f in self.forwards.items()]
        return patched(changes + [(vars(other), "later", self._put) for other in self.others])

    def _forward(self, layer: Any, input: Tensor) -> Tensor:
        weight = layer.weight
        if torch.compiler.is_compiling() or not (
            input.requires_grad and weight.requires_grad and weight.is_leaf
        ):
            return F.linear(input, weight, layer.bias)
        return _Linear.apply(input, weight.detach(), layer.bias, partial(self._later, weight))

    def _later(self, weight: Tensor, x: Tensor, dy: Tensor) -> None:
        def work() -> None:
            rows = x.reshape(-1, x.size(-1)).to(dy.dtype)
            weight.backward((dy.reshape(-1, dy.size(-1)).T @ rows).to(weight.dtype))

        self._put(work)

    def _put(self, work: Work) -> None:
        if self.queue is None:
            work()
        else:
            self.queue.append(work)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, later: Callable[..., None]
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.later = later
        # Not a view, which an in-place activation could not change.
        return F.linear(x, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        ctx.later(x.detach(), dy)
        db = dy.reshape(-1, dy.size(-1)).sum(0) if ctx.needs_input_grad[2] else None
        return dy @ weight.to(dy.dtype), None, db, None
